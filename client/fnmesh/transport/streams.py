"""Carries a session over a CallStream, and sends the unanswered calls again if the stream breaks.

A stream uses the call socket once that has been found, and gRPC until then.

One stream normally carries all calls. A reverse proxy may count all its bytes as one request, and cut it off
at a limit. After such a cut, each stream takes only so many bytes. The client then closes its own side, and
the calls in progress are still answered. The next stream opens when the coordinator has read all of the last
one, so the calls keep their order.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import grpc

from fnmesh.steps import Steps
from fnmesh.transport import proxies, retries
from fnmesh.transport.connection import Connection
from fnmesh.transport.endpoints import Endpoint, Endpoints
from fnmesh.transport.session import NOTICES_ONLY, PendingCall, Session
from fnmesh.transport.socket_stream import SocketStream
from fnmesh.transport.staging import StagingStream, TensorPorts
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.mesh_pb2 import ClientFrame, Notice, ServerFrame

_MAX_REPEATED_DROPS = 1024


class Channel(Protocol):
    """What the streams need of a transport."""

    connection: Connection
    endpoints: Endpoints
    ports: TensorPorts
    is_async: bool

    def open(self, method: str, request: Any, use: str) -> Any: ...

    def new_outbox(self) -> tuple[Callable[[Any], None], Any]: ...

    def receive(self, stream: Any) -> Any: ...

    def sleep(self, seconds: float) -> Any: ...

    def spawn(self, steps: Steps[None]) -> Callable[..., Any]: ...


class _GrpcStream:
    """One RPC."""

    def __init__(self, transport: Channel, session: Session, use: str, is_limited: bool) -> None:
        self.put, self._frames = transport.new_outbox()
        self.is_limited = is_limited
        self.is_closed = self.had_opened = False
        self._transport = transport
        self._session = session
        self._use = use
        self._bytes = 0

    def send(self, tag: int) -> None:
        self.put(self._session.frames(tag))

    def receive(self, frame: ServerFrame) -> None:
        self._session.receive(frame)

    def make_room(self, call: PendingCall) -> bool:
        """Counts a call's bytes, or returns False if they are too many. The first call always fits."""
        is_first, self._bytes = not self._bytes, self._bytes + call.size()
        return is_first or self._bytes <= proxies.SAFE_STREAM_BYTES

    def close(self) -> None:
        self.is_closed = True
        self.put(None)

    def carry(self, on_frame: Callable[[ServerFrame], None]) -> Steps[None]:
        """Passes on the coordinator's frames until the RPC ends."""
        answers = self._transport.open("CallStream", self._frames, self._use)
        try:
            self.had_opened = rpc.OPENED_HEADER in tuple((yield answers.initial_metadata()) or ())
            while (frame := (yield self._transport.receive(answers))) is not None:
                on_frame(frame)
        finally:
            answers.cancel()


_Stream: TypeAlias = _GrpcStream | SocketStream


