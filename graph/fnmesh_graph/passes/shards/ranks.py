"""Estimates ranks, since most graphs declare no shapes for their nodes.

A wrong estimate never changes a result: it decides only whether a value is put together or refused, or else
it is checked when the graph runs.
"""

from collections.abc import Mapping

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.constants import small_constant
from fnmesh_graph.passes.shards.products import PRODUCTS
from fnmesh_graph.passes.shards.reductions import REDUCTIONS

_LIKE_FIRST_INPUT = frozenset({"BiasAdd", "ConcatV2", "LogSoftmax", "ReadVariableOp", "Softmax", "Transpose"})
# The ops that are told the size of each axis, with the position of that input.
_SIZE_INPUTS = {"BroadcastTo": 1, "Fill": 0, "Reshape": 1, "Slice": 2, "StridedSliceGrad": 0, "Tile": 1}
_DROP_AXES = (REDUCTIONS - {"L2Loss"}) | {"ArgMax", "ArgMin"}


def estimate_ranks(graph: Graph, given: Mapping[Ref, int]) -> dict[Ref, int]:
    """Returns the rank of each value, or 0 if nothing tells it, given the ranks of some arguments."""
    declared = {ref: len(arg.shape or ()) for ref, arg in graph.declarations().items()} | dict(given)
    ranks = dict.fromkeys(graph.dtypes(), 0) | declared
    nodes = {node.name: node for node in graph.nodes}
    for node in graph.nodes:
        if node.dtypes and not ranks[Ref(node.name)]:
            ranks[Ref(node.name)] = _estimate(node, ranks, nodes)
    return ranks


def _estimate(node: Node, ranks: Mapping[Ref, int], nodes: Mapping[str, Node]) -> int:
    inputs = [ranks[ref] for ref in node.inputs]
    if node.op == "EnsureShape" and node.attrs["shape"] is not None:
        return len(node.attrs["shape"])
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
    if node.op in _DROP_AXES and node.attrs.get("keep_dims"):
        return inputs[0]
    if node.op in _DROP_AXES and (axes := small_constant(node.inputs[1], nodes)) is not None:
        return max(0, inputs[0] - axes.size)
    if node.op == "Einsum":
        output = node.attrs["equation"].partition("->")[2]
        return len(output.replace("...", "."))
    if node.op in _SIZE_INPUTS:
        length = _length(node.inputs[_SIZE_INPUTS[node.op]], ranks, nodes)
        return max(length, inputs[0]) if node.op in ("BroadcastTo", "Slice", "Tile") else length
    return 0


def _length(sizes: Ref, ranks: Mapping[Ref, int], nodes: Mapping[str, Node]) -> int:
    """Estimates how many elements a vector of sizes has."""
    if (maker := nodes.get(sizes.name)) is None:
        return 0
    if (known := small_constant(sizes, nodes)) is not None:
        return known.size
    if maker.op in ("Shape", "ShapeN"):
        return ranks[maker.inputs[sizes.output]]
    return int(maker.attrs["N"]) if maker.op in ("ConcatV2", "Pack") else 0
