"""The connection between two of fnmesh's processes: messages, each with any number of tensors.

A frame is a header, a protobuf message, the description of its values, and their bytes. Large values
follow in chunks instead, and other frames pass between the chunks, so a cancel or a heartbeat never
waits for bulk bytes. Small messages keep their order; a large one arrives when it is complete.
On one machine, and without TLS, large values lie in shared memory that the receiver gives back.

A closed link means a dead process, so a lack of memory or of file descriptors never closes one. Shared
memory that cannot be attached is sent again in chunks, and values that do not fit are dropped alone.
"""

import asyncio
import contextlib
import hmac
import logging
import socket
import ssl
import struct
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np

from fnmesh_protos import buffers
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import shared_memory, wire
from fnmesh_protos.v1.link_pb2 import Hello, Message
from fnmesh_protos.values import Portable

log = logging.getLogger(__name__)

# The kind of frame, the id of a large message, and the sizes of the message, the description and the values.
_HEADER = struct.Struct("<BIIIQ")
_WHOLE, _OPEN, _CHUNK, _DROP, _LEND, _RETURN, _NEAR, _RESEND, _UNSENT = range(9)
_CHUNK_BYTES = 1 << 20
_STAGING_BYTES = 1 << 16
_HELLO_BYTES = 256
_HELLO_SECONDS = 10
_SILENCE_SECONDS = 10
_NO_BYTES = np.empty(0, np.uint8)
_DISCARDED = memoryview(bytearray(_STAGING_BYTES))

_HasRoom = Callable[[int], bool]


class Listener(Protocol):
    def on_message(self, link: "Link", message: Message, values: list[Portable]) -> None: ...

    def on_values_lost(self, link: "Link", message: Message, error: Error) -> None:
        """Takes a message whose values could not be sent or received, in place of `on_message`."""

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
    size: int
    payload: Tensor | None  # None if there was no memory for it, so that its bytes are discarded
    received: int = 0

    def message(self) -> Message:
        return Message.FromString(self.head[: self.message_size].tobytes())

    def buffers(self, count: int) -> Iterator[memoryview]:
        """Yields the memory for the next `count` bytes of the values."""
        start, self.received = self.received, self.received + count
        if self.received > self.size:
            raise invalid("a chunk runs past the end of its message")
        if self.payload is not None:
            yield self.payload[start : self.received].data
        else:
            yield from (_DISCARDED[:left] for left in range(count, 0, -len(_DISCARDED)))


def _always(size: int) -> bool:
    return True


