"""Chooses a device for every node.

In order of precedence, a node runs: where the resource that it uses lives; where it asks to; beside a
node that it names; with the largest variable among its inputs; with the variable whose update it
computes; with its data; with its first consumer; on the default device. The aim is that activations
travel and weights do not, although Keras leaves its whole backward pass unplaced.
"""

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fnmesh_graph import devices, ops, shard_ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos.dtypes import RESOURCE
from fnmesh_protos.errors import Error, invalid, unimplemented

# A variable of this size or less, such as a learning rate, is cheaper to move than anything it meets.
_SCALAR_BYTES = 16
_GATHERS = frozenset({"Gather", "GatherV2", "GatherNd"})
_ROW_READERS = frozenset({"ResourceGather", "ResourceGatherNd", "LookupTableFindV2"})
_SHRINKERS = frozenset({"Sum", "Mean", "Max", "Min", "Prod", "L2Loss"})
# They take a shard's part of a value, so they run where the whole of it is.
_ROUTERS = frozenset({shard_ops.OWN_IDS, shard_ops.OWN_ROWS, shard_ops.ROWS_OF})


class Home(NamedTuple):
    """The device and the size of a resource.

    With no device, it is made wherever the node that writes it runs.
    """

    device: str
    nbytes: int = 0


class _Kind(enum.IntEnum):
    CONSTANT = 0
    SCALAR = 1
    DATA = 2
    WEIGHT = 3


class _Value(NamedTuple):
    """What is known about an edge. The greater of two values is the one that should not move."""

    kind: _Kind = _Kind.CONSTANT
    size: int = 0  # the bytes of a weight, or the depth of data
    device: str = ""


@dataclass(frozen=True)
class _Mesh:
    devices: Sequence[str]
    strict: bool
    replacements: Mapping[int, int] | None


def place(
    graph: Graph,
    homes: Sequence[Home],
    available: Sequence[str],
    *,
    strict: bool = False,
    replacements: Mapping[int, int] | None = None,
) -> Graph:
    """Gives every node a device.

    `homes` has an entry for each of the graph's state arguments. The first device is the default.
    """
    states = [
        _Value(_Kind.WEIGHT if home.nbytes > _SCALAR_BYTES else _Kind.SCALAR, home.nbytes, home.device)
        for home in homes
    ]
    data = [_Value(_Kind.DATA)] * (len(graph.args) - len(states))
    return _Placer(graph, [*data, *states], _Mesh(available, strict, replacements)).finish(available[0])


def with_size_classes(homes: Sequence[Home]) -> tuple[Home, ...]:
    """Replaces each size by its rank, which is all that `place` needs, so that like calls can share a plan.

    Sizes that agree in their first three bits share a rank, or a growing table would keep changing the plan.
    """
    rounded = [home.nbytes >> (shift := max(home.nbytes.bit_length() - 3, 0)) << shift for home in homes]
    ranks = {size: rank for rank, size in enumerate(sorted({0, *rounded}))}
    return tuple(
        Home(home.device, ranks[size] + _SCALAR_BYTES * (home.nbytes > _SCALAR_BYTES))
        for home, size in zip(homes, rounded)
    )


def devices_of(node: Node) -> list[str]:
    """Returns every device that takes part in a placed node."""
    if not node.homes and node.device:
        return [node.device]
    inner = (device for body in node.bodies for child in body.nodes for device in devices_of(child))
    return sorted({*node.homes, *inner})


