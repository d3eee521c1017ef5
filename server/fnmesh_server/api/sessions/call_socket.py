"""Serves the call socket, which `fnmesh_protos.transport.call_socket` describes."""

import asyncio
import contextlib
import contextvars
import hmac
import secrets
from collections.abc import Callable, Coroutine
from typing import Any, cast

from fnmesh_protos.errors import Error, failed_precondition
from fnmesh_protos.transport import call_socket, link
from fnmesh_protos.transport.call_socket import LENGTH, SECRET_BYTES, framed
from fnmesh_protos.transport.link import Security
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, ServerFrame, Shortcut
from fnmesh_server.api.handlers import parse
from fnmesh_server.api.sessions.session import Session, SharedMemoryError
from fnmesh_server.api.sessions.stager import Stager
from fnmesh_server.api.sessions.stream import CallStream
from fnmesh_server.auth.callers import CALLER, Caller
from fnmesh_server.state.outcomes import Reply

_POLL_SECONDS = 0.02
_GREETING_SECONDS = 10
_BUFFERED_BYTES = 1 << 20


class CallSocketServer:
    def __init__(
        self, open_session: Callable[..., Session], stager: Stager, security: Security, closing: asyncio.Event
    ) -> None:
        self.endpoint = Shortcut(
            name=f"fnmesh-{secrets.token_hex(16)}", carries_streams=True, stages_on_streams=True
        )
        self.open_session = open_session
        self.closing = closing
        self.connections: set[_Connection] = set()
        self._stager = stager
        self._security = security
        self._secrets: dict[Caller, bytes] = {}

    def endpoint_for(self, caller: Caller) -> Shortcut:
        """Each token gets a secret of its own, by which the socket knows who is calling."""
        if caller not in self._secrets:
            self._secrets[caller] = secrets.token_bytes(SECRET_BYTES)
            caller.on_revoke.add(lambda: self._forget(caller))
        endpoint = Shortcut(secret=self._secrets[caller])
        endpoint.MergeFrom(self.endpoint)
        return endpoint

    def identify(self, secret: bytearray) -> Caller | None:
        found = (caller for caller, own in self._secrets.items() if hmac.compare_digest(secret, own))
        return next(found, None)

    async def listen(self, grpc_address: str, call_port: int) -> None:
        """Listens on this machine, and also on the host of gRPC's address unless that is a Unix socket."""
        self._local = await asyncio.get_running_loop().create_unix_server(
            lambda: _Connection(self, is_local=True), call_socket.address_of(self.endpoint.name)
        )
        if grpc_address.startswith("unix:"):
            return
        host, self.endpoint.port = link.split_address(grpc_address)
        wanted = link.join_address(host, call_port)
        try:
            self._remote, address = await link.listen_tcp(
                wanted, lambda: _Connection(self, is_local=False), self._security.server_tls
            )
        except OSError as error:
            raise failed_precondition(
                f"cannot listen on {wanted}: {error.strerror}; choose another with --call-port"
            ) from None
        self.endpoint.call_port = link.split_address(address)[1]

    def tick(self) -> None:
        for connection in self.connections:
            connection.tick()

    async def finish(self) -> None:
        """Waits until the calls in progress have been answered."""
        while any(connection.is_busy for connection in self.connections):
            await asyncio.sleep(_POLL_SECONDS)

    async def relay(self, client: "_Pipe", worker: str) -> None:
        """Joins a client that cannot reach a worker's tensor port to it."""
        if not (address := self._stager.address_of(worker)):
            return
        host, port = link.split_address(link.dialable(address))
        async with asyncio.timeout(_GREETING_SECONDS):
            reader, writer = await asyncio.open_connection(
                host, port, ssl=self._security.client_tls, limit=_BUFFERED_BYTES
            )
        uploading = asyncio.create_task(_copy(client.reader, writer))
        try:
            await _copy(reader, client.writer)
        finally:
            uploading.cancel()
            writer.close()

    def _forget(self, caller: Caller) -> None:
        del self._secrets[caller]
        for connection in self.connections:
            if connection.caller is caller:
                connection.abort()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await source.read(_BUFFERED_BYTES):
            sink.write(data)
            await sink.drain()


