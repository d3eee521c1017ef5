"""Serves a stream of operations in order. It reads ahead, so that other streams know what is queued here."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import grpc

from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_server import limits
from fnmesh_server.api.handlers import parse
from fnmesh_server.eager.order import Order, Turn

_REQUEST_OVERHEAD = 1 << 10


class _Queued(NamedTuple):
    request: pb.EnqueueRequest
    size: int
    order: Order
    turn: Turn


class Stream:
    """One StreamingEnqueue call. It answers its requests in order, and ends with the first error."""

    def __init__(
        self,
        rpc: Any,
        order_of: Callable[[int], Order],
        answer: Callable[[pb.EnqueueRequest], Awaitable[bytes]],
    ) -> None:
        self._rpc = rpc
        self._order_of = order_of
        self._answer = answer
        self._queue: asyncio.Queue[_Queued | None] = asyncio.Queue()
        self._task = asyncio.current_task()
        self._position = 0
        self._bytes = 0
        self._has_room = asyncio.Event()
        self._writing: asyncio.Future[None] | None = None

    async def serve(self) -> None:
        reading = asyncio.create_task(self._read())
        try:
            while await self._serve_next():
                pass
            await reading
        finally:
            reading.cancel()
            while not self._queue.empty():
                self._end(self._queue.get_nowait())
            await self._finish_writing()  # an error must come after the answers before it

    async def _serve_next(self) -> bool:
        if (queued := await self._queue.get()) is None:
            return False
        try:
            await queued.order.wait(queued.turn.use, queued.turn.position)
            response = await self._answer(queued.request)
        finally:
            self._end(queued)
        await self._finish_writing()
        # The next operation need not wait until gRPC has taken this answer.
        self._writing = asyncio.ensure_future(self._rpc.write(response))
        return True

    async def _finish_writing(self) -> None:
        if (writing := self._writing) is not None:
            self._writing = None
            await writing

    async def _read(self) -> None:
        try:
            while await self._read_next():
                while self._bytes > limits.MAX_READ_AHEAD_BYTES:
                    self._has_room.clear()
                    await self._has_room.wait()
        finally:
            self._queue.put_nowait(None)

    async def _read_next(self) -> bool:
        if (raw := await self._rpc.read()) is grpc.aio.EOF:  # type: ignore[attr-defined, unused-ignore]
            return False
        request, size = parse(pb.EnqueueRequest, raw), len(raw) + _REQUEST_OVERHEAD
        order = self._order_of(request.context_id)
        turn = order.add(request, self._position, self._task)
        self._position = turn.position
        self._bytes += size
        self._queue.put_nowait(_Queued(request, size, order, turn))
        return True

    def _end(self, queued: _Queued | None) -> None:
        if queued is not None:
            self._bytes -= queued.size
            self._has_room.set()
            queued.order.end(queued.turn)
