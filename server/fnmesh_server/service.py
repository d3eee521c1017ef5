"""The RPCs of the Mesh service."""

import asyncio
from typing import Any

import grpc

from fnmesh_protos import rpc, tensors
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server.calls import Reply
from fnmesh_server.catalog import DEFAULT_NAMESPACE, Namespace
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.intake import Intake, key_of
from fnmesh_server.outcomes import result_bytes
from fnmesh_server.registrar import Registrar
from fnmesh_server.stream import CallStream

# Listed values can take several times the bytes of raw ones.
_MAX_UNARY_RESULT_BYTES = rpc.MAX_MESSAGE_BYTES // 8


class MeshService:
    def __init__(self, coordinator: Coordinator, intake: Intake, invitation: pb.JoinResponse | None) -> None:
        self._coordinator = coordinator
        self._intake = intake
        self._registrar = Registrar(coordinator)
        self._invitation = invitation

    async def Call(self, request: pb.CallRequest, context: Any) -> pb.CallResponse:
        if self._intake.closing.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the coordinator is shutting down")
        answered: asyncio.Future[Reply | Error] = asyncio.Future()
        ticket = self._intake.admit(request)
        try:
            ticket.start({}, answered.set_result)
            answer = await asyncio.shield(answered)
        finally:
            ticket.close()
        if isinstance(answer, Error):
            raise answer
        if result_bytes(answer.results) > _MAX_UNARY_RESULT_BYTES:
            raise exhausted(
                "the call took effect, but its results are too large for one message; use CallStream"
            )
        response = pb.CallResponse.FromString(answer.response)
        response.results.extend(
            pb.Value(tensor=tensors.to_proto(result, listed=not request.raw_results))
            for result in answer.results
        )
        return response

    async def CallStream(self, context: Any) -> None:
        await CallStream(self._intake, self._coordinator.outcomes, context).serve()

    async def Cancel(self, request: pb.CancelRequest, context: Any) -> pb.CancelResponse:
        if not request.call_id:
            raise invalid("give the id of the call to cancel")
        return pb.CancelResponse(cancelled=await self._coordinator.cancel(key_of(request)))

    async def Explain(self, request: pb.CallRequest, context: Any) -> pb.Plan:
        ticket = self._intake.admit(request)
        try:
            plan = await self._coordinator.explain(self._intake.to_call(request, {}))
        finally:
            ticket.close()
        nodes = [
            pb.Plan.Node(
                name=node.name,
                op=node.op,
                device=node.device,
                reason=node.reason,
                inputs=[ref.name for ref in node.inputs],
            )
            for node in plan.placed.walk()
        ]
        transfers = [
            pb.Plan.Transfer(tensor=tensor, source=source, destination=to)
            for tensor, source, to in plan.transfers
        ]
        return pb.Plan(function=request.function, nodes=nodes, transfers=transfers)

    async def Register(self, request: pb.RegisterRequest, context: Any) -> pb.RegisterResponse:
        kernels = self._coordinator.cluster.kernels
        # Before any worker has joined, nobody knows which kernels there are. Planning checks again.
        await self._registrar.change(
            key_of(request),
            lambda library: library.adding(request.library, lambda op: op in kernels or not kernels),
        )
        return pb.RegisterResponse()

    async def RemoveFunction(
        self, request: pb.RemoveFunctionRequest, context: Any
    ) -> pb.RemoveFunctionResponse:
        await self._registrar.change(key_of(request), lambda library: library.removing(request.name))
        return pb.RemoveFunctionResponse()

    async def GetFunction(self, request: pb.GetFunctionRequest, context: Any) -> pb.GetFunctionResponse:
        return pb.GetFunctionResponse(definition=self._view(request).library.find(request.name))

    async def ListFunctions(self, request: pb.ListRequest, context: Any) -> pb.ListFunctionsResponse:
        entries = _select(self._view(request).library.entries, request.name)
        return pb.ListFunctionsResponse(
            functions=[
                pb.FunctionInfo(signature=entry.definition.signature, registrations=entry.count)
                for entry in entries
            ]
        )

    async def ListVariables(self, request: pb.ListRequest, context: Any) -> pb.ListVariablesResponse:
        variables = _select(self._view(request).variables, request.name)
        return pb.ListVariablesResponse(
            variables=[variable.info for variable in variables if variable.info is not None]
        )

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
            )
            for name, worker in self._coordinator.cluster.workers.items()
        ]
        return pb.ListWorkersResponse(workers=workers)

    async def Join(self, request: pb.JoinRequest, context: Any) -> pb.JoinResponse:
        if self._invitation is None:
            raise invalid("a private mesh takes no other workers; start the coordinator with `fnmesh serve`")
        return self._invitation

    def _view(self, request: Any) -> Namespace:
        return self._coordinator.catalog.view(request.namespace or DEFAULT_NAMESPACE)


def _select(entries: dict[str, Any], name: str) -> list[Any]:
    if not name:
        return [entries[key] for key in sorted(entries)]
    return [entries[name]] if name in entries else []
