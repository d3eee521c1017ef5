"""Spreads the variables of a model over the workers, so that few bytes cross when it runs."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fnmesh_graph import devices
from fnmesh_graph.graph import Graph
from fnmesh_graph.passes import partition
from fnmesh_protos.v1.mesh_pb2 import Outline
from fnmesh_server import explaining
from fnmesh_server.calls import Call
from fnmesh_server.catalog import Variable
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.placement import packing

# A training step computes new values and gradients beside the old ones, so it gets room to spare if it can.
_TRAINING_FILLS = (0.7, 0.8, 0.9, 1)


@dataclass(frozen=True)
class Newcomers:
    """Variables that do not exist yet, by name."""

    what: str  # for errors
    sizes: Mapping[str, int]  # of those that need a worker
    outlines: Mapping[str, Outline]
    leaders: Mapping[str, str] = field(default_factory=dict)  # whom each must stay with


async def spread(
    coordinator: Coordinator, new: Newcomers, room: Mapping[str, int], call: Call | None
) -> dict[str, str]:
    """A worker for each variable. `call` is one that will use them; it is planned, and not run."""
    total = sum(new.sizes.values())
    packing.check_total(new.what, total, room)
    program = None if call is None else await coordinator.resolve(call)
    held: Counter[str] = Counter()
    for variable in () if call is None else call.variables:
        if variable.info is not None and not variable.info.shards:
            held[devices.worker_of(variable.device)] += variable.info.size
    workers = sorted(room, key=lambda worker: (-held[worker], -room[worker]))
    fills = _TRAINING_FILLS if program is not None and program.writes else (1,)
    if total <= room[workers[0]] * fills[0]:
        return dict.fromkeys(new.sizes, workers[0])
    if call is None or program is None:
        groups = _groups(new, [], [])
        costs = [0] * len(groups)
    else:
        outlines = [new.outlines.get(v.name) or explaining.outline_of(v.info) for v in call.variables]
        measured, _ = await explaining.measure(coordinator, program.graph, call, outlines, guess=True)
        groups, costs = await asyncio.to_thread(_groups_in_use, new, program.graph, call.variables, measured)
    weights = [sum(new.sizes[name] for name in group) for group in groups]
    for fill in fills:
        if chosen := partition.divide(weights, costs, [int(room[worker] * fill) for worker in workers]):
            return {name: workers[index] for group, index in zip(groups, chosen) for name in group}
    # No runs fit, so the order is given up.
    groups = _groups(new, [], [])
    items = [(group[0], sum(new.sizes[name] for name in group)) for group in groups]
    return {name: home for group, home in zip(groups, packing.pack(new.what, items, room)) for name in group}


def _groups_in_use(
    new: Newcomers, graph: Graph, used: Sequence[Variable], input_bytes: Sequence[Sequence[int]]
) -> tuple[list[list[str]], list[int]]:
    """The groups, and the cost of a cut before each."""
    sizes = [new.sizes.get(v.name) or (v.info.size if v.info else 0) for v in used]
    order = [used[i].name for i in partition.in_order_of_use(graph, len(used))]
    pairs = [(used[a].name, used[b].name) for a, b in partition.slots(graph, sizes, input_bytes)]
    groups, positions = _groups(new, order, pairs), {variable.name: i for i, variable in enumerate(used)}
    members = [[positions[name] for name in group if name in positions] for group in groups]
    return groups, partition.crossings(graph, sizes, input_bytes, members)


def _groups(new: Newcomers, order: Sequence[str], pairs: Sequence[tuple[str, str]]) -> list[list[str]]:
    """The new variables in order, with those together that should not be parted."""
    parties = partition.Parties[str]()
    for pair in (*new.leaders.items(), *pairs):
        parties.join(*pair)
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys([*order, *new.sizes]):
        if name in new.sizes:
            groups.setdefault(parties.of(name), []).append(name)
    return list(groups.values())
