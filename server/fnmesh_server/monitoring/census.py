"""Counts what all the namespaces hold, and picks the entries that the status page lists."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from fnmesh_graph.library import Entry
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.catalog import PRIVATE, Catalog
from fnmesh_server.models.model import Model

T = TypeVar("T")

_LISTED = 50
_BATCH = 200  # entries between two turns of the event loop


class HeldModel(NamedTuple):
    model: Model
    size: int
    devices: list[str]
    lost: bool


@dataclass
class Listing(Generic[T]):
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
class Census:
    functions: Listing[Entry] = field(default_factory=Listing)
    models: Listing[HeldModel] = field(default_factory=Listing)
    variables: Listing[VariableInfo] = field(default_factory=Listing)
    lost: int = 0


async def take_census(catalog: Catalog) -> Census:
    """Calls go on meanwhile, so it is not a snapshot."""
    census = Census()
    for namespace in catalog.namespaces():
        if namespace.startswith(PRIVATE):
            continue
        held = catalog.view(namespace)
        async for entries in _in_batches(held.library.entries.values()):
            for entry in entries:
                census.functions.add(namespace, entry)
        for model in list(held.models.values()):
            await asyncio.sleep(0)
            described = _describe(catalog, model)
            census.models.add(namespace, described, described.lost, described.size)
            census.lost += described.lost
        async for names in _in_batches(held.variables):
            for info in filter(None, (catalog.describe(namespace, name) for name in names)):
                census.variables.add(namespace, info, info.lost, info.size)
                census.lost += info.lost
    return census


def _describe(catalog: Catalog, model: Model) -> HeldModel:
    held = [variable.info for variable in catalog.view(model.scope).variables.values() if variable.info]
    devices = sorted({info.device for info in held})
    return HeldModel(model, sum(info.size for info in held), devices, any(info.lost for info in held))


async def _in_batches(entries: Iterable[T]) -> AsyncIterator[list[T]]:
    remaining = iter(list(entries))
    while batch := list(itertools.islice(remaining, _BATCH)):
        yield batch
        await asyncio.sleep(0)
