"""Keeps one model's loaded versions in line with its folder and its version policy."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from google.protobuf.empty_pb2 import Empty
from grpc import StatusCode

from fnmesh_protos import model_files
from fnmesh_protos.errors import Error, not_found
from fnmesh_protos.settings import ServingSettings
from fnmesh_protos.v1.journal_pb2 import Watch
from fnmesh_protos.v1.serving_config_pb2 import BatchingParameters, ModelConfig
from fnmesh_protos.v1.serving_pb2 import ModelVersionStatus
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.serving import config
from fnmesh_server.serving.batching import BatchingPolicy
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.model import Model
from fnmesh_server.state.outcomes import CallKey
from fnmesh_server.tasks import on_thread
from fnmesh_server.workflows.models.registry import Load, ModelRegistry
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.models.routing import RoutePublisher
from fnmesh_storage.files import Folder

log = logging.getLogger(__name__)

_PARTS = (*model_files.GRAPH_FILES, "variables", "assets", "assets.extra")
_BATCHING_FILE = "assets.extra/batching_params.pbtxt"
# A version that appears beside one in service must stay unchanged for this long. Assets have no checksums.
_SETTLE_SECONDS = 0.3
# A copy may only have paused, so the files of a version are still compared for this long after its load.
_RECHECK_SECONDS = 600
# After so many broken versions, older ones are not tried: they would most likely fail the same way.
_MAX_FALLBACKS = 3
_RETRY_SECONDS = 1


@dataclass(frozen=True)
class Services:
    """What every model's reconciler needs."""

    coordinator: Coordinator
    catalog: Catalog
    registry: ModelRegistry
    replicas: Replicas
    routes: RoutePublisher
    settings: ServingSettings
    open_folder: Callable[[str], Folder]
    loads: asyncio.Semaphore  # bounds those in progress


@dataclass
class _Try:
    """The last load of a version."""

    fingerprint: object
    at: float
    failures: int = 0  # in a row, with these files


