"""Holds staged tensors, and serves the port that `fnmesh_protos.transport.staging` describes."""

import asyncio
import secrets
import ssl
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from fnmesh_protos import buffers, dtypes
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import link, staging, wire
from fnmesh_protos.transport.staging import KEY_BYTES, READY, STALL_SECONDS, Staged
from fnmesh_protos.v1.link_pb2 import Expect
from fnmesh_protos.values import Portable

# Once this much waits for its clients, further results go through the coordinator.
_MAX_WAITING_BYTES = 1 << 30
# Arguments and results that wait must leave this many times their size free, for the calls that run.
_HEADROOM = 3
_WRITE_BYTES = 1 << 20


@dataclass(eq=False)
class _Batch:
    """The tensors of one key, as bytes."""

    buffers: list[Tensor]
    are_results: bool
    connection: "_Connection | None" = None  # the one that has shown the key
    has_arrived: bool = False
    age: int = 0  # in seconds
    attempt: int | None = None  # the one that made the results


class TensorPort:
    def __init__(self, has_room: Callable[[int], bool]) -> None:
        self.number = 0  # until it listens
        self.batches: dict[bytes, _Batch] = {}
        self.connections: set[_Connection] = set()
        self._has_room = has_room
        self._server: asyncio.Server | None = None

    async def listen(self, host: str, tls: ssl.SSLContext | None) -> None:
        wanted = link.join_address(host, 0)
        self._server, address = await link.listen_tcp(wanted, lambda: _Connection(self), tls)
        self.number = link.split_address(address)[1]

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        for connection in self.connections:
            connection.abort()
        self.batches.clear()

    def expect(self, expect: Expect) -> None:
        """Sets memory aside for arguments. If there is none, their client's connection is closed."""
        fits = self._has_room(sum(expect.sizes) + _HEADROOM * self._bytes_of(are_results=False))
        try:
            self.batches[expect.key] = _Batch([*map(buffers.allocate, expect.sizes if fits else ())], False)
        except MemoryError:
            self.batches[expect.key] = _Batch([], False)
        for connection in self.connections:
            connection.try_key()  # a client can be quicker than the coordinator's link

    def discard(self, key: bytes) -> None:
        if (batch := self.batches.pop(key, None)) is not None and batch.connection is not None:
            batch.connection.abort()

    def discard_results(self, attempt: int) -> None:
        for key in [key for key, batch in self.batches.items() if batch.attempt == attempt]:
            self.discard(key)

    def resolve(self, value: Portable) -> Portable:
        """Returns the argument that a reference stands for, or any other value as it is."""
        if (staged := staging.from_reference(value, "")) is None:
            return value
        key, index = staged.homes[""]
        if (batch := self.batches.get(key)) is None or not batch.has_arrived:
            raise staging.lost()
        return wire.tensor_from_bytes(batch.buffers[index], staged.dtype, staged.shape)

    def keep(self, attempt: int, results: Sequence[Portable]) -> list[Portable]:
        """Returns the results, with references in place of those that are worth staging."""
        large = {i: x for i, x in enumerate(results) if isinstance(x, np.ndarray) and _is_large(x)}
        is_worth_it = sum(x.nbytes for x in large.values()) >= staging.MIN_BYTES
        waiting = self._bytes_of(are_results=True)
        if not is_worth_it or waiting >= _MAX_WAITING_BYTES or not self._has_room(_HEADROOM * waiting):
            return list(results)
        key, sent = secrets.token_bytes(KEY_BYTES), list(results)
        raw = [np.asarray(wire.tensor_bytes(x)) for x in large.values()]
        self.batches[key] = _Batch(raw, True, attempt=attempt)
        for index, (position, x) in enumerate(large.items()):
            sent[position] = Staged(x.dtype, x.shape, x.nbytes, {"": (key, index)}).reference("")
        return sent

    def tick(self) -> None:
        """Counts a second. The coordinator discards arguments, but it does not know who fetches results."""
        for connection in self.connections:
            connection.tick()
        for key, batch in list(self.batches.items()):
            batch.age += 1
            if batch.are_results and batch.connection is None and batch.age > STALL_SECONDS:
                del self.batches[key]

    def _bytes_of(self, are_results: bool) -> int:
        batches = (batch for batch in self.batches.values() if batch.are_results == are_results)
        return sum(x.nbytes for batch in batches for x in batch.buffers)


def _is_large(result: Tensor) -> bool:
    return result.nbytes >= _WRITE_BYTES and dtypes.is_numeric(result.dtype)


class _Connection(asyncio.BufferedProtocol):
    """One client's connection. Arguments are read straight into the memory in which they stay."""

    def __init__(self, port: TensorPort) -> None:
        self._port = port
        self._key = bytearray(KEY_BYTES)
        self._unfilled = deque([memoryview(self._key)])
        self._batch: _Batch | None = None
        self._unsent: Iterator[memoryview] = iter(())
        self._is_paused = False
        self._silent_seconds = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._port.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.connections.discard(self)
        if (batch := self._batch) is not None:
            batch.connection = None
            if not batch.has_arrived:
                self._port.batches.pop(bytes(self._key), None)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled[0] if self._unfilled else memoryview(bytearray(1))

    def buffer_updated(self, nbytes: int) -> None:
        if not self._unfilled:
            self.abort()
        elif rest := self._unfilled.popleft()[nbytes:]:
            self._unfilled.appendleft(rest)
        elif self._batch is None:
            self.try_key()
        elif not self._unfilled:
            self._batch.has_arrived = True
            self._transport.write(READY)
        if self._batch is not None:
            self._silent_seconds = 0

    def try_key(self) -> None:
        if self._batch or self._unfilled or (batch := self._port.batches.get(bytes(self._key))) is None:
            return
        if batch.connection is not None or batch.has_arrived or not batch.buffers:
            self.abort()
            return
        self._batch, batch.connection = batch, self
        self._transport.write(READY)
        if batch.are_results:
            self._unsent = (
                x.data[at : at + _WRITE_BYTES] for x in batch.buffers for at in range(0, len(x), _WRITE_BYTES)
            )
            self.resume_writing()
        else:
            self._unfilled.extend(x.data for x in batch.buffers)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused, self._silent_seconds = False, 0
        asyncio.get_running_loop().call_soon(self._write_some)

    def tick(self) -> None:
        self._silent_seconds += 1
        if self._silent_seconds > STALL_SECONDS:
            self.abort()

    def abort(self) -> None:
        self._transport.abort()

    def _write_some(self) -> None:
        """Writes one part at each turn of the event loop, so that other calls are not held up."""
        if self._is_paused or self._transport.is_closing() or (part := next(self._unsent, None)) is None:
            return
        self._transport.write(part)
        if not self._is_paused:
            self.resume_writing()
