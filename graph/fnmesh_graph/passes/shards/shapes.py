"""Reads a sharded value's shape, and transposes, reshapes or extends the value."""

import itertools
import math
from dataclasses import replace

import numpy as np

from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.shards.columns import axes_of, within_rows
from fnmesh_graph.passes.shards.splits import CONSTANT_AXES, ShardLayout, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter
from fnmesh_graph.passes.shards.writer import Integer, Steps
from fnmesh_protos import tensors
from fnmesh_protos.errors import invalid

SHAPE_READERS = frozenset({"Shape", "VariableShape", "Size", "Rank"})


def read_shape(splitter: Splitter, node: Node, source: Split) -> None:
    """Adds the nodes that stand for one of `SHAPE_READERS`."""
    dtype = node.dtypes[0]
    if node.op == "Rank" or not source.is_computed:
        shape = [source.layout.shape[axis] for axis in source.axes]
        value = {"Size": math.prod(shape), "Rank": len(shape)}.get(node.op, shape)
        attrs = {"dtype": dtype, "value": tensors.to_proto(np.array(value).astype(dtype))}
        splitter.add(replace(node, op="Const", inputs=(), attrs=attrs))
        return
    steps = Steps(splitter, node)
    sizes = steps.emit_all(
        "Unpack", steps.value(source.refs[0]).apply("Shape", out_type=dtype), num=source.rank
    )
    sizes[0] = steps.constant(source.layout.shape[0], dtype)
    whole = steps.emit("Pack", [sizes[axis] for axis in source.axes])
    splitter.add_result(node, (whole.apply("Prod", 0) if node.op == "Size" else whole).ref)


def transpose(splitter: Splitter, node: Node, source: Split) -> None:
    """Only notes the new order unless the rows stay first, since a product takes any order."""
    order = splitter.known_integers(node.inputs[1])
    if order is None or sorted(order) != list(range(source.rank)):
        raise assembled("Transpose with an order that is not constant", CONSTANT_AXES)
    result = source.transposed(order)
    if result.order and not result.order[0]:
        shards = (Steps(splitter, node, home) for home in source.layout.homes)
        refs = [own.value(ref).apply("Transpose", result.order).ref for own, ref in zip(shards, source.refs)]
        layout = source.layout._replace(shape=tuple(source.layout.shape[axis] for axis in result.order))
        result = result._replace(layout=layout, refs=tuple(refs), order=())
    splitter.splits[Ref(node.name)] = result


def expand(splitter: Splitter, node: Node, source: Split) -> None:
    """Adds the nodes for an ExpandDims."""
    if source.rank > 1 and not source.may_join and axes_of(splitter, node) in ([0], [-source.rank - 1]):
        splitter.splits[Ref(node.name)] = with_new_axis(splitter, node, source)
    else:
        within_rows(splitter, node)


def with_new_axis(splitter: Splitter, node: Node, source: Split) -> Split:
    """Returns the value with an axis of size 1 in front. The shards hold that axis last."""
    shards = (Steps(splitter, node, home) for home in source.layout.homes)
    refs = tuple(own.value(ref).apply("ExpandDims", -1).ref for own, ref in zip(shards, source.refs))
    layout = source.layout._replace(shape=(*source.layout.shape, 1))
    return source._replace(layout=layout, refs=refs, order=(source.rank, *source.axes))


