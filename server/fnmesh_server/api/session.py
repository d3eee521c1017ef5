"""The coordinator's side of the call protocol, without I/O. gRPC and the local socket both use it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from grpc import StatusCode

from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.transport import rpc
from fnmesh_protos.transport.chunks import Assembler, Packer
from fnmesh_protos.v1.mesh_pb2 import CallRequest, ClientFrame, Notice, ServerFrame
from fnmesh_server import limits
from fnmesh_server.api.admission import Admission, Ticket
from fnmesh_server.api.leases import Leases
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.coordinator import Coordinator, clock
from fnmesh_server.failures import as_error
from fnmesh_server.state.outcomes import CallKey, Reply
from fnmesh_server.state.resources import DEFAULT_NAMESPACE, Reference, Scope, tensor_key


class SharedMemoryError(Error):
    """A call's arguments are in shared memory that the coordinator cannot attach."""


@dataclass(slots=True)
class _OpenCall:
    ticket: Ticket
    request: CallRequest
    after_call_id: str
    upload: Assembler | None = None  # while chunks of its arguments are still to come


class Session:
    """Takes one client's frames, and tells `on_answer` the tag and the answer of each call.

    Its transport then sends what `encode` gives, and calls `release` before the last of that leaves.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        admission: Admission,
        leases: Leases,
        on_answer: Callable[[int, Reply | Error], None],
        *,
        shares_memory: bool,
        takes_chunks: bool,
    ) -> None:
        self.uploads: set[int] = set()  # the tags of the calls that wait for chunks
        self._wants_heartbeats = False
        self._coordinator = coordinator
        self._admission = admission
        self._leases = leases
        self._on_answer = on_answer
        self._shares_memory = shares_memory
        self._takes_chunks = takes_chunks
        self._calls: dict[int, _OpenCall] = {}
        self._client: str | None = None
        self._stalled_seconds = 0.0

    @property
    def owes_answers(self) -> bool:
        return len(self._calls) > len(self.uploads)

    @property
    def needs_heartbeats(self) -> bool:
        """Only a client that asks gets them, since one of the first release would take them for answers."""
        return self._wants_heartbeats and bool(self._calls)

    def receive(self, frame: ClientFrame) -> None:
        """Raises an error only for a frame that breaks the protocol. A bad call fails alone."""
        if frame.HasField("notice"):
            self._on_notice(frame.notice)
        kind, tag = frame.WhichOneof("content"), frame.tag
        if kind == "call" and tag in self._calls:
            raise invalid(f"the tag {tag} belongs to a call that is still in progress")
        try:
            # A call that comes while the server closes is not answered, so its client sends it again.
            if kind == "call" and not self._admission.closing.is_set():
                self._on_call(tag, frame.call, frame.after_call_id)
            elif kind == "chunk" and tag in self.uploads:
                self._on_chunk(tag, frame.chunk)
        except Exception as exception:
            self._refuse(tag, as_error(exception))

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

    def encode(self, tag: int, answer: Reply | Error) -> tuple[ServerFrame, Packer]:
        """Returns an answer's frame, and a packer with the bytes that follow it."""
        if isinstance(answer, Error):
            wants_chunks = isinstance(answer, SharedMemoryError)
            return ServerFrame(tag=tag, failure=rpc.to_failure(answer), wants_chunks=wants_chunks), Packer()
        frame, packer = ServerFrame(tag=tag), Packer(listed=not self._calls[tag].request.raw_results)
        frame.response.MergeFromString(answer.response)
        frame.response.SetInParent()
        try:
            for result in answer.results:
                frame.response.results.append(
                    result.to_proto() if isinstance(result, Reference) else packer.value(result)
                )
        except MemoryError:
            return self.encode(tag, exhausted("the call took effect, but its results are too large to send"))
        return frame, packer

    def release(self, tag: int) -> None:
        """Frees a call's place in the server, and its tag. One that has not been answered is abandoned."""
        if (call := self._calls.pop(tag, None)) is not None:
            self.uploads.discard(tag)
            self._admission.close(call.ticket)

    def close(self) -> None:
        # The last first, so that none is started by the end of one that it was queued behind.
        for tag in reversed(list(self._calls)):
            self.release(tag)
        if self._client is not None:
            self._leases.sessions[self._client] -= 1

    def _on_notice(self, notice: Notice) -> None:
        namespace, caller = notice.namespace or DEFAULT_NAMESPACE, CALLER.get()
        if notice.client_id and self._client is None:
            self._client = caller.client(notice.client_id)
            self._leases.sessions[self._client] += 1
        self._wants_heartbeats |= notice.wants_heartbeats
        for call_id in notice.settled_call_ids:
            self._coordinator.forget_outcome(CallKey(namespace, call_id, caller.name))
        for id in notice.dropped_tensors:
            self._leases.release(self._client or caller.client(""), tensor_key(Scope(namespace), id))

    def _on_call(self, tag: int, request: CallRequest, after_call_id: str) -> None:
        call = self._calls[tag] = _OpenCall(self._admission.admit(request), request, after_call_id)
        try:
            upload = Assembler(request.args, shares_memory=self._shares_memory)
        except Error as error:
            raise SharedMemoryError(error.code, error.message) from None
        if upload.complete:
            self._start(tag, upload)
        elif not self._takes_chunks:
            raise invalid(
                "the local socket takes no chunks; put large tensors in shared memory, or use CallStream"
            )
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
            self._start(tag, upload)

    def _start(self, tag: int, upload: Assembler) -> None:
        call = self._calls[tag]
        submit, refuse = functools.partial(self._submit, tag, upload), functools.partial(self._refuse, tag)
        self._admission.when_allowed(call.ticket, call.request, submit, refuse)

    def _submit(self, tag: int, upload: Assembler) -> None:
        call = self._calls[tag]
        if call.after_call_id and not self._coordinator.knows(call.ticket.key):
            self._await_predecessor(tag, upload)
            return
        self._admission.start(
            call.ticket, call.request, upload.tensors(), functools.partial(self._on_answer, tag)
        )

    def _await_predecessor(self, tag: int, upload: Assembler) -> None:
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
                    self._submit(tag, upload)
            except Exception as exception:
                self._refuse(tag, as_error(exception))

        if self._coordinator.knows(key):
            call.ticket.on_answer = go_on
            self._coordinator.join(key, go_on)
        else:
            go_on(None)

    def _refuse(self, tag: int, error: Error) -> None:
        self.release(tag)
        self._on_answer(tag, error)