class _Placer:
    def __init__(self, graph: Graph, args: Sequence[_Value], mesh: _Mesh) -> None:
        self._graph = graph
        self._mesh = mesh
        self._values = {Ref(arg.name): value for arg, value in zip(graph.args, args)}
        self._states = {ref for ref, dtype in graph.dtypes().items() if dtype == RESOURCE}
        self._reads = {node.name for node in graph.nodes if node.op == "ReadVariableOp"}
        self._requests = _requests(graph, mesh)
        self._placed: dict[str, tuple[str, str]] = {}  # the device and the reason, by node
        self._bodies: dict[str, list[_Placer]] = {}
        self._updated: dict[str, str] = {}
        self._follow_inputs()
        # Updates are known only now, and what is computed from them must follow them.
        self._updated = self._find_updates()
        if self._updated:
            self._follow_inputs()

    def finish(self, default: str) -> Graph:
        """Settles the nodes that nothing has drawn to a device."""
        wanted: dict[str, str] = {}
        nodes = []
        for node in reversed(self._graph.nodes):
            fallback = (
                (wanted[node.name], "with its consumer") if node.name in wanted else (default, "by default")
            )
            device, reason = self._placed.get(node.name, fallback)
            placed = replace(node, device=self._allowed(node, device), reason=reason)
            nodes.append(self._finish_bodies(placed) if node.bodies else placed)
            wanted.update((name, placed.device) for name in node.sources)
        return replace(self._graph, nodes=tuple(_with_routers_at_their_data(reversed(nodes))))

    def _follow_inputs(self) -> None:
        self._placed = {}
        for node in self._graph.nodes:
            inputs = [self._values[ref] for ref in node.inputs]
            if node.bodies:
                self._place_bodies(node, inputs)
                continue
            device, reason = self._choose(node, inputs)
            if device:
                self._placed[node.name] = (device := self._allowed(node, device), reason)
            value = _result(node, inputs)._replace(device=device)
            self._values.update((ref, value) for ref in node.outputs)
            if RESOURCE in node.dtypes:
                state = next((self._values[ref] for ref in node.inputs if ref in self._states), _Value())
                self._values.update(
                    (ref, state._replace(device=device)) for ref in node.outputs if ref in self._states
                )

    def _choose(self, node: Node, inputs: Sequence[_Value]) -> tuple[str, str]:
        for ref, value in zip(node.inputs, inputs):
            if ref in self._states and value.device:
                self._requests.pop(node.name, None)
                return value.device, "its resource lives here"
        if node.op in _GATHERS and node.inputs[0].name in self._reads:
            self._requests.pop(node.name, None)
            return inputs[0].device, "only the rows travel"
        allowed = self._requests.get(node.name, ())
        if len({devices.worker_of(device) for device in allowed}) == 1 or node.op == ops.MISSING:
            return (allowed or self._mesh.devices)[0], "as requested"
        if node.op == shard_ops.STITCH:
            return "", ""  # the shards send their rows straight to where they are used
        for name in node.beside:
            if name in self._placed:
                return self._placed[name][0], f"beside {name}"
        strongest = max((value for value in inputs if value.device), default=_Value())
        if strongest.kind is _Kind.WEIGHT:
            return strongest.device, "with its largest variable"
        if node.name in self._updated:
            return self._updated[node.name], "with the variable that it updates"
        return strongest.device, "with its data"

    def _allowed(self, node: Node, device: str) -> str:
        """Returns the device, or else the nearest one that the node's request allows."""
        allowed = self._requests.get(node.name)
        if not allowed or device in allowed:
            return device
        return next(
            (other for other in allowed if devices.worker_of(other) == devices.worker_of(device)), allowed[0]
        )

    def _find_updates(self) -> dict[str, str]:
        """Returns the nodes from each weight's update back to the product that makes its gradient."""
        wishes: dict[str, set[str]] = {}
        updated = {}
        for node in reversed(self._graph.nodes):
            if node.bodies or node.op in _SHRINKERS or node.op in ops.SHAPE_READERS or node.op in _ROUTERS:
                continue
            state = next((self._values[ref] for ref in node.outputs if ref in self._states), None)
            if state is not None and state.kind is _Kind.WEIGHT:
                device = state.device
            elif len(wishes.get(node.name, ())) == 1:
                (device,) = wishes[node.name]
                if self._allowed(node, device) != device:
                    continue
                updated[node.name] = device
            else:
                continue
            if node.op not in ops.CONTRACTIONS:
                for ref in node.inputs:
                    wishes.setdefault(ref.name, set()).add(device)
        misplaced = any(self._placed.get(name, (device,))[0] != device for name, device in updated.items())
        return updated if misplaced else {}

    def _place_bodies(self, node: Node, inputs: Sequence[_Value]) -> None:
        operands = inputs[1:] if node.op == ops.CASE else inputs
        refs = node.inputs[len(inputs) - len(operands) :]
        # Data does not hold a body back: it crosses once, where it would otherwise cross at every step.
        args = [
            value if ref in self._states or value.kind is _Kind.WEIGHT else value._replace(device="")
            for ref, value in zip(refs, operands)
        ]
        if node.name not in self._bodies:
            self._bodies[node.name] = [_Placer(body, args, self._mesh) for body in node.bodies]
        inner = self._bodies[node.name]
        drawn = [device for body in inner for device, _ in body._placed.values()]
        outer = max((value for value in inputs if value.device), default=_Value()).device
        device = drawn[-1] if drawn else outer
        if device:
            self._placed[node.name] = (device, "with its body" if drawn else "with its data")
        depth = _result(node, inputs).size
        for ref, result in zip(node.outputs, node.bodies[0].results):
            value = inner[0]._values[result]
            self._values[ref] = (
                value if ref in self._states else _Value(_Kind.DATA, depth, value.device or device)
            )

    def _finish_bodies(self, node: Node) -> Node:
        node = replace(node, bodies=tuple(body.finish(node.device) for body in self._bodies[node.name]))
        used = {device for body in node.bodies for child in body.nodes for device in devices_of(child)}
        if len(used) <= 1:
            return replace(node, device=used.pop() if used else node.device)
        if any(child.op == ops.RECURSE for body in node.bodies for child in body.walk()):
            raise node.origin.blame(
                unimplemented("a recursive function must run on one device, with its variables")
            )
        producers = {child.name: child for child in node.bodies[0].nodes}
        homes = [
            self._values[ref].device
            if ref in self._states
            else output_device(producers[result.name], result)
            if result.name in producers
            else node.device
            for ref, result in zip(node.outputs, node.bodies[0].results)
        ]
        return replace(node, device="", homes=tuple(homes), reason="its body spans devices")


