"""Keeps the uses of a variable in the order in which the client's program made them.

A client writes to a stream for each task without waiting for answers, and calls components beside those
streams. So a later use of a variable could overtake an earlier one that is still being planned. Streams are
therefore read ahead, and an operation waits for those that arrived before it and take the same handle.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import grpc

from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE
from fnmesh_server import limits
from fnmesh_server.api.handlers import parse
from fnmesh_server.coordinator import clock

_HandleId: TypeAlias = tuple[int, int]
_Turn: TypeAlias = "asyncio.Future[None]"  # done when a request has been answered or dropped
# A stream that has work queued, and has brought nothing for this long, has nothing more on its way.
_QUIET_SECONDS = 0.002
_MAX_SETTLING_SECONDS = 1
_REQUEST_OVERHEAD = 1 << 10


def handles_in(operations: Iterable[pb.Operation]) -> list[_HandleId]:
    inputs = (given.remote_handle for operation in operations for given in operation.op_inputs)
    return [(handle.op_id, handle.output_num) for handle in inputs if handle.dtype == DT_RESOURCE]


class Order:
    """The uses of resource handles that wait in one context's streams."""

    def __init__(self) -> None:
        self._latest: dict[_HandleId, _Turn] = {}
        self._arrived_at = 0.0

    def add(self, handles: list[_HandleId]) -> tuple[set[_Turn], _Turn]:
        """Returns the turns that a new request must wait for, and its own."""
        earlier, own = self._turns(handles), asyncio.get_running_loop().create_future()
        self._latest.update(dict.fromkeys(handles, own))
        self._arrived_at = clock()
        return earlier, own

    def end(self, handles: list[_HandleId], turn: _Turn) -> None:
        turn.set_result(None)
        for handle in handles:
            if self._latest.get(handle) is turn:
                del self._latest[handle]

    async def wait(self, handles: list[_HandleId]) -> None:
        """Holds back a request that is not in a stream, and may have overtaken what is not read yet."""
        began = clock()
        while handles and self._latest and clock() - self._arrived_at < _QUIET_SECONDS:
            if clock() - began > _MAX_SETTLING_SECONDS:
                break
            await asyncio.sleep(_QUIET_SECONDS)
        if earlier := self._turns(handles):
            await asyncio.wait(earlier)

    def _turns(self, handles: list[_HandleId]) -> set[_Turn]:
        return {self._latest[handle] for handle in handles if handle in self._latest}


class _Queued(NamedTuple):
    request: pb.EnqueueRequest
    size: int
    order: Order
    handles: list[_HandleId]
    earlier: set[_Turn]
    turn: _Turn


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
        self._bytes = 0
        self._has_room = asyncio.Event()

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

    async def _serve_next(self) -> bool:
        if (queued := await self._queue.get()) is None:
            return False
        try:
            if earlier := [turn for turn in queued.earlier if not turn.done()]:
                await asyncio.wait(earlier)
            response = await self._answer(queued.request)
        finally:
            self._end(queued)
        await self._rpc.write(response)
        return True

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
        handles = handles_in(item.operation for item in request.queue)
        order = self._order_of(request.context_id)
        earlier, turn = order.add(handles)
        self._bytes += size
        self._queue.put_nowait(_Queued(request, size, order, handles, earlier, turn))
        return True

    def _end(self, queued: _Queued | None) -> None:
        if queued is not None:
            self._bytes -= queued.size
            self._has_room.set()
            queued.order.end(queued.handles, queued.turn)
