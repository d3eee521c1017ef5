"""A graph optimizer: it removes each pair of negations in a row, and reports how many at the end."""

from collections import Counter
from dataclasses import replace

from fnmesh_graph import plugins
from fnmesh_graph.passes.grouping import rewire
from fnmesh_graph.passes.prune import prune


def report(counts):
    print(f"fold_negations removed {counts['pairs']} pairs")


@plugins.optimizer(create=Counter, destroy=report)
def fold_negations(graph, counts):
    negated, moved, nodes = {}, {}, []
    for node in graph.nodes:
        node = rewire(node, moved)
        node = replace(node, bodies=tuple(fold_negations(body, counts) for body in node.bodies))
        if node.op == "Neg" and node.inputs[0] in negated:
            moved[node.outputs[0]] = negated[node.inputs[0]]
            counts["pairs"] += 1
        elif node.op == "Neg":
            negated[node.outputs[0]] = node.inputs[0]
        nodes.append(node)
    results = tuple(moved.get(ref, ref) for ref in graph.results)
    return prune(replace(graph, nodes=tuple(nodes), results=results))
