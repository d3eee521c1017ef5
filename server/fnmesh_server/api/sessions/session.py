"""The coordinator's side of the call protocol, without I/O. gRPC and the call socket both use it."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from grpc import StatusCode

from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import rpc, staging
from fnmesh_protos.transport.chunks import Assembler, Packer
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.mesh_pb2 import (
    CallRequest,
    ChunkedTensor,
    ClientFrame,
    Notice,
    ServerFrame,
    StagingPlace,
    Value,
)
from fnmesh_server import limits
from fnmesh_server.api.admission import Admission, Ticket
from fnmesh_server.api.requests import key_of
from fnmesh_server.api.sessions.answers import KeptAnswers
from fnmesh_server.api.sessions.followers import Followers
from fnmesh_server.api.sessions.leases import Leases
from fnmesh_server.api.sessions.records import ClientWaiter, failure_key
from fnmesh_server.api.sessions.stager import Stager, outlines_of
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.coordinator import Coordinator, clock
from fnmesh_server.failures import as_error
from fnmesh_server.state.outcomes import CallKey, Reply
from fnmesh_server.state.resources import DEFAULT_NAMESPACE, Reference, Scope, tensor_key
from fnmesh_server.transactions.calls import Answer

# The arguments whose bytes came after their call's frame, by position.
_Chunked: TypeAlias = Mapping[int, Tensor | Staged]
# A client that leaves may not have fetched its last few results. A worker drops any others after a while.
_MAX_OFFERED = 64


class SharedMemoryError(Error):
    """A call's arguments are in shared memory that the coordinator cannot attach."""


def _wants_chunks(error: Error) -> bool:
    """Returns whether an error is no answer, but asks for the call again with its arguments in chunks."""
    return isinstance(error, SharedMemoryError) or staging.is_lost(error)


@dataclass(slots=True)
class _OpenCall:
    ticket: Ticket
    request: CallRequest
    after_call_id: str
    keeps_answer: bool
    upload: Assembler | None = None  # while chunks of its arguments are still to come
    # While its client is staging its arguments: what stands for them, and when it must have finished.
    staged: Mapping[int, Staged] | None = None
    staged_by: float = 0
    places: Sequence[StagingPlace] = ()
    unsent: Reply | Error | None = None  # its answer, until that is encoded


