"""Replaces some nodes of a graph with others."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from fnmesh_graph.graph import Graph, Node
from fnmesh_worker.execution import analysis


def rewrite(graph: Graph, replacement: Callable[[Node], list[Node] | None]) -> Graph:
    """Replaces each node for which there are others, and drops the nodes that only it needed.

    The last node of a replacement keeps the name of the original.
    """
    nodes, is_changed = list[Node](), False
    for node in graph.nodes:
        others = replacement(node)
        nodes += others or [node]
        is_changed |= others is not None
    return _without_orphans(replace(graph, nodes=tuple(nodes)), graph) if is_changed else graph


def _uses(graph: Graph) -> Counter[str]:
    sources = (name for node in graph.nodes for name in node.sources)
    return Counter([*sources, *(ref.name for ref in graph.results), *graph.effects])


def _without_orphans(graph: Graph, original: Graph) -> Graph:
    """Drops the pure nodes that have lost their last use. One that never had any must still run."""
    uses, earlier, kept = _uses(graph), _uses(original), []
    for node in reversed(graph.nodes):
        has_no_effect = analysis.is_pure(node) or node.op == "ResourceGather"
        if earlier[node.name] and not uses[node.name] and has_no_effect:
            uses.subtract(node.sources)
        else:
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))
