"""Runs concurrent calls of one signature as batches, by TensorFlow Serving's rules."""

import asyncio
import bisect
import itertools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from fnmesh_protos import machine
from fnmesh_protos.errors import invalid, unavailable
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.serving_config_pb2 import BatchingParameters
from fnmesh_server.tasks import on_thread_if_large

# Padding may add this many elements to a batch. Past that, the next call waits for another.
_MAX_PADDING = 1 << 24

Run: TypeAlias = Callable[[Sequence[Tensor]], Awaitable[Sequence[Tensor]]]


class BatchingPolicy(NamedTuple):
    max_call_rows: int
    max_batch_rows: int
    max_queued_rows: int
    timeout_seconds: float
    concurrency: int
    allowed_sizes: Sequence[int]
    pads: bool
    splits: bool

    @classmethod
    def of(cls, given: BatchingParameters) -> "BatchingPolicy":
        """Fills in the defaults, or raises the reason why the parameters make no sense."""

        def number(name: str, default: int, least: int = 1) -> int:
            value: int = getattr(given, name).value if given.HasField(name) else default
            if value < least:
                raise invalid(f"the batching parameter {name} is {value}; make it at least {least}")
            return value

        splits, sizes = given.enable_large_batch_splitting.value, list(given.allowed_batch_sizes)
        call_rows = number("max_batch_size", 1000)
        rows = number("max_execution_batch_size", sizes[-1] if sizes else call_rows) if splits else call_rows
        if sizes and (sizes != sorted(set(sizes)) or sizes[0] < 1 or sizes[-1] != rows):
            last = "max_execution_batch_size" if splits else "max_batch_size"
            raise invalid(
                f"allowed_batch_sizes is {sizes}; it must rise, and end with {last}, which is {rows}"
            )
        return cls(
            call_rows,
            rows,
            number("max_enqueued_batches", 10) * rows,
            number("batch_timeout_micros", 0, least=0) / 1e6,
            number("num_batch_threads", machine.cores()),
            sizes,
            given.pad_variable_length_inputs,
            splits,
        )


@dataclass(eq=False)
class _Call:
    inputs: Sequence[Tensor]
    deadline: float
    # Its outputs, or None if it must run alone.
    answer: "asyncio.Future[Sequence[Tensor] | None]" = field(default_factory=asyncio.Future)
    arrived_at: float = field(default_factory=time.perf_counter)
    taken: int = 0  # how many of its rows have gone into batches
    parts: dict[int, Sequence[Tensor]] = field(default_factory=dict)  # their outputs, by first row

    @property
    def rows(self) -> int:
        return len(self.inputs[0])


class _Slice(NamedTuple):
    call: _Call
    start: int
    stop: int


@dataclass
class _Queue:
    """The waiting calls whose shapes let them share a batch."""

    calls: deque[_Call] = field(default_factory=deque)
    rows: int = 0


