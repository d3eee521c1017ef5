"""Divides the variables of a function among workers, so that few bytes cross.

The placer is run as if each variable had a device of its own. That orders the variables by their first use,
and shows what would cross between any two. The order is then cut into one run for each worker.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fnmesh_graph import devices, ops
from fnmesh_graph.graph import Graph, Ref
from fnmesh_graph.passes.place import Home, devices_of, place

# What a crossing costs beside its bytes, and what a tensor of unknown size is taken for.
HOP_BYTES = 64 << 10


@dataclass(frozen=True)
class Traffic:
    """Variables are given by their positions among the graph's states."""

    order: Sequence[int]
    tensors: Sequence[tuple[frozenset[int], int]]  # the variables beside which each is needed, and its bytes


def find_traffic(graph: Graph, sizes: Sequence[int], input_bytes: Sequence[Sequence[int]]) -> Traffic:
    """`sizes` has the bytes of each state, and `input_bytes` those of each node that `walk` gives, or -1."""
    # The first stands for whatever no variable draws to itself.
    own = [f"{devices.worker_name(task)}/device:CPU:0" for task in range(len(sizes) + 1)]
    placed = place(_unplaced(graph), [Home(device, size) for device, size in zip(own[1:], sizes)], own)
    variable_at = {device: position for position, device in enumerate(own[1:])}
    measured = dict(zip(placed.walk(), input_bytes))

    def tensors(body: Graph) -> Iterator[tuple[frozenset[int], int]]:
        places: dict[Ref, set[str]] = {}
        nbytes = {}
        for node in body.nodes:
            members = devices_of(node)
            for ref, size in zip(node.inputs, measured[node]):
                if ref in places:
                    places[ref].update(members)
                    nbytes[ref] = size if size >= 0 else HOP_BYTES
            if node.op != "Const":
                places.update((ref, set(members)) for ref in node.outputs)
            for inner in node.bodies:
                yield from tensors(inner)
        for ref, size in nbytes.items():
            if len(near := frozenset(variable_at[at] for at in places[ref] if at in variable_at)) > 1:
                yield near, size

    working = (variable_at.get(node.device) for node in placed.walk() if node.op not in ops.FREE)
    order = dict.fromkeys([*(position for position in working if position is not None), *range(len(sizes))])
    return Traffic(list(order), list(tensors(placed)))


def _unplaced(graph: Graph) -> Graph:
    nodes = (
        replace(node, device="", beside=(), bodies=tuple(map(_unplaced, node.bodies))) for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def crossings(traffic: Traffic, groups: Sequence[Sequence[int]]) -> list[int]:
    """The bytes that would cross a cut before each of the groups of variables."""
    group_of = {variable: index for index, group in enumerate(groups) for variable in group}
    changes = [0] * (len(groups) + 1)
    for variables, size in traffic.tensors:
        if near := [group_of[variable] for variable in variables if variable in group_of]:
            changes[min(near) + 1] += size
            changes[max(near) + 1] -= size
    return list(itertools.accumulate(changes))[:-1]


def divide(sizes: Sequence[int], costs: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """A room for each size, such that each room gets one run of them, and the cuts cost least.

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
