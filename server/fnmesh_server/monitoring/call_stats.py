"""Counts, times, logs and briefly remembers each call as it ends."""

import logging
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.v1.mesh_pb2 import CallRequest
from fnmesh_server.coordinator import clock
from fnmesh_server.state.model import DEFAULT_SIGNATURE
from fnmesh_server.state.outcomes import Reply
from fnmesh_server.state.resources import (
    Reference,
    ResourceKind,
)
from fnmesh_server.transactions.actions import Send
from fnmesh_server.transactions.calls import Call
from fnmesh_server.transactions.operations import (
    CallFunction,
    CallSignature,
)

log = logging.getLogger(__name__)

KINDS = ("function", "signature", "variable", "internal")
BOUNDS = (*(step / 10**power for power in range(4, -2, -1) for step in (1, 2.5, 5)), 100.0, 300.0)
_RECENT = 25
_MAX_NAME, _MAX_MESSAGE = 256, 1000
# The failures that an operator must look into. The others are the caller's business.
_SERIOUS = ("INTERNAL", "UNKNOWN", "UNAVAILABLE", "DATA_LOSS", "RESOURCE_EXHAUSTED")


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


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


class CallStats:
    def __init__(self) -> None:
        # Every series starts at zero, or a rate would miss its first event.
        self.calls = {kind: Counter({code.name: 0 for code in StatusCode}) for kind in KINDS}
        self.latency = {kind: Histogram() for kind in KINDS}
        self.phases = {phase: Histogram() for phase in ("lock", "queue", "run", "commit")}
        self.argument_bytes = self.result_bytes = 0
        self.recent: deque[RecentCall] = deque(maxlen=_RECENT)
        self.errors: deque[RecentCall] = deque(maxlen=_RECENT)
        self._logs_all = log.isEnabledFor(logging.DEBUG)

    def on_dispatch(self, call: Call, orders: Sequence[Send]) -> None:
        pass

    def on_end(self, call: Call, answer: Reply | Error) -> None:
        now = clock()
        kind, name = _identify(call)
        seconds = now - call.arrived_at
        self.latency[kind].add(seconds)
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
        for tensor in call.tensors:
            self.argument_bytes += tensor.nbytes
        ended = RecentCall(
            time.time(), call.request.key.call_id, call.request.key.namespace, kind, name[:_MAX_NAME], seconds
        )
        if isinstance(answer, Error):
            self._on_failure(ended, answer)
            return
        for result in answer.results:
            self.result_bytes += 0 if isinstance(result, Reference) else result.nbytes
        self.calls[kind]["OK"] += 1
        if kind != "internal":
            self.recent.append(ended)
        if self._logs_all:
            log.debug("call succeeded", extra=_fields(ended._replace(worker=",".join(call.workers))))

    def on_refusal(self, request: CallRequest, error: Error) -> None:
        """Counts a request that never became a call."""
        kind, name = _identify_request(request)
        call_id, namespace = request.call_id[:_MAX_NAME], request.namespace[:_MAX_NAME] or "default"
        self._on_failure(RecentCall(time.time(), call_id, namespace, kind, name[:_MAX_NAME], 0), error)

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


def _identify(call: Call) -> tuple[str, str]:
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
