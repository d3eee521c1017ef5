"""What the blocking and the asyncio transports share: retries, cancellation, and the streams of calls."""

import abc
import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from fnmesh.steps import Steps, waits
from fnmesh.transport.connection import RECONNECT_SECONDS, RETRY_PAUSE_SECONDS, Connection
from fnmesh.transport.session import Finish, PendingCall, Session
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import mesh_pb2, status_pb2
from fnmesh_protos.v1.mesh_pb2 import CallRequest, CancelRequest, ClientFrame, Notice

CANCEL_PATIENCE_SECONDS = 2
_METHODS = {
    method.name: method
    for file in (mesh_pb2, status_pb2)
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Transport(abc.ABC):
    """A client's way to its coordinator. A method that waits either blocks or returns an awaitable."""

    is_async = False

    def __init__(self, connection: Connection, api: Any) -> None:
        """`api` is `grpc` or `grpc.aio`."""
        self.connection = connection
        # Each is a connection of its own, so that small calls wait neither for large ones nor for a model.
        self._channels = {
            use: rpc.open_channel(connection.address, connection.tls, api)
            for use in ("small", "large", "files")
        }
        self._bound = functools.cache(lambda name, use: rpc.bind_method(self._channels[use], _METHODS[name]))
        self._small, self._large = CallStream(self, "small"), CallStream(self, "large")

    # What differs between the two.

    @abc.abstractmethod
    def call(
        self, request: CallRequest, args: Sequence[Any], finish: Finish[Any], timeout: float | None
    ) -> Any:
        """Runs a call, and waits for its result. An interruption cancels it."""

    @abc.abstractmethod
    def submit(
        self, request: CallRequest, args: Sequence[Any], finish: Finish[Any], timeout: float | None
    ) -> Any:
        """Sends a call, and returns a future. The caller may change its arrays at once."""

    @abc.abstractmethod
    def new_outbox(self, reads_files: bool = False) -> tuple[Callable[[Any], None], Any]:
        """Returns `put` and the messages for `open`. `put` takes an iterable of them, or None for the end."""

    @abc.abstractmethod
    def receive(self, stream: Any) -> Any:
        """Waits for a stream's next message, which is None at its end."""

    @abc.abstractmethod
    def wait(self, answer: Any) -> Any:
        """Waits for what a unary RPC returned."""

    @abc.abstractmethod
    def sleep(self, seconds: float) -> Any: ...

    @abc.abstractmethod
    def compute(self, work: Callable[[], Any]) -> Any:
        """Waits for work that is too slow for an event loop."""

    @abc.abstractmethod
    def spawn(self, steps: Steps[None]) -> Callable[[], Any]:
        """Runs steps in the background, and returns a function that waits for their end."""

    # RPCs.

    def open(self, method: str, request: Any, use: str = "small") -> Any:
        """Starts an RPC. `request` is a message, or for a stream of them, what `new_outbox` gave."""
        self.connection.check_open()
        return self._bound(method, use)(request, metadata=self.connection.metadata)

    @waits
    def request(self, method: str, request: Any, patience: float = RECONNECT_SECONDS) -> Steps[Any]:
        """Makes a unary RPC, and tries again while the coordinator is out of reach for under `patience`."""
        return (yield from self._request(method, request, patience))[0]

    @waits
    def change(self, method: str, request: Any) -> Steps[Any]:
        """Makes a unary RPC that changes something, under a new call id. An interruption cancels it."""
        request.call_id = self.connection.new_call_id()
        is_own = hasattr(request, "namespace")  # a drain is for the whole mesh
        if is_own:
            request.namespace = self.connection.namespace
        try:
            response, tries = yield from self._request(method, request, RECONNECT_SECONDS)
        except (KeyboardInterrupt, asyncio.CancelledError):
            yield self.cancel(request.call_id, None if is_own else "")
            raise
        if tries == 1 and is_own:
            self.connection.settled.append(request.call_id)
        return response

    @waits
    def cancel(self, call_id: str, namespace: str | None = None) -> Steps[bool]:
        """Returns whether the request with this id has had no effect, and will have none."""
        request = CancelRequest(
            namespace=self.connection.namespace if namespace is None else namespace, call_id=call_id
        )
        with contextlib.suppress(Error):
            return bool((yield self.request("Cancel", request, CANCEL_PATIENCE_SECONDS)).cancelled)
        return False

    @waits
    def next_message(self, stream: Any) -> Steps[Any]:
        """Waits for the next message of a stream that is not opened again if it fails."""
        try:
            return (yield self.receive(stream))
        except grpc.RpcError as failure:
            raise self.connection.final_error(failure, True) or unavailable("the connection broke") from None

    def _request(self, method: str, request: Any, patience: float) -> Steps[tuple[Any, int]]:
        lost_at, tries = None, 1
        while True:
            try:
                return (yield self.wait(self.open(method, request))), tries
            except grpc.RpcError as failure:
                lost_at, tries = lost_at or time.monotonic(), tries + 1
                if error := self.connection.final_error(failure, time.monotonic() - lost_at > patience):
                    raise error from None
            yield self.sleep(RETRY_PAUSE_SECONDS)

    def _send(self, call: PendingCall) -> None:
        (self._large if call.packer.following else self._small).send(call)


class CallStream:
    """Carries a session over the CallStream RPC, and sends the unanswered calls again if that breaks."""

    def __init__(self, transport: Transport, use: str) -> None:
        self.session = Session(transport.connection, self.wake)
        self._transport = transport
        self._use = use
        self._lock = threading.Lock()
        self._put: Callable[[Any], None] | None = None  # None while no stream is open
        self._held: set[int] = set()

    def send(self, call: PendingCall) -> None:
        with self._lock:
            self._wake(self.session.add(call))

    def wake(self, tag: int) -> None:
        with self._lock:
            self._wake(tag)

    def hold(self, tensor: int) -> None:
        """Keeps the stream open until a remote tensor is dropped, as its lease lasts only so long."""
        self._held.add(tensor)
        self.wake(0)

    def drop(self, tensor: int) -> None:
        """Frees a remote tensor. The garbage collector calls this, so it takes no lock."""
        self.session.dropped.append(tensor)
        self._held.discard(tensor)
        if (put := self._put) is not None:
            put(self.session.frames(0))

    def _wake(self, tag: int) -> None:
        if self._put is None:
            self._transport.spawn(self._serve(self._new_outbox([tag])))
        else:
            self._put(self.session.frames(tag))

    def _new_outbox(self, tags: Sequence[int]) -> Any:
        put, frames = self._transport.new_outbox()
        put([ClientFrame(notice=Notice(client_id=self._transport.connection.client_id))])
        for tag in tags:
            put(self.session.frames(tag))
        self._put = put
        return frames

    def _serve(self, frames: Any) -> Steps[None]:
        transport, connection = self._transport, self._transport.connection
        while True:
            failure, had_opened, stream = None, False, None
            try:
                stream = transport.open("CallStream", frames, self._use)
                had_opened = rpc.OPENED_HEADER in tuple((yield stream.initial_metadata()) or ())
                while (frame := (yield transport.receive(stream))) is not None:
                    self.session.receive(frame)
            except grpc.RpcError as error:
                failure = error
            except Exception as exception:
                if not connection.closed:
                    self.session.fail_all(exception)
            finally:
                assert self._put is not None
                self._put(None)
                if stream is not None:
                    stream.cancel()
            self.session.on_break(failure, had_opened)
            if not connection.closed:
                yield transport.sleep(RETRY_PAUSE_SECONDS)
            with self._lock:
                if not self.session.pending and (not self._held or connection.closed):
                    self._put = None
                    return
                frames = self._new_outbox([*self.session.pending, 0])
