"""Cuts a placed graph into one component function for each device.

A node's *level* is the greatest number of device crossings on a path to it. A component takes its
levels in order: it receives what the level needs, runs the level's nodes as a stage or two, sends what
others need, and takes its part in the level's loops and branches that span devices. A value is only
ever received at a later level than it was sent, so components cannot wait for each other in a circle.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fnmesh_graph import ops, shard_ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.grouping import group, rewire
from fnmesh_graph.passes.place import devices_of, output_device
from fnmesh_graph.rewrites import fused_ops
from fnmesh_protos import tensors

_TOKEN = np.dtype(bool)
_HEAVY = ops.CONTRACTIONS | fused_ops.ROW_UPDATES
_LOOKUPS = frozenset({"ResourceGather", "ResourceGatherNd", shard_ops.STITCH})


@dataclass(frozen=True)
class Component:
    """One device's share of a function. Its nodes are stages, sends, receives and shared control flow."""

    graph: Graph
    args: tuple[int, ...]  # the positions, in the whole function, of its arguments
    results: tuple[int, ...]  # and of its results


def cut(
    graph: Graph, state_homes: Sequence[str], written_homes: Sequence[str], default: str
) -> dict[str, Component]:
    """Cuts a placed graph into a component for each device.

    The last arguments and results are states with those homes. Tensors go wherever they are used.
    """
    arg_homes = [*[""] * (len(graph.args) - len(state_homes)), *state_homes]
    producers = {node.name: node for node in graph.nodes}
    fallback = next((node.device for node in reversed(graph.nodes) if node.device), default)
    returned = graph.results[: len(graph.results) - len(written_homes)]
    homes = [
        output_device(producers[ref.name], ref) if ref.name in producers else fallback for ref in returned
    ]
    cutter = _Cutter(graph, arg_homes, [[home] for home in (*homes, *written_homes)], itertools.count())
    return {
        device: cutter.component(device, cutter.args_used(device)) for device in cutter.devices() or [default]
    }


