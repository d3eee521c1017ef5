"""The blocking client's transport: threads, gRPC's blocking API, and the call socket."""

import contextlib
import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from fnmesh.steps import Steps, run_blocking
from fnmesh.transport.base import CANCEL_PATIENCE_SECONDS, Transport
from fnmesh.transport.call_socket import CallSockets
from fnmesh.transport.connection import Connection
from fnmesh.transport.deadlines import Deadlines
from fnmesh.transport.endpoints import Endpoint
from fnmesh.transport.retries import PAUSE_SECONDS
from fnmesh.transport.session import DetourError, Finish, PendingCall, unanswered
from fnmesh_protos.errors import Error
from fnmesh_protos.v1.mesh_pb2 import CallRequest

T = TypeVar("T")

# Callbacks must not run on a stream's thread, since one that makes a call would wait for that thread.
_CALLBACK_THREADS = ThreadPoolExecutor(64, "fnmesh-callback")


class CallFuture(Future[T]):
    """The answer to a call. Unlike other futures, it can be cancelled while it runs."""

    def __init__(self, transport: Transport, call: PendingCall) -> None:
        super().__init__()
        self.call_id = call.call_id
        call.on_answer, call.is_over = self._on_answer, self.done
        self._call = weakref.ref(call)
        self._transport = transport
        self._is_cancelling = False
        self._settling = threading.Lock()
        self._callbacks: Future[None] | None = None

    def cancel(self) -> bool:
        """Stops the call on every worker. True means that it has had no effect, and will have none.

        If the coordinator does not answer within 2 seconds, it returns False, and the future tells later.
        """
        if not self.done():
            self._is_cancelling = True
            if self._transport.cancel(self.call_id):
                self._on_answer(Error(grpc.StatusCode.CANCELLED, ""))
        return self.cancelled()

    def has_succeeded(self) -> bool:
        return self.done() and not self.cancelled() and self.exception() is None

    def wait(self) -> T:
        """Blocks for the result. An interruption, such as Ctrl-C, cancels the call."""
        try:
            self.exception()
        except BaseException:
            if (call := self._call()) is not None:
                call.copy_arguments()
            if not self.cancel():
                self._on_answer(unanswered())  # so that it is not sent again after an outage
            raise
        return self.result()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Callbacks run in order on a thread of their own, so they may block and make calls."""
        if self.done():
            return super().add_done_callback(fn)
        if self._callbacks is None:
            callbacks = self._callbacks = Future()
            super().add_done_callback(lambda _: _CALLBACK_THREADS.submit(callbacks.set_result, None))
        return self._callbacks.add_done_callback(lambda _: fn(self))

    def _on_answer(self, answer: Any) -> None:
        """Settles the future. Only the first answer counts."""
        if not self._settling.acquire(blocking=False):
            with contextlib.suppress(CancelledError):
                self.exception()
        elif not isinstance(answer, Error):
            self.set_result(answer)
        elif (
            self._is_cancelling
            and answer.code is grpc.StatusCode.CANCELLED
            and not self._transport.connection.closed
        ):
            super().cancel()
            self.set_running_or_notify_cancel()
        else:
            self.set_exception(answer)


class BlockingTransport(Transport):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, grpc)
        self.hold, self.drop = self._small.hold, self._small.drop
        self._sockets = CallSockets(connection, self.endpoints, self.ports, self._small.wake)
        self._deadlines = Deadlines([self._small.session, self._large.session])
        self._finalizer: weakref.finalize[..., Any] | None = None

    def close_after(self, owner: object, on_close: Callable[[], object] = lambda: None) -> None:
        """Closes once `owner` has been collected and the calls in progress have been answered.

        The transport is never collected by itself, since its own threads refer to it.
        """
        self._finalizer = weakref.finalize(owner, self._on_dropped, on_close)
        self._finalizer.atexit = False

    def close(self) -> None:
        if self._finalizer is not None:
            self._finalizer.detach()
        self.connection.closed = True
        self.spawn(self.channels.close())(CANCEL_PATIENCE_SECONDS)
        self.endpoints.leave_coordinator()

    def call(
        self, request: CallRequest, args: Sequence[Any], finish: Finish[Any], timeout: float | None
    ) -> Any:
        connection = self.connection
        connection.check_open()
        endpoint = self._free_endpoint()
        shares_memory = connection.shares_memory or (endpoint is not None and endpoint.is_local)
        call = PendingCall(connection, request, args, finish, timeout, shares_memory)
        if (
            endpoint is None
            or self.ports.needs_chunks(endpoint, call)
            or (socket := self._sockets.take(endpoint)) is None
        ):
            return self._start(call).wait()
        try:
            answer = socket.exchange(call)
        except BaseException as interruption:
            try:
                return self._continue_on_a_stream(call, endpoint, interruption)
            finally:
                socket.close()  # only now, since the coordinator undoes a call that nobody waits for
        self._sockets.give_back(socket)
        if isinstance(answer, Error):
            raise answer
        return answer

    def submit(
        self,
        request: CallRequest,
        args: Sequence[Any],
        finish: Finish[T],
        timeout: float | None,
        after: CallFuture[Any] | None = None,
    ) -> CallFuture[T]:
        """With `after`, the call runs only if that one succeeds, and is ABORTED otherwise."""
        self.connection.check_open()
        call = PendingCall(self.connection, request, args, finish, timeout, self.connection.shares_memory)
        if after is not None:
            call.frame.after_call_id, call.predecessor_has_succeeded = after.call_id, after.has_succeeded
        call.copy_arguments()
        return self._start(call, is_submitted=True)

    def new_outbox(self, reads_files: bool = False) -> tuple[Callable[[Any], None], Any]:
        outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        return outbox.put, itertools.chain.from_iterable(iter(outbox.get, None))

    def receive(self, stream: Any) -> Any:
        return next(stream, None)

    def wait(self, answer: Any) -> Any:
        try:
            return answer.result()
        except grpc.FutureCancelledError:
            raise answer from None  # it is also an RpcError, with the code CANCELLED
        finally:
            answer.cancel()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def compute(self, work: Callable[[], Any]) -> Any:
        return work()

    def spawn(self, steps: Steps[None]) -> Callable[..., Any]:
        thread = threading.Thread(target=run_blocking, args=[steps], name="fnmesh-stream", daemon=True)
        thread.start()
        return thread.join

    def _on_dropped(self, on_close: Callable[[], object]) -> None:
        """The garbage collector calls this under any lock, so another thread does the work."""

        def close_when_idle() -> None:
            sessions = (self._small.session, self._large.session)
            while not all(call.is_over() for own in sessions for call in own.pending.copy().values()):
                time.sleep(PAUSE_SECONDS)
            self.close()
            on_close()

        with contextlib.suppress(Error):  # in a forked child, which must leave its parent's channels alone
            self.connection.check_open()
            threading.Thread(target=close_when_idle, name="fnmesh-closing", daemon=True).start()

    def _free_endpoint(self) -> Endpoint | None:
        """Returns where a call can have a socket of its own, unless it would overtake one on a stream."""
        if self._small.session.pending or self._large.session.pending:
            return None
        return self.endpoints.current()

    def _start(self, call: PendingCall, is_submitted: bool = False) -> CallFuture[Any]:
        if call.packer.segments and not self.connection.shares_memory:  # it was meant for a Unix socket
            call.packer.unshare(call.frame.call.args)
        future: CallFuture[Any] = CallFuture(self, call)
        self._send(call, is_submitted)
        if call.deadline is not None:
            self._deadlines.watch()
        return future

    def _continue_on_a_stream(
        self, call: PendingCall, endpoint: Endpoint, interruption: BaseException
    ) -> Any:
        """Sends a call that the call socket did not answer. Its id keeps it from running twice."""
        if not isinstance(interruption, OSError):  # such as Ctrl-C
            self.cancel(call.call_id)
            raise interruption
        if not isinstance(interruption, DetourError):
            self.endpoints.forget(endpoint)
        if call.is_overdue():
            raise unanswered() from None
        return self._start(call).wait()
