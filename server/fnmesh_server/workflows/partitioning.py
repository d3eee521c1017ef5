"""Spreads the variables of a model over the workers, so that few bytes cross when it runs."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fnmesh_graph.graph import Graph
from fnmesh_graph.passes import partition
from fnmesh_protos.v1.mesh_pb2 import Outline
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.planning import bin_packing
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.transactions.operations import (
    Goal,
    Operation,
)
from fnmesh_server.workflows import explaining

# A training step computes new values and gradients beside the old ones, so it gets room to spare if it can.
_TRAINING_FILLS = (0.7, 0.8, 0.9, 1)


@dataclass(frozen=True)
class UnplacedVariables:
    """Variables that do not exist yet, by name."""

    what: str  # for errors
    sizes: Mapping[str, int]  # of those that need a worker
    outlines: Mapping[str, Outline]
    leaders: Mapping[str, str] = field(default_factory=dict)  # the variable that each must stay with


async def spread(
    coordinator: Coordinator,
    catalog: Catalog,
    new: UnplacedVariables,
    room: Mapping[str, int],
    use: Operation | None,
) -> dict[str, str]:
    """Chooses a worker for each variable. `use` is a call that will use them; it is planned, and not run."""
    total = sum(new.sizes.values())
    bin_packing.check_total(new.what, total, room)
    call = None if use is None else await coordinator.plan(use, Goal.PROGRAM)
    used = {key.name: catalog.get(key) for key in call.keys} if call else {}
    held: Counter[str] = Counter()
    for resource in filter(None, used.values()):
        held[resource.worker] += 0 if resource.info.shards else resource.info.size
    workers = sorted(room, key=lambda worker: (-held[worker], -room[worker]))
    fills = _TRAINING_FILLS if call is not None and call.program.writes else (1,)
    if total <= room[workers[0]] * fills[0]:
        return dict.fromkeys(new.sizes, workers[0])
    if call is None:
        groups = _groups(new, [], [])
        costs = [0] * len(groups)
    else:
        names, graph = [key.name for key in call.keys], call.program.graph
        outlines = [new.outlines.get(name) or explaining.outline_of(used[name]) for name in names]
        sizes = [new.sizes.get(name) or (old.info.size if (old := used[name]) else 0) for name in names]
        measured, _ = await explaining.measure(coordinator, graph, call, outlines, guess=True)
        groups, costs = await asyncio.to_thread(_groups_in_use, new, graph, names, sizes, measured)
    weights = [sum(new.sizes[name] for name in group) for group in groups]
    for fill in fills:
        if chosen := partition.divide(weights, costs, [int(room[worker] * fill) for worker in workers]):
            return {name: workers[index] for group, index in zip(groups, chosen) for name in group}
    # No division of the variables in their order fits, so the order is given up.
    groups = _groups(new, [], [])
    items = [(group[0], sum(new.sizes[name] for name in group)) for group in groups]
    return {
        name: home for group, home in zip(groups, bin_packing.pack(new.what, items, room)) for name in group
    }


def _groups_in_use(
    new: UnplacedVariables,
    graph: Graph,
    names: Sequence[str],
    sizes: Sequence[int],
    input_bytes: Sequence[Sequence[int]],
) -> tuple[list[list[str]], list[int]]:
    """Returns the groups, and the cost of a cut before each. `names` and `sizes` are the resources'."""
    order = [names[i] for i in partition.in_order_of_use(graph, len(names))]
    pairs = [(names[a], names[b]) for a, b in partition.slots(graph, sizes, input_bytes)]
    groups, positions = _groups(new, order, pairs), {name: i for i, name in enumerate(names)}
    members = [[positions[name] for name in group if name in positions] for group in groups]
    return groups, partition.crossings(graph, sizes, input_bytes, members)


def _groups(
    new: UnplacedVariables, order: Sequence[str], pairs: Sequence[tuple[str, str]]
) -> list[list[str]]:
    """Returns the new variables in order, with those together that should not be parted."""
    parties = partition.Parties[str]()
    for pair in (*new.leaders.items(), *pairs):
        parties.join(*pair)
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys([*order, *new.sizes]):
        if name in new.sizes:
            groups.setdefault(parties.of(name), []).append(name)
    return list(groups.values())