class CallStreams:
    """One session, and the streams that carry it one after another."""

    def __init__(self, transport: Channel, use: str) -> None:
        self.session = Session(transport.connection, self.wake)
        self._transport = transport
        self._use = use
        self._lock = threading.Lock()
        self._newest: _Stream | None = None  # None when the next stream may open
        self._unsent: deque[int] = deque()  # the tags that wait for the next stream
        self._held: set[int] = set()
        # A notice may be lost with its stream, so the next stream tells of these tensors again.
        self._dropped_lately: deque[int] = deque(maxlen=_MAX_REPEATED_DROPS)
        self._is_limited = False
        self._failures_to_open = 0  # in a row

    def send(self, call: PendingCall) -> None:
        with self._lock:
            if isinstance(self._newest, _GrpcStream) and not self.session.pending and self._endpoint():
                self._newest.close()  # the call socket has been found, and no call would be overtaken
                self._newest = None
            self._unsent.append(self.session.add(call))
            self._flush()

    def wake(self, tag: int) -> None:
        with self._lock:
            self._unsent.append(tag)
            self._flush()

    def hold(self, tensor: int) -> None:
        """Keeps a stream open until a remote tensor is dropped, as its lease lasts only so long."""
        self._held.add(tensor)
        self.wake(NOTICES_ONLY)

    def drop(self, tensor: int) -> None:
        """Frees a remote tensor. The garbage collector calls this, so it takes no lock."""
        self.session.dropped.append(tensor)
        self._dropped_lately.append(tensor)
        self._held.discard(tensor)
        if (stream := self._newest) is not None:
            stream.put(self.session.frames(NOTICES_ONLY))

    def _flush(self) -> None:
        """Sends as many of the unsent calls as can go now. The caller holds the lock."""
        while self._unsent:
            stream = self._newest or self._open()
            if stream.is_closed:
                return
            if (call := self.session.pending.get(self._unsent[0])) is not None:
                if isinstance(stream, _GrpcStream) and stream.is_limited and not stream.make_room(call):
                    stream.close()
                    return
                call.stream = stream
            stream.send(self._unsent.popleft())

    def _endpoint(self) -> Endpoint | None:
        endpoint = self._transport.endpoints.current()
        return endpoint if endpoint is not None and endpoint.shortcut.carries_streams else None

    def _open(self) -> _Stream:
        stream: _Stream
        transport = self._transport
        notice = Notice(client_id=transport.connection.client_id, wants_heartbeats=True)
        notice.namespace = transport.connection.namespace
        notice.dropped_tensors.extend(self._dropped_lately.copy())
        if (endpoint := self._endpoint()) is None:
            stream = _GrpcStream(transport, self.session, self._use, self._is_limited)
        else:
            notice.wants_staging = endpoint.shortcut.stages_on_streams and not endpoint.is_local
            stream = (
                StagingStream(endpoint, transport.is_async, self.session, transport.ports)
                if notice.wants_staging
                else SocketStream(endpoint, transport.is_async, self.session)
            )
            transport.endpoints.users.add(stream)
        stream.put([ClientFrame(notice=notice)])
        self._newest = stream
        transport.spawn(self._serve(stream))
        return stream

    def _serve(self, stream: _Stream) -> Steps[None]:
        transport, connection = self._transport, self._transport.connection
        failure, fault = None, None
        try:
            yield from stream.carry(functools.partial(self._on_frame, stream))
        except grpc.RpcError as error:
            failure = error
        except Exception as exception:
            if isinstance(stream, SocketStream) and isinstance(exception, OSError):
                transport.endpoints.forget(stream.endpoint)
            else:
                fault = exception
        finally:
            with self._lock:
                was_full, had_opened = stream.is_closed, stream.had_opened
                stream.close()
        tags = [tag for tag, call in list(self.session.pending.items()) if call.stream is stream]
        if fault is not None and not connection.closed:
            self.session.fail(tags, fault)
        self._adjust_limit(failure, had_opened, had_calls=bool(tags))
        self._send_again(self.session.on_break(tags, failure, had_opened))
        if not connection.closed and (tags or not was_full):
            yield transport.sleep(retries.PAUSE_SECONDS)
        if connection.closed:
            self.session.on_break(list(self.session.pending), None, had_opened=False)
        self._replace(stream)

    def _on_frame(self, stream: _Stream, frame: ServerFrame) -> None:
        if frame.tag:
            stream.receive(frame)
            return
        self.session.on_heartbeat()
        if frame.heartbeat.has_read_all:
            self._replace(stream)
        elif not stream.is_closed:
            stream.put([ClientFrame()])  # a proxy times each direction separately

    def _adjust_limit(self, failure: Any, had_opened: bool, had_calls: bool) -> None:
        is_cut = proxies.is_cut(failure)
        self._failures_to_open = 0 if had_opened or is_cut else self._failures_to_open + 1
        if is_cut and had_calls:
            self._is_limited = True
        elif self._failures_to_open > 1:  # a proxy also cuts its streams when the coordinator dies
            self._is_limited = False

    def _send_again(self, tags: list[int]) -> None:
        with self._lock:
            self._unsent = deque(sorted({*tags, *self._unsent}))
            if self._newest is not None:
                self._flush()

    def _replace(self, stream: _Stream) -> None:
        """Lets the next stream open, now that no call on this one can be overtaken."""
        with self._lock:
            if self._newest is stream:
                self._newest = None
            if self._transport.connection.closed and not self.session.pending:
                return
            if self._newest is None:
                # Notices alone are not worth a stream.
                self._unsent = deque(tag for tag in self._unsent if tag != NOTICES_ONLY)
                if self._unsent or self._held:
                    self._unsent.append(NOTICES_ONLY)
            self._flush()