class _Pipe:
    """A connection as asyncio's streams, with the methods that `CallStream` uses of an RPC's context."""

    def __init__(self, transport: asyncio.Transport, is_local: bool) -> None:
        self.reader = asyncio.StreamReader(_BUFFERED_BYTES)
        self.protocol = asyncio.StreamReaderProtocol(self.reader)
        self.protocol.connection_made(transport)
        self.writer = asyncio.StreamWriter(transport, self.protocol, self.reader, asyncio.get_running_loop())
        self._is_local = is_local

    def peer(self) -> str:
        return "unix:" if self._is_local else ""

    async def send_initial_metadata(self, metadata: object) -> None:
        pass

    async def read(self) -> bytes:
        return await self.reader.readexactly(*LENGTH.unpack(await self.reader.readexactly(LENGTH.size)))

    async def write(self, raw: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(framed(raw))
        await self.writer.drain()


class _Connection(asyncio.Protocol):
    """One client's connection. Whatever goes wrong, it closes, and the client sends its calls by gRPC."""

    def __init__(self, server: CallSocketServer, is_local: bool) -> None:
        self.caller: Caller | None = None  # until it has shown its secret
        self._server = server
        self._is_local = is_local
        self._session = server.open_session(
            self._answer, shares_memory=is_local, takes_chunks=False, on_places=self._send
        )
        self._unread = bytearray()
        self._context = contextvars.Context()
        self._seconds = 0
        self._was_heard = False  # since the last tick
        # For a stream or a relay: what takes its bytes, and the task that serves it.
        self._pipe: _Pipe | None = None
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        if not self._is_local:
            call_socket.tune_tcp(transport.get_extra_info("socket"))
            self._transport.write(self._server.endpoint.name.encode())
        elif not call_socket.is_own_user(transport.get_extra_info("socket")):
            self.abort()

    def data_received(self, data: bytes) -> None:
        if self._pipe is not None:
            self._pipe.protocol.data_received(data)
            return
        self._unread += data
        self._was_heard = True
        if self.caller is None and not self._take_secret():
            return
        while self._pipe is None and (raw := call_socket.take_frame(self._unread)) is not None:
            try:
                self._context.run(self._receive, raw)
            except Error as error:
                self._answer(0, error)

    def pause_writing(self) -> None:
        if self._pipe is not None:
            self._pipe.protocol.pause_writing()

    def resume_writing(self) -> None:
        if self._pipe is not None:
            self._pipe.protocol.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._session.close()
        if self._task is not None:
            self._task.cancel()

    @property
    def is_busy(self) -> bool:
        is_serving = self._task is not None and not self._task.done()
        return is_serving or self._session.owes_answers or self._transport.get_write_buffer_size() > 0

    def abort(self) -> None:
        self._transport.abort()

    def tick(self) -> None:
        self._seconds += 1
        if self.caller is None and self._seconds > _GREETING_SECONDS:
            self.abort()
        self._session.expire_staging()
        # On a slow link, a frame can take longer to arrive than its client would wait in silence.
        is_receiving = self._was_heard and self._unread and self.caller is not None and self._pipe is None
        self._was_heard = False
        if (self._session.owes_answers or is_receiving) and not self._transport.is_closing():
            self._transport.write(LENGTH.pack(0))

    def _take_secret(self) -> bool:
        if len(self._unread) >= SECRET_BYTES:
            self.caller = self._server.identify(self._unread[:SECRET_BYTES])
            del self._unread[:SECRET_BYTES]
            if self.caller is None:
                self.abort()
            else:
                self._context.run(CALLER.set, self.caller)
        return self.caller is not None

    def _receive(self, raw: bytes) -> None:
        frame, server = parse(ClientFrame, raw), self._server
        if self._transport.is_closing():
            return
        # A client that does not read its answers must not have more of them pile up.
        is_unread = self._session.owes_answers or self._transport.get_write_buffer_size() > 0
        if (is_unread and not frame.is_staged) or server.closing.is_set():
            self._transport.close()
        elif frame.HasField("call") or frame.is_staged:
            self._session.receive(frame)
        elif frame.relay_to:
            self._hand_over(b"", lambda pipe: server.relay(pipe, frame.relay_to))
        else:
            self._hand_over(
                framed(raw), lambda pipe: CallStream(server.open_session, server.closing, pipe).serve()
            )

    def _hand_over(self, first: bytes, serve: Callable[[_Pipe], Coroutine[Any, Any, None]]) -> None:
        pipe = self._pipe = _Pipe(self._transport, self._is_local)
        pipe.protocol.data_received(first + self._unread)

        async def run() -> None:
            with contextlib.closing(self._transport), contextlib.suppress(Error, OSError):
                await serve(pipe)

        self._task = asyncio.create_task(run())

    def _send(self, frame: ServerFrame) -> None:
        if not self._transport.is_closing():
            self._transport.write(framed(frame.SerializeToString()))

    def _answer(self, tag: int, answer: Reply | Error) -> None:
        # A client whose shared memory is of no use may be in another container.
        if isinstance(answer, SharedMemoryError) or self._session.is_closed:
            self._transport.close()
        elif not self._transport.is_closing():
            frame, packer = self._session.encode(tag, answer)
            self._send(frame)
            for following in packer.following:
                self._transport.write(following)
        self._session.release(tag)
