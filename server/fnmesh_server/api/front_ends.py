"""The coordinator's service for its front ends."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fnmesh_protos import tensors
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1 import front_end_pb2 as pb
from fnmesh_protos.v1.serving_pb2 import ModelSpec
from fnmesh_server.api.admission import Admission
from fnmesh_server.api.handlers import parse, takes_bytes
from fnmesh_server.api.models import Models
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.auth.guard import Guard
from fnmesh_server.serving import methods
from fnmesh_server.serving.inference import Recorder, VersionGoneError
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.tasks import first_of, on_thread_if_large
from fnmesh_server.workflows.models.routing import Subscription

FRONT_ENDS = pb.DESCRIPTOR.services_by_name["FrontEnds"]


@dataclass
class FrontEndService:
    catalog: Catalog
    admission: Admission
    models: Models
    recorder: Recorder
    metrics: Callable[[], Awaitable[bytes]]
    secret: bytes  # of the workers' links
    guard: Guard

    async def Attach(self, context: Any) -> None:
        with self.models.routes.subscribe() as subscription:
            await first_of(
                self._send_routes(context, subscription),
                self._take_reports(context, subscription),
                subscription.is_closed.wait(),
                self.admission.closing.wait(),
            )

    @takes_bytes
    async def Forward(self, raw: bytes, context: Any) -> bytes:
        with self.admission.holding("", len(raw)):  # the front end has counted it against its quota
            request = await on_thread_if_large(len(raw), parse, pb.ForwardRequest, raw)
            CALLER.set(self.guard.named(request.caller))
            try:
                outputs = await self._run(request, len(raw))
            except VersionGoneError:
                return pb.ForwardResponse(is_gone=True).SerializeToString()
            size = sum(tensor.nbytes for tensor in outputs)
            return await on_thread_if_large(
                size, lambda: pb.ForwardResponse(outputs=map(tensors.to_proto, outputs)).SerializeToString()
            )

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: Any) -> pb.GetMetricsResponse:
        self._count(request.report)
        return pb.GetMetricsResponse(text=await self.metrics())

    async def _run(self, request: pb.ForwardRequest, size: int) -> Sequence[Tensor]:
        given = await on_thread_if_large(size, lambda: [*map(tensors.from_proto, request.inputs)])
        if (
            model := self.catalog.current(request.namespace, request.model, request.version, request.id)
        ) is None:
            raise VersionGoneError
        version = self.models.backend.routes.find(
            model.namespace, ModelSpec(name=model.name, version={"value": model.version})
        )
        inputs = dict(zip(version.signature(request.signature).inputs, given))
        call = methods.predict(version, request.signature, inputs, request.outputs)
        return await self.models.backend.run(call)

    async def _send_routes(self, context: Any, subscription: Subscription) -> None:
        while True:
            await subscription.is_stale.wait()
            subscription.is_stale.clear()
            # Protobuf merges messages that follow each other.
            secrets = pb.Routes(secret=self.secret, policy=self.guard.policy).SerializeToString()
            await context.write(self.models.routes.routes.SerializeToString() + secrets)

    async def _take_reports(self, context: Any, subscription: Subscription) -> None:
        while isinstance(raw := await context.read(), bytes):
            report = parse(pb.Report, raw)
            subscription.confirm(report.generation, report.busy_workers)
            self._count(report)

    def _count(self, report: pb.Report) -> None:
        for request in report.requests:
            self.recorder.on_request(request)
        for batch in report.batches:
            self.recorder.on_batch(batch)
