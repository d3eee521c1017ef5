"""What the blocking and the asyncio transports share: unary RPCs, cancellation, and the streams of calls."""

import abc
import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from fnmesh.steps import Steps, waits
from fnmesh.transport.channels import Channels
from fnmesh.transport.connection import Connection
from fnmesh.transport.endpoints import Endpoints
from fnmesh.transport.retries import PAUSE_SECONDS, RECONNECT_SECONDS, Retries
from fnmesh.transport.session import Finish, PendingCall
from fnmesh.transport.staging import TensorPorts
from fnmesh.transport.streams import CallStreams
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.v1.mesh_pb2 import CallRequest, CancelRequest, ListWorkersRequest

# How long whoever cancels waits to hear what came of it.
CANCEL_PATIENCE_SECONDS = 2
# The same after such a wait was in vain, so that a loop over many futures ends soon too.
_SHORT_PATIENCE_SECONDS = 0.1
# A standby shows that the address is right, and that there may soon be a leader.
ELECTION_SECONDS = 15


class Transport(abc.ABC):
    """A client's way to its coordinator. A method that waits either blocks or returns an awaitable."""

    is_async = False

    def __init__(self, connection: Connection, api: Any) -> None:
        """`api` is `grpc` or `grpc.aio`."""
        self.connection = connection
        self.channels = Channels(self, api)
        self.endpoints = Endpoints(self)
        self.ports = TensorPorts(connection)
        self._small, self._large = CallStreams(self, "small"), CallStreams(self, "large")
        self._submitted = threading.local()
        self._cancel_patience: float = CANCEL_PATIENCE_SECONDS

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
        """Waits for the response of a unary RPC. An interruption cancels the RPC."""

    @abc.abstractmethod
    def sleep(self, seconds: float) -> Any: ...

    @abc.abstractmethod
    def compute(self, work: Callable[[], Any]) -> Any:
        """Waits for work that is too slow for an event loop."""

    @abc.abstractmethod
    def spawn(self, steps: Steps[None]) -> Callable[..., Any]:
        """Runs steps in the background. Returns a function that waits for their end, with any timeout."""

    # RPCs.

    def open(self, method: str, request: Any, use: str = "small") -> Any:
        """Starts an RPC. `request` is a message, or for a stream of them, what `new_outbox` gave."""
        self.connection.check_open()
        return self.channels.start(method, use, request)

    @waits
    def greet(self, patience: float) -> Steps[None]:
        """Makes sure that a leader can be reached."""
        try:
            yield self.request("ListWorkers", ListWorkersRequest(), patience)
        except Error as error:
            if error.code is not grpc.StatusCode.UNAVAILABLE or not self.connection.has_met_standby:
                raise
            yield self.request("ListWorkers", ListWorkersRequest(), ELECTION_SECONDS)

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
        """Returns whether the request with this id is known to have had no effect, and to have none later.

        It waits only briefly, since a coordinator may hang. The cancellation then goes on in the background.
        """
        request = CancelRequest(
            namespace=self.connection.namespace if namespace is None else namespace, call_id=call_id
        )
        answers: list[bool] = []

        def ask() -> Steps[None]:
            try:
                answers.append((yield self.request("Cancel", request)).cancelled)
            except (Error, ValueError):  # the latter if the channel has just been closed
                answers.append(False)
            self._cancel_patience = CANCEL_PATIENCE_SECONDS

        yield self.spawn(ask())(self._cancel_patience)
        if not answers:
            self._cancel_patience = _SHORT_PATIENCE_SECONDS
        return any(answers)

    @waits
    def next_message(self, stream: Any) -> Steps[Any]:
        """Waits for the next message of a stream that is not opened again if it fails."""
        try:
            return (yield self.receive(stream))
        except grpc.RpcError as failure:
            raise self.connection.final_error(failure, True) or unavailable("the connection broke") from None

    def _request(self, method: str, request: Any, patience: float) -> Steps[tuple[Any, int]]:
        retries, tries = Retries(self.connection, patience), 1
        while True:
            try:
                return (yield self.wait(self.open(method, request))), tries
            except grpc.RpcError as failure:
                tries += 1
                if error := retries.final_error(failure, was_heard=False, size=request.ByteSize()):
                    raise error from None
            yield self.sleep(PAUSE_SECONDS)

    def _send(self, call: PendingCall, is_submitted: bool = False) -> None:
        """Large calls have a stream of their own, but no call may overtake one that its thread submitted."""
        streams = getattr(self._submitted, "streams", None)
        if streams is None or not streams.session.pending:
            streams = self._large if call.packer.following else self._small
            self._submitted.streams = None
        if is_submitted:
            self._submitted.streams, call.keeps_order = streams, True
        streams.send(call)
