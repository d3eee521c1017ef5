"""Tells the front ends which versions there are, and where each signature can be run."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.v1.front_end_pb2 import Routes
from fnmesh_protos.v1.serving_config_pb2 import BatchingParameters
from fnmesh_protos.v1.serving_pb2 import ModelVersionStatus
from fnmesh_server import limits
from fnmesh_server.serving.routes import RouteTable
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.model import Model, Replica
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.models.targets import Targets

log = logging.getLogger(__name__)

_Name: TypeAlias = tuple[str, str]  # a namespace, and a model's name in it
_MAX_NAMES = 1024  # of the models whose past versions are remembered


class Subscription:
    """One front end's place in the series of routes."""

    def __init__(self) -> None:
        self.is_stale = asyncio.Event()  # set when there are newer routes to send
        self.is_closed = asyncio.Event()
        self.busy_workers: Container[str] = ()  # those that were running its calls at its last report
        self._generation = 0  # of the routes that it uses
        self._advanced = asyncio.Event()

    def confirm(self, generation: int, busy_workers: Container[str]) -> None:
        self._generation, self.busy_workers = generation, busy_workers
        self._advanced.set()

    def close(self) -> None:
        self.is_closed.set()
        self._advanced.set()

    async def reach(self, generation: int) -> None:
        try:
            async with asyncio.timeout(limits.ROUTES_SECONDS):
                while self._generation < generation and not self.is_closed.is_set():
                    self._advanced.clear()
                    await self._advanced.wait()
        except TimeoutError:
            log.warning(
                "a front end took no new routes for %d seconds, and is cut off", limits.ROUTES_SECONDS
            )
            self.close()


class _Built(NamedTuple):
    state: object
    routes: Routes


