"""The RPCs of the Mesh service."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fnmesh_graph.building import function_debug_info, split_debug_info
from fnmesh_graph.library import Library
from fnmesh_protos import tensors
from fnmesh_protos.errors import invalid
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server import explaining, gradients
from fnmesh_server.catalog import Namespace, namespace_of
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.handlers import parse
from fnmesh_server.intake import Intake
from fnmesh_server.models.registry import Registry
from fnmesh_server.models.upload import LoadStream
from fnmesh_server.placement.proposals import place
from fnmesh_server.registrar import Change, Registrar
from fnmesh_server.requests import key_of
from fnmesh_server.stream import CallStream
from fnmesh_server.tasks import first_of
from fnmesh_server.variables.checkpoints import Checkpoints
from fnmesh_server.variables.draining import Drainer
from fnmesh_server.variables.snapshots import snapshot
from fnmesh_storage.files import Access


class MeshService:
    def __init__(
        self,
        coordinator: Coordinator,
        intake: Intake,
        access: Access,
        shortcut: pb.Shortcut,
        invitation: pb.JoinResponse | None,
    ) -> None:
        self._coordinator = coordinator
        self._intake = intake
        self._registrar = Registrar(coordinator)
        self._access = access
        self._models = Registry(coordinator)
        self._checkpoints = Checkpoints(coordinator, access)
        self._drainer = Drainer(coordinator)
        self._shortcut = shortcut
        self._invitation = invitation

    async def Call(self, request: pb.CallRequest, context: Any) -> pb.CallResponse:
        answer = await self._intake.answer(request, context)
        response = pb.CallResponse.FromString(answer.response)
        response.results.extend(
            pb.Value(tensor=tensors.to_proto(result, listed=not request.raw_results))
            for result in answer.results
        )
        return response

    async def CallStream(self, context: Any) -> None:
        await CallStream(self._intake, context).serve()

    async def OpenShortcut(self, request: pb.OpenShortcutRequest, context: Any) -> pb.Shortcut:
        return self._shortcut

    async def Cancel(self, request: pb.CancelRequest, context: Any) -> pb.CancelResponse:
        if not request.call_id:
            raise invalid("give the id of the call to cancel")
        return pb.CancelResponse(cancelled=await self._coordinator.cancel(key_of(request)))

    async def Explain(self, request: pb.CallRequest, context: Any) -> pb.Plan:
        with self._intake.planning(request) as call:
            return await explaining.explain(
                self._coordinator, call, request.function or request.signature.signature
            )

    async def Place(self, request: pb.PlaceRequest, context: Any) -> pb.PlaceResponse:
        use = pb.CallRequest(namespace=request.namespace, function=request.function, args=request.args)
        with self._intake.planning(use) if request.function else contextlib.nullcontext() as call:
            return await place(self._coordinator, namespace_of(request.namespace), request.variables, call)

    async def Snapshot(self, request: pb.SnapshotRequest, context: Any) -> AsyncIterator[pb.Block]:
        async with contextlib.aclosing(snapshot(self._coordinator, request)) as blocks:
            async for block in blocks:
                yield block

    async def Profile(self, context: Any) -> None:
        await self._coordinator.profiler.serve(context)

    async def Register(self, request: pb.RegisterRequest, context: Any) -> pb.RegisterResponse:
        def work_out(library: Library) -> Change:
            stacks = split_debug_info(request.debug_info)
            for main in request.library.function[-1:]:
                stacks.setdefault(
                    main.signature.name, function_debug_info(request.debug_info, main.signature.name)
                )
            return library.adding(
                request.library, self._coordinator.has_kernel, stacks
            ), pb.RegisterResponse()

        await self._registrar.change(key_of(request), work_out)
        return pb.RegisterResponse()

    async def Differentiate(self, request: pb.DifferentiateRequest, context: Any) -> pb.FunctionInfo:
        def work_out(library: Library) -> Change:
            derived = gradients.derive(library, request)
            changed = library.adding(derived, self._coordinator.has_kernel)
            main = changed[derived.function[-1].signature.name]
            return changed, pb.FunctionInfo(signature=main.definition.signature, registrations=main.count)

        return parse(pb.FunctionInfo, await self._registrar.change(key_of(request), work_out))

    async def RemoveFunction(
        self, request: pb.RemoveFunctionRequest, context: Any
    ) -> pb.RemoveFunctionResponse:
        response = pb.RemoveFunctionResponse()
        await self._registrar.change(
            key_of(request), lambda library: (library.removing(request.name), response)
        )
        return response

    async def GetFunction(self, request: pb.GetFunctionRequest, context: Any) -> pb.GetFunctionResponse:
        entry = self._view(request).library.entry(request.name)
        return pb.GetFunctionResponse(
            definition=entry.definition, debug_info=entry.debug_info, gradient=entry.gradient
        )

    async def WatchFunction(
        self, request: pb.GetFunctionRequest, context: Any
    ) -> AsyncIterator[pb.FunctionEvent]:
        removal = self._registrar.removal(self._view(request).library.entry(request.name))
        yield pb.FunctionEvent()
        await first_of(removal.wait(), self._intake.closing.wait())
        if removal.is_set():
            yield pb.FunctionEvent(removed=True)

    async def ListFunctions(self, request: pb.ListRequest, context: Any) -> pb.ListFunctionsResponse:
        entries = _select(self._view(request).library.entries, request.name)
        return pb.ListFunctionsResponse(
            functions=[
                pb.FunctionInfo(signature=entry.definition.signature, registrations=entry.count)
                for entry in entries
            ]
        )

    async def ListVariables(self, request: pb.ListRequest, context: Any) -> pb.ListVariablesResponse:
        catalog, namespace = self._coordinator.catalog, namespace_of(request.namespace)
        infos = [catalog.describe(namespace, request.name)] if request.name else catalog.listed(namespace)
        return pb.ListVariablesResponse(variables=[info for info in infos if info is not None])

    async def ListWorkers(self, request: pb.ListWorkersRequest, context: Any) -> pb.ListWorkersResponse:
        held = self._coordinator.catalog.bytes_held
        workers = [
            pb.WorkerInfo(
                name=name,
                pid=worker.pid,
                alive=worker.alive,
                devices=worker.devices,
                memory_used=held[name],
                memory_limit=worker.memory_limit,
                draining=worker.draining,
            )
            for name, worker in self._coordinator.cluster.workers.items()
        ]
        return pb.ListWorkersResponse(workers=workers)

    async def Load(self, context: Any) -> None:
        await self._intake.check_open(context)
        with contextlib.closing(LoadStream(context)) as stream:
            request = await stream.request()
            folder = stream.folder(request) if request.files else self._access.folder(request.source)
            await stream.send(pb.LoadEvent(loaded=await self._models.load(request, folder, stream.send)))

    async def Unload(self, request: pb.UnloadRequest, context: Any) -> pb.UnloadResponse:
        await self._models.unload(request)
        return pb.UnloadResponse()

    async def ListModels(self, request: pb.ListRequest, context: Any) -> pb.ListModelsResponse:
        models = _select(self._view(request).models, request.name)
        return pb.ListModelsResponse(models=map(self._models.describe, models))

    async def Save(self, request: pb.CheckpointRequest, context: Any) -> pb.CheckpointResponse:
        await self._intake.check_open(context)
        return await self._checkpoints.save(request)

    async def Restore(self, request: pb.CheckpointRequest, context: Any) -> pb.CheckpointResponse:
        await self._intake.check_open(context)
        return await self._checkpoints.restore(request)

    async def Join(self, request: pb.JoinRequest, context: Any) -> pb.JoinResponse:
        if self._invitation is None:
            raise invalid("a private mesh takes no other workers; start the coordinator with `fnmesh serve`")
        return self._invitation

    async def Drain(self, request: pb.DrainRequest, context: Any) -> pb.DrainResponse:
        await self._intake.check_open(context)
        return await self._drainer.drain(request)

    def _view(self, request: Any) -> Namespace:
        return self._coordinator.catalog.view(namespace_of(request.namespace))


def _select(entries: dict[str, Any], name: str) -> list[Any]:
    if not name:
        return [entries[key] for key in sorted(entries)]
    return [entries[name]] if name in entries else []