class _Cutter:
    """An argument without a home, like a constant, is at hand on every device."""

    def __init__(
        self,
        graph: Graph,
        arg_homes: Sequence[str],
        result_homes: Sequence[Collection[str]],
        channels: Iterator[int],
    ) -> None:
        self._graph = graph
        self._result_homes = result_homes
        self._channels = channels
        self._dtypes = graph.dtypes()
        self._declarations = graph.declarations()
        self._homes = {Ref(arg.name): home for arg, home in zip(graph.args, arg_homes)}
        self._constants: dict[str, Node] = {}
        self._parts: dict[str, dict[str, Node]] = {}  # of each shared node, by device
        self._outputs: dict[tuple[str, str], list[Ref]] = {}  # what the outputs of each such part stand for
        self._turns: set[str] = set()  # the LATEST nodes
        self._nodes = list(self._expand(graph.nodes))
        self._levels = self._find_levels()
        self._last = max(self._levels.values(), default=0) + 1
        # For each device, the level at which it first needs each value from outside that level's stage.
        self._needs: dict[str, dict[Ref, int]] = defaultdict(dict)
        self._stages: dict[str, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
        self._shared: dict[str, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
        self._assign()
        self._sends: dict[Ref, list[Node]] = defaultdict(list)
        self._receives: dict[str, dict[int, list[tuple[Ref, Node]]]] = defaultdict(lambda: defaultdict(list))
        self._connect()

    def devices(self) -> list[str]:
        homes = (self._homes[ref] for ref in self._sends)
        return sorted({*self._needs, *self._stages, *self._shared, *homes})

    def args_used(self, device: str) -> list[int]:
        refs = [Ref(arg.name) for arg in self._graph.args]
        return [
            i
            for i, ref in enumerate(refs)
            if self._homes[ref] == device or (not self._homes[ref] and ref in self._needs[device])
        ]

    def component(self, device: str, args: Sequence[int]) -> Component:
        steps: list[Node] = []
        moved: dict[Ref, Ref] = {}

        def add(node: Node, stands_for: Sequence[Ref]) -> None:
            steps.append(rewire(node, moved))
            moved.update(zip(stands_for, node.outputs))
            send(stands_for)

        def send(refs: Sequence[Ref]) -> None:
            steps.extend(
                rewire(node, moved)
                for ref in refs
                if self._homes.get(ref) == device
                for node in self._sends.get(ref, ())
            )

        send([Ref(arg.name) for arg in self._graph.args])
        wanted = {*self._needs[device], *self._sends}
        for level in sorted({*self._stages[device], *self._shared[device], *self._receives[device]}):
            for ref, receive in self._receives[device][level]:
                add(receive, [ref])
            urgent, rest = self._by_urgency(self._stages[device][level])
            wanted.update(ref for node in rest for ref in node.inputs if ref.name in urgent)
            for name, nodes in ((f"stage:{level}", list(urgent.values())), (f"rest:{level}", rest)):
                if nodes:
                    add(*self._stage(name, nodes, wanted))
            for part in self._shared[device][level]:
                add(part, self._outputs[part.name, device])
        results = [i for i, homes in enumerate(self._result_homes) if device in homes]
        refs = [self._graph.results[i] for i in results]
        graph = Graph(
            tuple(self._graph.args[i] for i in args), tuple(steps), tuple(moved.get(ref, ref) for ref in refs)
        )
        return Component(graph, tuple(args), tuple(results))

    def _by_urgency(self, nodes: Sequence[Node]) -> tuple[dict[str, Node], list[Node]]:
        """Orders a level's work.

        Heavy work that no other device waits for, such as a weight's gradient, comes after the sends.
        """
        awaited: set[str] = set()
        for node in reversed(nodes):
            if node.name in awaited or any(ref in self._sends for ref in node.outputs):
                awaited.update((node.name, *node.sources))
        rest = [node for node in nodes if node.name not in awaited]
        if not awaited or not any(node.op in _HEAVY for node in rest):
            return {node.name: node for node in nodes}, []
        return {node.name: node for node in nodes if node.name in awaited}, rest

    def _stage(self, name: str, nodes: Sequence[Node], wanted: Collection[Ref]) -> tuple[Node, list[Ref]]:
        """Groups nodes into a stage.

        Each stage has its own copy of the constants that it uses, so that they can be folded.
        """
        own = {node.name for node in nodes}
        constants = {
            ref.name: self._constants[ref.name]
            for node in nodes
            for ref in node.inputs
            if ref.name in self._constants
        }
        copies = [node for node in constants.values() if node.name not in own]
        outputs = {ref for node in nodes for ref in node.outputs if ref in wanted}
        return group(name, ops.STAGE, [*copies, *nodes], outputs, self._dtypes, self._declarations)

    def _expand(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """Notes where values are made, splits shared nodes, and adds a token for each check that crosses."""
        places: dict[str, str] = {}
        for node in nodes:
            if node.op == "Const" and not node.after:
                self._constants[node.name] = node
                continue
            if node.op == ops.BARRIER:
                yield replace(node, device="")
                continue
            if node.op == ops.LATEST:  # it waits, as a receive does, and so cannot be part of a stage
                self._turns.add(node.name)
                self._parts[node.name] = {node.device: node}
                self._outputs[node.name, node.device] = list(node.outputs)
                node = replace(node, device="", homes=(node.device,))
            elif not node.device:
                self._split(node)
            places[node.name] = node.device
            self._homes.update((ref, output_device(node, ref)) for ref in node.outputs)
            after = []
            for name in node.after:
                if places[name] and node.device and places[name] != node.device:
                    token = _token(name, places[name], node)
                    places[token.name] = token.device
                    self._homes[token.outputs[0]], self._dtypes[token.outputs[0]] = token.device, _TOKEN
                    name = token.name
                    yield token
                after.append(name)
            yield replace(node, after=tuple(after)) if after else node

    def _split(self, node: Node) -> None:
        """Makes each device's part of a loop or branch that spans devices."""
        members = devices_of(node)
        if node.op == ops.WHILE:
            (body,) = node.bodies
            # Every member needs the condition, and keeps its own copy of what never changes.
            homes = ["" if i == 0 or body.passes_through(i) else home for i, home in enumerate(node.homes)]
            wanted = [members, *([home] if home else [] for home in homes[1:])]
            cutters = [_Cutter(body, homes, wanted, self._channels)]
        else:
            homes = [""] * len(node.bodies[0].args)
            cutters = [
                _Cutter(body, homes, [[home] for home in node.homes], self._channels) for body in node.bodies
            ]
        self._parts[node.name] = {}
        # The members of a loop keep in step, over a channel for each pair.
        channels = [next(self._channels) for _ in range(len(members) ** 2)]
        attrs = {"channel": channels[0], "members": tuple(members)}
        for device in members:
            used = {i for cutter in cutters for i in cutter.args_used(device)}
            args = sorted(used | {0} if node.op == ops.WHILE else used)
            parts = [cutter.component(device, args) for cutter in cutters]
            bodies, outputs = [part.graph for part in parts], parts[0].results
            if node.op == ops.WHILE:
                changed = dict(zip(outputs, bodies[0].results))
                results = tuple(changed.get(i, Ref(arg.name)) for i, arg in zip(args, bodies[0].args))
                bodies, outputs = [replace(bodies[0], results=results)], tuple(args)
            inputs = (
                [node.inputs[0], *(node.inputs[i + 1] for i in args)]
                if node.op == ops.CASE
                else [node.inputs[i] for i in args]
            )
            op = {ops.WHILE: ops.SHARED_WHILE, ops.CASE: ops.SHARED_CASE, ops.CALL: ops.SHARED_CALL}[node.op]
            dtypes = tuple(node.dtypes[i] for i in outputs)
            self._parts[node.name][device] = Node(
                node.name, op, tuple(inputs), dtypes, attrs, bodies=tuple(bodies), origin=node.origin
            )
            self._outputs[node.name, device] = [Ref(node.name, i) for i in outputs]

    def _uses(self, node: Node) -> Iterator[tuple[str, Ref]]:
        """Yields each device that runs the node, with each value that it needs there."""
        for device, part in self._parts.get(node.name, {node.device: node}).items():
            yield from ((device, ref) for ref in part.inputs)
        yield from ((node.device, Ref(name)) for name in node.after if name.startswith("token:"))

    def _find_levels(self) -> dict[str, int]:
        levels: dict[str, int] = {}
        floor = 0
        for node in self._nodes:
            if node.op == ops.BARRIER:
                floor = max(levels.values(), default=0) + 1
            level = max([floor, *(levels[name] + (name in self._parts) for name in node.after)])
            for device, ref in self._uses(node):
                crosses = ref.name in self._parts or self._homes.get(ref, "") not in ("", device)
                level = max(level, levels.get(ref.name, 0) + crosses)
            # A device waits for its turn before the barrier's first level, which thus needs no second stage.
            levels[node.name] = floor - 1 if node.name in self._turns else level
        # A free or constant node waits for its first consumer, so that it joins the stage that uses it.
        constant = set(self._constants)
        for node in self._nodes:
            if node.inputs and not node.bodies and constant.issuperset(node.sources):
                constant.add(node.name)
        # A lookup in shards is soon answered, so work beside it gains more from joining the stage after it.
        answered = {(node.device, levels[node.name]) for node in self._nodes if node.op == shard_ops.STITCH}
        latest: dict[str, int] = {}
        for node in reversed(self._nodes):
            level, limit = levels[node.name], latest.get(node.name, 0)
            if node.name in constant or (node.op in ops.FREE and node.op not in ops.SHAPE_READERS):
                levels[node.name] = max(level, limit)
            elif answered and not node.bodies and node.op not in _LOOKUPS:
                joined = (
                    at for at in (level + 1, level + 2) if (node.device, at) in answered and at <= limit
                )
                levels[node.name] = next(joined, level)
            # The indices of a lookup are at hand before its answer, and need no piece after it.
            for name in (*node.after, *(ref.name for ref in node.inputs[: node.op == shard_ops.STITCH])):
                latest[name] = 0
            for device, ref in self._uses(node):
                level = levels[node.name] if self._homes.get(ref) == device else 0
                latest[ref.name] = min(level, latest.get(ref.name, level))
        return levels

    def _assign(self) -> None:
        def need(device: str, ref: Ref, level: int) -> None:
            self._needs[device][ref] = min(level, self._needs[device].get(ref, level))

        for node in self._nodes:
            level = self._levels[node.name]
            for device, part in self._parts.get(node.name, {}).items():
                self._shared[device][level].append(part)
            if node.device:
                self._stages[node.device][level].append(node)
            for device, ref in self._uses(node):
                local = self._homes.get(ref) == device and self._levels.get(ref.name) == level
                if not node.device or not (local or ref.name in self._constants):
                    need(device, ref, level)
        for ref, homes in zip(self._graph.results, self._result_homes):
            for device in homes:
                need(device, ref, self._last)
        for device, needs in self._needs.items():
            for ref, level in needs.items():
                if ref.name in self._constants:
                    stages = self._stages[device]
                    stages[min(level, max(stages, default=level))].insert(0, self._constants[ref.name])

    def _connect(self) -> None:
        for device, needs in self._needs.items():
            for ref, level in needs.items():
                home = self._homes.get(ref)
                if home and home != device:
                    channel = next(self._channels)
                    name = f"{ref.name}:{ref.output}"
                    self._sends[ref].append(
                        Node(
                            f"send:{channel}",
                            ops.SEND,
                            (ref,),
                            attrs={"channel": channel, "peer": device},
                            reason=name,
                        )
                    )
                    receive = Node(
                        f"receive:{channel}",
                        ops.RECEIVE,
                        (),
                        (self._dtypes[ref],),
                        {"channel": channel, "peer": home},
                    )
                    self._receives[device][level].append((ref, receive))


def _token(check: str, device: str, user: Node) -> Node:
    """Returns a value that exists only once a check has passed."""
    attrs = {"dtype": _TOKEN, "value": tensors.to_proto(np.array(True))}
    return Node(f"token:{check}:{user.name}", "Const", (), (_TOKEN,), attrs, after=(check,), device=device)
