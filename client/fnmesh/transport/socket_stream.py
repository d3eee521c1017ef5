"""The client's end of a CallStream on the call socket. It serves `submit` and the asyncio client."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, cast

from fnmesh.steps import Steps
from fnmesh.transport.endpoints import PATIENCE_SECONDS, Endpoint
from fnmesh.transport.session import Session
from fnmesh_protos.transport import call_socket, link
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, ServerFrame

# A break undoes all of the stream's calls, so it waits as long as gRPC's pings would.
_SILENT_PERIODS = 5


class SocketStream(asyncio.Protocol):
    def __init__(self, endpoint: Endpoint, is_async: bool, session: Session) -> None:
        """The blocking client's stream runs an event loop of its own, on the thread that carries it."""
        self.endpoint = endpoint
        self.is_closed = self.had_opened = False
        self._is_async = is_async
        self._loop = asyncio.get_running_loop() if is_async else asyncio.new_event_loop()
        self._session = session
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._unsent: deque[Iterator[ClientFrame | Future[Any]]] = deque()
        self._awaited: Future[Any] | None = None
        self._unread = bytearray()
        self._greeting = b"" if endpoint.is_local else endpoint.shortcut.name.encode()
        self._is_paused = False
        self._silent_periods = 0

    def put(self, frames: Iterable[ClientFrame | Future[Any]]) -> None:
        """Queues frames. At a future among them, nothing more is sent until that is done."""
        self._unsent.append(iter(frames))
        self._on_loop(self._write)

    def send(self, tag: int) -> None:
        self.put(self._session.frames(tag))

    def receive(self, frame: ServerFrame) -> None:
        self._session.receive(frame)

    def close(self) -> None:
        self.is_closed = True

    def interrupt(self) -> None:
        self._on_loop(self._end)

    def carry(self, on_frame: Callable[[ServerFrame], None]) -> Steps[None]:
        """Passes on the coordinator's frames until the connection ends, and then raises OSError."""
        self._on_frame = on_frame
        if self._is_async:
            yield self._run()
            return
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._run())

    async def _run(self) -> None:
        endpoint = self.endpoint
        host = link.split_address(endpoint.address)[0] if endpoint.tls else None
        # A name may take long to look up.
        is_slow = self._is_async and not endpoint.is_local
        reached = await asyncio.to_thread(endpoint.reach) if is_slow else endpoint.reach()
        async with asyncio.timeout(_SILENT_PERIODS * PATIENCE_SECONDS):
            await self._loop.create_connection(
                lambda: self, sock=reached, ssl=endpoint.tls, server_hostname=host
            )
        try:
            while not self._ended.done() and self._silent_periods < _SILENT_PERIODS:
                await asyncio.wait([self._ended], timeout=PATIENCE_SECONDS)
                self._silent_periods += self._awaits_answers()
        finally:
            self._transport.abort()
            await asyncio.sleep(0)  # in which the transport closes its socket
        if self._ended.done():
            self._ended.result()
        raise ConnectionResetError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if not self._greeting:
            self._open()

    def data_received(self, data: bytes) -> None:
        self._silent_periods = 0
        self._unread += data
        if not self.had_opened:
            if self._unread == self._greeting:
                self._unread.clear()
                self._open()
            elif not self._greeting.startswith(self._unread):
                self._end()
            return
        self._while_open(self._read)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._write()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    def _awaits_answers(self) -> bool:
        return bool(self._session.pending)

    def _open(self) -> None:
        self._transport.write(self.endpoint.shortcut.secret)
        self.had_opened = True
        self._write()

    def _read(self) -> None:
        while (raw := call_socket.take_frame(self._unread)) is not None:
            self._on_frame(ServerFrame.FromString(raw))

    def _write(self) -> None:
        while self._unsent and self.had_opened and not (self._is_paused or self._transport.is_closing()):
            if self._awaited is not None:
                return
            if (frame := next(self._unsent[0], None)) is None:
                self._unsent.popleft()
            elif isinstance(frame, Future):
                self._awaited = frame
                self._when_done(frame, self._go_on)
            else:
                self._transport.write(call_socket.framed(frame.SerializeToString()))

    def _go_on(self, _: object) -> None:
        self._awaited = None
        self._write()

    def _when_done(self, future: Future[Any], action: Callable[[Any], None]) -> None:
        """Has the loop act on a future's result, unless the stream ends first."""

        def schedule(done: Future[Any]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                self._loop.call_soon_threadsafe(self._while_open, lambda: action(done.result()))

        future.add_done_callback(schedule)

    def _while_open(self, action: Callable[[], None]) -> None:
        if not self._ended.done():
            try:
                action()
            except Exception as exception:
                self._ended.set_exception(exception)

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    def _on_loop(self, action: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            (self._loop.call_soon if self._is_async else self._loop.call_soon_threadsafe)(action)
