"""Keeps the uses of a resource in the order in which the client's program made them.

A client writes to a stream for each task without waiting for answers, and calls components beside those
streams, so a later use of a variable can arrive before an earlier one. But it numbers all its operations in
sequence. A use therefore waits until all lower numbers have arrived, and then for those with the same handle.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE
from fnmesh_server import limits
from fnmesh_server.coordinator import clock

_HandleId: TypeAlias = tuple[int, int]
_Task: TypeAlias = "asyncio.Task[object] | None"
_MAX_EARLY_IDS = 1 << 16


class Use(NamedTuple):
    """The resource handles that a request takes, and the number of the operation that takes them."""

    id: int
    handles: frozenset[_HandleId]

    @classmethod
    def of(cls, operations: Iterable[pb.Operation]) -> "Use":
        id, handles = 0, set()
        for operation in operations:
            for given in operation.op_inputs:
                if (handle := given.remote_handle).dtype == DT_RESOURCE:
                    id = id or operation.id
                    handles.add((handle.op_id, handle.output_num))
        return cls(id, frozenset(handles))


@dataclass(eq=False)
class Turn:
    """A request that is queued in a stream."""

    use: Use
    copies: list[int]  # the ids of its operations that send a tensor to another task
    # The highest id of a use in its stream so far. Ids would not do, as a client's threads can write them
    # out of order, and two streams could then wait for each other.
    position: int
    stream: _Task
    ended: "asyncio.Future[None]"


def ids_in(request: pb.EnqueueRequest) -> list[int]:
    return [
        item.operation.id or item.send_tensor.op_id or item.send_packed_handle.op_id for item in request.queue
    ]


class Order:
    """What has arrived from one client, and which of its uses are still queued."""

    def __init__(self, client: str = "") -> None:
        """`client` is the name of the client's own task."""
        self._client_prefix = f"{client}/".encode()
        self._complete = 0  # every id up to this has arrived, or is no longer expected
        self._early: set[int] = set()
        self._copies: set[int] = set()
        self._arrived = asyncio.Event()
        self._turns: dict[_HandleId, dict[_Task, dict[Turn, None]]] = defaultdict(dict)
        self._blocked_at: dict[_Task, float] = {}

    def note_arrival(self, ids: Iterable[int]) -> None:
        self._early.update(id for id in ids if id > self._complete)
        if len(self._early) > _MAX_EARLY_IDS:
            self._skip_to(max(self._early))
        while self._complete + 1 in self._early:
            self._complete += 1
            self._early.remove(self._complete)
        self._arrived.set()

    def add(self, request: pb.EnqueueRequest, position: int, stream: _Task) -> Turn:
        """Queues a request. `position` is that of the one before it in its stream."""
        operations = [item.operation for item in request.queue]
        use, copies = Use.of(operations), [own.id for own in operations if self._is_copy(own)]
        turn = Turn(use, copies, max(position, use.id), stream, asyncio.get_running_loop().create_future())
        for handle in use.handles:
            self._turns[handle].setdefault(stream, {})[turn] = None
        self._copies.update(copies)
        self.note_arrival(ids_in(request))
        return turn

    def end(self, turn: Turn) -> None:
        turn.ended.set_result(None)
        self._copies.difference_update(turn.copies)
        for handle in turn.use.handles:
            streams = self._turns[handle]
            del streams[turn.stream][turn]
            if not streams[turn.stream]:
                del streams[turn.stream]
            if not streams:
                del self._turns[handle]

    async def wait(self, use: Use, position: int) -> None:
        """Returns when the uses that come before this one are done."""
        missing, deadline = 0, 0.0
        while self._complete < use.id - 1 and (first := self._first_missing()) < use.id:
            if first != missing:
                missing, deadline = first, clock() + limits.ORDER_PATIENCE_SECONDS
            self._arrived.clear()
            try:
                await asyncio.wait_for(self._arrived.wait(), deadline - clock())
            except TimeoutError:  # the client has dropped an operation, as it does after an error
                self._skip_to(use.id)
        while earlier := next(self._earlier(use, position), None):
            await asyncio.wait([earlier.ended], timeout=limits.ORDER_PATIENCE_SECONDS)

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Opens a block that waits for an op on the client, such as taking from a queue.

        If that lasts, later uses go ahead of this stream, since it may be one of them that it waits for.
        """
        self._blocked_at[task := asyncio.current_task()] = clock()
        try:
            yield
        finally:
            self._blocked_at.pop(task, None)

    def _is_copy(self, operation: pb.Operation) -> bool:
        is_send = operation.name == "_Send" and "recv_device" in operation.attrs
        return is_send and not operation.attrs["recv_device"].s.startswith(self._client_prefix)

    def _first_missing(self) -> int:
        """Returns the lowest id that is on its way.

        The client numbers a copy's _Recv just before its _Send, but holds it back until that is answered.
        """
        held_back: set[int] = set()

        def missing(ids: Iterable[int]) -> int:
            return next(id for id in ids if id not in self._early and id not in held_back)

        for send in self._copies:
            held_back.add(missing(itertools.count(send, -1)))
        return missing(itertools.count(self._complete + 1))

    def _earlier(self, use: Use, position: int) -> Iterator[Turn]:
        now = clock()
        for handle in use.handles:
            for stream, turns in self._turns.get(handle, {}).items():
                is_stalled = now - self._blocked_at.get(stream, now) >= limits.ORDER_PATIENCE_SECONDS
                if (first := next(iter(turns))).position < position and not is_stalled:
                    yield first

    def _skip_to(self, id: int) -> None:
        self._complete = max(self._complete, id)
        self._early = {early for early in self._early if early > id}
        self.note_arrival(())
