"""A front end's connection to its coordinator, which gives it routes, and runs what it cannot."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor

from fnmesh_protos import tensors
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import front_end_pb2 as pb
from fnmesh_protos.v1 import serving_pb2
from fnmesh_protos.v1.serving_config_pb2 import ModelConfig
from fnmesh_server import limits
from fnmesh_server.api.prediction import NAMESPACE_HEADER
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.front_end.coordinators import Coordinators
from fnmesh_server.serving.direct import DirectLinks
from fnmesh_server.serving.inference import VersionGoneError
from fnmesh_server.serving.methods import ModelCall
from fnmesh_server.serving.routes import RouteTable
from fnmesh_server.tasks import first_of, on_thread_if_large

log = logging.getLogger(__name__)

_METHODS = pb.DESCRIPTOR.services_by_name["FrontEnds"].methods_by_name
_RELOAD = serving_pb2.DESCRIPTOR.services_by_name["ModelService"].methods_by_name["HandleReloadConfigRequest"]
_FORWARD = f"/{_METHODS['Forward'].containing_service.full_name}/Forward"
_REPORT_SECONDS = 0.2
_RETRY_SECONDS = 0.05
_MAX_UNREPORTED = 100_000


class _UnansweredError(Error):
    def __init__(self, cause: str) -> None:
        message = f"cannot reach the coordinator ({cause}); the request may or may not have taken effect"
        super().__init__(grpc.StatusCode.UNAVAILABLE, message)


class Uplink:
    """Is both the backend of a front end's requests, and their recorder."""

    def __init__(
        self,
        coordinators: Coordinators,
        token: str,
        direct: DirectLinks,
        on_routes: Callable[[pb.Routes], None],
    ) -> None:
        self.routes = RouteTable(pb.Routes())
        self._direct = direct
        self._on_routes = on_routes
        self._metadata = rpc.credentials(token)
        self._coordinators = coordinators
        self._report = pb.Report()
        self._must_report = asyncio.Event()
        self._has_new_routes = asyncio.Event()

    async def follow(self) -> None:
        """Keeps the routes up to date for ever, unless the coordinator refuses this front end."""
        while True:
            await first_of(
                self._coordinators.switched.wait(), attached := asyncio.create_task(self._attach())
            )
            if attached.done():
                attached.result()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _attach(self) -> None:
        stream = self._bound(_METHODS["Attach"])(metadata=self._metadata, wait_for_ready=True)
        self._must_report.clear()
        reporting = asyncio.create_task(self._send_reports(stream))
        try:
            while (routes := await stream.read()) is not grpc.aio.EOF:
                self._use(routes)
        except grpc.RpcError as failure:
            if refusal := rpc.reported_error(failure):
                raise refusal from None
            log.warning("lost the coordinator: %s", failure.details())
        finally:
            reporting.cancel()
            stream.cancel()

    async def run(self, call: ModelCall) -> Sequence[Tensor]:
        if (outputs := await self._direct.run(call)) is not None:
            return outputs
        encoded = await on_thread_if_large(
            sum(x.nbytes for x in call.inputs), _encode, call, CALLER.get().name
        )
        raw = await self._forward(
            encoded, may_repeat=call.version.only_reads and self._coordinators.are_several
        )
        if (outputs := await on_thread_if_large(len(raw), _decode, raw)) is not None:
            return outputs
        try:
            async with asyncio.timeout(limits.ROUTES_SECONDS):
                while self.routes.has(call.version):
                    self._has_new_routes.clear()
                    await self._has_new_routes.wait()
        except TimeoutError:
            raise unavailable(
                "the model has changed, and the coordinator has not said how; try again"
            ) from None
        raise VersionGoneError

    async def reload(self, namespace: str, models: Sequence[ModelConfig], authorization: str) -> None:
        """Passes a request on with its sender's own token, so that the coordinator judges and logs that."""
        request = serving_pb2.ReloadConfigRequest(config={"model_config_list": {"config": models}})
        await self._ask(
            self._bound(_RELOAD), request, ((NAMESPACE_HEADER, namespace), ("authorization", authorization))
        )

    async def metrics(self) -> bytes:
        return bytes(
            (
                await self._ask(
                    self._bound(_METHODS["GetMetrics"]), pb.GetMetricsRequest(report=self._take_report())
                )
            ).text
        )

    def on_request(self, ended: pb.Report.Request) -> None:
        if len(self._report.requests) < _MAX_UNREPORTED:
            self._report.requests.append(ended)

    def on_batch(self, batch: pb.Report.Batch) -> None:
        if len(self._report.batches) < _MAX_UNREPORTED:
            self._report.batches.append(batch)

    def _use(self, routes: pb.Routes) -> None:
        self.routes, self._report.generation = RouteTable(routes), routes.generation
        self._direct.update(routes.workers, routes.secret, self._coordinators.host)
        self._has_new_routes.set()
        self._must_report.set()
        self._on_routes(routes)

    def _take_report(self) -> pb.Report:
        report, self._report = self._report, pb.Report(generation=self._report.generation)
        report.busy_workers.extend(self._direct.busy_workers())
        return report

    async def _send_reports(self, stream: Any) -> None:
        await self._must_report.wait()  # the generation must be that of this stream's coordinator
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader learns of it too
            was_busy = False  # a drain may be waiting to hear that a worker no longer is
            while True:
                if self._must_report.is_set() or self._report.requests or was_busy:
                    self._must_report.clear()
                    report = self._take_report()
                    was_busy = bool(report.busy_workers)
                    await stream.write(report)
                await first_of(self._must_report.wait(), asyncio.sleep(_REPORT_SECONDS))

    def _bound(self, method: MethodDescriptor) -> Any:
        return rpc.bind_method(self._coordinators.channel, method)

    async def _forward(self, encoded: bytes, may_repeat: bool) -> bytes:
        """Has the coordinator run a call. One that may be repeated outlasts a change of leader."""
        until = time.monotonic() + limits.FAILOVER_SECONDS * may_repeat
        while True:
            try:
                return bytes(await self._ask(self._coordinators.channel.unary_unary(_FORWARD), encoded))
            except _UnansweredError:
                if time.monotonic() > until:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask(self, method: Any, request: Any, headers: Sequence[tuple[str, str]] = ()) -> Any:
        call = method(request, metadata=headers or self._metadata)
        try:
            if self._coordinators.are_several:  # the old leader may be frozen
                await first_of(self._coordinators.switched.wait(), call.code())
                if not call.done():
                    raise _UnansweredError("another now leads")
            return await call
        except grpc.RpcError as failure:
            raise rpc.reported_error(failure) or _UnansweredError(failure.details() or "") from None
        finally:
            call.cancel()


def _encode(call: ModelCall, caller: str) -> bytes:
    version = call.version
    request = pb.ForwardRequest(
        namespace=version.namespace,
        model=version.name,
        version=version.number,
        id=version.id,
        signature=call.signature,
        outputs=call.outputs,
        caller=caller,
    )
    for tensor in call.inputs:
        tensors.fill_proto(request.inputs.add(), tensor)
    return request.SerializeToString()


def _decode(raw: bytes) -> list[Tensor] | None:
    response = pb.ForwardResponse.FromString(raw)
    return None if response.is_gone else [*map(tensors.from_proto, response.outputs)]
