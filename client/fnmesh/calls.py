"""Calls on a stream, each with a future for its answer."""

import contextlib
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeAlias, TypeVar

import grpc
import numpy as np

from fnmesh.connection import MESH, RECONNECT_SECONDS, RESEND_SECONDS, RETRY_PAUSE_SECONDS, Connection
from fnmesh_protos import buffers, dtypes, tensors
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import rpc, shared_memory
from fnmesh_protos.transport.chunks import Assembler, Packer
from fnmesh_protos.v1.mesh_pb2 import (
    CallRequest,
    CallResponse,
    CancelRequest,
    ClientFrame,
    Notice,
    ServerFrame,
)

T = TypeVar("T")
# Makes the future's result from the response and its tensors.
Finisher: TypeAlias = Callable[[CallResponse, list[Tensor]], T]
# A call that is ready to be run or started: its request, its arguments, and what makes its result.
Order: TypeAlias = tuple[CallRequest, Sequence[Any], Finisher[T]]

# The coordinator enforces deadlines. Only if it says nothing for this much longer does the client give up.
_DEADLINE_GRACE_SECONDS = 2
_CANCEL_PATIENCE_SECONDS = 2


class CallFuture(Future[T]):
    """The answer to a call. Unlike other futures, it can be cancelled while it runs."""

    def __init__(
        self,
        connection: Connection,
        request: CallRequest,
        packer: Packer,
        finish: Finisher[T],
        timeout: float | None,
    ) -> None:
        super().__init__()
        self.has_own_id = bool(request.call_id)
        self.call_id = request.call_id = request.call_id or connection.new_call_id()
        self.request: CallRequest | None = request
        self.packer: Packer | None = packer
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.args: Sequence[Any] = ()  # a remote tensor among them must outlive the call
        self.sends = 0
        # When it first lost its stream, and when it last lost one that worked.
        self.first_lost_at = self.lost_at = 0.0
        self.finish = finish
        self._connection = connection
        self._cancelling = False
        self._settling = threading.Lock()

    def cancel(self) -> bool:
        """Stops the call on every worker. True means that it has had no effect, and will have none."""
        if not self.done():
            self._cancelling = True
            request = CancelRequest(namespace=self._connection.namespace, call_id=self.call_id)
            try:
                if self._connection.request(MESH["Cancel"], request, _CANCEL_PATIENCE_SECONDS).cancelled:
                    self._settle(None)
            except Error:
                return False
        return self.cancelled()

    def wait(self) -> T:
        """Blocks for the result. An interruption, such as Ctrl-C, cancels the call."""
        try:
            self.exception(
                None
                if self.deadline is None
                else min(self.deadline - time.monotonic() + _DEADLINE_GRACE_SECONDS, threading.TIMEOUT_MAX)
            )
        except TimeoutError:
            self._settle(_unanswered())
        except BaseException:
            self.cancel()
            raise
        return self.result()

    def _settle(self, outcome: "T | Error | None", *, succeeded: bool = False) -> None:
        """Gives the future its result, its error, or None for a cancellation. The first outcome counts."""
        if not self._settling.acquire(blocking=False):
            with contextlib.suppress(CancelledError):
                self.exception()
        elif succeeded:
            self.set_result(outcome)  # type: ignore[arg-type]
        elif isinstance(outcome, Error):
            self.set_exception(outcome)
        else:
            super().cancel()
            self.set_running_or_notify_cancel()

    def _refuse(self, error: Error) -> None:
        """Settles with the coordinator's own word that the call failed."""
        self._settle(None if self._cancelling and error.code is grpc.StatusCode.CANCELLED else error)


def _unanswered() -> Error:
    return Error(
        grpc.StatusCode.DEADLINE_EXCEEDED,
        "the coordinator did not answer in time; the call may or may not have taken effect",
    )


