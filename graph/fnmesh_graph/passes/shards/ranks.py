"""Estimates ranks, since most graphs declare no shapes for their nodes.

A wrong estimate never changes a result: it decides only whether a value is put together or refused, or else
it is checked when the graph runs.
"""

from collections.abc import Mapping

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.constants import small_constant
from fnmesh_graph.passes.shards.products import PRODUCTS

_LIKE_FIRST_INPUT = frozenset({"BiasAdd", "ConcatV2", "LogSoftmax", "ReadVariableOp", "Softmax", "Transpose"})


def estimate_ranks(graph: Graph, given: Mapping[Ref, int]) -> dict[Ref, int]:
    """Returns the rank of each value, or 0 if nothing tells it, given the ranks of some arguments."""
    declared = {ref: len(arg.shape or ()) for ref, arg in graph.declarations().items()} | dict(given)
    ranks = dict.fromkeys(graph.dtypes(), 0) | declared
    nodes = {node.name: node for node in graph.nodes}
    for node in graph.nodes:
        if node.dtypes and not ranks[Ref(node.name)]:
            ranks[Ref(node.name)] = _estimate(node, [ranks[ref] for ref in node.inputs], nodes)
    return ranks


def _estimate(node: Node, inputs: list[int], nodes: Mapping[str, Node]) -> int:
    if node.op in ops.ELEMENTWISE:
        return max(inputs)
    if node.op in PRODUCTS:
        return max(2, *inputs)
    if node.op in _LIKE_FIRST_INPUT or node.op == "ExpandDims":
        return inputs[0] + (node.op == "ExpandDims")
    if node.op == "StridedSlice":
        added, dropped = (int(node.attrs[mask]).bit_count() for mask in ("new_axis_mask", "shrink_axis_mask"))
        return max(0, inputs[0] + added - dropped)
    if node.op in ("GatherV2", "ResourceGather") and not node.attrs["batch_dims"]:
        return max(0, inputs[0] + inputs[1] - 1)
    if node.op == "Einsum":
        output = node.attrs["equation"].partition("->")[2]
        return len(output.replace("...", "."))
    if node.op == "Reshape" and (maker := nodes.get(node.inputs[1].name)) is not None:
        shape = small_constant(node.inputs[1], nodes)
        if shape is not None:
            return shape.size
        return int(maker.attrs["N"]) if maker.op in ("ConcatV2", "Pack") else 0
    return 0
