"""Admits requests, within the limits on what may be in progress, and starts each call once."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from fnmesh_protos import rpc
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import CallRequest, Notice
from fnmesh_server import arguments, limits
from fnmesh_server.calls import Call, Reply
from fnmesh_server.catalog import DEFAULT_NAMESPACE
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.leases import Leases
from fnmesh_server.outcomes import result_bytes
from fnmesh_server.requests import key_of, to_call

_FOR_EVER_SECONDS = 1e9
# Listed values can take several times the bytes of raw ones.
_MAX_UNARY_RESULT_BYTES = rpc.MAX_MESSAGE_BYTES // 8


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's place in the server, from its first frame until its answer has left."""

    request: CallRequest
    size: int
    deadline: float | None
    call: Call | None = None


class Intake:
    def __init__(self, coordinator: Coordinator) -> None:
        self.closing = asyncio.Event()  # set when the server takes no more calls
        self.calls = 0  # in progress
        self.admitted = 0  # ever
        self.leases = Leases(coordinator)
        # Each is told of every request that is refused before it has become a call.
        self.refusal_observers: list[Callable[[CallRequest, Error], None]] = []
        self._bytes = 0
        self._coordinator = coordinator
        self._loop = asyncio.get_running_loop()

    def admit(self, request: CallRequest) -> Ticket:
        """Every ticket must be closed."""
        seconds = request.timeout_seconds
        try:
            size = arguments.declared_bytes(request.args)
            self._check_room(request, size)
            if seconds < 0 or math.isnan(seconds):
                raise invalid("the timeout must be a number of seconds, or 0 for none")
        except Error as error:
            raise self._refused(request, error) from None
        self.calls += 1
        self.admitted += 1
        self._bytes += size
        # The loop's clock counts in milliseconds, and a call that has no time left must not start.
        deadline = self._loop.time() + seconds // 0.001 / 1000 if 0 < seconds < _FOR_EVER_SECONDS else None
        return Ticket(request, size, deadline)

    def start(
        self, ticket: Ticket, chunked: Mapping[int, Tensor], on_answer: Callable[[Reply | Error], None]
    ) -> None:
        try:
            found = self._coordinator.find(key_of(ticket.request))
            if found is None:
                found = to_call(self._coordinator, self.leases, ticket.request, chunked, ticket.deadline)
                self._coordinator.submit(found)
        except Error as error:
            raise self._refused(ticket.request, error) from None
        if isinstance(found, Call):
            ticket.call = found
            found.answer.add_done_callback(lambda answer: on_answer(answer.result()))
        else:
            on_answer(found)

    def close(self, ticket: Ticket) -> None:
        self.calls -= 1
        self._bytes -= ticket.size
        call, ticket.call = ticket.call, None
        if call is not None and not call.answer.done():
            self._coordinator.abandon(call)

    @contextlib.contextmanager
    def planning(self, request: CallRequest) -> Iterator[Call]:
        """A call that will be planned, and not run."""
        ticket = self.admit(request)
        try:
            yield to_call(self._coordinator, self.leases, request, {}, explaining=True)
        finally:
            self.close(ticket)

    def settle(self, notice: Notice) -> None:
        """Forgets the outcomes of calls that will not be sent again."""
        for call_id in notice.settled_call_ids:
            self._coordinator.outcomes.drop((notice.namespace or DEFAULT_NAMESPACE, call_id))

    async def check_open(self, context: Any) -> None:
        """With no failure in its trailers, the refusal tells a client to try again."""
        if self.closing.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the coordinator is shutting down")

    async def answer(
        self, request: CallRequest, context: Any, decoded: Mapping[int, Tensor] | None = None
    ) -> Reply:
        """Runs a call whose results take one message. `decoded` has the arguments that it only declares."""
        await self.check_open(context)
        answered: asyncio.Future[Reply | Error] = asyncio.Future()
        ticket = self.admit(request)
        try:
            self.start(ticket, decoded or {}, answered.set_result)
            answer = await asyncio.shield(answered)
        finally:
            self.close(ticket)
        if isinstance(answer, Error):
            raise answer
        if result_bytes(answer.results) > _MAX_UNARY_RESULT_BYTES:
            raise exhausted(
                "the call took effect, but its results are too large for one message; use CallStream"
            )
        return answer

    def _check_room(self, request: CallRequest, size: int) -> None:
        calls, total = self.calls + 1, self._bytes + size
        if calls <= limits.MAX_CALLS and total <= limits.MAX_CALL_BYTES:
            return
        # A refusal says that a call had no effect, so one that is sent again must get through to its outcome.
        is_bounded = calls <= 2 * limits.MAX_CALLS and total <= 2 * limits.MAX_CALL_BYTES
        if is_bounded and self._coordinator.knows(key_of(request)):
            return
        if calls > limits.MAX_CALLS:
            raise exhausted(
                f"{limits.MAX_CALLS} calls are already in progress; wait for some of them, and try again"
            )
        raise exhausted(
            f"the arguments take {size:,} bytes and those of other calls {self._bytes:,}, "
            f"but the limit is {limits.MAX_CALL_BYTES:,} in all; send less at once"
        )

    def _refused(self, request: CallRequest, error: Error) -> Error:
        for observe in self.refusal_observers:
            observe(request, error)
        return error
