"""Admission control: it bounds the calls in progress and the bytes of their arguments."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc

from fnmesh_protos.errors import Error, exhausted, invalid, unavailable
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.mesh_pb2 import CallRequest, CancelResponse
from fnmesh_server import limits
from fnmesh_server.api import values
from fnmesh_server.api.model_calls import RoutedCalls
from fnmesh_server.api.requests import key_of, to_operation
from fnmesh_server.auth.callers import ANYONE, CALLER, Caller
from fnmesh_server.auth.calls import check_call
from fnmesh_server.auth.quotas import Quotas
from fnmesh_server.coordinator import Coordinator, OnAnswer, clock
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.outcomes import CallKey, Reply, result_bytes
from fnmesh_server.transactions.operations import Goal, Operation, Request

_FOR_EVER_SECONDS = 1e9


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's place in the server, from its first frame until its answer has left."""

    key: CallKey
    size: int
    deadline: float | None = None
    on_answer: OnAnswer | None = None  # set while it waits for the core
    stages_results: bool = False  # whether its client can fetch large results from the workers
    keeps_order: bool = False  # whether its client may have sent later calls, which must not overtake it
    # A call may be started later, from the task of some other request.
    caller: Caller = field(default_factory=CALLER.get)


class Admission:
    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        routed: RoutedCalls,
        on_refusal: Callable[[CallRequest, Error], None],
        quotas: Quotas | None,
    ) -> None:
        """`on_refusal` is told of every request that is refused before it has become a call.

        `quotas` is None for a mesh that has no file of tokens.
        """
        self.closing = asyncio.Event()  # set when the server takes no more calls
        self.calls = 0  # in progress
        self.admitted = 0  # ever
        self._on_refusal = on_refusal
        self._bytes = 0
        self._coordinator = coordinator
        self._catalog = catalog
        self._routed = routed
        self._quotas = quotas

    def admit(self, request: CallRequest) -> Ticket:
        """Returns a ticket, which must be closed, or raises the reason for a refusal."""
        seconds = request.timeout_seconds
        try:
            if seconds < 0 or math.isnan(seconds):
                raise invalid("the timeout must be a number of seconds, or 0 for none")
            deadline = clock() + seconds if 0 < seconds < _FOR_EVER_SECONDS else None
            key = key_of(request)
            if (caller := CALLER.get()) is not ANYONE:
                caller.require_namespace(key.namespace, "Call")
                check_call(caller, request, key.namespace, self._catalog)
                request.client_id = caller.client(request.client_id)
            return self.open(Ticket(key, values.declared_bytes(request.args), deadline))
        except Error as error:
            self._on_refusal(request, error)
            raise

    def open(self, ticket: Ticket) -> Ticket:
        calls, total = self.calls + 1, self._bytes + ticket.size
        if calls > limits.MAX_CALLS or (
            total > limits.MAX_CALL_BYTES and ticket.size > limits.SMALL_CALL_BYTES
        ):
            # A refusal says that a call had no effect, so a retry must get through to its outcome.
            is_bounded = calls <= 2 * limits.MAX_CALLS and total <= 2 * limits.MAX_CALL_BYTES
            if not (is_bounded and self._coordinator.knows(ticket.key)):
                raise self._no_room(ticket)
        if self._quotas is not None:
            self._quotas.enter(ticket.key.namespace, ticket.size, self._coordinator.knows(ticket.key))
        self.calls, self._bytes, self.admitted = calls, total, self.admitted + 1
        return ticket

    def when_allowed(
        self, ticket: Ticket, request: CallRequest, start: Callable[[], None], refuse: Callable[[Error], None]
    ) -> None:
        """Starts a call at once, or when the gate opens. It is refused if its deadline comes first.

        That refusal says that the call was not run, so a retry of one that was is never held.
        """
        gate = self._coordinator.gate
        if (
            gate.is_open()
            or self._coordinator.knows(ticket.key)
            or gate.is_open(only_reads := self._is_for_constant_model(ticket, request))
        ):
            start()
        else:
            gate.hold(ticket, only_reads, ticket.deadline, start, refuse)

    def _is_for_constant_model(self, ticket: Ticket, request: CallRequest) -> bool:
        versions = self._catalog.versions(ticket.key.namespace, request.signature.model).values()
        return bool(versions) and all(model.only_reads for model in versions)

    def start(
        self,
        ticket: Ticket,
        request: CallRequest,
        chunked: Mapping[int, Tensor | Staged],
        on_answer: OnAnswer,
    ) -> None:
        ticket.on_answer = on_answer
        if self._coordinator.knows(ticket.key):  # what it calls may be gone by now
            self._coordinator.join(ticket.key, on_answer)
            return
        try:
            operation = to_operation(request, ticket.key.namespace, self._catalog, chunked)
        except Error as error:
            self._on_refusal(request, error)
            raise
        wanted = Request(
            operation,
            ticket.key,
            ticket.deadline,
            Goal.RUN,
            ticket.caller.may_write,
            ticket.stages_results,
            ticket.keeps_order,
        )
        if self._routed.takes(operation):
            self._routed.start(wanted, request, chunked, ticket.caller, on_answer)
        else:
            self._coordinator.submit(wanted, on_answer)

    async def cancel(self, key: CallKey) -> CancelResponse:
        response = CancelResponse.FromString((await self._coordinator.cancel(key)).response)
        if response.cancelled:
            self._routed.cancel(key)
        return response

    def close(self, ticket: Ticket) -> None:
        self.calls -= 1
        self._bytes -= ticket.size
        if self._quotas is not None:
            self._quotas.leave(ticket.key.namespace, ticket.size)
        self._coordinator.gate.drop(ticket)
        if ticket.on_answer is not None:
            self._coordinator.abandon(ticket.on_answer)
            self._routed.abandon(ticket.on_answer)

    @contextlib.contextmanager
    def holding(self, namespace: str, size: int) -> Iterator[None]:
        """Admits a request of TensorFlow Serving's API, which has so many bytes."""
        if self.closing.is_set():
            raise unavailable("the coordinator is shutting down")
        ticket = self.open(Ticket(CallKey(namespace), size))
        try:
            yield
        finally:
            self.close(ticket)

    @contextlib.contextmanager
    def counting(self, key: CallKey) -> Iterator[None]:
        """Counts a job or a snapshot among the calls of its namespace's quota."""
        if self._quotas is not None:
            self._quotas.enter(key.namespace, 0, self._coordinator.knows(key))
        try:
            yield
        finally:
            if self._quotas is not None:
                self._quotas.leave(key.namespace, 0)

    async def call(self, request: CallRequest) -> Reply:
        """Runs a call whose results go in one message."""
        answered: asyncio.Future[Reply | Error] = asyncio.Future()
        ticket = self.admit(request)

        def on_answer(answer: Reply | Error) -> None:
            if not answered.done():
                answered.set_result(answer)

        try:
            self.when_allowed(ticket, request, lambda: self.start(ticket, request, {}, on_answer), on_answer)
            answer = await answered
        finally:
            self.close(ticket)
        if isinstance(answer, Error):
            raise answer
        if result_bytes(answer.results) > limits.MAX_UNARY_RESULT_BYTES:
            raise exhausted(
                "the call took effect, but its results are too large for one message; use CallStream"
            )
        return answer

    @contextlib.contextmanager
    def planning(self, request: CallRequest) -> Iterator[Operation]:
        """Admits a call that will only be planned."""
        ticket = self.admit(request)
        try:
            yield to_operation(request, ticket.key.namespace, self._catalog, {}, explaining=True)
        finally:
            self.close(ticket)

    async def check_open(self, context: Any) -> None:
        """Ends an RPC during a shutdown. It has no failure in its trailers, so its client tries again."""
        if self.closing.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the coordinator is shutting down")

    def _no_room(self, ticket: Ticket) -> Error:
        if self.calls >= limits.MAX_CALLS:
            return exhausted(
                f"{limits.MAX_CALLS} calls are already in progress; wait for some of them, and try again"
            )
        return exhausted(
            f"the arguments take {ticket.size:,} bytes and those of other calls {self._bytes:,}, "
            f"but the limit is {limits.MAX_CALL_BYTES:,} in all; send less at once"
        )
