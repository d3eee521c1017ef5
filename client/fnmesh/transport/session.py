"""The client's side of the call protocol, without I/O. The streams and the call socket all use it."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import grpc
import numpy as np

from fnmesh.transport import arguments
from fnmesh.transport.connection import Connection
from fnmesh.transport.retries import Retries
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


class PendingCall:
    """A call from its encoding until its answer. Whoever sends it sets `on_answer`."""

    on_answer: Callable[[Any], None]  # takes what `finish` returns, or an Error
    stream: object = None  # the one that it was last sent on
    retries: Retries | None = None  # once a stream has broken under it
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
        self.args = arguments.spread(request, args)  # a remote tensor among them must outlive the call
        self.frame, self.packer = ClientFrame(call=request), Packer(shares_memory=shares_memory)
        self.frame.call.args.extend([arguments.to_value(arg, self.packer) for arg in self.args])
        self.finish = finish
        self.is_over: Callable[[], bool] = lambda: False  # whether its caller has stopped waiting
        self.sends = 0

    def size(self) -> int:
        """Returns about how many bytes it takes on a stream."""
        return self.frame.call.ByteSize() + sum(map(len, self.packer.following))

    def copy_arguments(self) -> None:
        """Lets the caller change its arrays while the call is still to be sent."""
        if not self._has_copies:
            self.packer.following = [memoryview(raw.tobytes()) for raw in self.packer.following]
            self._has_copies = True


class Session:
    """Turns calls into frames, and frames into answers. One thread may add calls while another receives."""

    def __init__(self, connection: Connection, wake: Callable[[int], None]) -> None:
        """`wake(tag)` asks for `frames(tag)` to be sent. The tag 0 stands for the notices alone."""
        self.pending: dict[int, PendingCall] = {}
        self.dropped: deque[int] = deque()  # the remote tensors to free
        self._connection = connection
        self._wake = wake
        self._tags = itertools.count(1)
        self._downloads: dict[int, tuple[CallResponse, Assembler]] = {}

    def add(self, call: PendingCall) -> int:
        self.pending[tag := next(self._tags)] = call
        return tag

    def frames(self, tag: int) -> Iterator[ClientFrame]:
        """Yields a call's frame and its chunks. The frame also carries any notices that are due."""
        if (call := self.pending.get(tag)) is not None and call.is_over():
            self.pending.pop(tag, None)  # it was cancelled, or its time ran out, before it left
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
        if call.deadline is not None:
            frame.call.timeout_seconds = max(1e-9, call.deadline - time.monotonic())
        call.sends += 1
        yield frame
        for chunk in call.packer.chunks():
            if tag not in self.pending:
                return
            yield ClientFrame(tag=tag, chunk=chunk)

    def receive(
        self,
        frame: ServerFrame,
        fill: Callable[[memoryview], None] | None = None,
        fetch: Callable[[StagingPlace, list[memoryview]], None] | None = None,
    ) -> None:
        """Takes a frame. `fill` reads results that follow it as raw bytes, and `fetch` gets staged ones."""
        tag, kind = frame.tag, frame.WhichOneof("content")
        call = self.pending.get(tag)
        if kind == "failure":
            error = rpc.from_failure(frame.failure)
            if (
                call is not None
                and frame.wants_chunks
                and (call.packer.unshare(call.frame.call.args) or staging.is_lost(error))
            ):
                self._wake(tag)
            else:
                self._answer(tag, error)
            return
        if kind == "response":
            response, download = frame.response, Assembler(frame.response.results)
        else:
            response, download = self._downloads.pop(tag)
            download.add(frame.chunk)
        is_large = kind == "chunk" or not download.complete
        staged = {i: download.claim(i) for place in frame.places for i in place.positions}
        while fill is not None and download.unfilled:
            fill(download.unfilled.popleft())
        for place in frame.places:
            assert fetch is not None
            fetch(place, staging.ranges_at(place, staged))
        if not download.complete:
            self._downloads[tag] = response, download
        elif call is not None:
            # The answer comes before the id is settled, or a cancel could be told that it had no effect.
            self._answer(tag, call.finish(response, _results(response, download)))
            if call.sends == 1:  # a second copy may still be on its way
                for segment in call.packer.segments:
                    shared_memory.POOL.give_back(segment)
                if not call.has_own_id:
                    self._connection.settled.append(call.call_id)
                    if is_large:  # so that the coordinator frees its copy of the results now
                        self._wake(0)

    def on_break(self, tags: Sequence[int], failure: grpc.RpcError | None, had_opened: bool) -> list[int]:
        """Takes the calls of a stream that has ended. Returns those to send again, and answers the others."""
        now = time.monotonic()
        for tag in tags:
            self._downloads.pop(tag, None)
            if (call := self.pending.get(tag)) is None:
                continue
            call.retries = call.retries or Retries(self._connection)
            if error := call.retries.final_error(failure, had_opened, call.size()):
                self._answer(tag, error)
            elif call.is_over() or (call.deadline is not None and now > call.deadline):
                self._answer(tag, unanswered())
        return [tag for tag in tags if tag in self.pending]

    def fail(self, tags: Sequence[int], exception: Exception) -> None:
        """Answers calls after a fault of the client's own, such as having no memory for a result."""
        message = f"cannot read an answer ({exception!r}); the call may or may not have taken effect"
        for tag in tags:
            self._answer(tag, Error(grpc.StatusCode.INTERNAL, message))

    def _answer(self, tag: int, answer: Any) -> None:
        if (call := self.pending.pop(tag, None)) is not None:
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


def _results(response: CallResponse, download: Assembler) -> list[Tensor]:
    """Decodes a response's tensors.

    The arrays are writable and aligned, so that other libraries can take them through DLPack.
    """
    chunked = download.tensors()
    return [
        chunked[i] if i in chunked else _own(tensors.from_proto(value.tensor))
        for i, value in enumerate(response.results)
        if not value.HasField("remote")
    ]


def _own(array: Tensor) -> Tensor:
    return np.array(array) if array.dtype == dtypes.STRING else buffers.aligned_copy(array)