class Reconciler:
    def __init__(self, services: Services, namespace: str, name: str) -> None:
        self.problem: Error | None = None  # why the highest wanted version is not in service
        self._services = services
        self._namespace = namespace
        self._name = name
        self._tries: dict[int, _Try] = {}
        self._must_retry = False
        self._wake = asyncio.Event()

    async def follow(self) -> None:
        """Reconciles at every poll, for ever."""
        while True:
            pause = _RETRY_SECONDS if self._must_retry else self._services.settings.poll_seconds
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), pause if pause > 0 else None)
            self._wake.clear()
            await self.reconcile()

    def tick(self) -> None:
        if self._must_retry or any(map(self._is_lost, self._loaded().values())):
            self._wake.set()

    async def reconcile(self) -> None:
        """Loads what is wanted, and then unloads the rest, unless that would leave nothing in service."""
        services = self._services
        async with services.registry.locked(self._namespace, self._name):
            if (watch := services.catalog.namespace(self._namespace).watches.get(self._name)) is None:
                return
            try:
                self._must_retry = False
                served = await self._load_wanted(watch)
                if served and (
                    old := [model for model in self._loaded().values() if model.version not in served]
                ):
                    drop = functools.partial(services.registry.drop, models=old, changes=(), response=Empty())
                    await services.coordinator.run_job(CallKey(), drop)
            except Error as error:
                self._must_retry = error.code is StatusCode.UNAVAILABLE
                self._note(error)

    async def _load_wanted(self, watch: Watch) -> list[int]:
        """Returns the wanted versions that are in service.

        Older ones stand in for any of the latest that is broken.
        """
        base = self._services.open_folder(watch.config.base_path)
        found = await on_thread(model_files.numbered_versions, base)
        candidates, count = _wanted(watch.config.model_version_policy, list(found))
        if not candidates:
            raise not_found(
                f"No versions of servable {self._name} found under base path {base.label}; "
                f"export the model to a folder whose name is a number, such as {base.describe('1')}"
            )
        self._tries = {number: last for number, last in self._tries.items() if number in candidates}
        self._services.routes.forget_failures(self._namespace, self._name, candidates)
        served: list[int] = []
        for position, number in enumerate(candidates):
            is_worth_trying = position < count + _MAX_FALLBACKS or number in self._loaded()
            folder = base.child(found.get(number, str(number)))
            if len(served) < count and is_worth_trying and await self._serve(watch, number, folder):
                served.append(number)
        if served == candidates[:count]:
            self.problem = None
        return served

    async def _serve(self, watch: Watch, number: int, folder: Folder) -> bool:
        """Loads a version if that is needed and might succeed. Returns whether it is in service."""
        model, last, settings = self._loaded().get(number), self._tries.get(number), self._services.settings
        is_served = model is not None and model.record.source == folder.label and not self._is_lost(model)
        age = time.monotonic() - last.at if last else 0
        # Loading a model that writes again would lose what it has written.
        if model and is_served and not (model.only_reads and last and age < _RECHECK_SECONDS):
            return True
        fingerprint = await _fingerprint(folder)
        if last is not None and last.fingerprint == fingerprint:
            is_due = last.failures <= settings.load_retries and age >= settings.load_retry_seconds
            if not is_due if last.failures else is_served:
                return is_served
        elif self._loaded():
            await asyncio.sleep(_SETTLE_SECONDS)
        failures = last.failures if last is not None and last.fingerprint == fingerprint else 0
        try:
            await self._load(watch, number, folder, fingerprint)
        except Error as error:
            self._services.routes.set_status(
                self._namespace, self._name, number, ModelVersionStatus.END, error
            )
            if error.code is StatusCode.UNAVAILABLE:
                raise
            self._tries[number] = _Try(fingerprint, time.monotonic(), failures + 1)
            self._note(Error(error.code, f"version {number} was not loaded: {error}"))
            return is_served
        self._tries[number] = _Try(fingerprint, time.monotonic())
        log.info("version %d of %r is available", number, self._name)
        return True

    async def _load(self, watch: Watch, number: int, folder: Folder, fingerprint: object) -> None:
        services, settings = self._services, self._services.settings

        async def check_unchanged() -> None:
            if await _fingerprint(folder) != fingerprint:
                raise Error(
                    StatusCode.ABORTED, f"{folder.label} is still being written; it is loaded once it rests"
                )

        await check_unchanged()
        services.routes.set_status(self._namespace, self._name, number, ModelVersionStatus.LOADING)
        batching = watch.batching if watch.HasField("batching") else None
        if batching is None and settings.batches and settings.batches_per_model:
            batching = await on_thread(_own_batching, folder)
        load = Load(
            self._namespace,
            self._name,
            folder.label,
            folder,
            number,
            watch.replicas,
            batching,
            tags=[tag for tag in settings.tags.split(",") if tag],
            warm_up_rounds=settings.warm_up_rounds,
            confirm=check_unchanged,
        )
        replaced = [model for model in self._loaded().values() if model.version == number]
        async with services.loads:
            install = functools.partial(services.registry.install, load=load, replaced=replaced)
            await services.coordinator.run_job(CallKey(), install)

    def _loaded(self) -> dict[int, Model]:
        return dict(self._services.catalog.versions(self._namespace, self._name))

    def _is_lost(self, model: Model) -> bool:
        """Returns whether a version is lost, and its files would bring it back as it was."""
        return model.only_reads and self._services.replicas.is_lost(model)

    def _note(self, error: Error) -> None:
        if self.problem is None or self.problem.message != error.message:
            log.warning("model %r: %s", self._name, error)
        self.problem = error.with_traceback(None)


def _wanted(policy: ModelConfig.VersionPolicy, found: Sequence[int]) -> tuple[list[int], int]:
    """Returns the versions that may be served, the highest first, and how many of them should be."""
    numbers = sorted(set(policy.specific.versions) if policy.HasField("specific") else found, reverse=True)
    is_latest = policy.WhichOneof("policy_choice") in (None, "latest")
    return numbers, policy.latest.num_versions or 1 if is_latest else len(numbers)


async def _fingerprint(folder: Folder) -> object:
    return await on_thread(lambda: (folder.label, *folder.fingerprint(_PARTS)))


def _own_batching(folder: Folder) -> BatchingParameters | None:
    if not folder.exists(_BATCHING_FILE):
        return None
    BatchingPolicy.of(parameters := config.read_from(BatchingParameters, folder, _BATCHING_FILE))
    return parameters