class Session:
    """Takes one client's frames, and tells `on_answer` the tag and the answer of each call.

    Its transport then sends what `encode` gives, and calls `release` before the last of that leaves.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        admission: Admission,
        leases: Leases,
        answers: KeptAnswers,
        stager: Stager,
        on_answer: Callable[[int, Reply | Error], None],
        *,
        shares_memory: bool,
        takes_chunks: bool,
        on_places: Callable[[ServerFrame], None],
    ) -> None:
        """`on_places` sends the frame that says where a call's staged arguments go."""
        self.is_closed = False  # it may close by itself before an answer, and its connection must then end
        self.uploads: set[int] = set()  # the tags of the calls that wait for chunks
        self._wants_heartbeats = False
        self._stages = not takes_chunks  # on a stream, an older client sends chunks despite `may_stage`
        self._coordinator = coordinator
        self._admission = admission
        self._leases = leases
        self._answers = answers
        self._stager = stager
        self._on_answer = on_answer
        self._on_places = on_places
        self._shares_memory = shares_memory
        self._takes_chunks = takes_chunks
        self._calls: dict[int, _OpenCall] = {}
        self._followers = Followers()
        self._offered: deque[StagingPlace] = deque(maxlen=_MAX_OFFERED)  # where its latest results waited
        self._client: str | None = None
        self._stalled_seconds = 0.0

    @property
    def owes_answers(self) -> bool:
        return len(self._calls) > len(self.uploads)

    @property
    def needs_heartbeats(self) -> bool:
        """Only a client that asks gets them, since one of the first release would take them for answers."""
        return self._wants_heartbeats and bool(self._calls)

    @property
    def _sender(self) -> Hashable:
        """Stands for the client. One that gives its id is the same on its next connection."""
        return self._client or id(self)

    def receive(self, frame: ClientFrame) -> None:
        """Raises an error only for a frame that breaks the protocol. A bad call fails alone."""
        if self.is_closed:
            return
        if frame.HasField("notice"):
            self._on_notice(frame.notice)
        kind, tag = frame.WhichOneof("content"), frame.tag
        if kind == "call" and tag in self._calls:
            raise invalid(f"the tag {tag} belongs to a call that is still in progress")
        try:
            # A call that comes while the server closes is not answered, so its client sends it again.
            if kind == "call" and not self._admission.closing.is_set():
                self._on_call(tag, frame)
            elif kind == "is_staged":
                self._on_staged(tag, frame.is_staged)
            elif kind == "chunk" and tag in self.uploads:
                self._on_chunk(tag, frame.chunk)
        except Exception as exception:
            error = as_error(exception)
            if frame.keeps_answer and not _wants_chunks(error):
                # A copy of the call might find the room that this one did not, and run after later calls.
                with contextlib.suppress(Error):  # a call with no valid key is refused every time
                    self._answers.keep(key := key_of(frame.call), error)
                    if frame.keeps_order:
                        self._answers.records.on_failure(self._sender, key, error)
            self._refuse(tag, error)

    def expire_uploads(self, waited: float) -> None:
        """Counts `waited` more seconds, and refuses the uploads that have stalled or run out of time."""
        self._stalled_seconds += waited
        for tag in list(self.uploads):
            deadline = self._calls[tag].ticket.deadline
            if deadline is not None and clock() >= deadline:
                cause = "the call ran out of time before its arguments had arrived"
            elif self._stalled_seconds > limits.UPLOAD_STALL_SECONDS:
                cause = f"no more of the call's arguments arrived for {limits.UPLOAD_STALL_SECONDS} seconds"
            else:
                continue
            # An earlier copy of the call may have run, so the error must not deny that.
            is_retry = self._coordinator.knows(self._calls[tag].ticket.key)
            effect = "may or may not have taken effect" if is_retry else "had no effect"
            self._refuse(tag, Error(StatusCode.DEADLINE_EXCEEDED, f"{cause}; it {effect}"))

    def expire_staging(self) -> None:
        """Refuses the calls whose arguments are too slow to reach the workers, which hold memory for them."""
        for tag in [tag for tag, call in self._calls.items() if call.staged and clock() > call.staged_by]:
            if self._takes_chunks:  # the client may already have sent the calls that follow it
                self.close()
            self._refuse(tag, staging.lost())

    def encode(self, tag: int, answer: Reply | Error) -> tuple[ServerFrame, Packer]:
        """Returns an answer's frame, and a packer with the bytes that follow it."""
        if isinstance(answer, Error):
            failure = rpc.to_failure(answer)
            return ServerFrame(tag=tag, failure=failure, wants_chunks=_wants_chunks(answer)), Packer()
        call = self._calls[tag]
        call.unsent = None
        frame, packer = ServerFrame(tag=tag), Packer(listed=not call.request.raw_results)
        frame.response.MergeFromString(answer.response)
        frame.response.SetInParent()
        staged = {}
        try:
            for position, result in enumerate(answer.results):
                if isinstance(result, Reference):
                    value = result.to_proto()
                elif isinstance(result, Staged):
                    staged[position], dtype = result, dtypes.to_enum(result.dtype)
                    value = Value(chunked=ChunkedTensor(dtype=dtype, shape=result.shape, size=result.nbytes))
                else:
                    value = packer.value(result)
                frame.response.results.append(value)
        except MemoryError:
            return self.encode(tag, exhausted("the call took effect, but its results are too large to send"))
        # A request that cannot fetch results may have joined a call that stages them.
        if staged and call.ticket.stages_results:
            frame.places.extend(places := self._stager.places_of(staged))
            self._offered.extend(places)
        return self.encode(tag, staging.lost()) if staged and not frame.places else (frame, packer)

    def release(self, tag: int) -> None:
        """Frees a call's place in the server, and its tag. One that has not been answered is abandoned."""
        if (call := self._calls.pop(tag, None)) is not None:
            self.uploads.discard(tag)
            self._admission.close(call.ticket)
            self._stager.discard(call.places)
            if isinstance(call.unsent, Reply):
                staged = {i: x for i, x in enumerate(call.unsent.results) if isinstance(x, Staged)}
                self._stager.discard(self._stager.places_of(staged))
            self._followers.release(call.ticket.key)

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        # The last first, so that none is started by the end of one that it was queued behind.
        for tag in reversed(list(self._calls)):
            self.release(tag)
        self._stager.discard(self._offered)
        if self._client is not None:
            self._leases.sessions[self._client] -= 1

    def _on_notice(self, notice: Notice) -> None:
        namespace, caller = notice.namespace or DEFAULT_NAMESPACE, CALLER.get()
        if notice.client_id and self._client is None:
            self._client = caller.client(notice.client_id)
            self._leases.sessions[self._client] += 1
        self._wants_heartbeats |= notice.wants_heartbeats
        self._stages |= notice.wants_staging
        for call_id in notice.settled_call_ids:
            self._settle(CallKey(namespace, call_id, caller.name))
        for id in notice.dropped_tensors:
            self._leases.release(self._client or caller.client(""), tensor_key(Scope(namespace), id))

    def _settle(self, key: CallKey) -> None:
        self._coordinator.forget_outcome(key)
        self._answers.drop(key)
        if self._answers.has_stored_failure(key):
            self._coordinator.forget_outcome(failure_key(key))

    def _on_call(self, tag: int, frame: ClientFrame) -> None:
        ticket = self._admission.admit(request := frame.call)
        ticket.keeps_order = frame.keeps_order
        call = self._calls[tag] = _OpenCall(ticket, request, frame.after_call_id, frame.keeps_answer)
        if frame.may_stage and self._stages:
            call.ticket.stages_results = True
            if staged := outlines_of(request):
                call.ticket.on_answer = on_planned = functools.partial(self._on_planned, tag, staged)
                self._stager.plan(call.ticket.key, request, staged, on_planned)
                return
        try:
            upload = Assembler(request.args, shares_memory=self._shares_memory)
        except Error as error:
            raise SharedMemoryError(error.code, error.message) from None
        if upload.complete:
            self._start(tag, upload.tensors())
        elif not self._takes_chunks:
            raise invalid("this connection takes no chunks; stage large tensors, or use CallStream")
        else:
            if not self.uploads:
                self._stalled_seconds = 0
            self.uploads.add(tag)
            call.upload = upload

    def _on_chunk(self, tag: int, chunk: bytes) -> None:
        call = self._calls[tag]
        assert call.upload is not None
        call.upload.add(chunk)
        if chunk:
            self._stalled_seconds = 0
        if call.upload.complete:
            upload, call.upload = call.upload, None
            self.uploads.remove(tag)
            self._start(tag, upload.tensors())

    def _on_planned(self, tag: int, staged: Mapping[int, Staged], planned: Answer) -> None:
        if (call := self._calls.get(tag)) is None:
            return
        call.places = self._stager.reserve(planned, staged)
        if not call.places:
            self._refuse(tag, staging.lost())
            return
        size = sum(sum(place.sizes) for place in call.places)
        call.staged = staged
        call.staged_by = clock() + limits.UPLOAD_STALL_SECONDS + size / limits.MIN_STAGING_BYTES_PER_SECOND
        self._on_places(ServerFrame(tag=tag, places=call.places))

    def _on_staged(self, tag: int, has_arrived: bool) -> None:
        if (call := self._calls.get(tag)) is None or not call.staged:
            return
        staged, call.staged = call.staged, None
        if has_arrived:
            self._start(tag, staged)
        else:
            self.release(tag)

    def _start(self, tag: int, chunked: _Chunked) -> None:
        call = self._calls[tag]
        submit, refuse = functools.partial(self._submit, tag, chunked), functools.partial(self._refuse, tag)
        self._admission.when_allowed(call.ticket, call.request, submit, refuse)

    def _submit(self, tag: int, chunked: _Chunked) -> None:
        call = self._calls[tag]
        key = call.ticket.key
        if (answer := self._answers.find(key)) is not None and not self._coordinator.knows(key):
            self._on_answer(tag, answer)
        elif call.after_call_id and not self._coordinator.knows(key):
            self._await_predecessor(tag, chunked)
        else:
            needs_record = call.keeps_answer and call.ticket.keeps_order
            waiter = ClientWaiter(functools.partial(self._on_end, tag), self._sender, needs_record)
            try:
                self._admission.start(call.ticket, call.request, chunked, waiter)
            except Error as error:
                if needs_record:
                    self._answers.records.on_failure(self._sender, key, error)
                waiter(error)

    def _on_end(self, tag: int, answer: Reply | Error) -> None:
        if (call := self._calls.get(tag)) is None:
            return
        if isinstance(answer, Error) and staging.is_lost(answer):
            # The core gives an answer before it starts the calls that were queued behind, so none has begun.
            if call.ticket.keeps_order:
                self.close()
        elif call.keeps_answer and (call.ticket.keeps_order or isinstance(answer, Error)):
            self._answers.keep(call.ticket.key, answer)
        call.unsent = answer
        self._on_answer(tag, answer)

    def _await_predecessor(self, tag: int, chunked: _Chunked) -> None:
        call = self._calls[tag]
        key, call.after_call_id = call.ticket.key._replace(call_id=call.after_call_id), ""

        def go_on(answer: Reply | Error | None) -> None:
            try:
                if not isinstance(answer, Reply):
                    message = (
                        "the call had no effect, as the one that it follows is not known to have succeeded"
                    )
                    raise Error(StatusCode.ABORTED, message)
                if self._calls.get(tag) is call:
                    self._submit(tag, chunked)
            except Exception as exception:
                self._refuse(tag, as_error(exception))
            self._followers.release(call.ticket.key)

        def join() -> None:
            if self._calls.get(tag) is not call:
                return
            if self._coordinator.knows(key):
                call.ticket.on_answer = go_on
                self._coordinator.join(key, go_on)
            else:
                go_on(None)

        self._followers.add(call.ticket.key, key, join)

    def _refuse(self, tag: int, error: Error) -> None:
        self.release(tag)
        self._on_answer(tag, error)
