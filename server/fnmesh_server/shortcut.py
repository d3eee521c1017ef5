"""The coordinator's end of the shortcut that `fnmesh_protos.shortcut` describes."""

import asyncio
import hmac
import secrets
from typing import cast

from fnmesh_protos import shortcut
from fnmesh_protos.chunks import Assembler, Packer
from fnmesh_protos.errors import Error
from fnmesh_protos.shortcut import LENGTH
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, Shortcut
from fnmesh_server.calls import Reply
from fnmesh_server.handlers import as_error, parse
from fnmesh_server.intake import Intake, Ticket
from fnmesh_server.stream import answer_frame

_POLL_SECONDS = 0.02


class Shortcuts:
    def __init__(self, intake: Intake) -> None:
        self.invitation = Shortcut(
            name=f"fnmesh-{secrets.token_hex(16)}", secret=secrets.token_bytes(shortcut.SECRET_BYTES)
        )
        self.intake = intake
        self.connections: set[_Connection] = set()

    async def listen(self) -> None:
        address = shortcut.address_of(self.invitation.name)
        self._server = await asyncio.get_running_loop().create_unix_server(lambda: _Connection(self), address)

    def tick(self) -> None:
        """A second has passed."""
        for connection in self.connections:
            connection.reassure()

    async def finish(self) -> None:
        """Waits until the calls in progress have been answered."""
        while any(connection.is_busy for connection in self.connections):
            await asyncio.sleep(_POLL_SECONDS)


class _Connection(asyncio.Protocol):
    """Whatever goes wrong, it closes, and the client sends its call again on a stream."""

    def __init__(self, shortcuts: Shortcuts) -> None:
        self._shortcuts = shortcuts
        self._intake = shortcuts.intake
        self._unread = bytearray()
        self._is_known = False
        self._ticket: Ticket | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._shortcuts.connections.add(self)
        if not shortcut.is_own_user(transport.get_extra_info("socket")):
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        if not self._is_known and not self._take_secret():
            return
        if self._ticket is not None or self._intake.closing.is_set():
            self._transport.close()
        elif len(unread) >= LENGTH.size and len(unread) - LENGTH.size >= LENGTH.unpack_from(unread)[0]:
            raw = bytes(unread[LENGTH.size :])
            unread.clear()
            self._on_frame(raw)

    def connection_lost(self, exc: Exception | None) -> None:
        self._shortcuts.connections.discard(self)
        self._end_call()

    @property
    def is_busy(self) -> bool:
        return self._ticket is not None or self._transport.get_write_buffer_size() > 0

    def reassure(self) -> None:
        if self._ticket is not None and not self._transport.is_closing():
            self._transport.write(LENGTH.pack(0))

    def _take_secret(self) -> bool:
        if len(self._unread) >= shortcut.SECRET_BYTES:
            given, secret = self._unread[: shortcut.SECRET_BYTES], self._shortcuts.invitation.secret
            del self._unread[: shortcut.SECRET_BYTES]
            self._is_known = hmac.compare_digest(given, secret)
            if not self._is_known:
                self._transport.abort()
        return self._is_known

    def _on_frame(self, raw: bytes) -> None:
        try:
            frame = parse(ClientFrame, raw)
            self._intake.settle(frame.notice)
            try:
                upload = Assembler(frame.call.args, shares_memory=True)
            except Error:  # the client's memory is out of reach, as it is from another container
                return self._transport.close()
            self._ticket = self._intake.admit(frame.call)
            self._intake.start(self._ticket, upload.tensors(), self._answer)
        except Exception as exception:
            self._answer(as_error(exception))

    def _answer(self, answer: Reply | Error) -> None:
        if not self._transport.is_closing():
            packer = Packer()
            raw = answer_frame(0, answer, packer).SerializeToString()
            self._transport.write(LENGTH.pack(len(raw)) + raw)
            for following in packer.following:
                self._transport.write(following)
        self._end_call()

    def _end_call(self) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is not None:
            self._intake.close(ticket)
