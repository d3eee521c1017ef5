"""The RPCs of the Mesh service. Each checks its request, and hands it to the core or to a workflow."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

from fnmesh_protos import tensors
from fnmesh_protos.errors import invalid
from fnmesh_protos.transport import staging
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server.api import values
from fnmesh_server.api.admission import Admission
from fnmesh_server.api.handlers import parse
from fnmesh_server.api.models import Models
from fnmesh_server.api.requests import key_of, namespace_of, permitted_namespace
from fnmesh_server.api.sessions.call_socket import CallSocketServer
from fnmesh_server.api.sessions.session import Session
from fnmesh_server.api.sessions.stream import CallStream
from fnmesh_server.api.upload import LoadStream
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.auth.calls import check_path
from fnmesh_server.coordinator import Coordinator, Transaction
from fnmesh_server.monitoring.profiling import Profiler
from fnmesh_server.planning.capacity import Capacity
from fnmesh_server.state.catalog import Catalog, Namespace
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.outcomes import CallKey
from fnmesh_server.state.resources import Reference, ResourceKey, Scope
from fnmesh_server.tasks import first_of
from fnmesh_server.transactions.quotas import QuotaError
from fnmesh_server.workflows import backups, explaining, proposals, snapshots
from fnmesh_server.workflows.checkpoints import Checkpoints
from fnmesh_server.workflows.draining import Drainer
from fnmesh_server.workflows.functions import FunctionRegistry
from fnmesh_server.workflows.models.warming import WarmUp
from fnmesh_storage.files import Access

M = TypeVar("M", bound=Message)


@dataclass
class MeshService:
    coordinator: Coordinator
    catalog: Catalog
    membership: Membership
    admission: Admission
    open_session: Callable[..., Session]
    profiler: Profiler
    access: Access  # the files that the coordinator may read and write
    call_socket: CallSocketServer
    link: pb.JoinResponse | None  # None for a private mesh
    models: Models
    tasks: dict[str, list[str]]  # the addresses for TensorFlow's own clients, by job

    def __post_init__(self) -> None:
        self._capacity = Capacity(self.catalog, self.membership)
        self._functions = FunctionRegistry(self.coordinator, self.catalog, self.membership)
        self._checkpoints = Checkpoints(self.coordinator, self.catalog, self._capacity, self.access)
        self._drainer = Drainer(
            self.coordinator, self.catalog, self.membership, self.models.repairer, self.models.routes
        )

    async def Call(self, request: pb.CallRequest, context: Any) -> pb.CallResponse:
        await self.admission.check_open(context)
        reply = await self.admission.call(request)
        response = pb.CallResponse.FromString(reply.response)
        for result in reply.results:
            if isinstance(result, Staged):  # it has joined a call of the same id on a call socket
                raise staging.lost()
            response.results.append(
                result.to_proto()
                if isinstance(result, Reference)
                else pb.Value(tensor=tensors.to_proto(result, listed=not request.raw_results))
            )
        return response

    async def CallStream(self, context: Any) -> None:
        await CallStream(self.open_session, self.admission.closing, context).serve()

    async def OpenShortcut(self, request: pb.OpenShortcutRequest, context: Any) -> pb.Shortcut:
        """Says where the call socket is. The RPC keeps the name under which it was released."""
        return self.call_socket.endpoint_for(CALLER.get())

    async def Cancel(self, request: pb.CancelRequest, context: Any) -> pb.CancelResponse:
        if not request.call_id:
            raise invalid("give the id of the call to cancel")
        return await self.admission.cancel(key_of(request))

    async def Explain(self, request: pb.CallRequest, context: Any) -> pb.Plan:
        with self.admission.planning(request) as operation:
            name = request.function or request.signature.signature
            return await explaining.explain(self.coordinator, self.catalog, operation, name)

    async def Place(self, request: pb.PlaceRequest, context: Any) -> pb.PlaceResponse:
        scope = Scope(namespace_of(request.namespace))
        use = pb.CallRequest(namespace=request.namespace, function=request.function, args=request.args)
        with self.admission.planning(use) if request.function else contextlib.nullcontext() as operation:
            return await proposals.place(
                self.coordinator, self.catalog, self._capacity, scope, request.variables, operation
            )

    async def Snapshot(self, request: pb.SnapshotRequest, context: Any) -> None:
        scope = Scope(namespace_of(request.namespace))
        variables = [values.reference_to(ref, scope) for ref in request.variables]
        with self.admission.counting(CallKey(scope.name)):
            await snapshots.snapshot(self.coordinator, self.catalog, variables, _sender(context))

    async def Profile(self, context: Any) -> None:
        if not isinstance(raw := await context.read(), bytes):
            raise invalid("a profile starts with a request")
        namespace = permitted_namespace(parse(pb.ProfileRequest, raw).namespace, "Profile")
        await self.profiler.record(namespace, context.read(), _sender(context))

    async def Register(self, request: pb.RegisterRequest, context: Any) -> pb.RegisterResponse:
        return await self._job(pb.RegisterResponse, self._functions.register, request)

    async def Differentiate(self, request: pb.DifferentiateRequest, context: Any) -> pb.FunctionInfo:
        return await self._job(pb.FunctionInfo, self._functions.differentiate, request)

    async def RemoveFunction(
        self, request: pb.RemoveFunctionRequest, context: Any
    ) -> pb.RemoveFunctionResponse:
        return await self._job(pb.RemoveFunctionResponse, self._functions.remove, request)

    async def GetFunction(self, request: pb.GetFunctionRequest, context: Any) -> pb.GetFunctionResponse:
        entry = self._namespace(request).library.entry(request.name)
        return pb.GetFunctionResponse(
            definition=entry.definition, debug_info=entry.debug_info, gradient=entry.gradient
        )

    async def WatchFunction(
        self, request: pb.GetFunctionRequest, context: Any
    ) -> AsyncIterator[pb.FunctionEvent]:
        removal = self._functions.removal(self._namespace(request).library.entry(request.name))
        yield pb.FunctionEvent()
        await first_of(removal.wait(), self.admission.closing.wait())
        if removal.is_set():
            yield pb.FunctionEvent(removed=True)

    async def ListFunctions(self, request: pb.ListRequest, context: Any) -> pb.ListFunctionsResponse:
        response = pb.ListFunctionsResponse()
        for entry in _select(self._namespace(request).library.entries, request.name):
            response.functions.add(signature=entry.definition.signature, registrations=entry.count)
        return response

    async def ListVariables(self, request: pb.ListRequest, context: Any) -> pb.ListVariablesResponse:
        scope = Scope(namespace_of(request.namespace))
        keys = (
            [ResourceKey(scope, request.name)] if request.name else sorted(self.catalog.variable_keys(scope))
        )
        return pb.ListVariablesResponse(variables=filter(None, map(self.catalog.describe, keys)))

    async def ListWorkers(self, request: pb.ListWorkersRequest, context: Any) -> pb.ListWorkersResponse:
        response = pb.ListWorkersResponse(jobs=[{"name": j, "addresses": a} for j, a in self.tasks.items()])
        for name, worker in self.membership.workers.items():
            response.workers.add(
                name=name,
                pid=worker.join.pid,
                alive=worker.is_up,
                devices=worker.devices,
                memory_used=self.catalog.bytes_held[name],
                memory_limit=worker.join.memory_limit,
                draining=worker.draining,
            )
        return response

    async def Load(self, context: Any) -> None:
        await self.admission.check_open(context)
        with contextlib.closing(LoadStream(context)) as stream:
            request = await stream.request()
            namespace = permitted_namespace(request.namespace, "Load")
            if not request.files:
                check_path(CALLER.get(), self.access, "Load", namespace, request.source)
            if request.watch and request.files:
                raise invalid("the coordinator reads a watched folder itself; offer no files")
            folder = stream.folder(request) if request.files else self.access.folder(request.source)
            warm_ups = list(map(_warm_up, request.warm_up))
            loaded = await self._job(
                pb.ModelInfo, self.models.registry.load, request, folder, warm_ups, stream.send
            )
            await stream.send(pb.LoadEvent(loaded=loaded))

    async def Unload(self, request: pb.UnloadRequest, context: Any) -> pb.UnloadResponse:
        return await self._job(pb.UnloadResponse, self.models.registry.unload, request)

    async def ListModels(self, request: pb.ListRequest, context: Any) -> pb.ListModelsResponse:
        models = _select(self._namespace(request).models, request.name)
        return pb.ListModelsResponse(models=(self.models.replicas.describe(own[max(own)]) for own in models))

    async def Save(self, request: pb.CheckpointRequest, context: Any) -> pb.CheckpointResponse:
        await self.admission.check_open(context)
        self._check_prefix("Save", request)
        return await self._job(pb.CheckpointResponse, self._checkpoints.save, request)

    async def Restore(self, request: pb.CheckpointRequest, context: Any) -> pb.CheckpointResponse:
        await self.admission.check_open(context)
        self._check_prefix("Restore", request)
        return await self._job(pb.CheckpointResponse, self._checkpoints.restore, request)

    async def Join(self, request: pb.JoinRequest, context: Any) -> pb.JoinResponse:
        if self.link is None:
            raise invalid("a private mesh takes no other workers; start the coordinator with `fnmesh serve`")
        CALLER.get().changed("Join", subject=context.peer())
        return self.link

    async def Drain(self, request: pb.DrainRequest, context: Any) -> pb.DrainResponse:
        await self.admission.check_open(context)
        return await self._job(pb.DrainResponse, self._drainer.drain, request)

    async def Backup(self, request: pb.BackupRequest, context: Any) -> None:
        await self.admission.check_open(context)
        CALLER.get().changed("Backup", subject=context.peer())
        await backups.Backup(self.coordinator, self.catalog, self.membership, _sender(context)).run()

    async def _job(
        self, response: type[M], work: Callable[..., Awaitable[None]], request: Any, *args: Any
    ) -> M:
        """Runs `work(transaction, namespace, request, *args)` once for the request's call id."""
        key, caller, action = key_of(request), CALLER.get(), work.__name__.title()
        namespace = key.namespace if hasattr(request, "namespace") else ""  # a drain is for the whole mesh

        async def run(transaction: Transaction) -> None:
            try:
                await work(transaction, key.namespace, request, *args)
            except QuotaError as error:
                raise caller.refused(action, namespace, error) from None
            caller.changed(action, namespace, _subject(request))

        with self.admission.counting(key._replace(namespace=namespace)):
            return parse(response, await self.coordinator.run_job(key, run))

    def _check_prefix(self, action: str, request: pb.CheckpointRequest) -> None:
        folder = request.prefix.rpartition("/")[0] or "."
        check_path(CALLER.get(), self.access, action, namespace_of(request.namespace), folder)

    def _namespace(self, request: Any) -> Namespace:
        return self.catalog.namespace(namespace_of(request.namespace))


def _sender(context: Any) -> Callable[[Message], Awaitable[None]]:
    return lambda message: context.write(message.SerializeToString())


def _subject(request: Any) -> str:
    """Returns what a job's request is about, for the audit log."""
    if isinstance(request, pb.RegisterRequest):
        return ",".join(function.signature.name for function in request.library.function[-1:])
    fields = ("name", "function", "source", "prefix", "worker")
    return next(filter(None, (getattr(request, field, "") for field in fields)), "")


def _select(entries: dict[str, Any], name: str) -> list[Any]:
    if not name:
        return [entries[key] for key in sorted(entries)]
    return [entries[name]] if name in entries else []


def _warm_up(call: pb.LoadRequest.WarmUp) -> WarmUp:
    names = list(call.inputs)
    given = [call.inputs[name] for name in names]
    values.declared_bytes(given)
    if None in (value.WhichOneof("kind") for value in given):
        raise invalid("the warm-up failed, so the model was not loaded: an input has no value")
    return WarmUp(call.signature, names, values.decode(given, Scope(""), {}))
