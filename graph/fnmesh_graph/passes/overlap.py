"""Divides an asynchronous training step into its gradient and its update.

The gradient is computed from the states that the variables had when the step began, while other steps
commit. The update takes the gradient to the states that they have when the step holds its locks.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.grouping import rewire
from fnmesh_graph.passes.replicate import prefixed
from fnmesh_protos.dtypes import RESOURCE

_UPDATE = "update:"


def divide_step(graph: Graph, state_count: int, worker: str = "") -> Graph:
    """Returns a graph that takes each state twice: as it was, and then as something to give to LATEST.

    With a `worker`, the gradient is computed there.
    """
    graph = _without_passed_states(graph)
    states = graph.args[len(graph.args) - state_count :]
    tensors = [arg.name for arg in graph.args[: len(graph.args) - state_count]]
    backward = {node.name for node in graph.nodes if ops.is_backward(node.name)}
    gradient = _with_sources(graph, backward)
    carried, activations = _carried(graph, tensors, backward, gradient)
    idle = _unused(graph)
    update = _with_sources(graph, {ref.name for ref in graph.results} | (idle - gradient), carried)
    # A node that runs in both parts has another name in the second.
    kept = {name: name for name in (*tensors, *(node.name for node in graph.nodes))}
    for name in update & gradient:
        del kept[name]
    renamed = prefixed(graph, _UPDATE, kept)
    second = [
        replace(new, after=tuple(name for name in new.after if name not in carried))
        for old, new in zip(graph.nodes, renamed.nodes)
        if old.name in update
    ]
    deferred = [replace(arg, name=f"deferred:{arg.name}") for arg in states]
    used = {ref.name for node in second for ref in node.inputs} | {ref.name for ref in renamed.results}
    latest = [
        Node(_UPDATE + arg.name, ops.LATEST, (Ref(other.name),), (RESOURCE,))
        for arg, other in zip(states, deferred)
        if _UPDATE + arg.name in used
    ]
    types = graph.dtypes()
    first = [
        # A loop that reads variables stays with them, or every step of it would cross to them.
        node if any(types[ref] == RESOURCE for ref in node.inputs) else _on(node, worker)
        for node in graph.nodes
        if node.name in gradient
    ]
    early, late = _by_need_of_locks(second, {*tensors, *activations})
    nodes = (*first, *early, Node("update", ops.BARRIER), *latest, *late)
    return Graph((*graph.args, *deferred), nodes, renamed.results)


def _without_passed_states(graph: Graph) -> Graph:
    """Takes a state that a loop only reads from before the loop, so that no update has an old one."""
    moved: dict[Ref, Ref] = {}
    nodes = []
    for node in graph.nodes:
        nodes.append(node := rewire(node, moved))
        for i, dtype in enumerate(node.dtypes if node.op == ops.WHILE else ()):
            if dtype == RESOURCE and node.bodies[0].passes_through(i):
                moved[Ref(node.name, i)] = node.inputs[i]
    return replace(graph, nodes=tuple(nodes), results=tuple(moved.get(ref, ref) for ref in graph.results))


def _with_sources(graph: Graph, wanted: Collection[str], given: Collection[str] = ()) -> set[str]:
    """Returns the nodes that the wanted ones need, themselves included, short of those that are given."""
    needed, found = set(wanted), set()
    for node in reversed(graph.nodes):
        if node.name in needed and node.name not in given:
            found.add(node.name)
            needed.update(node.sources)
    return found


def _unused(graph: Graph) -> set[str]:
    """Returns the nodes that run only for their effects, such as checks."""
    return {node.name for node in graph.nodes} - {name for node in graph.nodes for name in node.sources}


def _carried(
    graph: Graph, tensors: Collection[str], backward: Collection[str], gradient: Collection[str]
) -> tuple[set[str], set[str]]:
    """Returns the activations and gradients that the update takes over, and then the activations alone.

    The update computes anything else again from the latest states, such as a counter plus one, or what an
    optimizer makes of an earlier gradient of the same step. Otherwise it would undo another step's write.
    """
    types = graph.dtypes()
    from_batch, from_gradient, carried = set(tensors), set(backward), set()
    for node in graph.nodes:
        sources = [ref.name for ref in node.inputs if types[ref] != RESOURCE]
        if not from_batch.isdisjoint(sources) or (not node.inputs and node.op != "Const"):
            from_batch.add(node.name)
        if not from_gradient.isdisjoint(sources):
            from_gradient.add(node.name)
        is_activation = node.name in from_batch and node.name not in from_gradient
        writes = any(
            dtype == RESOURCE and not (node.op == ops.WHILE and node.bodies[0].passes_through(i))
            for i, dtype in enumerate(node.dtypes)
        )
        if node.name in gradient and (is_activation or node.name in backward) and not writes:
            carried.add(node.name)
    return carried, carried - from_gradient


def _by_need_of_locks(update: Sequence[Node], activations: set[str]) -> tuple[list[Node], list[Node]]:
    """Sets apart what follows from the activations alone, such as the loss, to run with the gradient."""
    early: list[Node] = []
    late: list[Node] = []
    for node in update:
        is_plain = node.dtypes and RESOURCE not in node.dtypes and not node.bodies
        if is_plain and activations.issuperset(node.sources):
            activations.add(node.name)
        (early if node.name in activations else late).append(node)
    return early, late


def _on(node: Node, worker: str) -> Node:
    if not worker or node.device:
        return node
    bodies = (replace(body, nodes=tuple(_on(inner, worker) for inner in body.nodes)) for body in node.bodies)
    return replace(node, device=worker, bodies=tuple(bodies))
