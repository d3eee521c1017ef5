"""Turns a function into one that runs it once on each component of a parallel device."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fnmesh_graph import devices, limits, ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos.dtypes import RESOURCE
from fnmesh_protos.errors import exhausted, invalid

# The attribute in which each copy of a collective says whose it is. One device may be two components.
COMPONENT = "component"


def replicate(graph: Graph, components: Sequence[str], packed: Collection[int]) -> Graph:
    """Copies a graph onto each component of a parallel device.

    Each argument at a `packed` position becomes one for each component, and so does every result.

    The components share the other arguments. Their nodes alternate, so they take turns on a shared variable.
    """
    check_positions(graph, packed)
    if not components:
        raise invalid("a parallel device needs at least one component")
    size = sum(1 for _ in graph.walk()) + len(graph.args) + len(graph.results)
    if size * len(components) > limits.MAX_NODES:
        raise exhausted(
            f"on {len(components)} components, the function passes the limit of {limits.MAX_NODES} nodes"
        )
    shared = {arg.name: arg.name for i, arg in enumerate(graph.args) if i not in packed}
    graph = _with_own_results(graph, every=True)
    copies = [_copy(graph, index, device, shared) for index, device in enumerate(components)]
    args = [copy.args[i] for i in range(len(graph.args)) for copy in (copies if i in packed else copies[:1])]
    return Graph(
        tuple(args),
        tuple(node for same in zip(*(copy.nodes for copy in copies)) for node in same),
        tuple(ref for same in zip(*(copy.results for copy in copies)) for ref in same),
        tuple(name for copy in copies for name in copy.effects),
    )


def check_positions(graph: Graph, packed: Collection[int]) -> None:
    for position in packed:
        if not 0 <= position < len(graph.args):
            wanted = ", ".join(arg.name for arg in graph.args)
            raise invalid(
                f"the function takes {len(graph.args)} arguments ({wanted}), "
                f"but the call packs argument {position}"
            )


def prefixed(graph: Graph, prefix: str, kept: Mapping[str, str]) -> Graph:
    """Returns the graph with a prefix on every name for which `kept` has no other.

    Bodies are as they were.
    """

    def name(old: str) -> str:
        return kept.get(old, prefix + old)

    def refs(old: Sequence[Ref]) -> tuple[Ref, ...]:
        return tuple(Ref(name(ref.name), ref.output) for ref in old)

    nodes = (
        replace(
            node,
            name=name(node.name),
            inputs=refs(node.inputs),
            after=tuple(map(name, node.after)),
            beside=tuple(map(name, node.beside)),
        )
        for node in graph.nodes
    )
    args = (replace(arg, name=name(arg.name)) for arg in graph.args)
    return Graph(tuple(args), tuple(nodes), refs(graph.results), tuple(map(name, graph.effects)))


def _copy(graph: Graph, index: int, device: str, kept: Mapping[str, str]) -> Graph:
    def assign(node: Node) -> Node:
        bodies = (body if node.op == ops.WHILE else _with_own_results(body) for body in node.bodies)
        return replace(
            node,
            device=devices.merge(device, node.device),
            attrs={**node.attrs, COMPONENT: index} if node.op in ops.COLLECTIVES else node.attrs,
            bodies=tuple(_copy(body, index, device, {}) for body in bodies),
        )

    return prefixed(replace(graph, nodes=tuple(map(assign, graph.nodes))), f"component:{index}/", kept)


def _with_own_results(graph: Graph, every: bool = False) -> Graph:
    """Passes results through nodes that can be placed: those that are bare arguments, or `every` one."""
    types, args = graph.dtypes(), {arg.name for arg in graph.args}
    nodes, results = list(graph.nodes), list(graph.results)
    for position, ref in enumerate(graph.results):
        if types[ref] != RESOURCE and (every or ref.name in args):
            nodes.append(Node(f"output:{position}", "Identity", (ref,), (types[ref],), {"T": types[ref]}))
            results[position] = nodes[-1].outputs[0]
    return replace(graph, nodes=tuple(nodes), results=tuple(results))
