"""Drops the nodes that neither a result nor an effect needs."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref


def prune(graph: Graph) -> Graph:
    live, used = {*graph.effects, *(ref.name for ref in graph.results)}, set(graph.results)
    kept = []
    for node in reversed(graph.nodes):
        if node.name in live:
            live.update(node.sources)
            used.update(node.inputs)
            bodies = [_without_unread_lists(node, used)] if node.op == ops.WHILE else node.bodies
            kept.append(replace(node, bodies=tuple(map(prune, bodies))) if bodies else node)
    return replace(graph, nodes=tuple(reversed(kept)))


def _without_unread_lists(loop: Node, used: Container[Ref]) -> Graph:
    """Returns a loop's body, which no longer appends to the lists that nothing reads.

    In graph mode, as in an Estimator, TensorFlow keeps every intermediate value of a loop for its gradient.
    """
    (body,) = loop.bodies
    nodes = {node.name: node for node in body.nodes}
    uses = Counter([*body.results, *(ref for node in body.nodes for ref in node.inputs)])

    def is_only_appended_to(given: Ref, result: Ref) -> bool:
        while uses[result] == 1 and result.name in nodes:
            node = nodes[result.name]
            if node.after or node.op not in ("TensorListPushBack", "Identity"):
                return False
            result = node.inputs[0]
        return result == given and uses[given] == 1

    results = [
        Ref(arg.name) if output not in used and is_only_appended_to(Ref(arg.name), result) else result
        for arg, result, output in zip(body.args, body.results, loop.outputs)
    ]
    return replace(body, results=tuple(results))
