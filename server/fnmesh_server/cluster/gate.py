"""Holds requests back while the coordinator may not answer them.

A standby refuses them, so that its clients look elsewhere. A leader lets a request in only while its lease
is valid. No other leader can have existed when that request arrived, so what it reads is not stale. A model
that only reads is also served while the database is away.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2

from fnmesh_protos.errors import Error
from fnmesh_protos.transport import leaders
from fnmesh_server.cluster.leadership import Leadership
from fnmesh_server.cluster.roster import Roster
from fnmesh_server.failures import as_error

_POLL_SECONDS = 0.02
_STATUS_SECONDS = 0.1
_FOR_ANYONE = ("/grpc.health.", "/grpc.reflection.")
# These show nothing of the state, or else `Admission` holds their calls one by one.
_NOT_HELD = {"Call", "CallStream", "Cancel", "OpenShortcut", "GetStatus", "GetMetrics"}
_FOR_MODELS = {
    *("Predict", "Classify", "Regress", "MultiInference", "GetModelMetadata", "GetModelStatus"),
    *("Attach", "Forward", "ListModels", "ListWorkers"),
}


class _Held(NamedTuple):
    is_for_model: bool
    deadline: float | None
    resume: Callable[[], None]
    refuse: Callable[[Error], None]
    context: contextvars.Context  # which says who is calling


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, leadership: Leadership, roster: Roster, clock: Callable[[], float]) -> None:
        self.has_started = False  # whether it leads, and has recovered the state
        self._leadership = leadership
        self._roster = roster
        self._clock = clock
        self._held: dict[Hashable, _Held] = {}  # in the order of their arrival
        self._releasing: asyncio.Task[None] | None = None

    def is_open(self, is_for_model: bool = False) -> bool:
        """Returns whether a request may start now. One for a model that only reads may overtake others."""
        return self._allows(is_for_model) and (is_for_model or not self._held)

    def hold(
        self,
        key: Hashable,
        is_for_model: bool,
        deadline: float | None,
        resume: Callable[[], None],
        refuse: Callable[[Error], None],
    ) -> None:
        """Calls `resume` when the request may start, or `refuse` at its deadline."""
        self._held[key] = _Held(is_for_model, deadline, resume, refuse, contextvars.copy_context())
        if self._releasing is None or self._releasing.done():
            self._releasing = asyncio.create_task(self._release())

    def drop(self, key: Hashable) -> None:
        self._held.pop(key, None)

    async def opened(self, is_for_model: bool = False) -> None:
        while not self._allows(is_for_model):
            await asyncio.sleep(_POLL_SECONDS)

    async def publish_status(self, set_status: Callable[[str, int], Awaitable[None]]) -> None:
        """Keeps the health of the service by which clients find the leader up to date, for ever."""
        statuses, last = health_pb2.HealthCheckResponse, None
        while True:
            status = statuses.SERVING if self._leadership.is_certain else statuses.UNKNOWN
            if last != (last := status if self.has_started else statuses.NOT_SERVING):
                await set_status(leaders.SERVICE, last)
            await asyncio.sleep(_STATUS_SECONDS)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler, path = await continuation(handler_call_details), handler_call_details.method
        if handler is None or self._allows(False) or path.startswith(_FOR_ANYONE):
            return handler
        method = path.rpartition("/")[2]
        # A front end has nothing else to do, and its stream is replaced if another coordinator leads.
        if not self.has_started and method != "Attach":
            return refusal_for_now(leaders.STANDING_BY)
        if method == "Join":
            return handler if self._leadership.is_certain else refusal_for_now("it cannot reach its database")
        return handler if method in _NOT_HELD else self._delayed(handler, method in _FOR_MODELS)

    def _allows(self, is_for_model: bool) -> bool:
        leadership = self._leadership
        is_entitled = leadership.is_certain or (is_for_model and leadership.is_database_away)
        return is_entitled and self.has_started and self._roster.is_settled

    def _delayed(self, handler: Any, is_for_model: bool) -> Any:
        """Returns a handler that waits first. It is cancelled with its RPC, which an interceptor is not."""
        arity = {False: "unary", True: "stream"}
        kind = f"{arity[handler.request_streaming]}_{arity[handler.response_streaming]}"

        async def handle(request: Any, context: Any) -> Any:
            await self.opened(is_for_model)
            return await getattr(handler, kind)(request, context)

        return handler._replace(**{kind: handle})

    async def _release(self) -> None:
        while self._held:
            await asyncio.sleep(_POLL_SECONDS)
            allowed, now = {kind: self._allows(kind) for kind in (False, True)}, self._clock()
            for key, held in list(self._held.items()):
                if key not in self._held:
                    continue
                if allowed[held.is_for_model]:
                    del self._held[key]
                    _resume(held)
                elif held.deadline is not None and now >= held.deadline:
                    del self._held[key]
                    held.refuse(self._out_of_time())

    def _out_of_time(self) -> Error:
        awaited = "its workers" if self._leadership.is_certain else "its database"
        message = f"the call ran out of time while the coordinator waited for {awaited}, and was not run"
        return Error(grpc.StatusCode.DEADLINE_EXCEEDED, message)


def _resume(held: _Held) -> None:
    try:
        held.context.run(held.resume)
    except Exception as exception:
        held.refuse(as_error(exception))


def refusal_for_now(reason: str) -> Any:
    """Returns a handler whose status has no failure in its trailers, so that its client tries again."""

    async def refuse(requests: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAVAILABLE, reason)

    return grpc.stream_stream_rpc_method_handler(refuse)