class Link(asyncio.BufferedProtocol):
    def __init__(
        self, listener: Listener, expected_secret: bytes | None = None, has_room: _HasRoom = _always
    ) -> None:
        """`has_room` says whether the process may take so many more bytes, to receive or to lend values."""
        self._has_room = has_room
        self.listener = listener
        self.closed = False
        self.shares_memory = False
        self.most_copied_bytes = _CHUNK_BYTES  # through the socket, if memory can be shared
        self.heard = False  # set by any bytes that arrive, for whoever watches for silence
        # This gives the memory for incoming values, or raises MemoryError.
        self.allocate: Callable[[int], Tensor] = buffers.allocate
        self._expected_secret = expected_secret
        self._staging = memoryview(bytearray(_STAGING_BYTES))
        self._header = memoryview(bytearray(_HEADER.size))
        self._reader = self._read_frames()
        self._target = next(self._reader)
        self._writable = asyncio.Event()
        self._writable.set()
        self._streams: set[asyncio.Task[None]] = set()
        self._last_stream = 0
        self._queued: list[bytes] = []
        self._lent: dict[int, tuple[shared_memory.Segment, bytes]] = {}  # each with its message

    def send(self, message: Message, values: Sequence[Portable] = ()) -> "asyncio.Task[None] | None":
        """Sends a message without blocking.

        A large one is sent by a task, which can be cancelled to withdraw it.
        """
        if self.closed or self._transport.is_closing():
            return None
        encoded = message.SerializeToString()
        layout, parts, size = wire.pack(values) if values else (b"", [], 0)
        segment = None
        if size > self.most_copied_bytes and self.shares_memory and self._has_room(size):
            segment = shared_memory.POOL.take(max(size, _CHUNK_BYTES))
        if segment is None and size <= _CHUNK_BYTES:
            header = _HEADER.pack(_WHOLE, 0, len(encoded), len(layout), size)
            self._write(header, encoded, layout, *parts)
            return None
        self.flush()
        self._last_stream = self._last_stream % 0xFFFFFFFF + 1
        stream = self._last_stream
        header = _HEADER.pack(_LEND if segment else _OPEN, stream, len(encoded), len(layout), size)
        head = header + encoded + layout
        if segment and size <= _CHUNK_BYTES:
            segment.fill(parts)
            self._hand_over(stream, head, segment, encoded)
            return None
        if segment:
            return self._start_stream(stream, encoded, self._lend(stream, head, parts, segment, encoded))
        self._transport.write(head)
        return self._start_stream(stream, encoded, self._send_chunks(stream, parts))

    def queue(self, message: Message) -> None:
        """Keeps a message until the next `send` or `flush`, as each write wakes the other process."""
        encoded = message.SerializeToString()
        self._queued += (_HEADER.pack(_WHOLE, 0, len(encoded), 0, 0), encoded)

    def flush(self) -> None:
        if self._queued and not self._transport.is_closing():
            self._write()

    def close(self) -> None:
        self._transport.abort()

    def finish(self) -> None:
        """Closes once what was sent has left."""
        self.flush()
        self._transport.close()

    @property
    def local_host(self) -> str:
        return str(self._transport.get_extra_info("sockname")[0])

    def _write(self, *parts: bytes | memoryview) -> None:
        queued, self._queued = self._queued, []
        self._transport.write(b"".join([*queued, *parts]))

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
        self,
        stream: int,
        head: bytes,
        parts: Sequence[bytes | memoryview],
        segment: shared_memory.Segment,
        encoded: bytes,
    ) -> None:
        await asyncio.to_thread(segment.fill, parts)
        self._hand_over(stream, head, segment, encoded)

    def _hand_over(self, stream: int, head: bytes, segment: shared_memory.Segment, encoded: bytes) -> None:
        if not self._transport.is_closing():
            self._lent[stream] = segment, encoded
            self._transport.write(head + segment.reference)

    def _borrow(self, stream: int, reference: bytes, size: int) -> Tensor:
        loop = asyncio.get_running_loop()

        def give_back() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(self._signal, _RETURN, stream)

        return shared_memory.attach(reference, size, give_back)

    def _signal(self, kind: int, stream: int, encoded: bytes = b"", size: int = 0) -> None:
        if not self.closed and not self._transport.is_closing():
            self._transport.write(_HEADER.pack(kind, stream, len(encoded), 0, size) + encoded)

    def _start_stream(
        self, stream: int, encoded: bytes, sending: Coroutine[Any, Any, None]
    ) -> "asyncio.Task[None]":
        def end(task: "asyncio.Task[None]") -> None:
            self._streams.discard(task)
            if task.cancelled():
                self._signal(_DROP, stream)
            elif task.exception():
                log.error("cannot send the values of a message", exc_info=task.exception())
                self._signal(_UNSENT, stream, encoded)

        task = asyncio.create_task(sending)
        self._streams.add(task)
        task.add_done_callback(end)
        return task

    def _read_frames(self) -> Generator[memoryview, None, None]:
        """Yields the memory that the next bytes belong in."""
        incoming: dict[int, _Incoming] = {}
        while True:
            yield self._header
            yield from self._read_frame(incoming, *_HEADER.unpack(self._header))

    def _read_frame(
        self,
        incoming: dict[int, _Incoming],
        kind: int,
        stream: int,
        message_size: int,
        layout_size: int,
        size: int,
    ) -> Iterator[memoryview]:
        if self._expected_secret is not None and (
            kind != _WHOLE or message_size + layout_size + size > _HELLO_BYTES
        ):
            raise invalid("the connection did not start with a greeting")
        head = np.empty(message_size + layout_size, np.uint8).data
        yield head
        if kind == _WHOLE:
            frame = self._open(head, message_size, size)
            yield from frame.buffers(size)
            self._deliver(frame)
        elif kind == _OPEN:
            incoming[stream] = self._open(head, message_size, size)
        elif kind == _CHUNK:
            yield from incoming[stream].buffers(size)
            if incoming[stream].received == incoming[stream].size:
                self._deliver(incoming.pop(stream))
        elif kind == _LEND and self.shares_memory:
            reference = bytearray(shared_memory.REFERENCE.size)
            yield memoryview(reference)
            try:
                payload = self._borrow(stream, bytes(reference), size)
            except Error:
                incoming[stream] = self._open(head, message_size, size)
                self._signal(_RESEND, stream, size=size)
            else:
                self._deliver(_Incoming(head, message_size, size, payload))
        elif kind == _RETURN:
            shared_memory.POOL.give_back(self._lent.pop(stream)[0])
        elif kind == _RESEND:
            segment, encoded = self._lent.pop(stream)
            self._start_stream(stream, encoded, self._send_chunks(stream, [segment.bytes[:size].data]))
        elif kind == _NEAR:
            self.shares_memory = True
        elif kind == _DROP:
            incoming.pop(stream, None)
        elif kind == _UNSENT:
            incoming.pop(stream, None)
            error = exhausted("a process could not send the call's tensors; its log has the cause")
            self.listener.on_values_lost(self, Message.FromString(head.tobytes()), error)
        else:
            raise invalid(f"{kind} is not a kind of frame")

    def _open(self, head: memoryview, message_size: int, size: int) -> _Incoming:
        frame = _Incoming(head, message_size, size, None)
        with contextlib.suppress(MemoryError):
            if self._has_room(size):
                frame.payload = self.allocate(size) if size else _NO_BYTES
        if frame.payload is None:
            self._report_no_memory(frame)
        return frame

    def _report_no_memory(self, frame: _Incoming) -> None:
        error = exhausted(
            f"there is no memory to receive {frame.size:,} bytes of the call's tensors; "
            "pass or fetch less at once, or leave results on the workers with keep=True"
        )
        self.listener.on_values_lost(self, frame.message(), error)

    def _deliver(self, frame: _Incoming) -> None:
        if frame.payload is None:
            return
        message = frame.message()
        if self._expected_secret is not None:
            if not hmac.compare_digest(message.hello.secret, self._expected_secret):
                raise invalid("the connection has the wrong secret")
            self._expected_secret = None
            if shared_memory.is_within_reach(message.hello.probe):
                self.shares_memory = True
                self._signal(_NEAR, 0)
            return
        layout = frame.head[frame.message_size :]
        try:
            values = wire.unpack(layout, frame.payload) if layout else []
        except MemoryError:  # strings are copied
            self._report_no_memory(frame)
        else:
            self.listener.on_message(self, message, values)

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
        if kind != _WHOLE or payload_at + size > len(data):
            return 0
        values = []
        if layout_size:
            # Aligning so few bytes would take longer than the copy that it spares XLA.
            payload = np.frombuffer(data, np.uint8, size, payload_at).copy()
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
    """Returns where to reach a listener. One that listens on every interface is reached at `host`."""
    if address.startswith("unix:"):
        return address
    bound, port = split_address(address)
    return join_address(host, port) if bound in ("0.0.0.0", "::") else address


