"""Keeps every replica prepared, and knows the plans that can be run on a worker directly."""

import asyncio
import logging
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from fnmesh_protos.errors import Error
from fnmesh_protos.v1.front_end_pb2 import Routes
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.model import Model, Replica
from fnmesh_server.transactions.operations import Goal, Request
from fnmesh_server.workflows.models.loading import without_inputs
from fnmesh_server.workflows.models.replicas import Replicas

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    """A way to call a model."""

    signature: str
    outputs: tuple[str, ...]


class _Site(NamedTuple):
    """A replica in the processes that hold it now. A restart or a move makes it another."""

    model: str  # its id
    replica: Replica
    processes: tuple[tuple[str, int], ...]  # each worker, and how often it has joined


class Targets:
    def __init__(self, coordinator: Coordinator, catalog: Catalog, membership: Membership) -> None:
        self.on_change: Callable[[], None]
        self._coordinator = coordinator
        self._catalog = catalog
        self._membership = membership
        self._replicas = Replicas(catalog, membership)
        self._prepared: dict[_Site, dict[_Entry, Routes.Target | None]] = {}  # None if it cannot be direct
        self._preparing: dict[_Site, asyncio.Task[None]] = {}
        self._filtered: dict[str, list[_Entry]] = {}  # the entries with only some outputs, by the model's id

    def of(self, model: Model) -> Iterator[Routes.Target]:
        for site in self._sites(model):
            yield from filter(None, self._prepared.get(site, {}).values())

    def update(self, ready: Container[Replica] = ()) -> list["asyncio.Task[None]"]:
        """Starts to prepare what is new, except the `ready` replicas.

        Returns the work that it has cancelled.
        """
        cancelled = []
        sites = {site: model for model in self._catalog.models() for site in self._sites(model)}
        if gone := self._prepared.keys() - sites.keys():
            for site in gone:
                del self._prepared[site]
                if (task := self._preparing.pop(site, None)) is not None:
                    task.cancel()
                    cancelled.append(task)
            self._filtered = {
                id: own for id, own in self._filtered.items() if any(s.model == id for s in sites)
            }
            self.on_change()
        for site, model in sites.items():
            prepared = self._prepared.setdefault(site, {})
            lacking = [entry for entry in self._entries(model) if entry not in prepared]
            if lacking and (site not in self._preparing or self._preparing[site].done()):
                self._preparing[site] = asyncio.create_task(
                    self._prepare(site, model, lacking, site.replica in ready)
                )
        return cancelled

    def note_detour(self, model: Model, signature: str, outputs: tuple[str, ...]) -> None:
        """Learns from a call that had to pass the core, so that the next one can go directly."""
        entry, filtered = _Entry(signature, outputs), self._filtered.setdefault(model.id, [])
        if entry not in self._entries(model) and len(filtered) < limits.MAX_OUTPUT_FILTERS:
            filtered.append(entry)
        for site in self._sites(model):
            target = self._prepared.get(site, {}).get(entry)
            if target is not None and target.plan not in self._membership.workers[target.worker].plans:
                del self._prepared[site][entry]  # the cache has evicted its plan

    def _sites(self, model: Model) -> Iterator[_Site]:
        for replica in self._replicas.usable(model):
            names = sorted(self._catalog.workers_of(replica))
            yield _Site(
                model.id, replica, tuple((name, self._membership.workers[name].joins) for name in names)
            )

    def _entries(self, model: Model) -> list[_Entry]:
        whole = (_Entry(key, signature.outputs) for key, signature in model.signatures.items())
        return [*whole, *self._filtered.get(model.id, ())]

    async def _prepare(self, site: _Site, model: Model, entries: list[_Entry], is_ready: bool) -> None:
        for entry in entries:
            try:
                target = await self._target(
                    model, site.replica, entry, is_ready and entry not in self._filtered.get(model.id, ())
                )
            except Error as error:  # a call will meet the same error, and report it
                log.info("cannot prepare %r: %s", model.name, error)
                target = None
            self._prepared[site][entry] = target
        self.on_change()

    async def _target(
        self, model: Model, replica: Replica, entry: _Entry, is_ready: bool
    ) -> Routes.Target | None:
        call = without_inputs(model, model.signatures[entry.signature], replica)._replace(
            outputs=entry.outputs
        )
        if not is_ready:
            await self._coordinator.run(Request(call, goal=Goal.PREPARE))
        planned = await self._coordinator.plan(call)
        held = list(filter(None, map(self._catalog.get, planned.keys)))
        assert planned.plan is not None
        if not model.only_reads or len(planned.plan.parts) != 1 or len(held) < len(planned.keys):
            return None
        ((worker, part),) = planned.plan.parts.items()
        if worker not in self._catalog.workers_of(replica):
            return None
        numbers = [held[position].number for position in part.resources]
        return Routes.Target(
            **entry._asdict(), worker=worker, plan=planned.plan.id, resources=numbers, tensors=part.tensors
        )
