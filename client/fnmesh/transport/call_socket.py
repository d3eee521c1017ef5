"""Carries one call at a time over the call socket, with no thread but the caller's."""

import contextlib
import functools
import math
import socket
import ssl
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fnmesh.transport import endpoints
from fnmesh.transport.connection import Connection
from fnmesh.transport.endpoints import Endpoint, Endpoints
from fnmesh.transport.session import PendingCall, Session
from fnmesh_protos.transport import link, staging
from fnmesh_protos.transport.call_socket import LENGTH, framed
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, ServerFrame, StagingPlace

_MAX_IDLE = 32
_WORKER_DIAL_SECONDS = 0.5
# A deadline is looked at between parts of this size.
_PART_BYTES = 4 << 20


class DetourError(OSError):
    """A call must go on by a stream, although nothing is wrong with the endpoint."""


class CallSocket:
    """One connection. It raises OSError if the answer does not come."""

    def __init__(self, endpoint: Endpoint, session: Session, ports: "TensorPorts") -> None:
        self.endpoint = endpoint
        self._session = session
        self._ports = ports
        self._socket = endpoint.connect()
        self.close = weakref.finalize(self, self._socket.close)
        self._unread = b""

    def exchange(self, call: PendingCall) -> Any:
        """Returns the call's result, or its Error."""
        answers: list[Any] = []
        call.on_answer = answers.append
        frame = next(self._session.frames(self._session.add(call)))
        frame.may_stage = not self.endpoint.is_local
        answer = self._ask(frame, call)
        if answer.places and not answer.HasField("response"):
            positions = [i for i, value in enumerate(frame.call.args) if value.HasField("chunked")]
            following = dict(zip(positions, call.packer.following))
            for place in answer.places:
                self._ports.upload(self.endpoint, place, staging.ranges_at(place, following), call)
            answer = self._ask(ClientFrame(tag=frame.tag, is_staged=True), call)
        if answer.wants_chunks:
            raise DetourError
        answer.tag = frame.tag  # a coordinator of the first release leaves it out
        self._session.receive(
            answer, self._fill, lambda place, buffers: self._ports.fetch(self.endpoint, place, buffers, call)
        )
        return answers[0]

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # TLS's own is not for another thread

    def _ask(self, frame: ClientFrame, call: PendingCall) -> ServerFrame:
        try:
            endpoints.send(self._socket, framed(frame.SerializeToString()))
            while not (size := LENGTH.unpack(self._read(LENGTH.size))[0]):  # a heartbeat
                _check_deadline(call)
            return ServerFrame.FromString(self._read(size))
        except (BlockingIOError, TimeoutError):
            raise DetourError from None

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
        endpoints.fill(self._socket, buffer[filled:])


def _check_deadline(call: PendingCall) -> None:
    if call.is_over() or (call.deadline is not None and time.monotonic() > call.deadline):
        raise DetourError


class TensorPorts:
    """Moves staged tensors: straight to or from a worker, or else by the coordinator's relay."""

    def __init__(self, connection: Connection) -> None:
        self._tls = connection.tls
        self._out_of_reach: set[str] = set()

    def upload(
        self, endpoint: Endpoint, place: StagingPlace, tensors: Sequence[memoryview], call: PendingCall
    ) -> None:
        with self._open(endpoint, place) as port:
            self._move(port, endpoints.send, tensors, call)
            endpoints.expect(port, staging.READY)

    def fetch(
        self, endpoint: Endpoint, place: StagingPlace, tensors: Sequence[memoryview], call: PendingCall
    ) -> None:
        with self._open(endpoint, place) as port:
            self._move(port, endpoints.fill, tensors, call)

    def _move(
        self,
        port: socket.socket,
        move: Callable[[socket.socket, memoryview], None],
        tensors: Sequence[memoryview],
        call: PendingCall,
    ) -> None:
        for tensor in tensors:
            for start in range(0, len(tensor), _PART_BYTES):
                _check_deadline(call)
                left = math.inf if call.deadline is None else call.deadline - time.monotonic()
                port.settimeout(min(staging.STALL_SECONDS, max(left, 0) + _WORKER_DIAL_SECONDS))
                move(port, tensor[start : start + _PART_BYTES])

    @contextlib.contextmanager
    def _open(self, endpoint: Endpoint, place: StagingPlace) -> Iterator[socket.socket]:
        try:
            with self._dial(endpoint, place) or _relay(endpoint, place) as port:
                port.settimeout(staging.STALL_SECONDS)
                yield port
        except OSError:
            raise DetourError from None

    def _dial(self, endpoint: Endpoint, place: StagingPlace) -> socket.socket | None:
        # A public authority's word would not show that a certificate is a worker's.
        if not place.address or place.address in self._out_of_reach or (self._tls and not self._tls.ca):
            return None
        address = link.dialable(place.address, link.split_address(endpoint.address)[0])
        try:
            tls = self._context if self._tls else None
            return _show_key(endpoints.dial(address, tls, _WORKER_DIAL_SECONDS), place)
        except ConnectionResetError:  # the worker itself has refused the key
            raise
        except OSError:
            self._out_of_reach.add(place.address)
            return None

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        assert self._tls is not None
        return self._tls.context_for_workers()


def _relay(endpoint: Endpoint, place: StagingPlace) -> socket.socket:
    request = framed(ClientFrame(relay_to=place.worker).SerializeToString())
    return _show_key(endpoint.connect(), place, request)


def _show_key(port: socket.socket, place: StagingPlace, preamble: bytes = b"") -> socket.socket:
    with endpoints.closed_on_error(port):
        port.settimeout(endpoints.PATIENCE_SECONDS)
        endpoints.send(port, preamble + place.key)
        endpoints.expect(port, staging.READY)
    return port


class CallSockets:
    """A client's connections. There are none until the endpoint has been found."""

    def __init__(self, connection: Connection, found: Endpoints, wake: Callable[[int], None]) -> None:
        """`wake` has a stream send the notices."""
        self._connection = connection
        self._endpoints = found
        self._wake = wake
        self._ports = TensorPorts(connection)
        self._idle: list[CallSocket] = []

    def take(self, endpoint: Endpoint) -> CallSocket | None:
        with contextlib.suppress(IndexError):
            while (idle := self._idle.pop()).endpoint is not endpoint:
                idle.close()
            return idle
        try:
            opened = CallSocket(endpoint, Session(self._connection, self._wake), self._ports)
        except OSError:
            self._endpoints.forget(endpoint)
            return None
        self._endpoints.users.add(opened)
        return opened

    def give_back(self, used: CallSocket) -> None:
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(used)


def suits(endpoint: Endpoint, call: PendingCall) -> bool:
    """Returns whether a call needs no chunks, which only a stream takes."""
    following = call.packer.following
    return not following or (not endpoint.is_local and sum(map(len, following)) >= staging.MIN_BYTES)
