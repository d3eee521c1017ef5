"""Multiplies by a sharded matrix on its shards, as LoRA and an output layer that shares a table do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.shards.splitter import INDEX, ShardLayout, Split, Splitter, assembled

# Each op, with the attributes that transpose its two operands.
PRODUCTS = {
    "MatMul": ("transpose_a", "transpose_b"),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")),
}


def multiply(splitter: Splitter, node: Node) -> None:
    """Adds the nodes that stand for one of `PRODUCTS`."""
    names, splits = PRODUCTS[node.op], [splitter.splits.get(ref) for ref in node.inputs]
    given = [split for split in splits if split is not None]
    if any(len(split.layout.shape) != 2 for split in given):
        raise assembled(f"{node.op} of more than two axes")
    # The shards of a transposed value are still those of its rows, so the product transposes them.
    flips = [node.attrs[name] != bool(split and split.is_transposed) for name, split in zip(names, splits)]
    if node.op != "MatMul" and node.dtypes[0].kind == "c" and any(split.is_transposed for split in given):
        raise assembled(f"{node.op} of transposed complex numbers")  # its attributes also conjugate
    inner, layout = replace(node, attrs={**node.attrs, **dict(zip(names, flips))}), given[0].layout
    left, right = splits
    sums_rows = [flips[0], not flips[1]]
    if all(sums for sums, split in zip(sums_rows, splits) if split is not None):
        columns = [_summed_parts(splitter, node, *own, layout) for own in zip(node.inputs, sums_rows)]
        terms = _on_shards(splitter, inner, layout, columns)
        splitter.add(replace(node, op="AddN", inputs=terms, attrs={"N": len(terms), "T": node.dtypes[0]}))
    elif left is None and right is not None:
        parts = _on_shards(splitter, inner, layout, [node.inputs[:1] * len(right.refs), right.refs])
        splitter.add(splitter.joined(node, parts, -1))
    elif left is not None and right is None and node.op == "MatMul":
        parts = _on_shards(splitter, inner, layout, [left.refs, node.inputs[1:] * len(left.refs)])
        splitter.splits[Ref(node.name)] = Split(layout, parts, is_computed=True)
    else:
        raise assembled(node.op)


def _summed_parts(
    splitter: Splitter, node: Node, ref: Ref, sums_rows: bool, layout: ShardLayout
) -> Sequence[Ref]:
    """Returns each shard's part of an operand, along the axis that the product sums over."""
    if ref in splitter.splits or (sums_rows and node.op == "MatMul"):
        return splitter.parts(node, ref, layout, broadcasts=False)
    sizes, axis = np.diff(layout.bounds).astype(np.int64), np.array(-2 if sums_rows else -1, INDEX)
    inputs, dtype = [ref, splitter.constant(node, sizes), splitter.constant(node, axis)], splitter.dtypes[ref]
    attrs = {"num_split": len(sizes), "T": dtype, "Tlen": sizes.dtype}
    return splitter.add_beside(node, "SplitV", inputs, [dtype] * len(sizes), **attrs).outputs


def _on_shards(
    splitter: Splitter, node: Node, layout: ShardLayout, columns: Sequence[Sequence[Ref]]
) -> tuple[Ref, ...]:
    return tuple(Ref(copy.name) for copy in splitter.on_shards(node, layout, columns))
