"""Carries sessions over the local socket, which `fnmesh_protos.transport.local_socket` describes."""

import contextlib
import os
import socket
import struct
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import grpc

from fnmesh.transport.channels import Channels
from fnmesh.transport.connection import Connection
from fnmesh.transport.session import PendingCall, Session
from fnmesh_protos.transport import local_socket
from fnmesh_protos.transport.local_socket import LENGTH
from fnmesh_protos.v1.mesh_pb2 import ServerFrame

# After so long a silence the call goes on by a stream, which knows when to give up on a coordinator.
_PATIENCE = struct.pack("ll", 2, 0)
_MAX_IDLE = 32


class LocalSocket:
    """One socket, for one call at a time. It raises OSError if the answer does not come."""

    def __init__(self, name: str, secret: bytes, session: Session) -> None:
        self._session = session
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

    def exchange(self, call: PendingCall) -> Any:
        """Returns the call's result, or its Error."""
        answers: list[Any] = []
        call.on_answer = answers.append
        (frame,) = self._session.frames(self._session.add(call))
        raw = frame.SerializeToString()
        self._socket.sendall(LENGTH.pack(len(raw)) + raw, socket.MSG_NOSIGNAL)
        while not (size := LENGTH.unpack(self._read(LENGTH.size))[0]):  # a heartbeat
            if call.deadline is not None and time.monotonic() > call.deadline:
                raise BlockingIOError
        answer = ServerFrame.FromString(self._read(size))
        answer.tag = frame.tag  # a coordinator of the first release leaves it out
        self._session.receive(answer, self._fill)
        return answers[0]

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
    """Closes the sockets that a forked child inherits.

    A forked child's copies would keep the coordinator from noticing that the parent has gone.
    """
    for inherited in list(_EVERY):
        inherited.close()


_EVERY: "weakref.WeakSet[LocalSocket]" = weakref.WeakSet()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_every)


class LocalSockets:
    """The sockets of one connection. There are none unless the coordinator is on this machine."""

    def __init__(
        self, connection: Connection, channels: Channels, ask: Callable[[], Any], wake: Callable[[int], None]
    ) -> None:
        """`ask` returns a future for the socket's endpoint, and `wake` has a stream send the notices."""
        self._connection = connection
        self._channels = channels
        channels.on_switch = self._leave_coordinator
        self._ask = ask
        self._wake = wake
        self._is_possible = sys.platform == "linux"
        self._endpoint: Any = None  # a future, so that a call never waits for it
        self._idle: list[LocalSocket] = []
        self._all: weakref.WeakSet[LocalSocket] = weakref.WeakSet()

    def take(self) -> LocalSocket | None:
        try:
            return self._idle.pop()
        except IndexError:
            return self._open() if self._is_possible else None

    def give_back(self, used: LocalSocket) -> None:
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(used)

    def start_afresh(self) -> None:
        """Forgets the endpoint, since a coordinator that has restarted has another."""
        self._idle, self._endpoint = [], None

    def close(self) -> None:
        self._idle, self._is_possible = [], False
        for open_one in list(self._all):
            open_one.interrupt()

    def _leave_coordinator(self) -> None:
        """Has the calls in progress go on by a stream, which reaches the new leader."""
        self.close()
        self._endpoint, self._is_possible = None, sys.platform == "linux"

    def _open(self) -> LocalSocket | None:
        connection = self._connection
        if (asked := self._endpoint) is None:
            with contextlib.suppress(ValueError):  # the channel has just been closed
                self._endpoint = self._ask()
            return None
        if not asked.done():
            return None
        try:
            endpoint = asked.result()
            # A client that connects through a proxy is never switched to the local socket.
            if endpoint.port and not self._channels.address.endswith(f":{endpoint.port}"):
                raise ConnectionRefusedError
            self._all.add(
                opened := LocalSocket(endpoint.name, endpoint.secret, Session(connection, self._wake))
            )
        except (grpc.RpcError, grpc.FutureCancelledError):
            self._endpoint = None
        except OSError:
            self._is_possible = False
        else:
            return opened
        return None
