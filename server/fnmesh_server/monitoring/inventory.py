"""Counts what the caller's namespaces hold, and picks the entries that the status page lists."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from fnmesh_graph.library import Entry
from fnmesh_protos.v1.mesh_pb2 import ModelInfo, VariableInfo
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.model import Model
from fnmesh_server.state.resources import Scope
from fnmesh_server.workflows.models.replicas import Replicas

T = TypeVar("T")

_LISTED = 50
_BATCH = 200  # entries between two turns of the event loop


class HeldModel(NamedTuple):
    name: str
    versions: Sequence[
        tuple[Model, ModelInfo]
    ]  # the highest first; none if a watched folder has yet to give one


@dataclass
class TopEntries(Generic[T]):
    """A count of entries, and those of the highest rank. Among equals, later ones rank higher."""

    count: int = 0
    _best: list[tuple[tuple[int, ...], int, str, T]] = field(default_factory=list)

    def add(self, namespace: str, entry: T, *rank: int) -> None:
        self.count += 1
        keep = heapq.heappush if len(self._best) < _LISTED else heapq.heappushpop
        keep(self._best, (rank, self.count, namespace, entry))

    def entries(self) -> list[tuple[str, T]]:
        return [(namespace, entry) for *_, namespace, entry in sorted(self._best, reverse=True)]


@dataclass
class Inventory:
    functions: TopEntries[Entry] = field(default_factory=TopEntries)
    models: TopEntries[HeldModel] = field(default_factory=TopEntries)
    variables: TopEntries[VariableInfo] = field(default_factory=TopEntries)
    lost: int = 0


async def take_inventory(catalog: Catalog, replicas: Replicas) -> Inventory:
    """Calls go on while it counts, so the result is not a snapshot."""
    inventory = Inventory()
    for namespace in sorted(filter(CALLER.get().sees, catalog.namespaces())):
        held = catalog.namespace(namespace)
        async for entries in _in_batches(held.library.entries.values()):
            for entry in entries:
                inventory.functions.add(namespace, entry)
        for name in sorted({*held.models, *held.watches}):
            await asyncio.sleep(0)
            models = sorted(catalog.versions(namespace, name).values(), key=lambda model: -model.version)
            infos = list(map(replicas.describe, models))
            lost = sum(info.lost for info in infos)
            size = sum(info.size for info in infos)
            inventory.models.add(
                namespace, HeldModel(name, list(zip(models, infos))), bool(lost or not infos), size
            )
            inventory.lost += lost
        async for keys in _in_batches(catalog.variable_keys(Scope(namespace))):
            for variable in filter(None, map(catalog.describe, keys)):
                inventory.variables.add(namespace, variable, variable.lost, variable.size)
                inventory.lost += variable.lost
    return inventory


async def _in_batches(entries: Iterable[T]) -> AsyncIterator[list[T]]:
    remaining = iter(list(entries))
    while batch := list(itertools.islice(remaining, _BATCH)):
        yield batch
        await asyncio.sleep(0)
