"""The client's side of the call protocol, without I/O. The streams and the call socket all use it."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc
import numpy as np

from fnmesh.transport import arguments
from fnmesh.transport.connection import Connection
from fnmesh.transport.retries import RESEND_SECONDS, Retries, overslept
from fnmesh_protos import buffers, dtypes, tensors
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import rpc, shared_memory, staging
from fnmesh_protos.transport.chunks import Assembler, Packer
from fnmesh_protos.v1.mesh_pb2 import CallRequest, CallResponse, ClientFrame, ServerFrame, StagingPlace

T = TypeVar("T")
# Makes a call's result from its response and its tensors.
Finish: TypeAlias = Callable[[CallResponse, list[Tensor]], T]

# The coordinator enforces deadlines. Only if it says nothing for this much longer does the client give up.
DEADLINE_GRACE_SECONDS = 2
# The tag of a frame that has no call. Such a frame carries the notices that are due.
NOTICES_ONLY = 0


class DetourError(OSError):
    """A call must leave the call socket or go on in chunks, although nothing is wrong with the endpoint."""


class PendingCall:
    """A call from its encoding until its answer. Whoever sends it sets `on_answer`."""

    on_answer: Callable[[Any], None]  # takes what `finish` returns, or an Error
    stream: object = None  # the one that it was last sent on
    retries: Retries | None = None  # once a stream has broken under it
    keeps_order = False  # whether its thread may make later calls before it is answered
    has_tried_staging = False  # a call is staged once at most, and goes in chunks after that
    # When it was first sent or last known to be running, by the clock that goes on while the machine sleeps.
    # This also shows a client that was suspended or cut off, which `Retries` cannot see.
    open_at = 0.0
    _has_copies = False

    def __init__(
        self,
        connection: Connection,
        request: CallRequest,
        args: Sequence[Any],
        finish: Finish[Any],
        timeout: float | None,
        shares_memory: bool,
    ) -> None:
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.has_own_id = bool(request.call_id)
        self.call_id = request.call_id = request.call_id or connection.new_call_id()
        request.namespace, request.raw_results = connection.namespace, True
        args = arguments.spread(request, args)
        self.leases = arguments.leases_of(args)  # a remote tensor must last until the call is answered
        self.frame, self.packer = ClientFrame(call=request), Packer(shares_memory=shares_memory)
        self.frame.call.args.extend([arguments.to_value(arg, self.packer) for arg in args])
        self.finish = finish
        self.is_over: Callable[[], bool] = lambda: False  # whether its caller has stopped waiting
        self.predecessor_has_succeeded: Callable[[], bool] = lambda: False
        self.sends = 0  # the copies of it that may have reached the coordinator

    def size(self) -> int:
        """Returns about how many bytes it takes on a stream."""
        return self.frame.call.ByteSize() + sum(map(len, self.packer.following))

    def seconds_left(self) -> float:
        """Returns the time until its deadline, which is negative after that, and infinite if it has none."""
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def is_wanted(self) -> bool:
        """Returns whether it is still worth sending: its caller waits, and its deadline has not passed."""
        return not (self.is_over() or self.seconds_left() < 0)

    def is_overdue(self) -> bool:
        """Returns whether even the coordinator's report of the deadline should have come by now."""
        return self.seconds_left() < -DEADLINE_GRACE_SECONDS

    def check_wanted(self) -> None:
        if not self.is_wanted():
            raise DetourError

    def check_not_overdue(self) -> None:
        if self.is_overdue():
            raise DetourError

    def on_heartbeat(self) -> None:
        """Notes that the call is still in progress, unless the heartbeat has waited for a sleeping client."""
        if self.may_be_sent_again():
            self.open_at = time.time()

    def may_be_sent_again(self) -> bool:
        """Returns whether the coordinator would still know its outcome."""
        return time.time() - self.open_at <= RESEND_SECONDS

    def on_dropped(self) -> None:
        """Notes that the coordinator is done with the last copy, which has had no effect."""
        self.sends -= 1

    def copy_arguments(self) -> None:
        """Lets the caller change its arrays while the call is still to be sent."""
        if not self._has_copies:
            self.packer.following = [memoryview(raw.tobytes()) for raw in self.packer.following]
            self._has_copies = True


class Download(NamedTuple):
    """An answer whose results are still arriving."""

    response: CallResponse
    assembler: Assembler
    staged: list[tuple[StagingPlace, list[memoryview]]]  # where results wait, and the memory that they go to
    is_large: bool


