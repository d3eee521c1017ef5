"""Decides which collective nodes are the members of one instance: by their keys, and then by their order.

Keys that are not constants are matched by order alone, and compared when the function runs.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fnmesh_graph import devices, ops, signatures
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.replicate import COMPONENT
from fnmesh_protos import tensors
from fnmesh_protos.errors import Error, invalid

_MEMBERSHIP = "membership"
_KEYS = ("group_size", "group_key", "instance_key")


class Membership(NamedTuple):
    instance: int
    rank: int
    size: int
    unchecked: tuple[str, ...]  # those of its keys that are known only when it runs


class _Site(NamedTuple):
    node: Node
    path: tuple[Hashable, ...]  # where it is, through the bodies around it
    keys: Mapping[str, int | None]


def membership(node: Node) -> Membership:
    found: Membership = node.attrs[_MEMBERSHIP]
    return found


def named_input(node: Node, name: str) -> Ref:
    return node.inputs[signatures.arg_ranges(signatures.signature(node.op).input_arg, node.attrs)[name][0]]


def match(graph: Graph) -> Graph:
    """Notes its `membership` on every collective node, or says why an instance could never finish."""
    instances: dict[Hashable, list[_Site]] = defaultdict(list)
    seen: Counter[Hashable] = Counter()
    for site in _sites(graph, {}, ()):
        node = site.node
        key: Hashable
        member: Hashable
        if node.op not in ops.KEYLESS_COLLECTIVES:
            key, member = (site.keys["group_key"], site.keys["instance_key"]), _member(node)
        elif COMPONENT in node.attrs:
            key, member = node.origin, node.attrs[COMPONENT]
        else:
            key, member = site.path, None  # outside a parallel device, it is alone
        seen[key, member] += 1
        instances[key, seen[key, member]].append(site)
    found = {}
    for number, sites in enumerate(instances.values()):
        sites.sort(key=lambda site: _member(site.node))
        try:
            _check(sites)
        except Error as error:
            raise sites[0].node.origin.blame(error) from None
        unchecked = tuple(name for name in _KEYS if any(site.keys.get(name, 0) is None for site in sites))
        for rank, site in enumerate(sites):
            found[site.path] = Membership(number, rank, len(sites), unchecked)
    return _noted(graph, found, ())


def _member(node: Node) -> tuple[int, str, int, int, str, int]:
    """Members are ranked by component, and then by device as in TensorFlow."""
    job, replica, task, kind, number = devices.parse(node.device)
    return node.attrs.get(COMPONENT, 0), job or "worker", replica or 0, task or 0, kind or "CPU", number or 0


def _sites(graph: Graph, given: Mapping[Ref, Node], path: tuple[Hashable, ...]) -> Iterator[_Site]:
    """Yields the collectives of a graph.

    `given` holds the Const node for each argument that is always one.
    """
    constants = dict(given)
    for node in graph.nodes:
        if node.op == "Const":
            constants[node.outputs[0]] = node
        elif node.op == "Identity" and node.inputs[0] in constants:
            constants[node.outputs[0]] = constants[node.inputs[0]]
        elif node.op in ops.COLLECTIVES:
            names = () if node.op in ops.KEYLESS_COLLECTIVES else _KEYS
            yield _Site(node, (*path, node.name), {name: _key(node, name, constants) for name in names})
        operands = node.inputs[1:] if node.op == ops.CASE else node.inputs
        for index, body in enumerate(node.bodies):
            inner = {
                Ref(arg.name): constants[ref]
                for i, (arg, ref) in enumerate(zip(body.args, operands))
                if ref in constants and (node.op != ops.WHILE or body.passes_through(i))
            }
            yield from _sites(body, inner, (*path, node.name, index))


def _key(node: Node, name: str, constants: Mapping[Ref, Node]) -> int | None:
    if name in node.attrs:
        return int(node.attrs[name])
    if (constant := constants.get(named_input(node, name))) is None:
        return None
    if tensors.declared(constant.attrs["value"])[1]:
        raise node.origin.blame(invalid(f"the {name} of a collective must be a scalar"))
    return int(tensors.from_proto(constant.attrs["value"]))


def _check(sites: Sequence[_Site]) -> None:
    first, nodes = sites[0], [site.node for site in sites]
    known = " and ".join(
        f"{name} {first.keys[name]}" for name in _KEYS[1:] if first.keys.get(name) is not None
    )
    title = f"the collective with {known}" if known else "the collective"
    for site in sites:
        if site.keys.get("group_size") not in (None, len(sites)):
            places = ", ".join(node.device or "no device" for node in nodes[:8])
            raise invalid(
                f"{title} has group_size {site.keys['group_size']}, but this call has {len(sites)} of its "
                f"members ({places}); put each member on a device of its own in one function, or run the "
                "function on a parallel device of that size"
            )
    if len(kinds := sorted(set(map(_kind, nodes)))) > 1:
        raise invalid(
            f"the members of {title} differ: {' and '.join(kinds)}; give each collective its own keys"
        )
    senders = sum(node.op in ops.BROADCAST_SENDS for node in nodes)
    if first.node.op in ops.BROADCAST_SENDS | ops.BROADCAST_RECEIVES and senders != 1:
        raise invalid(
            f"{title} is a broadcast with {senders} senders, and needs one; where every member runs the same "
            f"function, use {ops.BROADCAST} (fnmesh.broadcast)"
        )
    if first.node.op == ops.BROADCAST and first.node.attrs["root"] >= len(sites):
        raise invalid(
            f"the root of the broadcast is {first.node.attrs['root']}, and must be below {len(sites)}"
        )
    if first.node.op == ops.ALL_REDUCE and first.node.dtypes[0].kind in "bO":
        raise invalid("an all-reduce needs numbers; cast the tensor")


def _kind(node: Node) -> str:
    if node.op in ops.REDUCTIONS:
        return f"a reduction ({node.attrs['merge_op']}, {node.attrs['final_op']}) of {node.dtypes[0]}"
    return f"a {'gather' if node.op in ops.GATHERS else 'broadcast'} of {node.dtypes[0]}"


def _noted(
    graph: Graph, found: Mapping[tuple[Hashable, ...], Membership], path: tuple[Hashable, ...]
) -> Graph:
    def note(node: Node) -> Node:
        if node.op in ops.COLLECTIVES:
            return replace(node, attrs={**node.attrs, _MEMBERSHIP: found[(*path, node.name)]})
        bodies = tuple(_noted(body, found, (*path, node.name, i)) for i, body in enumerate(node.bodies))
        return replace(node, bodies=bodies) if bodies else node

    return replace(graph, nodes=tuple(map(note, graph.nodes)))
