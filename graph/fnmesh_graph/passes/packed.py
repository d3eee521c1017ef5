"""Gives each node that uses a packed variable the component on the device that the node asks for.

A node that several components suit reads the first of them. If it only writes, it writes them all.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fnmesh_graph import devices, ops
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.passes.replicate import check_positions
from fnmesh_protos.dtypes import RESOURCE
from fnmesh_protos.errors import Error, invalid, unimplemented


class _Packed(NamedTuple):
    """A packed argument of the function. Every body that needs its components has them under these names."""

    name: str
    homes: tuple[str, ...]

    @property
    def components(self) -> tuple[Ref, ...]:
        return tuple(Ref(f"component:{index}/{self.name}") for index in range(len(self.homes)))


def unpack_args(graph: Graph, homes: Mapping[int, Sequence[str]]) -> Graph:
    """Replaces each resource argument at a position in `homes` by one for each of the devices there."""
    check_positions(graph, homes)
    args: list[Arg] = []
    handles, stand_ins = {}, []
    for position, arg in enumerate(graph.args):
        if position not in homes:
            args.append(arg)
            continue
        if arg.dtype != RESOURCE:
            raise invalid(f"argument {position} ({arg.name}) must be a tensor, not a packed variable")
        packed = handles[Ref(arg.name)] = _Packed(arg.name, tuple(homes[position]))
        args += [replace(arg, name=ref.name) for ref in packed.components]
        # The handle still flows where it did, as its first component, but nothing reads it.
        stand_ins.append(Node(arg.name, "Identity", packed.components[:1], (RESOURCE,), {"T": RESOURCE}))
    graph = _unpack(graph, handles)
    return replace(graph, args=tuple(args), nodes=(*stand_ins, *graph.nodes))


def _unpack(graph: Graph, handles: dict[Ref, _Packed]) -> Graph:
    """Adds to `handles` every other edge that carries one of them."""
    nodes, effects = [], list(graph.effects)
    for node in graph.nodes:
        try:
            if not any(ref in handles for ref in node.inputs):
                nodes.append(node)
            elif node.bodies:
                nodes.append(_unpack_bodies(node, handles))
            elif node.op == ops.RECURSE:
                raise unimplemented("a recursive function cannot take a packed variable; pass a component")
            elif RESOURCE in node.dtypes:
                handles.update(
                    (new, handles[ref]) for ref, new in zip(node.inputs, node.outputs) if ref in handles
                )
                nodes.append(node)
            else:
                first, *others = _on_components(node, handles)
                nodes += [first, *others]
                effects += [other.name for other in others]
        except Error as error:
            raise node.origin.blame(error) from None
    return replace(graph, nodes=tuple(nodes), effects=tuple(effects))


def _unpack_bodies(node: Node, handles: dict[Ref, _Packed]) -> Node:
    operands = node.inputs[1:] if node.op == ops.CASE else node.inputs
    used = dict.fromkeys(handles[ref] for ref in operands if ref in handles)
    extra = tuple(ref for packed in used for ref in packed.components)
    carried = extra if node.op == ops.WHILE else ()
    bodies, returned = [], []
    for body in node.bodies:
        inner = {Ref(arg.name): handles[ref] for arg, ref in zip(body.args, operands) if ref in handles}
        body = _unpack(body, inner)
        returned.append({i: inner[ref] for i, ref in enumerate(body.results) if ref in inner})
        args = (*body.args, *(Arg(ref.name, RESOURCE) for ref in extra))
        bodies.append(replace(body, args=args, results=body.results + carried))
    if any(other != returned[0] for other in returned):
        raise unimplemented("which resource a handle stands for cannot depend on a branch")
    handles.update((node.outputs[i], packed) for i, packed in returned[0].items())
    dtypes = node.dtypes + (RESOURCE,) * len(carried)
    return replace(node, inputs=node.inputs + extra, dtypes=dtypes, bodies=tuple(bodies))


def _on_components(node: Node, handles: Mapping[Ref, _Packed]) -> Iterator[Node]:
    choices = {ref: _suitable(node.device, handles[ref]) for ref in node.inputs if ref in handles}
    if node.dtypes:
        choices = {ref: suitable[:1] for ref, suitable in choices.items()}
    if len(set(map(len, choices.values()))) > 1:
        raise invalid("the node writes packed variables of different devices; give it a device")
    for index, chosen in enumerate(zip(*choices.values())):
        moved = dict(zip(choices, chosen))
        name = f"component:{index}/{node.name}" if index else node.name
        yield replace(node, name=name, inputs=tuple(moved.get(ref, ref) for ref in node.inputs))


def _suitable(request: str, packed: _Packed) -> list[Ref]:
    try:
        allowed = devices.matching(request, packed.homes)
    except Error:
        raise invalid(
            f"the node asks for {request!r}, where the packed variable {packed.name!r} has no component; "
            f"place it on one of {', '.join(packed.homes)}"
        ) from None
    return [ref for ref, home in zip(packed.components, packed.homes) if home in allowed]
