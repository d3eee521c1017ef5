"""Multiplies by a sharded matrix on its shards, as LoRA and an output layer that shares a table do."""

from collections.abc import Sequence
from dataclasses import replace

from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.shards.splits import ShardLayout, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter

# Each op, with the attributes that transpose its two operands.
PRODUCTS = {
    "MatMul": ("transpose_a", "transpose_b"),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")),
}


def multiply(splitter: Splitter, node: Node) -> None:
    """Adds the nodes that stand for one of `PRODUCTS`."""
    names, splits = PRODUCTS[node.op], [splitter.splits.get(ref) for ref in node.inputs]
    given = [split for split in splits if split is not None]
    if any(split.rank != 2 for split in given):
        raise assembled(f"{node.op} of a sharded value with more than two axes", "use tf.einsum")
    # The shards of a transposed value are still those of its rows, so the product transposes them.
    flips = [node.attrs[name] != bool(split and split.order) for name, split in zip(names, splits)]
    if node.op != "MatMul" and node.dtypes[0].kind == "c" and any(split.order for split in given):
        # Its attributes also conjugate.
        raise assembled(f"{node.op} of transposed complex numbers", "use tf.einsum")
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
    elif left is not None and right is None:
        parts = _on_shards(splitter, inner, layout, [left.refs, node.inputs[1:] * len(left.refs)])
        if node.op == "MatMul":
            splitter.keep(node, Split(layout, parts, is_computed=True, may_join=True))
        else:
            splitter.add(splitter.joined(node, parts, -2))
    else:
        raise assembled(f"{node.op} that pairs the rows of one shard with those of the others")


def _summed_parts(
    splitter: Splitter, node: Node, ref: Ref, sums_rows: bool, layout: ShardLayout
) -> Sequence[Ref]:
    """Returns each shard's part of an operand, along the axis that the product sums over."""
    if ref in splitter.splits or (sums_rows and node.op == "MatMul"):
        return splitter.parts(node, ref, layout, broadcasts=False)
    return splitter.divide(node, ref, layout, -2 if sums_rows else -1)


def _on_shards(
    splitter: Splitter, node: Node, layout: ShardLayout, columns: Sequence[Sequence[Ref]]
) -> tuple[Ref, ...]:
    return tuple(Ref(copy.name) for copy in splitter.on_shards(node, layout, columns))
