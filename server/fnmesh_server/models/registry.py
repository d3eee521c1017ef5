"""Loads, replaces and unloads models. One journal write makes each change, so none is half made."""

import asyncio
from collections.abc import Awaitable, Callable

from grpc import StatusCode

from fnmesh_graph.library import check_name
from fnmesh_protos import model_files
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.v1 import journal_pb2
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server import arguments, records
from fnmesh_server.calls import Reply
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.models import loading
from fnmesh_server.models.calls import call_signature, preparing_call
from fnmesh_server.models.model import Model
from fnmesh_server.outcomes import Key
from fnmesh_server.requests import key_of
from fnmesh_server.tasks import Turns, on_thread, uninterrupted
from fnmesh_server.variables.staging import Staging, empty_scope
from fnmesh_storage import model_functions
from fnmesh_storage.files import Folder
from fnmesh_storage.saved_model import open_saved_model


class Registry:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._catalog = coordinator.catalog
        self._turns = Turns()
        self._retiring: set[asyncio.Task[None]] = set()

    async def load(
        self, request: pb.LoadRequest, folder: Folder, send: Callable[[pb.LoadEvent], Awaitable[None]]
    ) -> pb.ModelInfo:
        key = key_of(request)
        suggested, numbered = model_files.name_and_version(request.source)
        namespace, name = key[0], request.name or suggested
        check_name("namespace", namespace)
        check_name("model", name)
        async with self._turns.of((namespace, name)):
            if (earlier := self._coordinator.earlier_response(key)) is not None:
                return pb.ModelInfo.FromString(earlier)
            old = self._catalog.view(namespace).models.get(name)
            if old is not None and not request.replace:
                raise Error(
                    StatusCode.ALREADY_EXISTS,
                    f"a model is already named {name!r}; "
                    "pass replace=True (--replace in a shell), unload it, or choose another name",
                )
            progress = loading.Progress(send)
            async with Staging(self._coordinator, progress.advance) as staging:
                with await on_thread(open_saved_model, folder) as saved:
                    functions = await on_thread(model_functions.cut_model, saved)
                    versions = (saved.version, numbered, 1 if old is None else old.record.version + 1)
                    record = journal_pb2.Model(
                        namespace=namespace,
                        name=name,
                        scope=staging.scope,
                        version=next(version for version in versions if version is not None),
                        source=request.source,
                        library=functions.serving,
                        signatures=saved.signatures,
                    )
                    model = await on_thread(Model, record)
                    try:
                        await loading.set_up(self._coordinator, saved, functions, model, staging, progress)
                        await self._rehearse(model, request)
                        staging.check_whole()
                        return await uninterrupted(self._publish(key, model, staging))
                    finally:
                        if not staging.kept:
                            loading.forget_plans(self._coordinator, model.library)

    async def unload(self, request: pb.UnloadRequest) -> None:
        key = key_of(request)
        async with self._turns.of((key[0], request.name)):
            if self._coordinator.earlier_response(key) is None:
                await uninterrupted(self._withdraw(key, self._catalog.model(key[0], request.name)))

    def describe(self, model: Model) -> pb.ModelInfo:
        held = [v.info for v in self._catalog.view(model.scope).variables.values() if v.info is not None]
        return pb.ModelInfo(
            name=model.name,
            version=model.record.version,
            source=model.record.source,
            signatures={key: model_functions.describe(item) for key, item in model.record.signatures.items()},
            size=sum(info.size for info in held),
            devices=sorted({info.device for info in held}),
            lost=any(info.lost for info in held),
        )

    async def _rehearse(self, model: Model, request: pb.LoadRequest) -> None:
        """Prepares every signature and makes the warm-up calls, so that a bad model never takes a request."""
        for signature in {item.function: item for item in model.signatures.values()}.values():
            await self._coordinator.run(preparing_call(model, signature))
        for warm_up in request.warm_up:
            names = list(warm_up.inputs)
            values = [warm_up.inputs[name] for name in names]
            try:
                arguments.declared_bytes(values)
                if None in (value.WhichOneof("kind") for value in values):
                    raise invalid("an input has no value")
                given = arguments.decode(values, {})
                await self._coordinator.run(
                    call_signature(model, warm_up.signature, names, given, namespace=model.scope)
                )
            except Error as error:
                error.message = f"the warm-up failed, so the model was not loaded: {error.message}"
                raise

    async def _publish(self, key: Key, model: Model, staging: Staging) -> pb.ModelInfo:
        info = self.describe(model)
        await self._coordinator.record(
            key, [records.of_model(model.record)], Reply(info.SerializeToString(), [])
        )
        models = self._catalog.open(key[0]).models
        old, models[model.name] = models.get(model.name), model
        staging.kept = True
        if old is not None:
            await self._retire(old)
        return info

    async def _withdraw(self, key: Key, model: Model) -> None:
        await self._coordinator.record(key, [records.without_model(model.record)], Reply(b"", []))
        del self._catalog.view(key[0]).models[model.name]
        self._catalog.drop_if_empty(key[0])
        await self._retire(model)

    async def _retire(self, model: Model) -> None:
        """Frees a model now or, if calls are using it, when they end."""

        async def free() -> None:
            await model.idle.wait()
            loading.forget_plans(self._coordinator, model.library)
            await empty_scope(self._coordinator, model.scope)

        task = asyncio.create_task(free())
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)
        if model.idle.is_set():
            await task
