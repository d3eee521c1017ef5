"""Keeps a slice whose position changes, as in the steps of a loop, from being compiled for each position."""

from dataclasses import replace

from fnmesh_graph.graph import Graph, Node
from fnmesh_protos import dtypes
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.engines import suits_onnx
from fnmesh_worker.execution.simplifying.patterns import Matcher
from fnmesh_worker.execution.simplifying.rewriting import rewrite


def with_dynamic_positions(graph: Graph) -> Graph:
    """Marks the slices whose position can change and decides no shape, so that XLA takes it as an input."""
    if all(map(suits_onnx, graph.nodes)):
        return graph
    matcher, folded = Matcher(graph), analysis.foldable(graph)

    def marked(node: Node) -> list[Node] | None:
        if suits_onnx(node):
            return None
        if node.bodies:
            return [replace(node, bodies=tuple(map(with_dynamic_positions, node.bodies)))]
        if not (
            analysis.is_moving_slice(node, folded)
            and _has_fixed_extent(node, matcher)
            and dtypes.is_numeric(node.attrs["T"])
        ):
            return None
        return [replace(node, attrs={**node.attrs, analysis.DYNAMIC_POSITION: True})]

    return rewrite(graph, marked)


def _has_fixed_extent(node: Node, matcher: Matcher) -> bool:
    """Returns whether a slice has the same shape wherever it lies, as `x[:, i]` does."""
    if node.op in ("Range", "Pad"):
        return False
    if node.op == "Slice":
        sizes = matcher.constant(node.inputs[2])
        return isinstance(sizes, list) and -1 not in sizes
    strides = matcher.constant(node.inputs[3])
    attrs = node.attrs
    whole = attrs["begin_mask"] & attrs["end_mask"]
    fixed = whole | attrs["shrink_axis_mask"] | attrs["new_axis_mask"] | attrs["ellipsis_mask"]
    return isinstance(strides, list) and all(fixed >> at & 1 for at in range(len(strides)))
