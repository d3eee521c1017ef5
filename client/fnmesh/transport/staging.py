"""The client's part in staging, which `fnmesh_protos.transport.staging` describes."""

import contextlib
import functools
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from fnmesh.transport import endpoints
from fnmesh.transport.connection import Connection
from fnmesh.transport.endpoints import Endpoint
from fnmesh.transport.session import DetourError, Download, PendingCall, Session
from fnmesh.transport.socket_stream import SocketStream
from fnmesh_protos.transport import link, staging
from fnmesh_protos.transport.call_socket import framed
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, ServerFrame, StagingPlace

_WORKER_DIAL_SECONDS = 0.5
# An upload looks at its deadline between parts of this size.
_PART_BYTES = 4 << 20
# How long a function or a model gets its arguments in chunks, once staging them has been declined.
_DECLINED_SECONDS = 60


class TensorPorts:
    """Moves staged tensors: straight to or from a worker, or else by the coordinator's relay."""

    def __init__(self, connection: Connection) -> None:
        self._tls = connection.tls
        self._out_of_reach: dict[str, float] = {}  # the addresses that are not dialled, each until when
        self._declined: dict[tuple[str, str], float] = {}  # the callees that get chunks, each until when

    def needs_chunks(self, endpoint: Endpoint, call: PendingCall) -> bool:
        """Returns whether a call has arguments that are too large for its frame, and will not be staged."""
        following = call.packer.following
        return bool(following) and (
            endpoint.is_local
            or sum(map(len, following)) < staging.MIN_BYTES
            or time.monotonic() < self._declined.get(_callee(call), 0)
        )

    def on_declined(self, call: PendingCall) -> None:
        """Notes that the coordinator wants chunks, as it does for every call that runs on replicas."""
        if any(callee := _callee(call)):
            now = time.monotonic()
            recent = {other: until for other, until in self._declined.items() if now < until}
            self._declined = recent | {callee: now + _DECLINED_SECONDS}

    def upload_arguments(self, endpoint: Endpoint, places: Sequence[StagingPlace], call: PendingCall) -> None:
        positions = [i for i, value in enumerate(call.frame.call.args) if value.HasField("chunked")]
        following = call.packer.following
        for place in places:
            self.upload(endpoint, place, staging.ranges_at(place, dict(zip(positions, following))), call)
        if call.packer.following is not following:  # its caller has left, and may have changed the arrays
            raise DetourError

    def fetch_results(self, endpoint: Endpoint, download: Download, call: PendingCall) -> None:
        for place, tensors in download.staged:
            self.fetch(endpoint, place, tensors, call)

    def upload(
        self, endpoint: Endpoint, place: StagingPlace, tensors: Sequence[memoryview], call: PendingCall
    ) -> None:
        with self._open(endpoint, place) as port:
            for tensor in tensors:
                for start in range(0, len(tensor), _PART_BYTES):
                    _limit_wait(port, call)
                    endpoints.send(port, tensor[start : start + _PART_BYTES])
            endpoints.expect(port, staging.READY)

    def fetch(
        self, endpoint: Endpoint, place: StagingPlace, tensors: Sequence[memoryview], call: PendingCall
    ) -> None:
        with self._open(endpoint, place) as port:
            for tensor in tensors:
                endpoints.fill(port, tensor, lambda: _limit_wait(port, call))

    @contextlib.contextmanager
    def _open(self, endpoint: Endpoint, place: StagingPlace) -> Iterator[socket.socket]:
        try:
            with self._dial(endpoint, place) or _relay(endpoint, place) as port:
                port.settimeout(staging.STALL_SECONDS)
                yield port
        except OSError:
            raise DetourError from None

    def _dial(self, endpoint: Endpoint, place: StagingPlace) -> socket.socket | None:
        is_out_of_reach = time.monotonic() < self._out_of_reach.get(place.address, 0)
        # A public authority's word would not show that a certificate is a worker's.
        if not place.address or is_out_of_reach or (self._tls and not self._tls.ca):
            return None
        address = link.dialable(place.address, link.split_address(endpoint.address)[0])
        try:
            tls = self._context if self._tls else None
            return _show_key(endpoints.dial(address, tls, _WORKER_DIAL_SECONDS), place)
        except ConnectionResetError:  # the worker itself has refused the key
            raise
        except OSError:
            self._out_of_reach[place.address] = time.monotonic() + endpoints.OUT_OF_REACH_SECONDS
            return None

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        assert self._tls is not None
        return self._tls.context_for_workers()


