"""Finds the coordinator's call socket, which `fnmesh_protos.transport.call_socket` describes."""

import contextlib
import os
import socket
import ssl
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import grpc

from fnmesh.steps import Steps
from fnmesh.transport.channels import Channels
from fnmesh.transport.connection import Connection
from fnmesh_protos.errors import Error
from fnmesh_protos.transport import call_socket, link
from fnmesh_protos.v1.mesh_pb2 import OpenShortcutRequest, Shortcut

# After so long a silence a call goes on by gRPC, which knows when to give up on a coordinator.
PATIENCE_SECONDS = 2
# How long to use only gRPC after the coordinator has not answered.
_UNANSWERED_SECONDS = 1
# How long to leave a port alone that was out of reach.
OUT_OF_REACH_SECONDS = 60
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_OPEN_SOCKETS: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked child's copies would keep the coordinator from noticing that the parent has gone."""
    for inherited in list(_OPEN_SOCKETS):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def dial(address: str, tls: ssl.SSLContext | None, seconds: float = PATIENCE_SECONDS) -> socket.socket:
    """Connects to HOST:PORT."""
    host, port = link.split_address(address)
    made = socket.create_connection((host, port), seconds)
    call_socket.tune_tcp(made)
    if tls is not None:
        made = tls.wrap_socket(made, server_hostname=host)
    _OPEN_SOCKETS.add(made)
    return made


def send(to: socket.socket, data: bytes | memoryview) -> None:
    to.sendall(data, 0 if isinstance(to, ssl.SSLSocket) else _NO_SIGNAL)


def fill(source: socket.socket, buffer: memoryview, check: Callable[[], None] = lambda: None) -> None:
    """`check` may raise before each read, since a slow link never runs into the socket's timeout."""
    while buffer:
        check()
        if not (count := source.recv_into(buffer)):
            raise ConnectionResetError
        buffer = buffer[count:]


def expect(source: socket.socket, wanted: bytes) -> None:
    """Makes sure that the other end is who it should be, before it is sent anything of value."""
    fill(source, memoryview(found := bytearray(len(wanted))))
    if found != wanted:
        raise ConnectionRefusedError


class Endpoint(NamedTuple):
    """One way to a coordinator's call socket."""

    shortcut: Shortcut
    address: str = ""  # of the call port, or empty for the Unix socket
    tls: ssl.SSLContext | None = None

    @property
    def is_local(self) -> bool:
        return not self.address

    def reach(self) -> socket.socket:
        """Returns a connection on which nothing has been said yet."""
        if self.address:
            return dial(self.address, None)
        _OPEN_SOCKETS.add(made := socket.socket(socket.AF_UNIX))
        with closed_on_error(made):
            made.settimeout(PATIENCE_SECONDS)
            made.connect(call_socket.address_of(self.shortcut.name))
            if not call_socket.is_own_user(made):
                raise PermissionError(self.shortcut.name)
        return made

    def connect(self) -> socket.socket:
        """Returns a blocking connection that is ready for frames."""
        with closed_on_error(made := dial(self.address, self.tls) if self.address else self.reach()):
            if self.address:
                expect(made, self.shortcut.name.encode())
            send(made, self.shortcut.secret)
            if sys.platform == "linux" and self.tls is None:
                # The kernel's own timeouts, since Python's cost a further system call each time.
                made.setblocking(True)
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    made.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", PATIENCE_SECONDS, 0))
        return made


@contextlib.contextmanager
def closed_on_error(made: socket.socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        made.close()
        raise


class User(Protocol):
    def interrupt(self) -> None:
        """Breaks its connection, so that its calls go on by gRPC."""


class Waiter(Protocol):
    """What the search needs of a transport."""

    connection: Connection
    channels: Channels

    def open(self, method: str, request: Any) -> Any: ...

    def wait(self, answer: Any) -> Any: ...

    def compute(self, work: Callable[[], Any]) -> Any: ...

    def spawn(self, steps: Steps[None]) -> Callable[..., Any]: ...


class Endpoints:
    """Looks for the endpoint in the background, so that no call waits for it."""

    def __init__(self, transport: Waiter) -> None:
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        self._transport = transport
        self._found: Endpoint | None = None
        self._next_search = 0.0
        self._switches = 0
        transport.channels.on_switch = self.leave_coordinator

    def current(self) -> Endpoint | None:
        if self._found is None and time.monotonic() >= self._next_search:
            self._next_search = time.monotonic() + OUT_OF_REACH_SECONDS
            self._transport.spawn(self._search(self._switches))
        return self._found

    def forget(self, failed: Endpoint) -> None:
        """A coordinator that has restarted has another endpoint."""
        if self._found is failed:
            self._found, self._next_search = None, time.monotonic() + _UNANSWERED_SECONDS

    def leave_coordinator(self) -> None:
        self._found, self._next_search, self._switches = None, 0.0, self._switches + 1
        for user in list(self.users):
            user.interrupt()

    def _search(self, switches: int) -> Steps[None]:
        transport = self._transport
        try:
            address = transport.channels.address
            shortcut = yield transport.wait(transport.open("OpenShortcut", OpenShortcutRequest()))
        except (grpc.RpcError, Error, ValueError):  # the last if the channel has just been closed
            self._next_search = time.monotonic() + _UNANSWERED_SECONDS
            return
        # A client that connects through a proxy stays behind it.
        if not shortcut.port or address.endswith(f":{shortcut.port}"):
            found = yield transport.compute(lambda: self._first_in_reach(shortcut, address))
            if switches == self._switches:
                self._found = found

    def _first_in_reach(self, shortcut: Shortcut, address: str) -> Endpoint | None:
        """Tries the Unix socket, and then the call port."""
        candidates = [Endpoint(shortcut)] if sys.platform == "linux" else []
        if shortcut.call_port:
            tls = self._transport.connection.tls
            with contextlib.suppress(Error):  # gRPC also takes addresses that are not HOST:PORT
                port = link.join_address(link.split_address(address)[0], shortcut.call_port)
                candidates.append(Endpoint(shortcut, port, tls.client_context() if tls else None))
        for candidate in candidates:
            with contextlib.suppress(OSError, ValueError), candidate.connect():
                return candidate
        return None
