"""Reads and assigns slices of a sharded value. Only the rows that a slice names are touched."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.shards.gathers import take_rows
from fnmesh_graph.passes.shards.splits import SHARD_ALIKE, ShardLayout, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter
from fnmesh_graph.passes.shards.subscripts import Subscript, subscript_of
from fnmesh_graph.passes.shards.writer import Steps
from fnmesh_protos.errors import invalid


def strided_slice(splitter: Splitter, node: Node, source: Split) -> None:
    steps = Steps(splitter, node)
    index = _subscript(steps, node, source)
    operands, masks = index.for_block(steps)

    def narrow(own: Steps, rows: Value) -> Value:
        return own.emit("StridedSlice", rows, *operands, **masks) if index.columns else rows

    if index.keeps_rows:
        _narrow_all_rows(splitter, node, source, narrow, index.rank)
    else:
        block = take_rows(splitter, node, source, index.row_ids(steps, source.layout.shape[0]), narrow)
        splitter.add_result(node, index.from_block(block).ref)


def plain_slice(splitter: Splitter, node: Node, source: Split) -> None:
    steps, count = Steps(splitter, node), source.layout.shape[0]
    begin, size = (steps.elements(ref, source.rank) or [] for ref in node.inputs[1:])
    if not len(begin) == len(size) == source.rank:
        raise invalid(f"begin and size must have {source.rank} elements, one for each axis")
    operands = steps.vector([0, *begin[1:]]), steps.vector([-1, *size[1:]])

    def narrow(own: Steps, rows: Value) -> Value:
        return own.emit("Slice", rows, *operands)

    if begin[0] == 0 and size[0] in (-1, count):
        _narrow_all_rows(splitter, node, source, narrow, source.rank)
        return
    start, length = steps.scalar(begin[0]), steps.scalar(size[0])
    room = -start + count
    length = length.apply("Equal", -1).apply("SelectV2", room, length)
    fits = start.apply("Minimum", length).apply("Minimum", room - length).apply("GreaterEqual", 0)
    steps.require(fits, f"a slice must lie within the {count} rows of the sharded variable")
    ids = steps.range(start, start + length, 1)
    splitter.add_result(node, take_rows(splitter, node, source, ids, narrow).ref)


def assign_slice(splitter: Splitter, node: Node) -> None:
    """Adds the nodes that stand for a ResourceStridedSliceAssign."""
    if (target := splitter.splits.get(node.inputs[0])) is None:
        raise assembled(f"{node.op} on a variable that is not sharded", SHARD_ALIKE)
    steps, layout = Steps(splitter, node), target.layout
    index = _subscript(steps, node, target)
    if index.keeps_rows:
        operands, masks = index.for_block(steps)
        values = splitter.parts(node, node.inputs[4], layout.with_rank(index.rank))
        write = replace(node, attrs={**node.attrs, **masks, "Index": INT64})
        columns = [target.refs, *([operand.ref] * len(values) for operand in operands), values]
    else:
        write = replace(node, op="ResourceScatterUpdate", attrs={"dtype": node.attrs["T"], "Tindices": INT64})
        columns = [target.refs, *_new_rows(splitter, node, target, index)]
    states = tuple(Ref(copy.name) for copy in splitter.on_shards(write, layout, columns))
    splitter.splits[Ref(node.name)] = target._replace(refs=states)


def spread_gradient(splitter: Splitter, node: Node) -> None:
    """Adds the nodes that stand for a StridedSliceGrad whose gradient is sharded."""
    gradient, shape = splitter.splits.get(node.inputs[4]), splitter.known_integers(node.inputs[0])
    if gradient is None or not shape or shape[0] != gradient.layout.shape[0]:
        raise assembled(f"{node.op}, the gradient of a slice whose rows cannot be matched to shards,")
    layout = gradient.layout._replace(shape=tuple(shape))
    splitter.splits[Ref(node.name)] = Split(layout, splitter.slice_gradient(node, layout))


def _subscript(steps: Steps, node: Node, source: Split) -> Subscript:
    if (index := subscript_of(steps, node, source.rank)) is None:
        raise assembled(f"{node.op} whose index is malformed or of unknown length", "index it as in NumPy")
    return index


def _narrow_all_rows(
    splitter: Splitter, node: Node, source: Split, narrow: Callable[[Steps, Value], Value], rank: int
) -> None:
    shards = (Steps(splitter, node, home) for home in source.layout.homes)
    parts = tuple(narrow(steps, steps.value(ref)).ref for steps, ref in zip(shards, source.refs))
    splitter.keep(node, Split(source.layout.with_rank(rank), parts, is_computed=True, may_join=True))


def _new_rows(splitter: Splitter, node: Node, target: Split, index: Subscript) -> list[tuple[Ref, ...]]:
    """Returns each shard's own ids among those that an assignment names, and the new values of those rows."""
    if node.inputs[4] in splitter.splits:
        raise assembled(f"{node.op} of a sharded value to only some rows")
    steps, layout = Steps(splitter, node), target.layout
    ids = index.row_ids(steps, layout.shape[0])
    operands, masks = index.for_block(steps)
    value = _as_block(steps, steps.value(node.inputs[4]), ids, layout, index)
    own_ids, values = splitter.own_rows(node, layout, ids.ref, value.ref)
    if not index.columns:
        return [own_ids, values]
    rows = []
    for home, state, local, new in zip(layout.homes, target.refs, own_ids, values):
        own = Steps(splitter, node, home)
        old = own.emit("ResourceGather", own.value(state), own.value(local), dtype=value.dtype)
        rows.append(old.apply("TensorStridedSliceUpdate", *operands, own.value(new), **masks).ref)
    return [own_ids, tuple(rows)]


def _as_block(steps: Steps, value: Value, ids: Value, layout: ShardLayout, index: Subscript) -> Value:
    """Broadcasts a value to the shape of a slice, and returns it with a row for each id."""
    operands, masks = index.for_block(steps)
    row = steps.emit("Fill", steps.vector([1, *layout.shape[1:]]), steps.constant(False, np.dtype(bool)))
    sizes = [
        steps.constant([1] * index.new_axes, np.dtype(np.int32)),
        *([] if index.rows.is_position else [ids.shape()]),
        row.apply("StridedSlice", *operands, **masks).row_shape(),
    ]
    return index.to_block(value.apply("BroadcastTo", steps.emit("ConcatV2", sizes, 0)))