def _with_routers_at_their_data(nodes: Iterable[Node]) -> Iterator[Node]:
    """Moves each node that routes a value to shards to where that value's consumers placed it."""
    makers: dict[str, Node] = {}
    for node in nodes:
        if node.op in _ROUTERS and (maker := makers.get(node.inputs[-1].name)) and maker.op != "Const":
            node = replace(node, device=output_device(maker, node.inputs[-1]), reason="with its data")
        makers[node.name] = node
        yield node


def output_device(node: Node, ref: Ref) -> str:
    return node.device or node.homes[ref.output]


def _result(node: Node, inputs: Sequence[_Value]) -> _Value:
    if node.op in ops.SHAPE_READERS:
        return _Value(_Kind.SCALAR)
    depths = [value.size for value in inputs if value.kind is _Kind.DATA]
    if depths or node.op in _ROW_READERS:
        return _Value(_Kind.DATA, max(depths, default=0) + 1)
    strongest = max(inputs, default=_Value())
    return _Value(_Kind.SCALAR) if node.op in _SHRINKERS and strongest.kind is _Kind.WEIGHT else strongest


def _requests(graph: Graph, mesh: _Mesh) -> dict[str, list[str]]:
    """Returns the devices that each node's request allows, shared with the nodes that it asks to be
    beside.
    """
    matches: dict[str, list[str]] = {}
    requests = {}
    for node in graph.nodes:
        if node.device and not node.bodies:
            if node.device not in matches:
                try:
                    matches[node.device] = devices.matching(
                        node.device, mesh.devices, strict=mesh.strict, replacements=mesh.replacements
                    )
                except Error as error:
                    raise node.origin.blame(error) from None
            requests[node.name] = matches[node.device]
    for node in graph.nodes:
        for partner in node.beside:
            if partner not in requests:
                continue
            if both := [
                device for device in requests[partner] if device in requests.get(node.name, requests[partner])
            ]:
                requests[node.name] = both
            elif mesh.strict:
                raise node.origin.blame(
                    invalid(f"the node asks to be beside {partner!r}, which asks for another device")
                )
            else:
                del requests[node.name], requests[partner]
    return requests
