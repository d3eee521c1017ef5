"""The connection between two of fnmesh's processes: messages, each with any number of tensors.

A frame is a header, a protobuf message, the description of its values, and their bytes. Large values
follow in chunks instead, and other frames pass between the chunks, so a cancel or a heartbeat never
waits for bulk bytes. Small messages keep their order; a large one arrives when it is complete.
On one machine, and without TLS, large values lie in shared memory that the receiver gives back.
"""

import asyncio
import contextlib
import hmac
import logging
import socket
import ssl
import struct
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np

from fnmesh_protos import buffers, shared_memory, wire
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.link_pb2 import Hello, Message
from fnmesh_protos.values import Portable

log = logging.getLogger(__name__)

# The kind of frame, the id of a large message, and the sizes of the message, the description and the values.
_HEADER = struct.Struct("<BIIIQ")
_WHOLE, _OPEN, _CHUNK, _DROP, _LEND, _RETURN, _NEAR = range(7)
_CHUNK_BYTES = 1 << 20
_STAGING_BYTES = 1 << 16
_SMALL_BYTES = 1 << 12  # too few to be worth aligning
_HELLO_BYTES = 256
_HELLO_SECONDS = 10
_SILENCE_SECONDS = 10
_NO_BYTES = np.empty(0, np.uint8)


class Listener(Protocol):
    def on_message(self, link: "Link", message: Message, values: list[Portable]) -> None: ...

    def on_close(self, link: "Link") -> None: ...


@dataclass(frozen=True)
class Security:
    """The mesh's secret, which every connection must show, and TLS for the two ends if it is in use."""

    secret: bytes
    server_tls: ssl.SSLContext | None = None
    client_tls: ssl.SSLContext | None = None


@dataclass
class _Incoming:
    head: memoryview
    message_size: int
    payload: Tensor
    received: int = 0


