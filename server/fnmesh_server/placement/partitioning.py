"""Spreads the variables of a model over the workers, so that few bytes cross when it runs."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fnmesh_graph import devices
from fnmesh_graph.passes import partition
from fnmesh_protos.v1.mesh_pb2 import Outline
from fnmesh_server import explaining
from fnmesh_server.calls import Call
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
    names, total = list(new.sizes), sum(new.sizes.values())
    packing.check_total(new.what, total, room)
    traffic = partition.Traffic([], [])
    used: list[str] = []
    fills: Sequence[float] = (1,)
    held: Counter[str] = Counter()
    if call is not None:
        program = await coordinator.resolve(call)
        used = [variable.name for variable in call.variables]
        fills = _TRAINING_FILLS if program.writes else fills
        for variable in call.variables:
            if variable.info is not None and not variable.info.shards:
                held[devices.worker_of(variable.device)] += variable.info.size
    workers = sorted(room, key=lambda worker: (-held[worker], -room[worker]))
    if total <= room[workers[0]] * fills[0]:
        return dict.fromkeys(names, workers[0])
    if call is not None:
        outlines = [new.outlines.get(v.name) or explaining.outline_of(v.info) for v in call.variables]
        sizes = [new.sizes.get(v.name) or (v.info.size if v.info else 0) for v in call.variables]
        measured = await explaining.measure(coordinator, program.graph, call, outlines, guess=True)
        traffic = await asyncio.to_thread(partition.find_traffic, program.graph, sizes, measured)
    groups = _groups(new, traffic, used)
    positions = {name: position for position, name in enumerate(used)}
    costs = partition.crossings(
        traffic, [[positions[n] for n in group if n in positions] for group in groups]
    )
    weights = [sum(new.sizes[name] for name in group) for group in groups]
    for fill in fills:
        if chosen := partition.divide(weights, costs, [int(room[worker] * fill) for worker in workers]):
            return {name: workers[index] for group, index in zip(groups, chosen) for name in group}
    # Whatever has to stay together is packed as one.
    parties: Counter[str] = Counter()
    for name in names:
        parties[new.leaders.get(name, name)] += new.sizes[name]
    packed = dict(zip(parties, packing.pack(new.what, list(parties.items()), room)))
    return {name: packed[new.leaders.get(name, name)] for name in names}


def _groups(new: Newcomers, traffic: partition.Traffic, used: Sequence[str]) -> list[list[str]]:
    """The variables in the order of their first use, with those together that should not be parted."""
    leaders = dict(new.leaders)

    def leader(name: str) -> str:
        while leaders.get(name, name) != name:
            name = leaders[name]
        return name

    for positions, size in traffic.tensors:
        # An optimizer's slot exchanges a tensor of its own size with its variable at every step.
        alike = [
            leader(used[i])
            for i in positions
            if size > partition.HOP_BYTES and new.sizes.get(used[i]) == size
        ]
        leaders.update((name, alike[0]) for name in alike)
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys([*(used[position] for position in traffic.order), *new.sizes]):
        if name in new.sizes:
            groups.setdefault(leader(name), []).append(name)
    return list(groups.values())
