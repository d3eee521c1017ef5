"""One try at a call, as a worker sees it, and the tensors that it exchanges with other devices."""

import asyncio
from collections import Counter
from typing import Any

from grpc import StatusCode

from fnmesh_graph import devices
from fnmesh_protos.errors import Error
from fnmesh_protos.v1.link_pb2 import Message, Transfer
from fnmesh_worker import opaque
from fnmesh_worker.execution.routine import Control
from fnmesh_worker.peers import Peers
from fnmesh_worker.store import Prepared


class PeerLostError(Error):
    """A link between workers failed, through no fault of the call."""


def peer_lost(worker: str) -> PeerLostError:
    return PeerLostError(
        StatusCode.UNAVAILABLE, "another worker lost its connection to the worker", worker=worker
    )


class Attempt:
    """It begins with the coordinator's order or with a peer's first tensor, whichever comes first."""

    def __init__(self, number: int, worker: str, peers: Peers, memory_limit: int) -> None:
        self.number = number
        self.control = Control(memory_limit)
        self.prepared: Prepared | None = None
        self.tasks: list[asyncio.Task[Any]] = []
        self.sent_to: set[str] = set()
        self._worker = worker
        self._peers = peers
        self._inbox: dict[tuple[int, int], asyncio.Future[Any]] = {}
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    def stop(self) -> None:
        self.control.stopped = True
        for task in self.tasks:
            task.cancel()

    async def send(self, channel: int, device: str, value: Any) -> None:
        """Waits for nothing but a first connection."""
        sequence = self._sent[channel]
        self._sent[channel] += 1
        worker = devices.worker_of(device)
        if worker == self._worker:
            self.deliver(channel, sequence, value)
            return
        try:
            link = await self._peers.link_to(worker)
        except OSError:
            raise peer_lost(worker) from None
        self.sent_to.add(worker)
        transfer = Transfer(attempt=self.number, channel=channel, sequence=sequence)
        if streaming := link.send(Message(transfer=transfer), [opaque.to_portable(value)]):
            self.tasks = [*(task for task in self.tasks if not task.done()), streaming]

    def deliver(self, channel: int, sequence: int, value: Any) -> None:
        slot = self._slot(channel, sequence)
        if not slot.done():
            slot.set_result(value)

    async def receive(self, channel: int) -> Any:
        sequence = self._received[channel]
        self._received[channel] += 1
        value = await self._slot(channel, sequence)
        del self._inbox[channel, sequence]
        return value

    def _slot(self, channel: int, sequence: int) -> "asyncio.Future[Any]":
        if (channel, sequence) not in self._inbox:
            self._inbox[channel, sequence] = asyncio.get_running_loop().create_future()
        return self._inbox[channel, sequence]
