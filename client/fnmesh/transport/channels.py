"""A client's gRPC channels. Given several coordinators, they follow the one that leads."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import grpc

from fnmesh.steps import Steps
from fnmesh.transport.connection import Connection
from fnmesh_protos.transport import leaders, rpc
from fnmesh_protos.v1 import mesh_pb2, status_pb2

_METHODS = {
    method.name: method
    for file in (mesh_pb2, status_pb2)
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
# Each is a connection of its own, so that small calls wait neither for large ones nor for a model.
_USES = ("small", "large", "files")


class Waiter(Protocol):
    """What the channels need of a transport."""

    connection: Connection

    def receive(self, stream: Any) -> Any: ...

    def sleep(self, seconds: float) -> Any: ...

    def spawn(self, steps: Steps[None]) -> Callable[..., Any]: ...


class _Target(NamedTuple):
    """The way to one coordinator."""

    channels: dict[str, Any]  # by use
    methods: dict[tuple[str, str], Any]  # by name and use


class Channels:
    def __init__(self, transport: Waiter, api: Any) -> None:
        """`api` is `grpc` or `grpc.aio`."""
        self.on_switch: Callable[[], None] = lambda: None
        self._connection = connection = transport.connection
        self._api = api
        self._transport = transport
        self._choice = leaders.Choice(connection.addresses)
        self._target = self._open()
        self._watched: list[Any] = []
        self._must_watch = len(connection.addresses) > 1
        self._is_closed = False
        self._lock = threading.Lock()

    @property
    def address(self) -> str:
        return self._choice.address

    def start(self, name: str, use: str, start: Callable[[Any], Any]) -> Any:
        """Returns what `start` gives for the method, as a generated stub would hold it."""
        if self._must_watch:
            self._start_watching()
        while True:
            channels, methods = target = self._target
            try:
                if (name, use) not in methods:
                    methods[name, use] = rpc.bind_method(channels[use], _METHODS[name])
                return start(methods[name, use])
            except ValueError:
                if target is self._target:  # or else another thread has just closed the channel
                    raise

    def give_up(self) -> list[Any]:
        """Returns every channel, for the caller to close."""
        with self._lock:
            self._is_closed = True
            return [*self._target.channels.values(), *self._watched]

    def _open(self) -> _Target:
        tls = self._connection.tls
        return _Target({use: rpc.open_channel(self.address, tls, self._api) for use in _USES}, {})

    def _start_watching(self) -> None:
        with self._lock:
            if self._is_closed or not self._must_watch:
                return
            for address in self._connection.addresses:
                self._watched.append(channel := rpc.open_channel(address, self._connection.tls, self._api))
                self._transport.spawn(self._watch(address, channel))
            self._must_watch = False

    def _watch(self, address: str, channel: Any) -> Steps[None]:
        while not self._is_closed:
            with contextlib.suppress(grpc.RpcError, ValueError):  # the latter if it has just been closed
                stream = leaders.watch(channel)
                while (response := (yield self._transport.receive(stream))) is not None:
                    yield from self._report(address, response)
            yield from self._report(address, None)
            if not self._is_closed:
                yield self._transport.sleep(leaders.RETRY_SECONDS)

    def _report(self, address: str, response: bytes | None) -> Steps[None]:
        """Closing the old channels breaks their RPCs, which are then sent again by their ids."""
        self._connection.has_met_standby |= response == leaders.NOT_SERVING
        with self._lock:
            if self._is_closed or not self._choice.report(address, response):
                return
            old, self._target = self._target, self._open()
        self.on_switch()
        for channel in old.channels.values():
            yield channel.close()
