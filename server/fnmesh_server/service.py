"""The RPCs of the Mesh service."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from fnmesh_graph.building import function_debug_info, split_debug_info
from fnmesh_graph.library import Library
from fnmesh_protos import rpc, tensors
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server import gradients
from fnmesh_server.calls import Reply
from fnmesh_server.catalog import DEFAULT_NAMESPACE, Namespace
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.handlers import parse
from fnmesh_server.intake import Intake, key_of
from fnmesh_server.outcomes import result_bytes
from fnmesh_server.registrar import Change, Registrar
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
        def work_out(library: Library) -> Change:
            stacks = split_debug_info(request.debug_info)
            for main in request.library.function[-1:]:
                stacks.setdefault(
                    main.signature.name, function_debug_info(request.debug_info, main.signature.name)
                )
            return library.adding(request.library, self._has_kernel, stacks), pb.RegisterResponse()

        await self._registrar.change(key_of(request), work_out)
        return pb.RegisterResponse()

    async def Differentiate(self, request: pb.DifferentiateRequest, context: Any) -> pb.FunctionInfo:
        def work_out(library: Library) -> Change:
            derived = gradients.derive(library, request)
            changed = library.adding(derived, self._has_kernel)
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
        waits = [asyncio.create_task(event.wait()) for event in (removal, self._intake.closing)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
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
        variables = _select(self._view(request).variables, request.name)
        return pb.ListVariablesResponse(
            variables=[
                variable.info
                for variable in variables
                if variable.info is not None and not variable.is_transient
            ]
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

    def _has_kernel(self, op: str) -> bool:
        # Before any worker has joined, nobody knows which kernels there are. Planning checks again.
        kernels = self._coordinator.cluster.kernels
        return op in kernels or not kernels

    def _view(self, request: Any) -> Namespace:
        return self._coordinator.catalog.view(request.namespace or DEFAULT_NAMESPACE)


def _select(entries: dict[str, Any], name: str) -> list[Any]:
    if not name:
        return [entries[key] for key in sorted(entries)]
    return [entries[name]] if name in entries else []
