"""Runs calls of models through the core, on the least busy replica, or on another if its worker dies."""

import asyncio
import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.mesh_pb2 import CallRequest
from fnmesh_protos.v1.serving_pb2 import ModelSpec
from fnmesh_server import limits
from fnmesh_server.api.requests import to_operation
from fnmesh_server.auth.callers import CALLER, Caller
from fnmesh_server.coordinator import Coordinator, OnAnswer, clock
from fnmesh_server.serving.inference import Inference, ModelRequest, VersionGoneError
from fnmesh_server.serving.methods import ModelCall
from fnmesh_server.serving.routes import RouteTable, Version
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.model import Model, Replica
from fnmesh_server.state.outcomes import CANCELLED, CallKey, Reply
from fnmesh_server.transactions.operations import CallSignature, Request
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.models.routing import RoutePublisher
from fnmesh_server.workflows.models.targets import Targets

_POLL_SECONDS = 0.02


class CoreBackend:
    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        replicas: Replicas,
        routes: RoutePublisher,
        targets: Targets,
    ) -> None:
        self._targets = targets
        self._coordinator = coordinator
        self._catalog = catalog
        self._replicas = replicas
        self._routes = routes
        self._busy: Counter[str] = Counter()  # calls in progress, by worker
        self._turn = 0

    @property
    def routes(self) -> RouteTable:
        return self._routes.table

    def is_watched(self, model: Model) -> bool:
        return model.name in self._catalog.namespace(model.namespace).watches

    async def run(self, call: ModelCall) -> Sequence[Tensor]:
        version, tries, patience = call.version, 0, clock() + limits.WORKER_WAIT_SECONDS
        while True:
            if (
                model := self._catalog.current(version.namespace, version.name, version.number, version.id)
            ) is None:
                raise VersionGoneError
            if model.only_reads and not call.call_id:
                self._targets.note_detour(model, call.signature, call.outputs)
            can_recover = model.is_replicated or (model.only_reads and self.is_watched(model))
            usable = self._replicas.usable(model)
            may_return = self.is_watched(model) or not self._replicas.is_lost(model)
            if not usable and can_recover and may_return and clock() < patience:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            replica, tries = self._least_busy(usable or model.replicas), tries + 1
            try:
                return await self._run_on(model, replica, call, can_recover)
            except Error:
                # A call that keeps losing workers may be the reason why they die.
                if (
                    not (can_recover and usable)
                    or self._replicas.is_usable(replica)
                    or tries == limits.MAX_TRIES
                ):
                    raise

    def _least_busy(self, replicas: Sequence[Replica]) -> Replica:
        """Those that are equally busy take turns."""
        self._turn += 1
        first = self._turn % len(replicas)
        return min(
            (*replicas[first:], *replicas[:first]), key=lambda replica: self._busy[self._worker(replica)]
        )

    def _worker(self, replica: Replica) -> str:
        return next(iter(self._catalog.workers_of(replica)), "")

    async def _run_on(
        self, model: Model, replica: Replica, call: ModelCall, has_fallback: bool
    ) -> list[Tensor]:
        if not model.only_reads:
            await self._coordinator.gate.opened()
        signature, worker = model.signature(call.signature), self._worker(replica)
        operation = CallSignature(
            model,
            replica,
            signature,
            call.inputs,
            outputs=call.outputs,
            is_routed=True,
            has_fallback=has_fallback,
        )
        self._busy[worker] += 1
        try:
            key = CallKey(model.namespace, call.call_id, (caller := CALLER.get()).name)
            reply = await self._coordinator.run(Request(operation, key, may_write=caller.may_write))
        finally:
            self._busy[worker] -= 1
        return [result for result in reply.results if isinstance(result, np.ndarray)]


class RoutedCalls:
    """Takes the mesh's own calls of a model that has replicas, batches or a watched folder."""

    def __init__(
        self, catalog: Catalog, routes: RoutePublisher, backend: CoreBackend, inference: Inference
    ) -> None:
        self._catalog = catalog
        self._routes = routes
        self._backend = backend
        self._inference = inference
        self._running: dict[OnAnswer, tuple[CallKey, asyncio.Task[Reply]]] = {}

    def takes(self, operation: object) -> bool:
        if not isinstance(operation, CallSignature) or not (model := operation.model).only_reads:
            return False
        return (
            model.is_replicated
            or self._backend.is_watched(model)
            or self._routes.batching_of(model) is not None
        )

    def start(
        self,
        request: Request,
        given: CallRequest,
        chunked: Mapping[int, Tensor | Staged],
        caller: Caller,
        on_answer: OnAnswer,
    ) -> None:
        first, key = request.operation, request.key
        assert isinstance(first, CallSignature)
        spec = ModelSpec(name=first.model.name, signature_name=first.signature.key)
        routed = ModelRequest(key.namespace, spec, "Call", "Mesh", request.deadline or math.inf, key.call_id)

        async def work(version: Version) -> Reply:
            CALLER.set(caller)
            operation = (
                first
                if version.id == first.model.id
                else to_operation(given, key.namespace, self._catalog, chunked)
            )
            assert isinstance(operation, CallSignature)
            inputs, signature = (
                [x for x in operation.arguments if isinstance(x, np.ndarray)],
                operation.signature,
            )
            if len(inputs) < len(signature.inputs):
                raise invalid(f"an input of the signature {signature.key!r} has no value")
            call = ModelCall(version, signature.key, inputs, signature.outputs, key.call_id)
            return Reply(
                signature.response, list((await self._inference.run(call, routed.deadline)).values())
            )

        task = asyncio.create_task(self._inference.answer(routed, work))
        self._running[on_answer] = key, task
        task.add_done_callback(functools.partial(self._on_done, on_answer))

    def abandon(self, on_answer: OnAnswer) -> None:
        if (running := self._running.pop(on_answer, None)) is not None:
            running[1].cancel()

    def cancel(self, key: CallKey) -> None:
        for own, task in self._running.values():
            if own == key:
                task.cancel()

    def _on_done(self, on_answer: OnAnswer, task: "asyncio.Task[Reply]") -> None:
        answer = Error(*CANCELLED) if task.cancelled() else task.exception() or task.result()
        if self._running.pop(on_answer, None) is not None:
            on_answer(answer)
