"""A client's gRPC channels. Given several coordinators, they follow the one that leads.

gRPC finds a frozen coordinator by its pings, but starts their timer only once they have been written. So it
never gives up a connection whose socket is full, and closing that channel waits for the write too. Linux ends
such a connection if it is TCP. For any other, the client keeps one more connection that carries only a health
watch. When a ping goes unanswered there, or that connection cannot be made, it cancels its RPCs and opens new
channels.
"""

import contextlib
import re
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from fnmesh.steps import Steps
from fnmesh.transport.connection import Connection
from fnmesh_protos.transport import leaders, rpc
from fnmesh_protos.transport.tls import TLS
from fnmesh_protos.v1 import mesh_pb2, status_pb2

_METHODS = {
    method.name: method
    for file in (mesh_pb2, status_pb2)
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
# Each is a connection of its own, so that small calls wait neither for large ones nor for a model.
_USES = ("small", "large", "files", "pings")
_UNANSWERED_PING = re.compile("(ping|keepalive|watchdog) timeout")
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
# Longer than a coordinator's shutdown, in which it accepts no connection but still answers its RPCs.
_UNREACHED_SECONDS = 30


class Waiter(Protocol):
    """What the channels need of a transport."""

    connection: Connection

    def receive(self, stream: Any) -> Any: ...

    def wait(self, answer: Any) -> Any: ...

    def sleep(self, seconds: float) -> Any: ...

    def spawn(self, steps: Steps[None]) -> Callable[..., Any]: ...


class _Target:
    """The channels to one coordinator, and the RPCs on them."""

    def __init__(self, address: str, tls: TLS | None, api: Any) -> None:
        self.channels = {use: rpc.open_channel(address, tls, api) for use in _USES}
        self.must_ping = address.startswith(("unix:", "unix-abstract:")) or not hasattr(
            socket, "TCP_USER_TIMEOUT"
        )
        self._methods: dict[tuple[str, str], Any] = {}  # by name and use
        self._rpcs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_cancelled = False
        self._lock = threading.Lock()

    def method(self, name: str, use: str) -> Any:
        if (name, use) not in self._methods:
            method = rpc.bind_method(self.channels[use], _METHODS[name])
            # Another thread can cancel a blocking unary RPC only if it was started as a future.
            self._methods[name, use] = getattr(method, "future", method)
        return self._methods[name, use]

    def track(self, started: Any) -> Any:
        """Has `cancel` apply to an RPC, and returns that RPC."""
        with self._lock:
            self._rpcs.add(started)
        if self.is_cancelled:
            started.cancel()
        return started

    def cancel(self) -> None:
        """Ends every RPC at once for whoever waits for it, even if its socket is full."""
        with self._lock:
            self.is_cancelled, rpcs = True, list(self._rpcs)
        for started in rpcs:
            started.cancel()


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
        self._lock = threading.RLock()

    @property
    def address(self) -> str:
        return self._choice.address

    def start(self, name: str, use: str, request: Any) -> Any:
        """Starts an RPC, and returns its future or its stream of responses."""
        if self._must_watch:
            self._start_watching()
        while True:
            target = self._target
            try:
                if target.must_ping:
                    self._start_pinging(target)
                return target.track(target.method(name, use)(request, metadata=self._connection.metadata))
            except ValueError:
                if target is self._target:  # or else another thread has just closed the channel
                    raise

    def close(self) -> Steps[None]:
        """Cancels every RPC, and closes the channels. A blocking one waits while its socket is full."""
        with self._lock:
            self._is_closed = True
        self._target.cancel()
        yield from _close([*self._watched, *self._target.channels.values()])

    def _open(self) -> _Target:
        return _Target(self.address, self._connection.tls, self._api)

    def _replace(self, old: _Target) -> None:
        """Opens new channels, and cancels the old ones' RPCs, which are then sent again by their ids."""
        with self._lock:
            if self._is_closed or old is not self._target:
                return
            self._target = self._open()
        self.on_switch()
        old.cancel()
        self._transport.spawn(_close(list(old.channels.values())))

    def _start_pinging(self, target: _Target) -> None:
        with self._lock:
            if not target.must_ping:
                return
            target.must_ping = False
        self._transport.spawn(self._ping(target))

    def _ping(self, target: _Target) -> Steps[None]:
        """Replaces the target if a ping goes unanswered, or if there is no connection to ping on for long.

        The end of a watch leaves the RPCs alone, since a coordinator answers them while it shuts down.
        """
        transport, channel = self._transport, target.channels["pings"]
        while not target.is_cancelled:
            try:
                check = channel.unary_unary(_HEALTH_CHECK)
                start = getattr(check, "future", check)
                yield transport.wait(
                    target.track(start(b"", timeout=_UNREACHED_SECONDS, wait_for_ready=True))
                )
                watch = target.track(leaders.watch(channel))
                while (yield transport.receive(watch)) is not None:
                    pass
            except ValueError:  # the channel has just been closed
                return
            except grpc.RpcError as failure:
                if _is_silence(failure):
                    self._replace(target)
            if not target.is_cancelled:
                yield transport.sleep(leaders.RETRY_SECONDS)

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
                    self._report(address, response)
            self._report(address, None)
            if not self._is_closed:
                yield self._transport.sleep(leaders.RETRY_SECONDS)

    def _report(self, address: str, response: bytes | None) -> None:
        self._connection.has_met_standby |= response == leaders.NOT_SERVING
        with self._lock:
            if self._choice.report(address, response):
                self._replace(self._target)


def _is_silence(failure: Any) -> bool:
    is_late = failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    return is_late or _UNANSWERED_PING.search(failure.details() or "") is not None


def _close(channels: list[Any]) -> Steps[None]:
    for channel in channels:
        yield channel.close()
