"""Divides the variables of a function among workers, so that few bytes cross.

The variables are put in the order of their first use, each with its slots. The placer is run as if each such
group had a device of its own, which shows what would cross at each point. The order is then cut into one run
for each worker. Here a variable is a position among the graph's states, and `input_bytes` has the bytes of
the inputs of each node that `Graph.walk` gives, or -1.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from fnmesh_graph import devices, ops
from fnmesh_graph.graph import Graph, Ref
from fnmesh_graph.passes.place import Home, devices_of, place
from fnmesh_protos.dtypes import RESOURCE

T = TypeVar("T", bound=Hashable)

# What a crossing costs beside its bytes, and what a tensor of unknown size is taken for.
HOP_BYTES = 64 << 10


class Parties(Generic[T]):
    """Things that must stay together. Each party is known by one of its members."""

    def __init__(self) -> None:
        self._leaders: dict[T, T] = {}

    def of(self, member: T) -> T:
        while (leader := self._leaders.get(member, member)) != member:
            self._leaders[member] = self._leaders.get(leader, leader)
            member = leader
        return member

    def join(self, one: T, other: T) -> None:
        self._leaders[self.of(one)] = self.of(other)


def in_order_of_use(graph: Graph, count: int) -> list[int]:
    """Orders the variables by the first node at which each, or what is computed from variables alone, meets
    data.
    """
    first = len(graph.args) - count
    data = {arg.name for arg in graph.args[:first]}
    for node in graph.nodes:
        if not first or any(ref.name in data for ref in node.inputs):
            data.add(node.name)
    never = len(graph.nodes)
    meets: dict[str, int] = {}
    for position, node in reversed(list(enumerate(graph.nodes))):
        at = position if node.name in data else meets.get(node.name, never)
        meets.update((ref.name, min(at, meets.get(ref.name, never))) for ref in node.inputs)
    return sorted(range(count), key=lambda i: meets.get(graph.args[first + i].name, never))


def slots(
    graph: Graph, sizes: Sequence[int], input_bytes: Sequence[Sequence[int]]
) -> Iterator[tuple[int, int]]:
    """Pairs of variables of one size that meet element by element, as a weight and its slots do."""
    measured, types, parties = (
        dict(zip(graph.walk(), input_bytes)),
        graph.dtypes(),
        Parties[tuple[str, int]](),
    )
    for node in graph.nodes:
        if node.op in ops.BASIC_ELEMENTWISE or (not node.bodies and RESOURCE in map(types.get, node.inputs)):
            for ref, size in zip(node.inputs, measured[node]):
                parties.join((node.name, size), (ref.name, size))
    firsts: dict[tuple[str, int], int] = {}
    for position, (arg, size) in enumerate(zip(graph.args[len(graph.args) - len(sizes) :], sizes)):
        if size > HOP_BYTES:
            yield position, firsts.setdefault(parties.of((arg.name, size)), position)


def crossings(
    graph: Graph, sizes: Sequence[int], input_bytes: Sequence[Sequence[int]], groups: Sequence[Sequence[int]]
) -> list[int]:
    """Returns the bytes that would cross a cut before each of the groups of variables."""
    # The device after the groups' own stands for all that is not theirs.
    own = [f"{devices.worker_name(task)}/device:CPU:0" for task in range(len(groups) + 1)]
    homes = {variable: device for group, device in zip(groups, own) for variable in group}
    placed = place(
        _unplaced(graph), [Home(homes.get(i, own[-1]), size) for i, size in enumerate(sizes)], own[-1:]
    )
    measured, group_at = (
        dict(zip(placed.walk(), input_bytes)),
        {device: i for i, device in enumerate(own[:-1])},
    )
    changes = [0] * (len(groups) + 1)
    for body in (placed, *(inner for node in placed.walk() for inner in node.bodies)):
        places: dict[Ref, set[int]] = {}
        nbytes = {}
        for node in body.nodes:
            near = {group_at[device] for device in devices_of(node) if device in group_at}
            for ref, size in zip(node.inputs, measured[node]):
                if ref in places:
                    places[ref] |= near
                    nbytes[ref] = size if size >= 0 else HOP_BYTES
            if node.op != "Const":
                places.update((ref, set(near)) for ref in node.outputs)
        for ref, size in nbytes.items():
            if places[ref]:
                changes[min(places[ref]) + 1] += size
                changes[max(places[ref]) + 1] -= size
    return list(itertools.accumulate(changes))[:-1]


def _unplaced(graph: Graph) -> Graph:
    nodes = (
        replace(node, device="", beside=(), bodies=tuple(map(_unplaced, node.bodies))) for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def divide(sizes: Sequence[int], costs: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """Returns a room for each size, such that each room gets one run of them, and the cuts cost least.

    `costs` are those of a cut before each size. None if no runs fit the rooms in their order.
    """
    ends = [0, *itertools.accumulate(sizes)]
    # The least cost of housing the first so many in the rooms so far, and where each room's run then starts.
    best: dict[int, int] = {0: 0}
    starts: list[dict[int, int]] = []
    for room in rooms:
        window: deque[tuple[int, int]] = deque()  # starts within reach, each with its cost, cheapest first
        before, best = best, dict(best)
        starts.append({})
        for stop in range(1, len(ends)):
            if (start := stop - 1) in before:
                cost = before[start] + (costs[start] + HOP_BYTES if start else 0)
                while window and window[-1][1] >= cost:
                    window.pop()
                window.append((start, cost))
            while window and ends[stop] - ends[window[0][0]] > room:
                window.popleft()
            if window and (stop not in best or window[0][1] < best[stop]):
                starts[-1][stop], best[stop] = window[0]
    if (stop := len(sizes)) not in best:
        return None
    chosen = [0] * stop
    for index in reversed(range(len(rooms))):
        start = starts[index].get(stop, stop)
        chosen[start:stop] = [index] * (stop - start)
        stop = start
    return chosen
