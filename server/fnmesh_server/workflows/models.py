"""Loads, replaces and unloads models. Each is one commit, so a model is never half there."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from grpc import StatusCode

from fnmesh_graph.library import check_name
from fnmesh_protos import model_files
from fnmesh_protos.errors import Error
from fnmesh_protos.v1 import journal_pb2
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server.coordinator import Coordinator, Transaction
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import SetModel
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.model import Model
from fnmesh_server.tasks import on_thread
from fnmesh_server.transactions import invocations
from fnmesh_server.transactions.arguments import Argument
from fnmesh_server.transactions.operations import (
    Goal,
    Request,
)
from fnmesh_server.workflows.loading import ModelLoader, Progress, without_inputs
from fnmesh_server.workflows.staging import Staging, empty_scope
from fnmesh_storage import model_functions
from fnmesh_storage.files import Folder
from fnmesh_storage.saved_model import open_saved_model


class WarmUp(NamedTuple):
    """A call that must succeed before a model takes any other."""

    signature: str
    names: Sequence[str]
    arguments: Sequence[Argument]


class _ModelLock(NamedTuple):
    namespace: str
    name: str


class ModelRegistry:
    def __init__(self, coordinator: Coordinator, catalog: Catalog, membership: Membership) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._loader = ModelLoader(coordinator, catalog, membership)
        self._freeing: set[asyncio.Task[None]] = set()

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
        name = request.name or suggested
        check_name("model", name)
        async with self._coordinator.reserve({_ModelLock(namespace, name): True}):
            old = self._catalog.namespace(namespace).models.get(name)
            if old is not None and not request.replace:
                raise Error(
                    StatusCode.ALREADY_EXISTS,
                    f"a model is already named {name!r}; "
                    "pass replace=True (--replace in a shell), unload it, or choose another name",
                )
            progress = Progress(send)
            async with Staging(self._coordinator, self._catalog, progress.advance) as staging:
                with await on_thread(open_saved_model, folder) as saved:
                    functions = await on_thread(model_functions.cut_model, saved)
                    versions = (saved.version, numbered, 1 if old is None else old.record.version + 1)
                    record = journal_pb2.Model(
                        namespace=namespace,
                        name=name,
                        version=next(version for version in versions if version is not None),
                        source=request.source,
                        library=functions.serving,
                        signatures=saved.signatures,
                    )
                    model = await on_thread(Model, record, staging.scope)
                    try:
                        await self._loader.set_up(saved, functions, model, staging, progress)
                        await self._warm_up(model, warm_ups)
                        staging.check_nothing_lost()
                        await transaction.commit(
                            [SetModel(namespace, name, model)], describe_model(self._catalog, model)
                        )
                        staging.kept = True
                    finally:
                        if not staging.kept:
                            self._coordinator.forget_plans(model.library)
            if old is not None:
                await self._free(old)

    async def unload(self, transaction: Transaction, namespace: str, request: pb.UnloadRequest) -> None:
        async with self._coordinator.reserve({_ModelLock(namespace, request.name): True}):
            model = self._catalog.model(namespace, request.name)
            await transaction.commit([SetModel(namespace, model.name, None)], pb.UnloadResponse())
            await self._free(model)

    async def _warm_up(self, model: Model, calls: Sequence[WarmUp]) -> None:
        """Prepares every signature and makes the warm-up calls, so that a bad model never takes a request."""
        for signature in {item.function: item for item in model.signatures.values()}.values():
            await self._coordinator.run(Request(without_inputs(model, signature), goal=Goal.PREPARE))
        for call in calls:
            try:
                await self._coordinator.run(Request(invocations.call_signature(model, *call)))
            except Error as error:
                error.message = f"the warm-up failed, so the model was not loaded: {error.message}"
                raise

    async def _free(self, model: Model) -> None:
        """Frees a model's memory now or, if calls are using it, when they have ended."""
        is_in_use = self._coordinator.is_locked(model.scope)
        self._coordinator.forget_plans(model.library)
        task = asyncio.create_task(empty_scope(self._coordinator, self._catalog, model.scope))
        self._freeing.add(task)
        task.add_done_callback(self._freeing.discard)
        if not is_in_use:
            await task


def describe_model(catalog: Catalog, model: Model) -> pb.ModelInfo:
    held = [resource.info for resource in catalog.resources_in(model.scope)]
    return pb.ModelInfo(
        name=model.name,
        version=model.record.version,
        source=model.record.source,
        signatures={key: model_functions.describe(item) for key, item in model.record.signatures.items()},
        size=sum(info.size for info in held),
        devices=sorted({info.device for info in held}),
        lost=any(info.lost for info in held),
    )