class Lane:
    """One stream. A thread reads its answers, and opens it again with the unanswered calls if it breaks."""

    def __init__(self, connection: Connection, channel: grpc.Channel) -> None:
        self._connection = connection
        self._open = rpc.bind_method(channel, MESH["CallStream"])
        self._lock = threading.Lock()
        self._tags = itertools.count(1)
        self._pending: dict[int, CallFuture[Any]] = {}
        self._outbox: queue.SimpleQueue[int | None] | None = None  # None while no thread serves the lane
        self._downloads: dict[int, tuple[CallResponse, Assembler]] = {}
        self._settled: deque[str] = deque()
        self._dropped: deque[int] = deque()
        self._held = 0

    def send(self, call: CallFuture[Any]) -> None:
        with self._lock:
            tag = next(self._tags)
            self._pending[tag] = call
            self._wake(tag)

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def take_settled(self) -> Iterator[str]:
        return _drain(self._settled)

    def settle(self, call_id: str, at_once: bool = False) -> None:
        """Says that an id will not be sent again: with the next call, unless its results are large."""
        self._settled.append(call_id)
        if at_once:
            with self._lock:
                self._wake(0)

    def hold(self) -> None:
        """Keeps a stream open until a tensor is dropped: the coordinator frees all when it closes."""
        with self._lock:
            self._held += 1
            self._wake(0)

    def drop(self, tensor: int) -> None:
        """Runs from the garbage collector, so it takes no lock."""
        self._dropped.append(tensor)
        if (outbox := self._outbox) is not None:
            outbox.put(0)

    def _wake(self, tag: int) -> None:
        if self._outbox is None:
            self._outbox = queue.SimpleQueue()
            threading.Thread(
                target=self._serve, args=[self._outbox], name="fnmesh-stream", daemon=True
            ).start()
        self._outbox.put(tag)

    def _serve(self, outbox: "queue.SimpleQueue[int | None]") -> None:
        while True:
            failure: grpc.RpcError | None = None
            worked = False
            try:
                stream = self._open(self._frames(outbox), metadata=self._connection.metadata)
                worked = rpc.OPENED_HEADER in (stream.initial_metadata() or ())
                for frame in stream:
                    self._on_frame(frame)
            except grpc.RpcError as error:
                failure = error
            except Exception as exception:
                if not self._connection.closed:  # a closed channel raises ValueError
                    self._fail_all(exception)
            outbox.put(None)
            self._downloads.clear()
            self._give_up_on_some(failure, worked)
            time.sleep(RETRY_PAUSE_SECONDS)
            with self._lock:
                if not self._pending and (not self._held or self._connection.closed):
                    self._outbox = None
                    return
                outbox = self._outbox = queue.SimpleQueue()
                for tag in self._pending:
                    outbox.put(tag)

    def _frames(self, outbox: "queue.SimpleQueue[int | None]") -> Iterator[ClientFrame]:
        yield ClientFrame(notice=Notice(client_id=self._connection.client_id))
        while (tag := outbox.get()) is not None:
            yield from self._frames_of(tag)

    def _frames_of(self, tag: int) -> Iterator[ClientFrame]:
        """A tag that is not pending only gives notice."""
        frame = ClientFrame(tag=tag)
        if self._settled or self._dropped:
            frame.notice.namespace = self._connection.namespace
            frame.notice.settled_call_ids.extend(_drain(self._settled))
            frame.notice.dropped_tensors.extend(_drain(self._dropped))
            with self._lock:
                self._held -= len(frame.notice.dropped_tensors)
        call = self._pending.get(tag)
        if call is not None and call.done():
            self._take(tag)  # it was cancelled, or its time ran out, before it left
        request, packer = (None, None) if call is None else (call.request, call.packer)
        if call is None or request is None or packer is None:
            yield frame
            return
        frame.call.CopyFrom(request)
        if call.deadline is not None:
            frame.call.timeout_seconds = max(1e-9, call.deadline - time.monotonic())
        call.sends += 1
        yield frame
        for chunk in packer.chunks():
            if tag not in self._pending:
                return
            yield ClientFrame(tag=tag, chunk=chunk)

    def _on_frame(self, frame: ServerFrame) -> None:
        tag, kind = frame.tag, frame.WhichOneof("content")
        if kind == "failure":
            if call := self._take(tag):
                call._refuse(rpc.from_failure(frame.failure))
            return
        if kind == "response":
            self._downloads[tag] = frame.response, Assembler(frame.response.results)
        else:
            self._downloads[tag][1].add(frame.chunk)
        response, download = self._downloads[tag]
        if download.complete:
            del self._downloads[tag]
            if call := self._pending.get(tag):
                result = call.finish(response, results_of(response, download))
                for segment in call.packer.segments if call.packer and call.sends == 1 else ():
                    shared_memory.POOL.give_back(segment)
                self._take(tag)
                # Before its outcome is given up, or a `cancel()` could be told that it had no effect.
                call._settle(result, succeeded=True)
                # A call that was sent twice may still be on its way, so its outcome must be kept.
                if call.sends == 1 and not call.has_own_id:
                    self.settle(call.call_id, at_once=kind == "chunk")

    def _fail_all(self, exception: Exception) -> None:
        """For a fault of the client's own, such as having no memory for a result."""
        for tag in list(self._pending):
            if call := self._take(tag):
                message = f"cannot read an answer ({exception!r}); the call may or may not have taken effect"
                call._settle(Error(grpc.StatusCode.INTERNAL, message))

    def _take(self, tag: int) -> CallFuture[Any] | None:
        with self._lock:
            call = self._pending.pop(tag, None)
        if call is not None:
            call.request, call.packer, call.args = None, None, ()
        return call

    def _give_up_on_some(self, failure: grpc.RpcError | None, worked: bool) -> None:
        now = time.monotonic()
        with self._lock:
            pending = list(self._pending.items())
        for tag, call in pending:
            call.first_lost_at = call.first_lost_at or now
            call.lost_at = now if worked else call.lost_at or now
            too_late = now - call.lost_at > RECONNECT_SECONDS or now - call.first_lost_at > RESEND_SECONDS
            error = self._connection.final_error(failure, too_late)
            if error is None and call.deadline is not None and now > call.deadline:
                error = _unanswered()
            if error is not None or call.done():
                self._take(tag)
                call._settle(error)


def _drain(items: deque[T]) -> Iterator[T]:
    while items:
        try:
            yield items.popleft()
        except IndexError:  # another thread took it
            return


def results_of(response: CallResponse, download: Assembler) -> list[Tensor]:
    """Writable and aligned, so that other libraries can take them through DLPack without a copy."""
    chunked = download.tensors()
    return [
        chunked[i] if i in chunked else _own(tensors.from_proto(value.tensor))
        for i, value in enumerate(response.results)
        if not value.HasField("remote")
    ]


def _own(array: Tensor) -> Tensor:
    return np.array(array) if array.dtype == dtypes.STRING else buffers.aligned_copy(array)
