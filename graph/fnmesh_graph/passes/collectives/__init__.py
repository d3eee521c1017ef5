"""Replaces collective ops with ordinary placed nodes, whose edges the cutter turns into transfers.

All the members of a collective are in one graph, so a missing member or a circular wait is found here,
before anything runs. The graph's resources must be resolved, so that only edges order its nodes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fnmesh_graph import ops, ordering
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.collectives.algorithms import expand
from fnmesh_graph.passes.collectives.fusing import fuse
from fnmesh_graph.passes.collectives.matching import match, membership
from fnmesh_graph.passes.grouping import rewire
from fnmesh_protos.errors import Error, invalid


def lower_collectives(graph: Graph) -> Graph:
    if not any(node.op in ops.COLLECTIVES for node in graph.walk()):
        return graph
    return _lower(match(graph))


def _lower(graph: Graph) -> Graph:
    types = graph.dtypes()
    replacements: dict[str, list[Node]] = {}
    moved: dict[Ref, Ref] = {}
    renamed: dict[str, str] = {}
    for meeting in _meetings(graph):
        first = meeting[0]
        replacements.update((node.name, []) for node in meeting)
        try:
            if not any(node.bodies for node in meeting):
                replacements[first.name] = _expand(meeting)
                continue
            made = [first]
            if len(meeting) > 1:
                made, outputs = fuse(meeting, types[first.inputs[0]] if first.inputs else None)
                moved.update(outputs)
                renamed.update((node.name, first.name) for node in meeting)
            replacements[first.name] = [
                *made[:-1],
                replace(made[-1], bodies=tuple(map(_lower, made[-1].bodies))),
            ]
        except Error as error:
            raise first.origin.blame(error) from None
    nodes = [
        replace(rewire(new, moved), after=tuple(renamed.get(name, name) for name in new.after))
        for node in graph.nodes
        for new in replacements.get(node.name, [node])
    ]
    return Graph(graph.args, _sorted(nodes), tuple(moved.get(ref, ref) for ref in graph.results))


def _expand(members: Sequence[Node]) -> list[Node]:
    if len(members) != membership(members[0]).size:
        raise invalid("the members of a collective are in different branches; put them all in the same one")
    return expand(sorted(members, key=lambda node: membership(node).rank))


def _instances(node: Node) -> Iterator[int]:
    for inner in (node, *(child for body in node.bodies for child in body.walk())):
        if inner.op in ops.COLLECTIVES:
            yield membership(inner).instance


def _meetings(graph: Graph) -> Iterator[list[Node]]:
    """Yields the sets of nodes that collectives tie together: members, or the loops and branches
    around them.
    """
    held = [set(_instances(node)) for node in graph.nodes]
    holders: dict[int, list[int]] = defaultdict(list)
    for position, instances in enumerate(held):
        for instance in instances:
            holders[instance].append(position)
    while holders:
        frontier, tied = holders.pop(next(iter(holders))), set()
        while frontier:
            tied.add(position := frontier.pop())
            frontier += [other for instance in held[position] for other in holders.pop(instance, ())]
        yield [graph.nodes[position] for position in sorted(tied)]


def _sorted(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Sorts the nodes so that each comes after its inputs, and otherwise in the order given."""
    positions = {node.name: position for position, node in enumerate(nodes)}
    sources = [[positions[name] for name in node.sources if name in positions] for node in nodes]
    try:
        return tuple(nodes[position] for position in ordering.topological(sources))
    except ordering.Cycle as cycle:
        error = invalid(
            "the members of a collective would wait for each other in a circle; run the collectives in "
            "one order on every member, and write no shared variable in a loop or branch that holds one"
        )
        raise nodes[min(cycle.positions)].origin.blame(error) from None
