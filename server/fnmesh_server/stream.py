"""One client's CallStream: calls come in, and answers go out in whatever order they are ready."""

import asyncio
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

from fnmesh_protos import rpc
from fnmesh_protos.chunks import Assembler, Packer
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.v1.mesh_pb2 import CallRequest, ClientFrame, Notice, ServerFrame
from fnmesh_server.calls import Reply
from fnmesh_server.catalog import DEFAULT_NAMESPACE
from fnmesh_server.handlers import as_error, parse
from fnmesh_server.intake import Intake, Ticket

# A client that sends and does not read is made to wait at this many unsent answers.
_MAX_UNSENT = 1000


class CallStream:
    def __init__(self, intake: Intake, context: Any) -> None:
        self._intake = intake
        self._context = context
        self._is_private = context.peer().startswith("unix:")
        self._tickets: dict[int, Ticket] = {}
        self._uploads: dict[int, Assembler] = {}
        self._unsent: deque[Iterator[ServerFrame]] = deque()
        self._client: str | None = None
        self._changed = asyncio.Event()
        self._has_room = asyncio.Event()

    async def serve(self) -> None:
        """Ends once the client has no more to send, or the server is closing, and all has been answered."""
        await self._context.send_initial_metadata([rpc.OPENED_HEADER])
        reading = asyncio.create_task(self._read())
        closing = asyncio.create_task(self._intake.closing.wait())
        for task in (reading, closing):
            task.add_done_callback(lambda _: self._changed.set())
        try:
            while (
                self._unsent
                or len(self._tickets) > len(self._uploads)
                or not (reading.done() or closing.done())
            ):
                if reading.done():
                    reading.result()
                await (self._write_one() if self._unsent else self._changed.wait())
                self._changed.clear()
            if reading.done():
                reading.result()
        finally:
            reading.cancel()
            closing.cancel()
            while self._tickets:
                self._intake.close(self._tickets.popitem()[1])
            if self._client is not None:
                self._intake.leases.disconnect(self._client)

    async def _write_one(self) -> None:
        """Answers take turns by the frame, so a large one does not hold up the others."""
        frames = self._unsent.popleft()
        if (frame := next(frames, None)) is not None:
            self._unsent.append(frames)
            await self._context.write(frame.SerializeToString())
        self._has_room.set()

    async def _read(self) -> None:
        while isinstance(raw := await self._context.read(), bytes):
            frame = parse(ClientFrame, raw)
            if frame.HasField("notice"):
                self._on_notice(frame.notice)
            kind = frame.WhichOneof("content")
            if kind == "call" and frame.tag in self._tickets:
                raise invalid(f"the tag {frame.tag} belongs to a call that is still in progress")
            try:
                # A call that comes while the server closes is not answered, so its client sends it again.
                if kind == "call" and not self._intake.closing.is_set():
                    self._on_call(frame.tag, frame.call)
                elif kind == "chunk" and frame.tag in self._uploads:
                    self._on_chunk(frame.tag, frame.chunk)
            except Exception as exception:  # one bad call must not fail the others on its stream
                self._uploads.pop(frame.tag, None)
                self._answer(frame.tag, as_error(exception))
            while len(self._unsent) > _MAX_UNSENT:
                self._has_room.clear()
                await self._has_room.wait()

    def _on_notice(self, notice: Notice) -> None:
        namespace, leases = notice.namespace or DEFAULT_NAMESPACE, self._intake.leases
        if notice.client_id and self._client is None:
            self._client = notice.client_id
            leases.connect(self._client)
        self._intake.settle(notice)
        for id in notice.dropped_tensors:
            leases.release(self._client or "", namespace, id)

    def _on_call(self, tag: int, request: CallRequest) -> None:
        ticket = self._tickets[tag] = self._intake.admit(request)
        upload = Assembler(request.args, shares_memory=self._is_private)
        if upload.complete:
            self._intake.start(ticket, upload.tensors(), functools.partial(self._answer, tag))
        else:
            self._uploads[tag] = upload

    def _on_chunk(self, tag: int, chunk: bytes) -> None:
        self._uploads[tag].add(chunk)
        if self._uploads[tag].complete:
            tensors = self._uploads.pop(tag).tensors()
            self._intake.start(self._tickets[tag], tensors, functools.partial(self._answer, tag))

    def _answer(self, tag: int, answer: Reply | Error) -> None:
        self._unsent.append(self._frames(tag, answer))
        self._changed.set()

    def _frames(self, tag: int, answer: Reply | Error) -> Iterator[ServerFrame]:
        packer = Packer(listed=tag in self._tickets and not self._tickets[tag].request.raw_results)
        frame = answer_frame(tag, answer, packer)
        # The ticket is closed before the last frame leaves, since the client may then use its tag again.
        for chunk in packer.chunks():
            yield frame
            frame = ServerFrame(tag=tag, chunk=chunk)
        if ticket := self._tickets.pop(tag, None):
            self._intake.close(ticket)
        yield frame


def answer_frame(tag: int, answer: Reply | Error, packer: Packer) -> ServerFrame:
    if isinstance(answer, Error):
        return ServerFrame(tag=tag, failure=rpc.to_failure(answer))
    frame = ServerFrame(tag=tag)
    frame.response.MergeFromString(answer.response)
    frame.response.SetInParent()
    frame.response.results.extend(map(packer.value, answer.results))
    return frame
