"""Carries a session over a CallStream, of gRPC or of the call socket. Answers go out as they are ready."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fnmesh_protos.errors import Error
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, Heartbeat, ServerFrame
from fnmesh_server import limits
from fnmesh_server.api.handlers import parse
from fnmesh_server.api.sessions.session import Session
from fnmesh_server.state.outcomes import Reply

# A client that sends and does not read is made to wait at this many unsent answers.
_MAX_UNSENT = 1000
_UPLOAD_CHECK_SECONDS = 0.1


class CallStream:
    def __init__(self, open_session: Callable[..., Session], closing: asyncio.Event, context: Any) -> None:
        is_private = context.peer().startswith("unix:")
        self._session = open_session(
            self._answer, shares_memory=is_private, takes_chunks=True, on_places=self._send
        )
        self._closing = closing
        self._context = context
        self._unsent: deque[Iterator[ServerFrame]] = deque()
        self._changed = asyncio.Event()
        self._has_room = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        """Ends once the client has no more to send, or the server is closing, and all has been answered."""
        await self._context.send_initial_metadata([rpc.OPENED_HEADER])
        reading = asyncio.create_task(self._read())
        closing = asyncio.create_task(self._closing.wait())
        beating = asyncio.create_task(self._keep_time())
        for task in (reading, closing):
            task.add_done_callback(lambda _: self._changed.set())
        try:
            while self._unsent or self._session.owes_answers or not (reading.done() or closing.done()):
                if self._session.is_closed:
                    return
                if reading.done():
                    reading.result()
                await (self._write_one() if self._unsent else self._changed.wait())
                self._changed.clear()
            if reading.done():
                reading.result()
        finally:
            reading.cancel()
            closing.cancel()
            beating.cancel()
            self._session.close()

    async def _write_one(self) -> None:
        """Answers take turns by the frame, so a large one does not hold up the others."""
        frames = self._unsent.popleft()
        if (frame := next(frames, None)) is not None:
            self._unsent.append(frames)
            await self._context.write(frame.SerializeToString())
        self._has_room.set()

    async def _read(self) -> None:
        while isinstance(raw := await self._context.read(), bytes):
            self._session.receive(parse(ClientFrame, raw))
            if self._session.uploads and (self._watching is None or self._watching.done()):
                self._watching = asyncio.create_task(self._watch_uploads())
            while len(self._unsent) > _MAX_UNSENT:
                self._has_room.clear()
                await self._has_room.wait()
        if self._session.needs_heartbeats:
            self._send(ServerFrame(heartbeat=Heartbeat(has_read_all=True)))

    async def _keep_time(self) -> None:
        last = None
        while True:
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            self._session.expire_staging()
            if self._session.needs_heartbeats and last not in self._unsent:
                last = self._send(ServerFrame(heartbeat=Heartbeat()))

    def _send(self, frame: ServerFrame) -> Iterator[ServerFrame]:
        """Queues a frame that is no answer, and returns its entry in the queue."""
        self._unsent.append(entry := iter([frame]))
        self._changed.set()
        return entry

    async def _watch_uploads(self) -> None:
        while self._session.uploads:
            await asyncio.sleep(_UPLOAD_CHECK_SECONDS)
            self._session.expire_uploads(_UPLOAD_CHECK_SECONDS)

    def _answer(self, tag: int, answer: Reply | Error) -> None:
        self._unsent.append(self._frames(tag, answer))
        self._changed.set()

    def _frames(self, tag: int, answer: Reply | Error) -> Iterator[ServerFrame]:
        frame, packer = self._session.encode(tag, answer)
        for chunk in packer.chunks():
            yield frame
            frame = ServerFrame(tag=tag, chunk=chunk)
        self._session.release(tag)  # before the last frame, after which the client may use the tag again
        yield frame