class Link(asyncio.BufferedProtocol):
    def __init__(self, listener: Listener, expected_secret: bytes | None = None) -> None:
        self.listener = listener
        self.closed = False
        self.shares_memory = False
        self.heard = False  # set by any bytes that arrive, for whoever watches for silence
        self._expected_secret = expected_secret
        self._staging = memoryview(bytearray(_STAGING_BYTES))
        self._header = memoryview(bytearray(_HEADER.size))
        self._reader = self._read_frames()
        self._target = next(self._reader)
        self._writable = asyncio.Event()
        self._writable.set()
        self._streams: set[asyncio.Task[None]] = set()
        self._last_stream = 0
        self._lent: dict[int, shared_memory.Segment] = {}

    def send(self, message: Message, values: Sequence[Portable] = ()) -> "asyncio.Task[None] | None":
        """Never blocks. A large message is sent by a task, which can be cancelled to withdraw it."""
        if self.closed or self._transport.is_closing():
            return None
        encoded = message.SerializeToString()
        layout, parts, size = wire.pack(values) if values else (b"", [], 0)
        if size <= _CHUNK_BYTES:
            header = _HEADER.pack(_WHOLE, 0, len(encoded), len(layout), size)
            self._transport.write(b"".join([header, encoded, layout, *parts]))
            return None
        self._last_stream = self._last_stream % 0xFFFFFFFF + 1
        stream = self._last_stream
        segment = shared_memory.POOL.take(size) if self.shares_memory else None
        head = (
            _HEADER.pack(_LEND if segment else _OPEN, stream, len(encoded), len(layout), size)
            + encoded
            + layout
        )
        if segment:
            task = asyncio.create_task(self._lend(stream, head, parts, segment))
        else:
            self._transport.write(head)
            task = asyncio.create_task(self._send_chunks(stream, parts))
        self._streams.add(task)
        task.add_done_callback(lambda _: self._end_stream(task, stream))
        return task

    def close(self) -> None:
        self._transport.abort()

    def finish(self) -> None:
        """Closes once what was sent has left."""
        self._transport.close()

    @property
    def local_host(self) -> str:
        return str(self._transport.get_extra_info("sockname")[0])

    async def _send_chunks(self, stream: int, parts: Sequence[bytes | memoryview]) -> None:
        for part in parts:
            for start in range(0, len(part), _CHUNK_BYTES):
                await self._writable.wait()
                if self._transport.is_closing():
                    return
                chunk = part[start : start + _CHUNK_BYTES]
                self._transport.writelines([_HEADER.pack(_CHUNK, stream, 0, 0, len(chunk)), chunk])
                await asyncio.sleep(0)

    async def _lend(
        self, stream: int, head: bytes, parts: Sequence[bytes | memoryview], segment: shared_memory.Segment
    ) -> None:
        await asyncio.to_thread(segment.fill, parts)
        if not self._transport.is_closing():
            self._lent[stream] = segment
            self._transport.write(head + segment.reference)

    def _borrow(self, stream: int, reference: bytes, size: int) -> Tensor:
        loop = asyncio.get_running_loop()

        def give_back() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(self._signal, _RETURN, stream)

        return shared_memory.attach(reference, size, give_back)

    def _signal(self, kind: int, stream: int) -> None:
        if not self.closed and not self._transport.is_closing():
            self._transport.write(_HEADER.pack(kind, stream, 0, 0, 0))

    def _end_stream(self, task: "asyncio.Task[None]", stream: int) -> None:
        self._streams.discard(task)
        if task.cancelled():
            self._signal(_DROP, stream)

    def _read_frames(self) -> Generator[memoryview, None, None]:
        """Yields the memory that the next bytes belong in."""
        header = self._header
        incoming: dict[int, _Incoming] = {}
        while True:
            yield header
            kind, stream, message_size, layout_size, size = _HEADER.unpack(header)
            if self._expected_secret is not None and (
                kind != _WHOLE or message_size + layout_size + size > _HELLO_BYTES
            ):
                raise invalid("the connection did not start with a greeting")
            if kind in (_WHOLE, _OPEN):
                head = np.empty(message_size + layout_size, np.uint8).data
                yield head
                frame = _Incoming(head, message_size, buffers.allocate(size) if size else _NO_BYTES)
                if kind == _OPEN:
                    incoming[stream] = frame
                else:
                    yield frame.payload.data
                    self._deliver(frame)
            elif kind == _CHUNK:
                frame = incoming[stream]
                if frame.received + size > len(frame.payload):
                    raise invalid("a chunk runs past the end of its message")
                yield frame.payload[frame.received : frame.received + size].data
                frame.received += size
                if frame.received == len(frame.payload):
                    self._deliver(incoming.pop(stream))
            elif kind == _LEND and self.shares_memory:
                head = np.empty(message_size + layout_size + shared_memory.REFERENCE.size, np.uint8).data
                yield head
                end = message_size + layout_size
                self._deliver(
                    _Incoming(head[:end], message_size, self._borrow(stream, head[end:].tobytes(), size))
                )
            elif kind == _RETURN:
                shared_memory.POOL.give_back(self._lent.pop(stream))
            elif kind == _NEAR:
                self.shares_memory = True
            elif kind == _DROP:
                incoming.pop(stream, None)
            else:
                raise invalid(f"{kind} is not a kind of frame")
            frame = _Incoming(header, 0, _NO_BYTES)  # lets go of the last payload while the link is idle

    def _deliver(self, frame: _Incoming) -> None:
        message = Message.FromString(frame.head[: frame.message_size].tobytes())
        if self._expected_secret is not None:
            if not hmac.compare_digest(message.hello.secret, self._expected_secret):
                raise invalid("the connection has the wrong secret")
            self._expected_secret = None
            if shared_memory.is_within_reach(message.hello.probe):
                self.shares_memory = True
                self._signal(_NEAR, 0)
            return
        layout = frame.head[frame.message_size :]
        self.listener.on_message(self, message, wire.unpack(layout, frame.payload) if layout else [])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.shares_memory = transport.get_extra_info("socket").family == socket.AF_UNIX
        _tune(transport.get_extra_info("socket"), dialed=self._expected_secret is None)
        if self._expected_secret is not None:
            asyncio.get_running_loop().call_later(_HELLO_SECONDS, self._close_if_stranger)

    def _close_if_stranger(self) -> None:
        if self._expected_secret is not None:
            self.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        # Many small frames arrive in one read, and large values go straight to where they will stay.
        return self._target if len(self._target) >= _STAGING_BYTES else self._staging

    def buffer_updated(self, nbytes: int) -> None:
        self.heard = True
        try:
            if len(self._target) >= _STAGING_BYTES:
                self._advance(nbytes)
                return
            data = self._staging[:nbytes]
            while data and not self._transport.is_closing():
                if self._target is self._header and (count := self._take_small_frame(data)):
                    data = data[count:]
                    continue
                count = min(len(data), len(self._target))
                self._target[:count] = data[:count]
                data = data[count:]
                self._advance(count)
        except Exception:
            # Nothing after a damaged frame can be trusted. A stranger's noise is not worth a traceback.
            log.warning("closing a link after a bad message", exc_info=self._expected_secret is None)
            self.close()

    def _take_small_frame(self, data: memoryview) -> int:
        """Delivers a frame that has arrived in one piece, as most do. Returns its length, or else 0."""
        if len(data) < _HEADER.size or self._expected_secret is not None:
            return 0
        kind, _, message_size, layout_size, size = _HEADER.unpack_from(data)
        layout_at = _HEADER.size + message_size
        payload_at = layout_at + layout_size
        if kind != _WHOLE or size > _SMALL_BYTES or payload_at + size > len(data):
            return 0
        values = []
        if layout_size:
            payload = np.frombuffer(data[payload_at : payload_at + size].tobytes(), np.uint8)
            values = wire.unpack(data[layout_at:payload_at], payload)
        self.listener.on_message(self, Message.FromString(data[_HEADER.size : layout_at].tobytes()), values)
        return int(payload_at + size)

    def _advance(self, count: int) -> None:
        self._target = self._target[count:]
        while not self._target:
            self._target = next(self._reader)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._reader.close()
        self._lent.clear()
        self._target = self._staging
        for task in list(self._streams):
            task.cancel()
        self.listener.on_close(self)


