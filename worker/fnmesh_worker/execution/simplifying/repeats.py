"""Common subexpression elimination, for the stages that NumPy's own ops cut into several pieces.

Each compiler finds the repeats within its piece, but cannot see those of other pieces. TensorFlow's ragged
and string functions repeat much of their work, since they count on its optimizer to remove it.
"""

from collections.abc import Hashable
from dataclasses import replace

from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.grouping import rewire
from fnmesh_protos import dtypes
from fnmesh_worker.execution import analysis
from fnmesh_worker.kernels.registry import SEQUENCE


def without_repeats(graph: Graph) -> Graph:
    """Keeps only the first of the nodes that compute the same integers, booleans or strings.

    Floats are left alone, since a model may compute them twice in order to save memory. So is a graph that
    has no NumPy-only op on varying shapes.
    """
    if not any(node.varying and analysis.needs_numpy(node) for node in graph.nodes):
        return graph
    alike: dict[Hashable, list[Node]] = {}
    firsts: dict[str, str] = {}  # for each node that was dropped, the one that stands for it
    moved: dict[Ref, Ref] = {}
    nodes = []
    for node in graph.nodes:
        node = rewire(node, moved)
        if not firsts.keys().isdisjoint(node.after):
            node = replace(node, after=tuple(firsts.get(name, name) for name in node.after))
        if _may_merge(node):
            others = alike.setdefault(_key(node), [])
            if first := next((other for other in others if other.attrs == node.attrs), None):
                firsts[node.name] = first.name
                moved.update(zip(node.outputs, first.outputs))
                continue
            others.append(node)
        nodes.append(node)
    effects = tuple(firsts.get(name, name) for name in graph.effects)
    return Graph(graph.args, tuple(nodes), tuple(moved.get(ref, ref) for ref in graph.results), effects)


def _may_merge(node: Node) -> bool:
    is_exact = all(dtype == dtypes.STRING or dtype.kind in "iub" for dtype in node.dtypes)
    return bool(node.dtypes) and is_exact and analysis.is_pure(node) and SEQUENCE not in node.attrs


def _key(node: Node) -> Hashable:
    """Returns all that decides a node's results and its engine, but for its other attributes."""
    value = hash(node.attrs["value"].SerializeToString()) if node.op == "Const" else None
    return node.op, node.inputs, node.after, node.dtypes, node.varying, node.must_compile, value
