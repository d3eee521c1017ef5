"""Carries one call at a time over the call socket, with no thread but the caller's."""

import contextlib
import socket
import weakref
from collections.abc import Callable
from typing import Any

from fnmesh.transport import endpoints
from fnmesh.transport.connection import Connection
from fnmesh.transport.endpoints import Endpoint, Endpoints
from fnmesh.transport.session import DetourError, PendingCall, Session
from fnmesh.transport.staging import TensorPorts
from fnmesh_protos.transport.call_socket import LENGTH, framed
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, ServerFrame

_MAX_IDLE = 32
_PART_BYTES = 1 << 16


class CallSocket:
    """One connection. It raises OSError if the answer does not come."""

    def __init__(self, endpoint: Endpoint, session: Session, ports: TensorPorts) -> None:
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
        tag = self._session.add(call)
        answer = self._ask(next(self._session.frames(tag, may_stage=not self.endpoint.is_local)), call)
        if answer.places and not answer.HasField("response"):
            self._ports.upload_arguments(self.endpoint, answer.places, call)
            answer = self._ask(ClientFrame(tag=tag, is_staged=True), call)
        elif answer.wants_chunks and call.packer.following:
            self._ports.on_declined(call)
        if answer.wants_chunks:
            call.on_dropped()
            raise DetourError
        answer.tag = tag  # a coordinator of the first release leaves it out
        if (download := self._session.receive(answer, lambda buffer: self._fill(buffer, call))) is not None:
            self._ports.fetch_results(self.endpoint, download, call)
            self._session.finish(tag, download)
        return answers[0]

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # TLS's own is not for another thread

    def _ask(self, frame: ClientFrame, call: PendingCall) -> ServerFrame:
        try:
            self._send(framed(frame.SerializeToString()), call)
            while not (size := LENGTH.unpack(self._read(LENGTH.size, call))[0]):  # a heartbeat
                call.check_wanted()
                call.on_heartbeat()
            return ServerFrame.FromString(self._read(size, call))
        except (BlockingIOError, TimeoutError):
            raise DetourError from None

    def _send(self, raw: bytes, call: PendingCall) -> None:
        if len(raw) <= _PART_BYTES or call.deadline is None:
            endpoints.send(self._socket, raw)
            return
        for start in range(0, len(raw), _PART_BYTES):
            call.check_not_overdue()
            endpoints.send(self._socket, memoryview(raw)[start : start + _PART_BYTES])

    def _read(self, size: int, call: PendingCall) -> bytes:
        unread = self._unread = self._unread or self._socket.recv(_PART_BYTES)
        if len(unread) < size:
            whole = bytearray(size)
            self._fill(memoryview(whole), call)
            return bytes(whole)
        self._unread = unread[size:]
        return unread[:size]

    def _fill(self, buffer: memoryview, call: PendingCall) -> None:
        filled = min(len(buffer), len(self._unread))
        buffer[:filled], self._unread = self._unread[:filled], self._unread[filled:]
        endpoints.fill(self._socket, buffer[filled:], call.check_not_overdue)


class CallSockets:
    """A client's connections. There are none until the endpoint has been found."""

    def __init__(
        self, connection: Connection, found: Endpoints, ports: TensorPorts, wake: Callable[[int], None]
    ) -> None:
        """`wake` has a stream send the notices."""
        self._connection = connection
        self._endpoints = found
        self._wake = wake
        self._ports = ports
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
