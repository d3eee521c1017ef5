"""Reduces a sharded value on its shards, so that only small results come together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.constants import small_constant
from fnmesh_graph.passes.shards.splitter import Split, Splitter, assembled
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType

REDUCTIONS = frozenset({"All", "Any", "EuclideanNorm", "L2Loss", "Max", "Mean", "Min", "Prod", "Sum"})

_HALVES = (np.dtype(np.float16), dtypes.BFLOAT16)


def reduce(splitter: Splitter, node: Node, source: Split) -> None:
    """Adds the nodes that stand for one of `REDUCTIONS`."""
    rank = len(source.layout.shape)
    given = np.arange(rank) if node.op == "L2Loss" else small_constant(node.inputs[1], splitter.nodes)
    if given is None:
        raise assembled(f"{node.op} over axes that are not constant")
    axes = sorted(set(given.ravel() % rank))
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
    splitter.splits[Ref(node.name)] = Split(source.layout._replace(shape=tuple(sizes)), tuple(parts), True)


def _across_shards(splitter: Splitter, node: Node, source: Split) -> None:
    """Reduces each shard to one row, and then those rows."""
    dtype = node.dtypes[0]
    if node.op in ("Mean", "EuclideanNorm") and dtype.kind in "iu":
        raise assembled(f"{node.op} of integers")  # each shard would round its own result
    # TensorFlow rounds a half only once, at the end.
    wide = np.dtype(np.float32) if dtype in _HALVES else dtype
    widened = [_cast(splitter, node, ref, wide, home) for ref, home in zip(source.refs, source.layout.homes)]
    inner = replace(node, name=f"{node.name}/partial", dtypes=(wide,), attrs={**node.attrs, "T": wide})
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
    splitter.add(replace(node, op="Identity", inputs=(result,), attrs={"T": dtype}))


def _on_shards(splitter: Splitter, node: Node, source: Split, operands: Sequence[Ref]) -> list[Ref]:
    axes = [[ref] * len(operands) for ref in node.inputs[1:]]
    return [Ref(part.name) for part in splitter.on_shards(node, source.layout, [operands, *axes])]


def _cast(splitter: Splitter, node: Node, ref: Ref, dtype: DType, device: str) -> Ref:
    if splitter.dtypes[ref] == dtype:
        return ref
    attrs = {"SrcT": splitter.dtypes[ref], "DstT": dtype, "Truncate": False}
    cast = Node(f"{node.name}/Cast", "Cast", (ref,), (dtype,), attrs, origin=node.origin, device=device)
    return Ref(splitter.add(cast).name)