async def listen(
    address: str, listener: Listener, security: Security, has_room: _HasRoom = _always
) -> tuple[asyncio.Server, str]:
    """Accepts links at `unix:PATH` or `HOST:PORT`, and returns the address with the port that it got."""
    loop = asyncio.get_running_loop()
    accept: Callable[[], Link] = lambda: Link(listener, security.secret, has_room)  # noqa: E731
    if address.startswith("unix:"):
        return await loop.create_unix_server(accept, address.removeprefix("unix:")), address
    return await listen_tcp(address, accept, security.server_tls)


async def listen_tcp(
    address: str, accept: Callable[[], asyncio.BaseProtocol], tls: ssl.SSLContext | None
) -> tuple[asyncio.Server, str]:
    """Accepts connections at `HOST:PORT`, and returns the address with the port that it got."""
    loop = asyncio.get_running_loop()
    host, port = split_address(address)
    family, *_, bound = (await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
    # One socket, since a name with several addresses would get a different free port on each.
    bound_socket = socket.create_server(bound[:2], family=family, dualstack_ipv6=host == "::")
    server = await loop.create_server(accept, sock=bound_socket, ssl=tls)
    return server, join_address(host, bound_socket.getsockname()[1])


async def dial(address: str, listener: Listener, security: Security, has_room: _HasRoom = _always) -> Link:
    loop = asyncio.get_running_loop()
    link = Link(listener, None, has_room)
    async with asyncio.timeout(_HELLO_SECONDS):
        if address.startswith("unix:"):
            await loop.create_unix_connection(lambda: link, address.removeprefix("unix:"))
        else:
            await loop.create_connection(lambda: link, *split_address(address), ssl=security.client_tls)
    probe = shared_memory.probe() if security.client_tls is None else None
    link.send(Message(hello=Hello(secret=security.secret, probe=probe.reference if probe else None)))
    return link