def reshape(splitter: Splitter, node: Node, source: Split) -> None:
    """Reshapes each shard, if the shards become ranges along one axis of the result."""
    old, new = _known_shape(splitter, node.inputs[0], source), _new_shape(splitter, node, source)
    layout, before = source.layout, old[: source.axes.index(0)]
    at = _axis_after(new, math.prod(before)) if min(before, default=0) >= 0 else None
    count = None if at is None else new[at]
    if at is None or not isinstance(count, int) or count < 1:
        raise assembled("Reshape to sizes that are unknown, or that mix the rows with other axes,")
    if any(bound * count % layout.shape[0] for bound in layout.bounds):
        raise assembled("Reshape to rows that cross the borders of the shards")
    bounds = tuple(bound * count // layout.shape[0] for bound in layout.bounds)
    rows_first, refs = [at, *range(at), *range(at + 1, len(new))], []
    for home, ref, (start, stop) in zip(layout.homes, source.refs, itertools.pairwise(bounds)):
        steps = Steps(splitter, node, home)
        part = steps.value(ref).apply("Transpose", source.order) if source.order else steps.value(ref)
        part = part.apply("Reshape", steps.vector([*new[:at], stop - start, *new[at + 1 :]]))
        refs.append((part.apply("Transpose", rows_first) if at else part).ref)
    shape = tuple(size if isinstance(size := new[axis], int) else -1 for axis in rows_first)
    result = Split(layout._replace(shape=shape, bounds=bounds), tuple(refs), -1 in shape, (), source.may_join)
    splitter.keep(node, result.transposed(np.argsort(rows_first).tolist()))


def concatenate(splitter: Splitter, node: Node) -> None:
    """Adds the nodes for a ConcatV2. Along the rows, each operand that is whole becomes one more shard."""
    *operands, axis = node.inputs
    lead = next((splitter.splits[ref] for ref in operands if ref in splitter.splits), None)
    if lead is None or splitter.known_integers(axis) not in ([0], [-lead.rank]):
        within_rows(splitter, node)
        return
    splits = [splitter.splits.get(ref) or _as_shard(splitter, node, ref, lead) for ref in operands]
    if any(split.rank != lead.rank for split in splits):
        raise invalid("the operands of a concatenation must have the same rank")
    counts = (stop - start for split in splits for start, stop in itertools.pairwise(split.layout.bounds))
    bounds = tuple(itertools.accumulate(counts, initial=0))
    layout = ShardLayout(bounds[-1:], bounds, tuple(home for split in splits for home in split.layout.homes))
    refs = tuple(ref for split in splits for ref in split.refs)
    may_join = all(split.may_join for split in splits)
    splitter.splits[Ref(node.name)] = Split(layout.with_rank(lead.rank), refs, True, may_join=may_join)


def pad(splitter: Splitter, node: Node, source: Split) -> None:
    """Adds the nodes for a Pad or a PadV2. New rows go to the first shard and to the last."""
    amounts, layout = splitter.known_integers(node.inputs[1]), source.layout
    if amounts is None:
        raise assembled(f"{node.op} by amounts that are not constant", "give them as Python numbers")
    if len(amounts) != 2 * source.rank or min(amounts) < 0:
        raise invalid(f"the paddings {amounts} must be two numbers for each axis, and none may be negative")
    before, after, *others = amounts
    bounds = (0, *(bound + before for bound in layout.bounds[1:-1]), layout.shape[0] + before + after)
    refs = []
    for at, (home, ref) in enumerate(zip(layout.homes, source.refs)):
        own, rows = Steps(splitter, node, home), [before * (at == 0), after * (at == len(source.refs) - 1)]
        paddings = np.reshape([*rows, *others], (-1, 2))
        refs.append(own.value(ref).apply(node.op, paddings, *map(own.value, node.inputs[2:])).ref)
    padded = ShardLayout(bounds[-1:], bounds, layout.homes).with_rank(source.rank)
    splitter.keep(node, Split(padded, tuple(refs), is_computed=True, may_join=source.may_join))


def _as_shard(splitter: Splitter, node: Node, ref: Ref, lead: Split) -> Split:
    maker, shape = splitter.nodes.get(ref.name), splitter.declared_shape(ref)
    if maker is not None and maker.op == "Fill":
        shape = tuple(splitter.known_integers(maker.inputs[0]) or ())
    if not shape or shape[0] < 1:
        raise assembled(
            "ConcatV2 with rows whose number is unknown", "give them a shape with tf.ensure_shape"
        )
    checked = Steps(splitter, node).value(ref).apply("EnsureShape", shape=shape)
    return Split(ShardLayout(shape, (0, shape[0]), lead.layout.homes[:1]), (checked.ref,), may_join=True)


def _known_shape(splitter: Splitter, ref: Ref, split: Split) -> list[int]:
    """Returns the sizes of a sharded value, with -1 for those that are unknown."""
    if split.is_computed and (declared := splitter.declared_shape(ref)) and len(declared) == split.rank:
        return list(declared)
    return [-1 if axis and split.is_computed else split.layout.shape[axis] for axis in split.axes]


def _new_shape(splitter: Splitter, node: Node, source: Split) -> list[Integer]:
    """Returns the sizes that a Reshape asks for, as numbers wherever they can be told."""
    declared = splitter.declared_shape(Ref(node.name))
    sizes = Steps(splitter, node).elements(node.inputs[1], None if declared is None else len(declared)) or []
    if declared is not None and len(declared) == len(sizes):
        sizes = [given if known < 0 else known for given, known in zip(sizes, declared)]
    old = _known_shape(splitter, node.inputs[0], source)
    others = [size for size in sizes if isinstance(size, int) and size > 0]
    if -1 in sizes and len(others) == len(sizes) - 1 and min(old) >= 0:
        sizes[sizes.index(-1)] = math.prod(old) // math.prod(others)
    return sizes


def _axis_after(sizes: list[Integer], elements: int) -> int | None:
    """Returns the first axis that has several positions, after axes with so many elements in all."""
    product = 1
    for axis, size in enumerate(sizes):
        if not isinstance(size, int) or size < 0:
            return None
        if product == elements and size > 1:
            return axis
        product *= size
    return None
