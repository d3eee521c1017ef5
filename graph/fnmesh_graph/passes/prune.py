"""Drops the nodes that neither a result nor an effect needs."""

from dataclasses import replace

from fnmesh_graph.graph import Graph


def prune(graph: Graph) -> Graph:
    live = {*graph.effects, *(ref.name for ref in graph.results)}
    kept = []
    for node in reversed(graph.nodes):
        if node.name in live:
            live.update(node.sources)
            kept.append(replace(node, bodies=tuple(map(prune, node.bodies))) if node.bodies else node)
    return replace(graph, nodes=tuple(reversed(kept)))