class Session:
    """Turns calls into frames, and frames into answers. One thread may add calls while another receives."""

    def __init__(self, connection: Connection, wake: Callable[[int], None]) -> None:
        """`wake(tag)` asks for `frames(tag)` to be sent."""
        self.pending: dict[int, PendingCall] = {}
        self.dropped: deque[int] = deque()  # the remote tensors to free
        self._connection = connection
        self._wake = wake
        self._tags = itertools.count(1)
        self._downloads: dict[int, Download] = {}

    def add(self, call: PendingCall) -> int:
        self.pending[tag := next(self._tags)] = call
        return tag

    def frames(self, tag: int, may_stage: bool = False) -> Iterator[ClientFrame]:
        """Yields a call's frame, which also carries any notices that are due, and then its chunks."""
        if (call := self.pending.get(tag)) is not None and call.is_over():
            self.pending.pop(tag, None)  # it was cancelled, or its time ran out, before it left
            call = None
        elif call is not None and call.sends and not call.may_be_sent_again():
            self._answer(tag, overslept())
            call = None
        frame = ClientFrame() if call is None else call.frame
        frame.tag = tag
        frame.ClearField("notice")
        if self._connection.settled or self.dropped:
            frame.notice.namespace = self._connection.namespace
            frame.notice.settled_call_ids.extend(_drain(self._connection.settled))
            frame.notice.dropped_tensors.extend(_drain(self.dropped))
        if call is None:
            yield frame
            return
        if call.predecessor_has_succeeded():  # the notices may just have told the coordinator to forget it
            frame.ClearField("after_call_id")
        if call.deadline is not None:
            frame.call.timeout_seconds = max(1e-9, call.seconds_left())
        frame.may_stage, frame.keeps_order = may_stage, call.keeps_order
        frame.keeps_answer = not call.has_own_id and (call.keeps_order or call.sends > 0)
        call.has_tried_staging |= may_stage
        if not call.sends:
            call.open_at = time.time()
        call.sends += 1
        yield frame
        for chunk in call.packer.chunks():
            if tag not in self.pending:
                return
            yield ClientFrame(tag=tag, chunk=chunk)

    def receive(
        self, frame: ServerFrame, fill: Callable[[memoryview], None] | None = None
    ) -> Download | None:
        """Takes a frame. `fill` reads the results that follow it as raw bytes.

        If it returns a download, the caller fetches the staged results, and then calls `finish`.
        """
        tag, kind = frame.tag, frame.WhichOneof("content")
        if kind == "failure":
            self._on_failure(tag, rpc.from_failure(frame.failure), frame.wants_chunks)
            return None
        if kind == "response":
            download = _begin_download(frame)
        else:
            download = self._downloads.pop(tag)
            download.assembler.add(frame.chunk)
        assembler = download.assembler
        while fill is not None and assembler.unfilled:
            fill(assembler.unfilled.popleft())
        if not assembler.complete:
            self._downloads[tag] = download
        elif download.staged:
            return download
        else:
            self.finish(tag, download)
        return None

    def finish(self, tag: int, download: Download) -> None:
        """Answers a call whose results have all arrived."""
        if (call := self.pending.get(tag)) is None:
            return
        # The answer comes before the id is settled, or a cancel could be told that it had no effect.
        self._answer(tag, call.finish(download.response, _results(download.response, download.assembler)))
        if call.sends == 1:  # a second copy may still be on its way
            for segment in call.packer.segments:
                shared_memory.POOL.give_back(segment)
            if not call.has_own_id:
                self._connection.settled.append(call.call_id)
                if download.is_large:  # so that the coordinator frees its copy of the results now
                    self._wake(NOTICES_ONLY)

    def on_heartbeat(self) -> None:
        for tag, call in self.pending.copy().items():
            if tag not in self._downloads:  # the outcome of such a call is already ageing
                call.on_heartbeat()

    def on_break(self, tags: Sequence[int], failure: grpc.RpcError | None, had_opened: bool) -> list[int]:
        """Takes the calls of a stream that has ended. Returns those to send again, and answers the others."""
        for tag in tags:
            self._downloads.pop(tag, None)
            if (call := self.pending.get(tag)) is None:
                continue
            call.retries = call.retries or Retries(self._connection)
            if error := call.retries.final_error(failure, had_opened, call.size()):
                self._answer(tag, error)
            elif not call.is_wanted():
                self._answer(tag, unanswered())
        return [tag for tag in tags if tag in self.pending]

    def fail(self, tags: Sequence[int], exception: Exception) -> None:
        """Answers calls after a fault of the client's own, such as having no memory for a result."""
        message = f"cannot read an answer ({exception!r}); the call may or may not have taken effect"
        for tag in tags:
            self._answer(tag, Error(grpc.StatusCode.INTERNAL, message))

    def _on_failure(self, tag: int, error: Error, wants_chunks: bool) -> None:
        if (call := self.pending.get(tag)) is None:
            return
        if wants_chunks and (call.packer.unshare(call.frame.call.args) or staging.is_lost(error)):
            self._wake(tag)
            return
        self._answer(tag, error)
        if call.sends == 1 and call.frame.keeps_answer:
            self._connection.settled.append(call.call_id)

    def _answer(self, tag: int, answer: Any) -> None:
        if (call := self.pending.pop(tag, None)) is not None:
            call.leases.clear()  # an error's traceback may keep the call for long
            call.on_answer(answer)


def unanswered() -> Error:
    return Error(
        grpc.StatusCode.DEADLINE_EXCEEDED,
        "the coordinator did not answer in time; the call may or may not have taken effect",
    )


def _drain(items: deque[T]) -> Iterator[T]:
    while items:
        try:
            yield items.popleft()
        except IndexError:  # another thread took it
            return


def _begin_download(frame: ServerFrame) -> Download:
    assembler = Assembler(frame.response.results)
    if assembler.complete:
        return Download(frame.response, assembler, [], False)
    wholes = {i: assembler.claim(i) for place in frame.places for i in place.positions}
    staged = [(place, staging.ranges_at(place, wholes)) for place in frame.places]
    return Download(frame.response, assembler, staged, True)


def _results(response: CallResponse, assembler: Assembler) -> list[Tensor]:
    """Decodes a response's tensors.

    The arrays are writable and aligned, so that other libraries can take them through DLPack.
    """
    chunked = assembler.tensors()
    return [
        chunked[i] if i in chunked else _own(tensors.from_proto(value.tensor))
        for i, value in enumerate(response.results)
        if not value.HasField("remote")
    ]


def _own(array: Tensor) -> Tensor:
    return np.array(array) if array.dtype == dtypes.STRING else buffers.aligned_copy(array)
