"""Carries sessions over the local socket, which `fnmesh_protos.transport.local_socket` describes."""

import asyncio
import contextvars
import hmac
import secrets
from collections.abc import Callable
from typing import cast

from fnmesh_protos.errors import Error
from fnmesh_protos.transport import local_socket
from fnmesh_protos.transport.local_socket import LENGTH, SECRET_BYTES
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, Shortcut
from fnmesh_server.api.handlers import parse
from fnmesh_server.api.session import Session, SharedMemoryError
from fnmesh_server.auth.callers import CALLER, Caller
from fnmesh_server.state.outcomes import Reply

_POLL_SECONDS = 0.02


class LocalSocketServer:
    def __init__(self, open_session: Callable[..., Session], closing: asyncio.Event) -> None:
        self.endpoint = Shortcut(name=f"fnmesh-{secrets.token_hex(16)}")
        self.open_session = open_session
        self.closing = closing
        self.connections: set[_Connection] = set()
        self._secrets: dict[Caller, bytes] = {}

    def endpoint_for(self, caller: Caller) -> Shortcut:
        """Each token gets a secret of its own, by which the socket knows who is calling."""
        if caller not in self._secrets:
            self._secrets[caller] = secrets.token_bytes(SECRET_BYTES)
            caller.on_revoke.add(lambda: self._forget(caller))
        return Shortcut(name=self.endpoint.name, port=self.endpoint.port, secret=self._secrets[caller])

    def identify(self, secret: bytearray) -> Caller | None:
        found = (caller for caller, own in self._secrets.items() if hmac.compare_digest(secret, own))
        return next(found, None)

    async def listen(self) -> None:
        address = local_socket.address_of(self.endpoint.name)
        self._server = await asyncio.get_running_loop().create_unix_server(lambda: _Connection(self), address)

    def tick(self) -> None:
        for connection in self.connections:
            connection.send_heartbeat()

    async def finish(self) -> None:
        """Waits until the calls in progress have been answered."""
        while any(connection.is_busy for connection in self.connections):
            await asyncio.sleep(_POLL_SECONDS)

    def _forget(self, caller: Caller) -> None:
        del self._secrets[caller]
        for connection in self.connections:
            if connection.caller is caller:
                connection.abort()


class _Connection(asyncio.Protocol):
    """One client's connection.

    Whatever goes wrong, it closes, and the client sends its call again on a stream.
    """

    def __init__(self, server: LocalSocketServer) -> None:
        self._server = server
        self._session = server.open_session(self._answer, shares_memory=True, takes_chunks=False)
        self._unread = bytearray()
        self.caller: Caller | None = None  # until it has shown its secret
        self._context = contextvars.Context()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        if not local_socket.is_own_user(transport.get_extra_info("socket")):
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        if self.caller is None and not self._take_secret():
            return
        if self._session.owes_answers or self._server.closing.is_set():
            self._transport.close()
        elif len(unread) >= LENGTH.size and len(unread) - LENGTH.size >= LENGTH.unpack_from(unread)[0]:
            raw = bytes(unread[LENGTH.size :])
            unread.clear()
            try:
                self._context.run(self._session.receive, parse(ClientFrame, raw))
            except Error as error:
                self._answer(0, error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._session.close()

    @property
    def is_busy(self) -> bool:
        return self._session.owes_answers or self._transport.get_write_buffer_size() > 0

    def abort(self) -> None:
        self._transport.abort()

    def send_heartbeat(self) -> None:
        if self._session.owes_answers and not self._transport.is_closing():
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

    def _answer(self, tag: int, answer: Reply | Error) -> None:
        if isinstance(answer, SharedMemoryError):  # the client may be in another container
            self._transport.close()
        elif not self._transport.is_closing():
            frame, packer = self._session.encode(tag, answer)
            raw = frame.SerializeToString()
            self._transport.write(LENGTH.pack(len(raw)) + raw)
            for following in packer.following:
                self._transport.write(following)
        self._session.release(tag)