class Batcher:
    def __init__(self, policy: BatchingPolicy, run: Run, on_batch: Callable[[int], None]) -> None:
        """`on_batch` is told the rows of each batch."""
        self.calls = 0  # in progress
        self._policy = policy
        self._run = run
        self._on_batch = on_batch
        self._queues: dict[Hashable, _Queue] = {}
        self._running: dict[asyncio.Task[None], list[_Slice]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, inputs: Sequence[Tensor], deadline: float = math.inf) -> Sequence[Tensor]:
        """Returns a call's outputs. If its batch fails it runs again alone, so a bad call harms no other."""
        self.calls += 1
        try:
            outputs = await self._batched(inputs, deadline) if _has_rows(inputs) else None
            return await self._run(inputs) if outputs is None else outputs
        finally:
            self.calls -= 1

    async def _batched(self, inputs: Sequence[Tensor], deadline: float) -> Sequence[Tensor] | None:
        call, policy = _Call(inputs, deadline), self._policy
        if call.rows > policy.max_call_rows:
            raise invalid(
                f"Task size {call.rows} is larger than maximum input batch size {policy.max_call_rows}; "
                "send fewer rows, or raise max_batch_size"
            )
        waiting = sum(queue.rows for queue in self._queues.values())
        if waiting and waiting + call.rows > policy.max_queued_rows:
            raise unavailable(
                "The batch scheduling queue to which this task was submitted is full; "
                "try again, or raise max_enqueued_batches"
            )
        kind = tuple(x.ndim if policy.pads else x.shape[1:] for x in inputs)
        queue = self._queues.setdefault(kind, _Queue())
        queue.calls.append(call)
        queue.rows += call.rows
        try:
            self._start_batches()
            return await call.answer
        finally:
            self._withdraw(call, queue)

    def _withdraw(self, call: _Call, queue: _Queue) -> None:
        """Drops what is left of a call that has ended, and stops any batch that nobody waits for."""
        if call.taken < call.rows:
            queue.calls.remove(call)
            queue.rows -= call.rows - call.taken
        for task, batch in self._running.items():
            if all(part.call.answer.done() for part in batch):
                task.cancel()

    def _start_batches(self) -> None:
        policy = self._policy
        if self._timer is not None:
            self._timer.cancel()
        while len(self._running) < policy.concurrency:
            self._queues = {kind: queue for kind, queue in self._queues.items() if queue.calls}
            if not self._queues:
                return
            queue = min(self._queues.values(), key=lambda queue: queue.calls[0].arrived_at)
            if (wait := queue.calls[0].arrived_at + policy.timeout_seconds - time.perf_counter()) > 0:
                full = (queue for queue in self._queues.values() if queue.rows >= policy.max_batch_rows)
                if (found := next(full, None)) is None:
                    self._timer = asyncio.get_running_loop().call_later(wait, self._start_batches)
                    return
                queue = found
            if batch := self._take(queue):
                task = asyncio.create_task(self._run_batch(batch))
                self._running[task] = batch
                task.add_done_callback(self._on_batch_ended)

    def _take(self, queue: _Queue) -> list[_Slice]:
        batch: list[_Slice] = []
        room, now, padding = self._policy.max_batch_rows, time.perf_counter(), _Padding()
        while queue.calls and room:
            call = queue.calls[0]
            count = call.rows - call.taken
            # One that has expired is left for its own timer to end.
            if not call.answer.done() and now < call.deadline:
                count = min(count, room) if self._policy.splits else count
                if count > room or (self._policy.pads and padding.add(call.inputs, count) > _MAX_PADDING):
                    break
                batch.append(_Slice(call, call.taken, call.taken + count))
                room -= count
            call.taken, queue.rows = call.taken + count, queue.rows - count
            if call.taken == call.rows:
                queue.calls.popleft()
        return batch

    def _on_batch_ended(self, task: "asyncio.Task[None]") -> None:
        del self._running[task]
        self._start_batches()

    async def _run_batch(self, batch: list[_Slice]) -> None:
        rows, sizes = sum(part.stop - part.start for part in batch), self._policy.allowed_sizes
        size = sizes[bisect.bisect_left(sizes, rows)] if sizes else rows
        self._on_batch(rows)
        first = batch[0].call
        if len(batch) == 1 and size == rows == first.rows:
            try:
                _answer(first, await self._run(first.inputs))
            except Exception as exception:
                if not first.answer.done():
                    first.answer.set_exception(exception)
            return
        try:
            weight = sum(x.nbytes for part in batch for x in part.call.inputs)
            _divide(await self._run(await on_thread_if_large(weight, _merge, batch, size)), batch, size)
        except Exception:  # each call finds out for itself whether it is to blame
            for part in batch:
                _answer(part.call, None)


class _Padding:
    """Counts the elements that padding would add to a batch, as its calls are added."""

    def __init__(self) -> None:
        self._rows = self._elements = 0
        self._shapes: list[tuple[int, ...]] = []

    def add(self, inputs: Sequence[Tensor], rows: int) -> int:
        own = [x.shape[1:] for x in inputs]
        self._shapes = [tuple(map(max, *pair)) for pair in zip(own, self._shapes or own)]
        self._rows += rows
        self._elements += rows * sum(map(math.prod, own))
        return self._rows * sum(map(math.prod, self._shapes)) - self._elements


def _has_rows(inputs: Sequence[Tensor]) -> bool:
    return all(x.ndim and x.size for x in inputs) and len({len(x) for x in inputs}) == 1


def _answer(call: _Call, outputs: Sequence[Tensor] | None) -> None:
    if not call.answer.done():
        call.answer.set_result(outputs)


def _merge(batch: Sequence[_Slice], size: int) -> list[Tensor]:
    """Joins the calls' rows.

    A short row is padded with its tensor's first value, and a short batch with a row.
    """
    merged = []
    for column in zip(*(part.call.inputs for part in batch)):
        shape = tuple(map(max, zip(*(x.shape[1:] for x in column))))
        whole, offset = np.empty((size, *shape), column[0].dtype), 0
        for (_, start, stop), x in zip(batch, column):
            rows = whole[offset : (offset := offset + stop - start)]
            if x.shape[1:] != shape:
                rows.fill(x.flat[0])
            rows[:, *map(slice, x.shape[1:])] = x[start:stop]
        whole[offset:] = rows[:1]
        merged.append(whole)
    return merged


def _divide(outputs: Sequence[Tensor], batch: Sequence[_Slice], size: int) -> None:
    """Gives each call its rows of the outputs, and answers those that have all of theirs."""
    if not outputs or any(y.shape[:1] != (size,) for y in outputs):
        raise ValueError("an output does not have a row for each row of the batch")
    offsets = itertools.accumulate((part.stop - part.start for part in batch), initial=0)
    for (call, start, _), (begin, end) in zip(batch, itertools.pairwise(offsets)):
        call.parts[start] = [y[begin:end] for y in outputs]
        if sum(len(part[0]) for part in call.parts.values()) == call.rows:
            columns = zip(*(call.parts[start] for start in sorted(call.parts)))
            _answer(call, [np.concatenate(column) if len(column) > 1 else column[0] for column in columns])