def _callee(call: PendingCall) -> tuple[str, str]:
    return call.frame.call.function, call.frame.call.signature.model


def _limit_wait(port: socket.socket, call: PendingCall) -> None:
    call.check_wanted()
    if call.deadline is not None:
        port.settimeout(min(staging.STALL_SECONDS, max(call.seconds_left(), 0) + _WORKER_DIAL_SECONDS))


def _relay(endpoint: Endpoint, place: StagingPlace) -> socket.socket:
    request = framed(ClientFrame(relay_to=place.worker).SerializeToString())
    return _show_key(endpoint.connect(), place, request)


def _show_key(port: socket.socket, place: StagingPlace, preamble: bytes = b"") -> socket.socket:
    with endpoints.closed_on_error(port):
        port.settimeout(endpoints.PATIENCE_SECONDS)
        endpoints.send(port, preamble + place.key)
        endpoints.expect(port, staging.READY)
    return port


class StagingStream(SocketStream):
    """A stream whose calls exchange their large tensors with the workers, on threads.

    No frame is sent while a call's arguments are on their way, so the calls reach the coordinator in order.
    """

    def __init__(self, endpoint: Endpoint, is_async: bool, session: Session, ports: TensorPorts) -> None:
        super().__init__(endpoint, is_async, session)
        self._ports = ports
        self._placing: dict[int, Future[Sequence[StagingPlace]]] = {}  # by tag
        self._fetches = 0

    def send(self, tag: int) -> None:
        call = self._session.pending.get(tag)
        if call is None or call.has_tried_staging:
            self.put(self._session.frames(tag))
        elif call.packer.following:
            self.put(self._send_large(tag, call))
        else:
            self.put(self._session.frames(tag, may_stage=True))

    def receive(self, frame: ServerFrame) -> None:
        placing = self._placing.pop(frame.tag, None)
        if placing is None or not (frame.places or frame.wants_chunks):
            download = self._session.receive(frame)
            if download is not None and (call := self._session.pending.get(frame.tag)) is not None:
                self._fetch(frame.tag, call, download)
        if placing is not None:
            placing.set_result(frame.places)

    def _awaits_answers(self) -> bool:
        return len(self._session.pending) > self._fetches

    def _send_large(self, tag: int, call: PendingCall) -> Iterator[ClientFrame | Future[Any]]:
        """It chooses the way at the call's turn, when it is known whether those before were declined."""
        needs_chunks = self._ports.needs_chunks(self.endpoint, call)
        yield from self._session.frames(tag) if needs_chunks else self._stage(tag, call)

    def _stage(self, tag: int, call: PendingCall) -> Iterator[ClientFrame | Future[Any]]:
        frame = next(self._session.frames(tag, may_stage=True))
        if not frame.HasField("call"):  # its caller has stopped waiting
            yield frame
            return
        placing = self._placing[tag] = Future()
        yield from (frame, placing)
        if places := placing.result():
            yield (upload := _on_thread(lambda: self._ports.upload_arguments(self.endpoint, places, call)))
            yield ClientFrame(tag=tag, is_staged=upload.result())
            if upload.result():
                return
        elif tag in self._session.pending:
            self._ports.on_declined(call)
        call.on_dropped()
        yield from self._session.frames(tag)

    def _fetch(self, tag: int, call: PendingCall, download: Download) -> None:
        def finish(has_succeeded: bool) -> None:
            self._fetches -= 1
            if has_succeeded:
                self._session.finish(tag, download)
            else:
                call.on_dropped()
                self.put(self._session.frames(tag))

        self._fetches += 1
        fetch = _on_thread(lambda: self._ports.fetch_results(self.endpoint, download, call))
        self._when_done(fetch, finish)


def _on_thread(transfer: Callable[[], None]) -> Future[bool]:
    """Returns the future of whether a transfer succeeds. The thread does not keep the process alive."""
    succeeded: Future[bool] = Future()

    def run() -> None:
        try:
            transfer()
        except Exception:
            succeeded.set_result(False)
        else:
            succeeded.set_result(True)

    threading.Thread(target=run, name="fnmesh-staging", daemon=True).start()
    return succeeded
