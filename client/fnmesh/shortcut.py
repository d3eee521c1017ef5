"""The client's end of the shortcut that `fnmesh_protos.transport.local_socket` describes."""

import contextlib
import os
import socket
import struct
import sys
import time
import weakref
from typing import Any

import grpc

from fnmesh.connection import MESH, Connection
from fnmesh_protos.transport import local_socket, rpc
from fnmesh_protos.transport.chunks import Assembler
from fnmesh_protos.transport.local_socket import LENGTH
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, OpenShortcutRequest, ServerFrame

# After so long a silence the call goes on by a stream, which knows when to give up on a coordinator.
_PATIENCE = struct.pack("ll", 2, 0)
_MAX_IDLE = 32


class Shortcut:
    """One socket, for one call at a time. It raises OSError if the answer does not come."""

    def __init__(self, name: str, secret: bytes) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self.close = weakref.finalize(self, self._socket.close)
        _EVERY.add(self)
        # The kernel's own timeouts, since Python's cost a further system call each time.
        self._socket.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, _PATIENCE)
        self._socket.connect(local_socket.address_of(name))
        if not local_socket.is_own_user(self._socket):
            raise PermissionError(name)
        self._socket.sendall(secret)
        self._unread = b""

    def exchange(self, frame: ClientFrame, deadline: float) -> tuple[ServerFrame, Assembler]:
        raw = frame.SerializeToString()
        self._socket.sendall(LENGTH.pack(len(raw)) + raw, socket.MSG_NOSIGNAL)
        while not (size := LENGTH.unpack(self._read(LENGTH.size))[0]):
            if time.monotonic() > deadline:
                raise BlockingIOError
        answer = ServerFrame.FromString(self._read(size))
        download = Assembler(answer.response.results)
        for buffer in download.unfilled:
            self._fill(buffer)
        return answer, download

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> bytes:
        unread = self._unread = self._unread or self._socket.recv(1 << 16)
        if len(unread) < size:
            whole = bytearray(size)
            self._fill(memoryview(whole))
            return bytes(whole)
        self._unread = unread[size:]
        return unread[:size]

    def _fill(self, buffer: memoryview) -> None:
        filled = min(len(buffer), len(self._unread))
        buffer[:filled], self._unread = self._unread[:filled], self._unread[filled:]
        while filled < len(buffer):
            if not (count := self._socket.recv_into(buffer[filled:])):
                raise ConnectionResetError
            filled += count


def _close_every() -> None:
    """A forked child's copies would keep the coordinator from noticing that the parent has gone."""
    for inherited in list(_EVERY):
        inherited.close()


_EVERY: "weakref.WeakSet[Shortcut]" = weakref.WeakSet()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_every)


class Shortcuts:
    """The sockets of one connection. There are none unless the coordinator is on this machine."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._is_possible = sys.platform == "linux"
        self._invitation: Any = None  # a future, so that a call never waits for it
        self._idle: list[Shortcut] = []
        self._all: weakref.WeakSet[Shortcut] = weakref.WeakSet()

    def take(self) -> Shortcut | None:
        try:
            return self._idle.pop()
        except IndexError:
            return self._open() if self._is_possible else None

    def give_back(self, used: Shortcut) -> None:
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(used)

    def start_afresh(self) -> None:
        """The coordinator may have been restarted, with another name for its socket."""
        self._idle, self._invitation = [], None

    def close(self) -> None:
        self._idle, self._is_possible = [], False
        for open_one in list(self._all):
            open_one.interrupt()

    def _open(self) -> Shortcut | None:
        connection = self._connection
        if (asked := self._invitation) is None:
            ask = rpc.bind_method(connection.channel, MESH["OpenShortcut"])
            with contextlib.suppress(ValueError):  # the channel has just been closed
                self._invitation = ask.future(OpenShortcutRequest(), metadata=connection.metadata)
            return None
        if not asked.done():
            return None
        try:
            invitation = asked.result()
            # Whoever goes through a proxy means to.
            if invitation.port and not connection.address.endswith(f":{invitation.port}"):
                raise ConnectionRefusedError
            self._all.add(opened := Shortcut(invitation.name, invitation.secret))
        except (grpc.RpcError, grpc.FutureCancelledError):
            self._invitation = None
        except OSError:
            self._is_possible = False
        else:
            return opened
        return None
