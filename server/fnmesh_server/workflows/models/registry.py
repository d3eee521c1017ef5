"""Loads, replaces and unloads models. Each is one commit, so a model is never half there."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.message import Message
from grpc import StatusCode

from fnmesh_graph.library import check_name
from fnmesh_protos import model_files
from fnmesh_protos.errors import Error, not_found
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import journal_pb2
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_protos.v1.serving_config_pb2 import BatchingParameters
from fnmesh_protos.v1.serving_pb2 import ModelVersionStatus
from fnmesh_server.coordinator import Coordinator, Transaction
from fnmesh_server.serving.batching import BatchingPolicy
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import Change, DropModel, SetModel, SetWatch
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.model import Model, Replica
from fnmesh_server.tasks import on_thread
from fnmesh_server.workflows.models import warming
from fnmesh_server.workflows.models.loading import ModelLoader, Progress
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.models.routing import RoutePublisher
from fnmesh_server.workflows.models.warming import WarmUp
from fnmesh_server.workflows.staging import Staging, empty_scope
from fnmesh_storage.files import Folder
from fnmesh_storage.saved_model import open_saved_model

log = logging.getLogger(__name__)

_MAX_REPLICAS = 1 << 20


class _ModelLock(NamedTuple):
    namespace: str
    name: str


async def _always() -> None:
    pass


@dataclass(frozen=True)
class Load:
    """Says what to load, and how."""

    namespace: str
    name: str
    source: str
    folder: Folder
    version: int  # unless the folder turns out to hold numbered ones
    replicas: int
    batching: BatchingParameters | None
    tags: Collection[str] = ()
    warm_ups: Sequence[WarmUp] = ()
    # How often to replay the model's warm-up file. With None, once if that is harmless, and it may fail.
    warm_up_rounds: int | None = None
    progress: Progress = field(default_factory=Progress)
    confirm: Callable[[], Awaitable[None]] = _always  # may refuse the model at the last moment


class ModelRegistry:
    def __init__(
        self, coordinator: Coordinator, catalog: Catalog, membership: Membership, routes: RoutePublisher
    ) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._routes = routes
        self._loader = ModelLoader(coordinator, catalog, membership)
        self._replicas = Replicas(catalog, membership)
        self._freeing: set[asyncio.Task[None]] = set()

    def locked(self, namespace: str, *names: str) -> AbstractAsyncContextManager[object]:
        """Returns the lock that whoever changes the versions or the replicas of these models must hold."""
        return self._coordinator.reserve({_ModelLock(namespace, name): True for name in names})

    async def load(
        self,
        transaction: Transaction,
        namespace: str,
        request: pb.LoadRequest,
        folder: Folder,
        warm_ups: Sequence[WarmUp],
        send: Callable[[pb.LoadEvent], Awaitable[None]],
    ) -> None:
        suggested, numbered = model_files.name_and_version(request.source)
        name, replicas = request.name or suggested, min(request.replicas or 1, _MAX_REPLICAS)
        check_name("model", name)
        if (batching := request.batching if request.HasField("batching") else None) is not None:
            BatchingPolicy.of(batching)
        source, watch = request.source, None
        if request.watch:
            config = {"name": name, "base_path": source}
            watch = journal_pb2.Watch(
                namespace=namespace, config=config, replicas=replicas, batching=batching
            )
            if not (found := await on_thread(model_files.numbered_versions, folder)):
                raise not_found(f"{source} has no numbered versions to watch; export the model to {source}/1")
            numbered, folder = max(found), folder.child(found[max(found)])
            source = folder.label
        async with self.locked(namespace, name):
            old = self._catalog.versions(namespace, name)
            if (old or name in self._catalog.namespace(namespace).watches) and not request.replace:
                raise Error(
                    StatusCode.ALREADY_EXISTS,
                    f"a model is already named {name!r}; "
                    "pass replace=True (--replace in a shell), unload it, or choose another name",
                )
            version = max(old, default=0) + 1 if numbered is None else numbered
            load = Load(
                namespace,
                name,
                source,
                folder,
                version,
                replicas,
                batching,
                warm_ups=warm_ups,
                progress=Progress(send),
            )
            await self.install(transaction, load, list(old.values()), [SetWatch(namespace, name, watch)])

    async def unload(self, transaction: Transaction, namespace: str, request: pb.UnloadRequest) -> None:
        async with self.locked(namespace, request.name):
            if request.name not in self._catalog.namespace(namespace).watches:
                self._catalog.model(namespace, request.name)  # it raises if there is none
            old = list(self._catalog.versions(namespace, request.name).values())
            await self.drop(transaction, old, [SetWatch(namespace, request.name, None)], pb.UnloadResponse())

    async def install(
        self, transaction: Transaction, load: Load, replaced: Sequence[Model], changes: Sequence[Change] = ()
    ) -> None:
        """Loads a version, and commits it in place of others, along with `changes`.

        It needs the model's lock.
        """
        async with contextlib.AsyncExitStack() as stack:
            stagings: list[Staging] = []
            try:
                model = await self._stage(load, stack, stagings)
                await load.confirm()
            finally:  # a worker's death is the cause of whatever else went wrong
                for staging in stagings:
                    staging.check_nothing_lost()
            info = self._replicas.describe(model)
            info.versions[:] = sorted({*info.versions} - {old.version for old in replaced} | {model.version})
            await transaction.commit([*map(DropModel, replaced), SetModel(model), *changes], info)
            for staging in stagings:
                staging.kept = True
        for key, reason in model.record.refusals.items():
            log.warning("the signature %r of %r was left out: %s", key, model.name, reason.message)
        self._routes.set_status(model.namespace, model.name, model.version, ModelVersionStatus.AVAILABLE)
        await self._retire(replaced, model.replicas)

    async def drop(
        self, transaction: Transaction, models: Sequence[Model], changes: Sequence[Change], response: Message
    ) -> None:
        """Unloads versions in one commit, along with `changes`. It needs their models' locks."""
        await transaction.commit([*map(DropModel, models), *changes], response)
        await self._retire(models)

    async def free(self, replicas: Sequence[Replica]) -> None:
        """Frees the memory of replicas now or, if calls are using one, when those have ended."""
        for scope, _ in replicas:
            is_in_use = self._coordinator.is_locked(scope)
            task = asyncio.create_task(empty_scope(self._coordinator, self._catalog, scope))
            self._freeing.add(task)
            task.add_done_callback(self._freeing.discard)
            if not is_in_use:
                await task

    async def _stage(self, load: Load, stack: contextlib.AsyncExitStack, stagings: list[Staging]) -> Model:
        """Returns a model that is ready for calls.

        What it holds goes with `stack`, unless `stagings` are kept.
        """
        first = await stack.enter_async_context(
            Staging(self._coordinator, self._catalog, load.progress.advance, load.namespace)
        )
        stagings.append(first)
        saved = stack.enter_context(await on_thread(open_saved_model, load.folder, load.tags))
        record = journal_pb2.Model(
            namespace=load.namespace,
            name=load.name,
            version=load.version if saved.version is None else saved.version,
            source=load.source,
            wanted_replicas=load.replicas,
            batching=load.batching,
        )
        model, functions = await self._loader.cut(saved, record, first.scope)
        stack.callback(lambda: None if first.kept else self._coordinator.forget_plans(model.library))
        self._replicas.check_wanted(model)
        await self._loader.set_up(saved, functions, model, first, load.progress)
        for worker in self._replicas.first_destinations(model):
            stagings.append(await stack.enter_async_context(Staging(self._coordinator, self._catalog)))
            copy = await self._replicas.copy(model.replicas[0], stagings[-1], worker)
            model = model.with_replicas([*model.replicas, copy])
        await warming.prepare(self._coordinator, model)
        self._check_no_signature_is_lost(model)
        await warming.make_calls(self._coordinator, model, load.warm_ups)
        if load.warm_up_rounds is not None:
            await warming.replay_file(self._coordinator, model, saved.folder, load.warm_up_rounds)
        elif model.only_reads:
            try:
                await warming.replay_file(self._coordinator, model, saved.folder, 1)
            except Error as error:
                log.warning("%r is loaded without its warm-up: %s", model.name, error)
        return model

    def _check_no_signature_is_lost(self, model: Model) -> None:
        """Refuses a new version in which a signature cannot run that the one in service has."""
        versions = self._catalog.versions(model.namespace, model.name)
        for key, reason in model.record.refusals.items():
            if versions and key in versions[max(versions)].signatures:
                error = rpc.from_failure(reason)
                error.message = (
                    f"the signature {key!r} is in service, and its new version cannot run: {error.message}"
                )
                raise error

    async def _retire(self, models: Sequence[Model], new: Sequence[Replica] = ()) -> None:
        """Frees versions that have left the catalog, once no front end sends them requests."""
        ended = [
            model
            for model in models
            if model.version not in self._catalog.versions(model.namespace, model.name)
        ]
        for model in ended:
            self._routes.set_status(model.namespace, model.name, model.version, ModelVersionStatus.UNLOADING)
        await self._routes.publish(new)
        for model in models:
            self._coordinator.forget_plans(model.library)
            await self.free(model.replicas)
        for model in ended:
            self._routes.set_status(model.namespace, model.name, model.version, ModelVersionStatus.END)
