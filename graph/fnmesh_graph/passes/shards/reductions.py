"""Reduces a sharded value on its shards, so that only small results come together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.shards.splits import CONSTANT_AXES, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter
from fnmesh_graph.passes.shards.writer import Steps
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid

REDUCTIONS = frozenset({"All", "Any", "EuclideanNorm", "L2Loss", "Max", "Mean", "Min", "Prod", "Sum"})

_HALVES = (np.dtype(np.float16), dtypes.BFLOAT16)


def reduce(splitter: Splitter, node: Node, source: Split) -> None:
    """Adds the nodes that stand for one of `REDUCTIONS`."""
    rank = source.rank
    given = list(range(rank)) if node.op == "L2Loss" else splitter.known_integers(node.inputs[1])
    if given is None:
        raise assembled(f"{node.op} over axes that are not constant", CONSTANT_AXES)
    if not all(-rank <= axis < rank for axis in given):
        raise invalid(f"the axes {given} must be in [{-rank}, {rank}) for a tensor of rank {rank}")
    axes = sorted({axis % rank for axis in given})
    if source.order:
        _transposed(splitter, node, source, [source.order[axis] for axis in axes])
        return
    if 0 in axes:
        _across_shards(splitter, node, source)
        return
    parts = _on_shards(splitter, node, source, source.refs)
    if rank > 1 and len(axes) == rank - 1:
        # One number for each row may come together. Keras asks for that when it divides a gradient.
        splitter.add(splitter.joined(node, parts, 0))
        return
    kept = node.attrs["keep_dims"]
    sizes = [
        1 if axis in axes else n for axis, n in enumerate(source.layout.shape) if kept or axis not in axes
    ]
    layout = source.layout._replace(shape=tuple(sizes))
    splitter.splits[Ref(node.name)] = Split(
        layout, tuple(parts), True, may_join=bool(axes) or source.may_join
    )


def wide_dtype(dtype: DType) -> DType:
    """Returns the dtype in which to add numbers up, so that a half is rounded only once, at the end."""
    return np.dtype(np.float32) if dtype in _HALVES else dtype


def _transposed(splitter: Splitter, node: Node, source: Split, axes: Sequence[int]) -> None:
    """Reduces what the shards hold over some of its `axes`, and transposes the result."""
    inputs = (
        node.inputs[0],
        *(splitter.constant(node, np.array(axes, splitter.dtypes[ref])) for ref in node.inputs[1:]),
    )
    inner = replace(node, name=splitter.name_beside(node, "untransposed"), inputs=inputs)
    reduce(splitter, inner, source._replace(order=()))
    kept = [axis for axis in source.order if node.attrs.get("keep_dims") or axis not in axes]
    order = [*map(sorted(kept).index, kept)]
    if (result := splitter.splits.get(Ref(inner.name))) is not None:
        splitter.splits[Ref(node.name)] = result.transposed(order)
    else:
        steps = Steps(splitter, node)
        splitter.add_result(node, steps.value(Ref(inner.name)).apply("Transpose", order).ref)


def _across_shards(splitter: Splitter, node: Node, source: Split) -> None:
    """Reduces each shard to one row, and then those rows."""
    dtype = node.dtypes[0]
    if node.op in ("Mean", "EuclideanNorm") and dtype.kind in "iu":
        raise assembled(f"{node.op} of integers, which each shard would round,", "cast them to floats")
    wide = wide_dtype(dtype)
    widened = [_cast(splitter, node, ref, wide, home) for ref, home in zip(source.refs, source.layout.homes)]
    name = splitter.name_beside(node, "partial")
    inner = replace(node, name=name, dtypes=(wide,), attrs={**node.attrs, "T": wide})
    if node.op == "L2Loss":
        parts = _on_shards(splitter, inner, source, widened)
        total = splitter.add_beside(node, "AddN", parts, [wide], N=len(parts), T=wide)
    else:
        parts = _on_shards(
            splitter, replace(inner, attrs={**inner.attrs, "keep_dims": True}), source, widened
        )
        if node.op == "Mean":
            shares = np.diff(source.layout.bounds) / source.layout.shape[0]
            weights = [splitter.constant(node, np.array(share).astype(wide)) for share in shares]
            parts = [
                Ref(splitter.add_beside(node, "Mul", own, [wide], T=wide).name) for own in zip(parts, weights)
            ]
        rows = Ref(splitter.add(splitter.joined(inner, parts, 0)).name)
        op = "Sum" if node.op == "Mean" else node.op
        total = splitter.add(replace(inner, op=op, inputs=(rows, node.inputs[1])))
    result = _cast(splitter, node, Ref(total.name), dtype, node.device)
    splitter.add_result(node, result)


def _on_shards(splitter: Splitter, node: Node, source: Split, operands: Sequence[Ref]) -> list[Ref]:
    axes = [[ref] * len(operands) for ref in node.inputs[1:]]
    return [Ref(part.name) for part in splitter.on_shards(node, source.layout, [operands, *axes])]


def _cast(splitter: Splitter, node: Node, ref: Ref, dtype: DType, device: str) -> Ref:
    if splitter.dtypes[ref] == dtype:
        return ref
    attrs = {"SrcT": splitter.dtypes[ref], "DstT": dtype, "Truncate": False}
    cast = Node(
        splitter.name_beside(node, "Cast"), "Cast", (ref,), (dtype,), attrs, origin=node.origin, device=device
    )
    return Ref(splitter.add(cast).name)
