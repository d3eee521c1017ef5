"""Copies one replica's program onto every replica, and connects the copies where they exchange values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.data_parallel.builder import FROM_ALL, ONCE
from fnmesh_graph.passes.data_parallel.partitioner import SINGLES
from fnmesh_graph.passes.prune import prune


def spread(
    graph: Graph, devices: Sequence[str], own_args: Sequence[bool], own_results: Sequence[bool]
) -> Graph:
    """Returns the graph of all the replicas.

    `own_args` and `own_results` say which there is one of for each replica. Any other result is the first's.
    """
    replicas = range(len(devices))
    places: dict[Ref, list[Ref]] = {}  # for each value, the edge that each replica reads
    names: dict[str, list[str]] = {}
    args = []
    for arg, is_own in zip(graph.args, own_args, strict=True):
        own = [_name(arg.name, replica) if is_own else arg.name for replica in replicas]
        args += [replace(arg, name=name) for name in dict.fromkeys(own)]
        places[Ref(arg.name)] = list(map(Ref, own))
    nodes = []
    for node in graph.nodes:
        is_shared = ONCE in node.attrs or node.op == ops.BARRIER or _spans_replicas(node)
        names[node.name] = [node.name if is_shared else _name(node.name, replica) for replica in replicas]
        if is_shared and SINGLES in node.attrs:
            after = tuple(dict.fromkeys(own for name in node.after for own in names[name]))
            nodes.append(replace(_fused(node, devices, places), after=after))
            continue
        for replica in replicas[: 1 if is_shared else None]:
            copy = replace(
                node if is_shared else _on(node, devices[replica]),
                name=names[node.name][replica],
                inputs=tuple(_inputs(node, replica, places)),
                after=tuple(names[name][replica] for name in node.after),
                beside=(),
            )
            nodes.append(copy)
        places.update((ref, [Ref(name, ref.output) for name in names[node.name]]) for ref in node.outputs)
    results = [
        own
        for ref, is_own in zip(graph.results, own_results, strict=True)
        for own in places[ref][: None if is_own else 1]
    ]
    # The first replica's checks are enough, as the others check the same values.
    effects = [names[name][0] for name in graph.effects] + [
        node.name for node in nodes if node.op == ops.BARRIER
    ]
    return prune(Graph(tuple(args), tuple(nodes), tuple(results), tuple(effects)))


def _name(name: str, replica: int) -> str:
    return f"replica:{replica}/{name}"


def _inputs(node: Node, replica: int, places: dict[Ref, list[Ref]]) -> Iterator[Ref]:
    for position, ref in enumerate(node.inputs):
        if position or FROM_ALL not in node.attrs:
            yield places[ref][replica]
        else:
            yield from places[ref._replace(output=replica) if node.attrs[FROM_ALL] else ref]


def _on(node: Node, device: str) -> Node:
    bodies = (replace(body, nodes=tuple(_on(inner, device) for inner in body.nodes)) for body in node.bodies)
    return replace(node, device=device, bodies=tuple(bodies), beside=())


def _spans_replicas(node: Node) -> bool:
    """Returns whether the replicas must run a loop or a branch together."""
    inner = (child for body in node.bodies for child in body.walk())
    has_singles = any(map(any, node.attrs.get(SINGLES, ())))
    return has_singles or any(ONCE in child.attrs or FROM_ALL in child.attrs for child in inner)


def _fused(node: Node, devices: Sequence[str], places: dict[Ref, list[Ref]]) -> Node:
    """Returns one loop or branch for all the replicas, which follows the first replica's condition."""
    single_args, single_results = node.attrs[SINGLES]
    own_args = [not is_single for is_single in single_args] + [True] * (
        len(node.bodies[0].args) - len(single_args)
    )
    own_results = [not is_single for is_single in single_results] + [True] * (
        len(node.dtypes) - len(single_results)
    )
    if node.op == ops.WHILE:
        own_args[0] = own_results[0] = False
    own_inputs = [False] * (node.op == ops.CASE) + own_args
    inputs = [
        own for ref, is_own in zip(node.inputs, own_inputs) for own in places[ref][: None if is_own else 1]
    ]
    origins: list[int] = []  # for each output, which it was
    for index, is_own in enumerate(own_results):
        places[Ref(node.name, index)] = [
            Ref(node.name, len(origins) + i * is_own) for i in range(len(devices))
        ]
        origins += [index] * (len(devices) if is_own else 1)
    return replace(
        node,
        inputs=tuple(inputs),
        dtypes=tuple(node.dtypes[i] for i in origins),
        shapes=tuple(node.shapes[i] for i in origins if i < len(node.shapes)),
        bodies=tuple(spread(body, devices, own_args, own_results) for body in node.bodies),
        device="",
    )
