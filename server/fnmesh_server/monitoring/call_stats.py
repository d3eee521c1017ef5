"""Counts, times, logs and briefly remembers each call as it ends."""

import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.model_files import DEFAULT_SIGNATURE
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.front_end_pb2 import Report
from fnmesh_protos.v1.mesh_pb2 import CallRequest
from fnmesh_server.coordinator import clock
from fnmesh_server.monitoring.histograms import STEPS, Histogram
from fnmesh_server.monitoring.model_stats import StatsByModel
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.outcomes import Reply
from fnmesh_server.state.resources import Reference, ResourceKind
from fnmesh_server.transactions.actions import Send
from fnmesh_server.transactions.calls import Call
from fnmesh_server.transactions.operations import CallFunction, CallSignature

log = logging.getLogger(__name__)

KINDS = ("function", "signature", "variable", "internal")
_RECENT = 25
_MAX_NAME, _MAX_MESSAGE = 256, 1000
# The failures that an operator must look into. The others are the caller's business.
_SERIOUS = ("INTERNAL", "UNKNOWN", "UNAVAILABLE", "DATA_LOSS", "RESOURCE_EXHAUSTED")


class RecentCall(NamedTuple):
    """What is kept of a call: nothing that could be large."""

    time: float
    call_id: str
    namespace: str
    kind: str
    name: str
    seconds: float
    code: str = "OK"
    message: str = ""
    node: str = ""
    worker: str = ""


class NoStats:
    """Counts nothing."""

    def on_tensors(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        pass

    def on_request(self, request: Report.Request) -> None:
        pass

    def on_batch(self, batch: Report.Batch) -> None:
        pass

    def on_refusal(self, request: CallRequest, error: Error) -> None:
        pass


class CallStats:
    def __init__(self, catalog: Catalog) -> None:
        self.models = StatsByModel(catalog)
        # Every series starts at zero, or a rate would miss its first event.
        self.calls = {kind: Counter({code.name: 0 for code in StatusCode}) for kind in KINDS}
        self.latency = {kind: Histogram() for kind in KINDS}
        self.phases = {phase: Histogram() for phase in ("lock", "queue", "run", "commit")}
        self.staleness = Histogram(STEPS)
        self.argument_bytes = self.result_bytes = 0
        self.recent: deque[RecentCall] = deque(maxlen=_RECENT)
        self.errors: deque[RecentCall] = deque(maxlen=_RECENT)
        self._logs_all = log.isEnabledFor(logging.DEBUG)

    def on_dispatch(self, call: Call, orders: Sequence[Send]) -> None:
        pass

    def on_end(self, call: Call, answer: Reply | Error) -> None:
        now = clock()
        # A call that ends early has spent the rest of its time in the phase that it had reached.
        since = call.arrived_at
        for phase, until in zip(
            self.phases.values(), (call.locked_at, call.dispatched_at, call.reported_at, 0)
        ):
            if until < since:
                phase.add(now - since)
                break
            phase.add(until - since)
            since = until
        if call.max_staleness and call.reply is not None:
            self.staleness.add(call.staleness)
        self.on_tensors(call.tensors, () if isinstance(answer, Error) else answer.results)
        operation, key = call.request.operation, call.request.key
        if isinstance(operation, CallSignature) and operation.is_routed:
            return  # its request is counted once it is answered
        error, (kind, name) = answer if isinstance(answer, Error) else None, identify(call)
        ended = RecentCall(
            time.time(), key.call_id, key.namespace, kind, name[:_MAX_NAME], now - call.arrived_at
        )
        self._count(ended, error, call.workers)
        if isinstance(operation, CallSignature) and (
            stats := self.models.get(key.namespace, operation.model.name)
        ):
            stats.add_request("Call", "Mesh", "OK" if error is None else error.code.name, ended.seconds)

    def on_tensors(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        for tensor in arguments:
            self.argument_bytes += tensor.nbytes
        for result in results:
            self.result_bytes += 0 if isinstance(result, Reference) else result.nbytes

    def on_request(self, request: Report.Request) -> None:
        """Counts a request that chose its model's version and replica, here or in a front end."""
        error = rpc.from_failure(request.failure) if request.HasField("failure") else None
        namespace, name = request.namespace, f"{request.model}/{request.signature}"[:_MAX_NAME]
        self._count(
            RecentCall(time.time(), request.call_id, namespace, "signature", name, request.seconds), error
        )
        if stats := self.models.get(namespace, request.model):
            code = "OK" if error is None else error.code.name
            stats.add_request(request.api, request.entrypoint, code, request.seconds)

    def on_batch(self, batch: Report.Batch) -> None:
        if stats := self.models.get(batch.namespace, batch.model):
            stats.add_batch(batch.rows)

    def on_refusal(self, request: CallRequest, error: Error) -> None:
        """Counts a request that never became a call."""
        kind, name = _identify_request(request)
        call_id, namespace = request.call_id[:_MAX_NAME], request.namespace[:_MAX_NAME] or "default"
        self._on_failure(RecentCall(time.time(), call_id, namespace, kind, name[:_MAX_NAME], 0), error)

    def _count(self, ended: RecentCall, error: Error | None, workers: Sequence[str] = ()) -> None:
        self.latency[ended.kind].add(ended.seconds)
        if error is not None:
            self._on_failure(ended, error)
            return
        self.calls[ended.kind]["OK"] += 1
        if ended.kind != "internal":
            self.recent.append(ended)
        if self._logs_all:
            log.debug("call succeeded", extra=_fields(ended._replace(worker=",".join(workers))))

    def _on_failure(self, ended: RecentCall, error: Error) -> None:
        ended = ended._replace(
            namespace=ended.namespace[:_MAX_NAME],
            code=error.code.name,
            # An attribute's bytes may have brought lone surrogates into a message.
            message=error.message[:_MAX_MESSAGE].encode(errors="replace").decode(),
            node=(error.node or "")[:_MAX_NAME],
            worker=error.worker or "",
        )
        self.calls[ended.kind][ended.code] += 1
        self.recent.append(ended)
        self.errors.append(ended)
        level = logging.WARNING if ended.code in _SERIOUS else logging.INFO
        if log.isEnabledFor(level):
            log.log(level, "call failed", extra=_fields(ended))


def identify(call: Call) -> tuple[str, str]:
    """Returns a call's kind, and the name of what it calls."""
    operation = call.request.operation
    if call.request.key.namespace:
        if isinstance(operation, CallSignature):
            return "signature", f"{operation.model.name}/{operation.signature.key}"
        if isinstance(operation, CallFunction):
            return "function", operation.source.name
        if (variable := getattr(operation, "variable", None)) and variable.key.kind is ResourceKind.VARIABLE:
            return "variable", variable.key.name
    return "internal", call.title


def _identify_request(request: CallRequest) -> tuple[str, str]:
    match action := request.WhichOneof("action"):
        case "signature":
            key = request.signature.signature or DEFAULT_SIGNATURE
            return "signature", f"{request.signature.model}/{key}"
        case str() if action.endswith("_variable"):
            return "variable", getattr(request, action).name
        case _:
            return "function", request.function or request.definition.signature.name


def _fields(ended: RecentCall) -> dict[str, object]:
    fields = {
        "call_id": ended.call_id,
        "namespace": ended.namespace,
        ended.kind: ended.name,
        "code": ended.code,
        "seconds": round(ended.seconds, 6),
        "worker": ended.worker,
        "node": ended.node,
        "error": ended.message,
    }
    return {name: value for name, value in fields.items() if value != ""}
