"""One try at a call, as a worker sees it, and the tensors that it exchanges with other devices."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import numpy as np
from grpc import StatusCode

from fnmesh_graph.devices import worker_of
from fnmesh_protos.errors import Error
from fnmesh_protos.v1.link_pb2 import Message
from fnmesh_worker import devices
from fnmesh_worker.counters import TOTALS
from fnmesh_worker.devices import Device
from fnmesh_worker.execution.routine import Control
from fnmesh_worker.memory import numpy_allocator
from fnmesh_worker.memory.budget import Budget, Claim
from fnmesh_worker.plans.peers import Peers
from fnmesh_worker.store import Prepared
from fnmesh_worker.threads import on_thread
from fnmesh_worker.values import opaque

T = TypeVar("T")


class PeerLostError(Error):
    """A link between workers failed, through no fault of the call."""


def peer_lost(worker: str) -> PeerLostError:
    return PeerLostError(
        StatusCode.UNAVAILABLE, "another worker lost its connection to the worker", worker=worker
    )


class Attempt:
    """One try at a call.

    It begins with the coordinator's order or with a peer's first tensor, whichever comes first.
    """

    def __init__(self, number: int, worker: str, peers: Peers, budget: Budget) -> None:
        self.number = number
        self.control = Control(budget.limit)
        self.is_alone = False  # whether the worker is unlikely to get another call meanwhile
        self._budget = budget
        self.prepared: Prepared | None = None
        self.sent_to: set[str] = set()
        # For an asynchronous step: the states when it began, and whether its call holds its locks by now.
        self.pinned: dict[int, Any] = {}
        self._has_turn = False
        self._awaiting_turn: list[asyncio.Future[None]] = []
        self.worker = worker
        self._peers = peers
        self._pending: set[asyncio.Future[Any]] = set()
        # By channel and sequence: values that nobody has asked for yet, and those asked for in vain so far.
        self._arrived: dict[tuple[int, int], Any] = {}
        self._awaited: dict[tuple[int, int], asyncio.Future[Any]] = {}
        self._sent: dict[int, int] = {}
        self._received: dict[int, int] = {}

    def drive(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine at once, and again after each wait, until it ends or the attempt is stopped.

        A task would cost more than most small calls do, and would start only at the loop's next turn.
        """
        if self.control.stopped:
            work.close()
            return
        try:
            awaited = work.send(None)
        except StopIteration:
            return
        if awaited is None:
            asyncio.get_running_loop().call_soon(self.drive, work)
        else:
            self._pending.add(awaited)
            awaited.add_done_callback(lambda _: self._resume(work, awaited))

    def _resume(self, work: Coroutine[Any, Any, None], awaited: "asyncio.Future[Any]") -> None:
        self._pending.remove(awaited)
        if not awaited.cancelled():
            awaited.exception()  # or asyncio would log it, if the attempt has been stopped meanwhile
        self.drive(work)

    def compute_inline(self, work: Callable[..., T], *args: Any) -> T:
        """Does work within the worker's memory budget, on this thread."""
        with Claim(self._budget, self.control.check):
            return work(*args)

    def compute(self, work: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
        """Does work within the worker's memory budget, on another thread."""

        def run() -> T:
            if self._budget.is_bounded:
                numpy_allocator.install()  # it costs a microsecond for each array
            return self.compute_inline(work, *args)

        return on_thread(run)

    def own(self, task: "asyncio.Task[T]") -> "asyncio.Task[T]":
        """Has a task, such as one that sends a large message, cancelled if the attempt is stopped."""
        self._pending.add(task)
        task.add_done_callback(self._pending.remove)
        return task

    def stop(self) -> None:
        self.control.stop()
        for future in self._pending:
            future.cancel()

    def take_turn(self) -> None:
        self._has_turn = True
        for waiting in self._awaiting_turn:
            waiting.set_result(None)

    async def await_turn(self) -> None:
        if not self._has_turn:
            self._awaiting_turn.append(waiting := asyncio.get_running_loop().create_future())
            await waiting

    async def send(self, channels: Sequence[int], source: str, target: str, values: Sequence[Any]) -> None:
        """Waits for nothing but a first connection, and copies from a GPU."""
        began = time.perf_counter()
        sequences = [self._sent.get(channel, 0) for channel in channels]
        self._sent.update(zip(channels, [sequence + 1 for sequence in sequences]))
        worker, streaming = worker_of(target), None
        if worker == self.worker:
            for channel, sequence, value in zip(channels, sequences, values):
                if _may_hold_gpu_arrays(value, source):
                    value = await on_thread(_moved, value, devices.find(source), devices.find(target))
                self.deliver(channel, sequence, value)
        else:
            streaming = await self._send_away(source, worker, channels, sequences, values)
        if profile := self.control.profile:
            span = ("transfer", f"send to {target}", began, source, sum(map(opaque.size_of, values)))
            when_sent(streaming, lambda: profile.add(*span))

    async def _send_away(
        self,
        source: str,
        worker: str,
        channels: Sequence[int],
        sequences: Sequence[int],
        values: Sequence[Any],
    ) -> "asyncio.Task[None] | None":
        portable = []
        for value in values:
            if devices.on_gpu(value) or _may_hold_gpu_arrays(value, source):
                portable.append(await on_thread(opaque.to_portable, value))
            else:
                portable.append(opaque.to_portable(value))
        try:
            link = await self._peers.link_to(worker)
        except OSError:
            raise peer_lost(worker) from None
        self.sent_to.add(worker)
        TOTALS.sent_bytes += sum(map(opaque.size_of, portable))
        message = Message()
        message.transfer.attempt = self.number
        message.transfer.channels.extend(channels)
        message.transfer.sequences.extend(sequences)
        streaming = link.send(message, portable)
        return streaming and self.own(streaming)

    def deliver(self, channel: int, sequence: int, value: Any) -> None:
        if waiting := self._awaited.pop((channel, sequence), None):
            waiting.set_result(value)
        else:
            self._arrived[channel, sequence] = value

    async def receive(self, channel: int, source: str, target: str) -> Any:
        began = time.perf_counter()
        sequence = self._received.get(channel, 0)
        self._received[channel] = sequence + 1
        value = self._arrived.pop((channel, sequence), None)
        if value is None:
            waiting = self._awaited[channel, sequence] = asyncio.get_running_loop().create_future()
            value = await waiting
        if profile := self.control.profile:
            profile.add("wait", f"receive from {source}", began, target, opaque.size_of(value))
        return value


def _may_hold_gpu_arrays(value: Any, source: str) -> bool:
    """Returns whether a value is a list or an optional from a GPU. A stage itself fetches only arrays."""
    is_container = isinstance(value, opaque.Opaque) and not isinstance(value, opaque.Editable)
    return is_container and devices.find(source).is_gpu


def _moved(container: Any, source: Device, target: Device) -> Any:
    move = target.put if target.is_gpu else np.asarray
    with source.as_default():
        return opaque.map_arrays(container, lambda array: move(array) if devices.on_gpu(array) else array)


def when_sent(streaming: "asyncio.Task[None] | None", action: Callable[[], object]) -> None:
    """Acts once a message has left, given what `Link.send` returned for it."""
    if streaming is None:
        action()
    else:
        streaming.add_done_callback(lambda _: action())