class RoutePublisher:
    def __init__(
        self, catalog: Catalog, membership: Membership, targets: Targets, batching: BatchingParameters | None
    ) -> None:
        """`batching` is for the models that have no parameters of their own."""
        self.has_started = self.is_ready = False
        self.own_busy_workers: Callable[[], Container[str]] = tuple  # for the coordinator's own direct calls
        self._catalog = catalog
        self._membership = membership
        self._replicas = Replicas(catalog, membership)
        self._targets = targets
        self._batching = batching
        self._statuses: dict[_Name, dict[int, ModelVersionStatus]] = {}  # of versions that are not loaded
        self._changes = 0
        self._built = _Built(None, Routes())
        self._table = 0, RouteTable(Routes())
        self._subscriptions: set[Subscription] = set()
        self._health: object = None  # the workers that were up, and the lost models, at the last tick
        targets.on_change = self.announce

    @property
    def routes(self) -> Routes:
        state = self._catalog.model_changes, self._changes, self.has_started, self.is_ready
        if state != self._built.state:
            self._built = _Built(state, self._build(self._built.routes.generation + 1))
        return self._built.routes

    @property
    def table(self) -> RouteTable:
        if (routes := self.routes).generation != self._table[0]:
            self._table = routes.generation, RouteTable(routes)
        return self._table[1]

    def batching_of(self, model: Model) -> BatchingParameters | None:
        """Returns how a model is batched. One that writes is not, as each of its calls must commit alone."""
        own = model.record.batching if model.record.HasField("batching") else self._batching
        return own if model.only_reads else None

    def set_status(
        self,
        namespace: str,
        name: str,
        version: int,
        state: ModelVersionStatus.State,
        error: Error | None = None,
    ) -> None:
        """Says what has become of a version. While it is loaded, it is shown as available all the same."""
        statuses = self._statuses[namespace, name] = self._statuses.pop((namespace, name), {})
        statuses.pop(version, None)
        statuses[version] = _status(version, state, error)
        if len(statuses) > limits.MAX_STATUSES:
            del statuses[next(iter(statuses))]
        if len(self._statuses) > _MAX_NAMES:
            del self._statuses[next(iter(self._statuses))]
        self.announce()

    def forget_failures(self, namespace: str, name: str, kept: Container[int]) -> None:
        """Forgets why versions did not load, now that their folders are gone or they are no longer wanted."""
        statuses = self._statuses.get((namespace, name), {})
        for number in [
            number for number, own in statuses.items() if own.status.error_code and number not in kept
        ]:
            del statuses[number]
            self.announce()

    def announce(self) -> None:
        """Has new routes sent to the front ends."""
        self._changes += 1
        for subscription in self._subscriptions:
            subscription.is_stale.set()

    async def publish(self, ready: Container[Replica] = ()) -> None:
        """Returns once every front end uses the routes as they are now.

        `ready` replicas need no preparing.
        """
        await asyncio.gather(*self._targets.update(ready), return_exceptions=True)
        self.announce()
        await asyncio.gather(*(own.reach(self.routes.generation) for own in self._subscriptions))

    def is_running_on(self, worker: str) -> bool:
        """Returns whether a worker runs calls that have passed the core by."""
        return worker in self.own_busy_workers() or any(
            worker in own.busy_workers for own in self._subscriptions
        )

    def tick(self) -> None:
        self._targets.update()
        health = (
            self._addresses(),
            [model.id for model in self._catalog.models() if self._replicas.is_lost(model)],
        )
        if health != self._health:
            self._health = health
            self.announce()

    @contextlib.contextmanager
    def subscribe(self) -> Iterator[Subscription]:
        self._subscriptions.add(subscription := Subscription())
        subscription.is_stale.set()
        try:
            yield subscription
        finally:
            self._subscriptions.remove(subscription)
            subscription.close()

    def statuses(self, namespace: str, name: str) -> Sequence[ModelVersionStatus]:
        """Returns the status of each version of a model, the highest first."""
        statuses = dict(self._statuses.get((namespace, name), {}))
        for number, model in self._catalog.versions(namespace, name).items():
            if not self._replicas.is_lost(model):
                statuses[number] = _status(number, ModelVersionStatus.AVAILABLE)
            elif number not in statuses or statuses[number].state == ModelVersionStatus.AVAILABLE:
                error = Error(StatusCode.DATA_LOSS, "its variables were lost with their workers")
                statuses[number] = _status(number, ModelVersionStatus.END, error)
        return [statuses[number] for number in sorted(statuses, reverse=True)]

    def failures(self, namespace: str, name: str) -> list[ModelVersionStatus]:
        """Returns the statuses of the versions that could not be loaded, above any that is available."""
        newest = itertools.takewhile(lambda own: own.state != own.AVAILABLE, self.statuses(namespace, name))
        return [own for own in newest if own.status.error_code]

    def _addresses(self) -> dict[str, str]:
        return {
            name: worker.join.address for name, worker in self._membership.workers.items() if worker.is_up
        }

    def _build(self, generation: int) -> Routes:
        routes = Routes(
            generation=generation,
            workers=self._addresses(),
            has_started=self.has_started,
            is_ready=self.is_ready,
        )
        watches = {(watch.namespace, watch.config.name): watch for watch in self._catalog.watches()}
        staying = {name for name, worker in self._membership.workers.items() if not worker.draining}
        loaded = ((model.namespace, model.name) for model in self._catalog.models())
        for namespace, name in {*loaded, *watches, *self._statuses}:
            described = routes.models.add(
                namespace=namespace, name=name, statuses=self.statuses(namespace, name)
            )
            if watch := watches.get((namespace, name)):
                described.labels.update(watch.config.version_labels)
            for model in self._catalog.versions(namespace, name).values():
                version = describe_version(model, self.batching_of(model))
                version.targets.extend(own for own in self._targets.of(model) if own.worker in staying)
                described.versions.append(version)
        return routes


def describe_version(model: Model, batching: BatchingParameters | None = None) -> Routes.Version:
    return Routes.Version(
        id=model.id,
        number=model.version,
        signatures=model.record.signatures,
        other_signatures=model.record.other_signatures,
        refusals=model.record.refusals,
        batching=batching,
        only_reads=model.only_reads,
    )


def _status(version: int, state: ModelVersionStatus.State, error: Error | None = None) -> ModelVersionStatus:
    status = ModelVersionStatus(version=version, state=state, status={})
    if error is not None:
        status.status.error_code = error.code.value[0]
        status.status.error_message = str(error).encode(errors="replace").decode()
    return status
