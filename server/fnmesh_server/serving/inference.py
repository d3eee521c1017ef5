"""Takes a request from its model's name to its answer: it chooses the version, batches, and keeps count."""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from grpc import StatusCode

from fnmesh_graph.limits import MAX_NAME_LENGTH
from fnmesh_protos.errors import Error
from fnmesh_protos.model_files import DEFAULT_SIGNATURE
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.front_end_pb2 import Report
from fnmesh_protos.v1.serving_pb2 import Input, ModelSpec, MultiInferenceRequest, MultiInferenceResponse
from fnmesh_server.failures import as_error
from fnmesh_server.serving import methods
from fnmesh_server.serving.batching import Batcher
from fnmesh_server.serving.methods import ModelCall
from fnmesh_server.serving.routes import RouteTable, Version
from fnmesh_server.state.outcomes import CANCELLED
from fnmesh_server.tasks import on_thread_if_large

T = TypeVar("T")

_MAX_MESSAGE = 1000
_MESSAGE_BYTES = 256
_EXPIRED = StatusCode.DEADLINE_EXCEEDED, "the request ran out of time"


class VersionGoneError(Exception):
    """A version was unloaded before a call of it ran. The routes no longer have it."""


class Backend(Protocol):
    @property
    def routes(self) -> RouteTable: ...

    async def run(self, call: ModelCall) -> Sequence[Tensor]:
        """Returns a call's outputs, or raises its error or `VersionGoneError`."""


class Recorder(Protocol):
    def on_request(self, ended: Report.Request) -> None: ...

    def on_batch(self, batch: Report.Batch) -> None: ...


class ModelRequest(NamedTuple):
    """Says where a request is going, and how it came."""

    namespace: str
    spec: ModelSpec
    api: str  # such as "Predict"
    entrypoint: str  # "GRPC", "REST" or "Mesh"
    deadline: float = math.inf  # by `time.perf_counter`
    call_id: str = ""


class Inference:
    def __init__(self, backend: Backend, recorder: Recorder, checks_methods: bool = False) -> None:
        """With `checks_methods`, only a signature that was exported to classify or to regress may do so."""
        self._checks_methods = checks_methods
        self._backend = backend
        self._recorder = recorder
        self._batchers: dict[tuple[str, str, tuple[str, ...]], Batcher] = {}

    @property
    def routes(self) -> RouteTable:
        return self._backend.routes

    async def answer(self, request: ModelRequest, work: Callable[[Version], Awaitable[T]]) -> T:
        """Returns what `work` makes of the request's version. If that one goes meanwhile, it starts again."""
        began, failure = time.perf_counter(), None
        try:
            if request.deadline == math.inf:
                return await self._on_its_version(request, work)
            async with asyncio.timeout(request.deadline - began):
                return await self._on_its_version(request, work)
        except asyncio.CancelledError:
            failure = Error(*(_EXPIRED if time.perf_counter() >= request.deadline else CANCELLED))
            raise
        except Exception as exception:
            failure = Error(*_EXPIRED) if isinstance(exception, TimeoutError) else as_error(exception)
            raise failure from None
        finally:
            # The answer need not wait for this.
            asyncio.get_running_loop().call_soon(self._record, request, time.perf_counter() - began, failure)

    async def _on_its_version(self, request: ModelRequest, work: Callable[[Version], Awaitable[T]]) -> T:
        while True:
            try:
                return await work(self.routes.find(request.namespace, request.spec))
            except VersionGoneError:
                continue

    async def run(self, call: ModelCall, deadline: float) -> dict[str, Tensor]:
        """Returns a call's outputs by name."""
        version = call.version
        if time.perf_counter() >= deadline:
            raise Error(*_EXPIRED)
        if version.batching is None:
            return dict(zip(call.outputs, await self._backend.run(call)))
        key = version.id, call.signature, call.outputs
        if (batcher := self._batchers.get(key)) is None:
            run = functools.partial(self._run_on, call._replace(inputs=(), call_id=""))
            batcher = Batcher(version.batching, run, functools.partial(self._on_batch, version))
            self._batchers[key] = batcher
        try:
            return dict(zip(call.outputs, await batcher(call.inputs, deadline)))
        finally:
            if not batcher.calls:
                del self._batchers[key]

    async def on_examples(
        self, version: Version, tasks: Sequence[MultiInferenceRequest.Task], given: Input, deadline: float
    ) -> list[MultiInferenceResponse.Result]:
        """Classifies or regresses the same examples for each task."""
        examples = await on_thread_if_large(given.ByteSize(), methods.serialize_examples, given)
        calls = [
            methods.on_examples(
                version, task.model_spec.signature_name, task.method_name, examples, self._checks_methods
            )
            for task in tasks
        ]
        results = []
        for task, call in zip(tasks, calls):
            outputs = await self.run(call, deadline)
            # A message for each value takes far longer than its bytes would.
            weight = _MESSAGE_BYTES * sum(tensor.size for tensor in outputs.values())
            results.append(
                await on_thread_if_large(weight, methods.result, task.method_name, outputs, len(examples))
            )
            results[-1].model_spec.CopyFrom(version.spec(call.signature))
        return results

    def _run_on(self, call: ModelCall, inputs: Sequence[Tensor]) -> Awaitable[Sequence[Tensor]]:
        return self._backend.run(call._replace(inputs=inputs))

    def _on_batch(self, version: Version, rows: int) -> None:
        self._recorder.on_batch(Report.Batch(namespace=version.namespace, model=version.name, rows=rows))

    def _record(self, request: ModelRequest, seconds: float, error: Error | None) -> None:
        ended = Report.Request(
            namespace=request.namespace,
            model=request.spec.name[:MAX_NAME_LENGTH],
            signature=request.spec.signature_name[:MAX_NAME_LENGTH] or DEFAULT_SIGNATURE,
            api=request.api,
            entrypoint=request.entrypoint,
            call_id=request.call_id,
            seconds=seconds,
        )
        if error is not None:
            ended.failure.CopyFrom(rpc.to_failure(error))
            ended.failure.message = ended.failure.message[:_MAX_MESSAGE]
        self._recorder.on_request(ended)