def _tune(connection: Any, dialed: bool) -> None:
    if connection.family == socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * _CHUNK_BYTES)
    elif dialed and hasattr(socket, "TCP_USER_TIMEOUT"):
        # A cut cable gives no error of its own. The coordinator has heartbeats instead, since this also
        # gives up on a process that is only too busy to read.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_SECONDS * 1000)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 0xFFFF:
        raise invalid(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:7420")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def dialable(address: str, host: str = "127.0.0.1") -> str:
    """Where to reach a listener. One that listens on every interface is reached at `host`."""
    if address.startswith("unix:"):
        return address
    bound, port = split_address(address)
    return join_address(host, port) if bound in ("0.0.0.0", "::") else address


async def listen(address: str, listener: Listener, security: Security) -> tuple[asyncio.Server, str]:
    """Accepts links at `unix:PATH` or `HOST:PORT`, and returns the address with the port that it got."""
    loop = asyncio.get_running_loop()
    accept: Callable[[], Link] = lambda: Link(listener, security.secret)  # noqa: E731
    if address.startswith("unix:"):
        return await loop.create_unix_server(accept, address.removeprefix("unix:")), address
    host, port = split_address(address)
    family, *_, bound = (await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
    # One socket, since a name with several addresses would get a different free port on each.
    bound_socket = socket.create_server(bound[:2], family=family, dualstack_ipv6=host == "::")
    server = await loop.create_server(accept, sock=bound_socket, ssl=security.server_tls)
    return server, join_address(host, bound_socket.getsockname()[1])


async def dial(address: str, listener: Listener, security: Security) -> Link:
    loop = asyncio.get_running_loop()
    link = Link(listener)
    async with asyncio.timeout(_HELLO_SECONDS):
        if address.startswith("unix:"):
            await loop.create_unix_connection(lambda: link, address.removeprefix("unix:"))
        else:
            await loop.create_connection(lambda: link, *split_address(address), ssl=security.client_tls)
    probe = shared_memory.probe() if security.client_tls is None else None
    link.send(Message(hello=Hello(secret=security.secret, probe=probe.reference if probe else None)))
    return link
