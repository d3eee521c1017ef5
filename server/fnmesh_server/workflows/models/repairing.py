"""Replaces the replicas that are lost, and gives workers that join the replicas that are wanted."""

import asyncio
import contextlib
import functools
import logging

from google.protobuf.empty_pb2 import Empty

from fnmesh_protos.errors import Error
from fnmesh_server.coordinator import Coordinator, Transaction
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import SetModel
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.model import Model, Replica
from fnmesh_server.state.outcomes import CallKey
from fnmesh_server.state.resources import Scope
from fnmesh_server.workflows.models import warming
from fnmesh_server.workflows.models.registry import ModelRegistry
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.models.routing import RoutePublisher
from fnmesh_server.workflows.staging import Staging

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


class Repairer:
    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        membership: Membership,
        registry: ModelRegistry,
        routes: RoutePublisher,
    ) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._registry = registry
        self._routes = routes
        self._replicas = Replicas(catalog, membership)
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by the model's id

    def tick(self) -> None:
        self._tasks = {id: task for id, task in self._tasks.items() if not task.done()}
        for model in self._catalog.models():
            if model.id not in self._tasks and self._changes(model) is not None:
                self._tasks[model.id] = asyncio.create_task(self._try_to_repair(model))

    def spare_scopes(self) -> set[Scope]:
        """Returns the scopes of the replicas that a drain need not move, since their models have others."""
        several = (model for model in self._catalog.models() if len(self._replicas.usable(model)) > 1)
        return {replica.scope for model in several for replica in model.replicas}

    async def vacate(self) -> None:
        """Takes replicas off the workers that are being drained, unless one is the last and must be moved."""
        for model in self._catalog.models():
            if self._changes(model) is not None:
                await self._repair(model)

    def _changes(self, model: Model) -> tuple[list[Replica], list[str]] | None:
        """Returns the replicas to keep and the workers that get new ones, or None if all is well."""
        if not model.is_replicated or not self._replicas.usable(model):
            return None
        kept = self._replicas.lasting(model)
        workers = self._replicas.later_destinations(model, kept)
        return (kept, workers) if workers or 0 < len(kept) < len(model.replicas) else None

    async def _try_to_repair(self, model: Model) -> None:
        try:
            await self._repair(model)
        except Error as error:
            log.warning("cannot give %r another replica: %s", model.name, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _repair(self, known: Model) -> None:
        async with self._registry.locked(known.namespace, known.name):
            model = self._catalog.current(known.namespace, known.name, known.version, known.id)
            if model is not None and (changes := self._changes(model)) is not None:
                work = functools.partial(self._replace_replicas, model, *changes)
                await self._coordinator.run_job(CallKey(), work)

    async def _replace_replicas(
        self, model: Model, kept: list[Replica], workers: list[str], transaction: Transaction
    ) -> None:
        async with contextlib.AsyncExitStack() as stack:
            source = (self._replicas.usable(model) or model.replicas)[0]
            stagings = [
                await stack.enter_async_context(Staging(self._coordinator, self._catalog)) for _ in workers
            ]
            added = [await self._replicas.copy(source, *place) for place in zip(stagings, workers)]
            await warming.prepare_again(self._coordinator, model.with_replicas(added))
            await transaction.commit([SetModel(model.with_replicas([*kept, *added]))], Empty())
            for staging in stagings:
                staging.kept = True
        await self._routes.publish(added)
        await self._registry.free([replica for replica in model.replicas if replica not in kept])
