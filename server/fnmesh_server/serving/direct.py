"""Links to the workers, on which the calls of models that only read pass the coordinator's core by."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from fnmesh_protos import buffers
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import link as links
from fnmesh_protos.transport import rpc
from fnmesh_protos.transport.link import Link, Security
from fnmesh_protos.v1.front_end_pb2 import Routes
from fnmesh_protos.v1.link_pb2 import Message
from fnmesh_protos.values import Portable
from fnmesh_server.serving.methods import ModelCall

_REDIAL_SECONDS = 0.5
# What a worker has said of its other front ends' calls is believed for this long.
_LOAD_SECONDS = 0.2
# A call soon gives its inputs back, so shared memory pays for smaller ones than usual, such as a photograph.
_MOST_COPIED_BYTES = 1 << 18

# A call's outputs or its error, or None if the worker could not take it.
_Answer: TypeAlias = list[Tensor] | Error | None
_Allocate: TypeAlias = Callable[[int], Tensor]


@dataclass(eq=False)
class _Worker:
    """One worker, which is dialled for as long as the routes name it."""

    name: str
    address: str
    link: Link | None = None
    waiting: dict[int, "asyncio.Future[_Answer]"] = field(default_factory=dict)  # by attempt
    other_calls: int = 0
    heard_at: float = 0
    has_closed: asyncio.Event = field(default_factory=asyncio.Event)

    def load(self, now: float) -> int:
        return len(self.waiting) + (self.other_calls if now < self.heard_at + _LOAD_SECONDS else 0)

    async def stay_connected(self, security: Security, allocate: _Allocate) -> None:
        try:
            while True:
                try:
                    self.has_closed.clear()
                    self.link = await links.dial(self.address, self, security)
                    self.link.allocate, self.link.most_copied_bytes = allocate, _MOST_COPIED_BYTES
                    await self.has_closed.wait()
                except OSError:
                    pass  # its calls go through the coordinator meanwhile
                await asyncio.sleep(_REDIAL_SECONDS)
        finally:
            if self.link is not None:
                self.link.close()

    def on_message(self, link: Link, message: Message, values: list[Portable]) -> None:
        if message.HasField("done"):
            self.other_calls, self.heard_at = message.done.other_calls, time.perf_counter()
            self._answer(message.done.attempt, [value for value in values if isinstance(value, np.ndarray)])
        else:
            failed = message.failed
            self._answer(
                failed.attempt,
                None if failed.retry else rpc.from_failure(failed.failure).at(worker=self.name),
            )

    def on_values_lost(self, link: Link, message: Message, error: Error) -> None:
        self._answer(message.done.attempt, error)

    def on_close(self, link: Link) -> None:
        self.has_closed.set()
        for attempt in list(self.waiting):
            self._answer(attempt, None)

    def _answer(self, attempt: int, answer: _Answer) -> None:
        if (waiting := self.waiting.pop(attempt, None)) is not None and not waiting.done():
            waiting.set_result(answer)


class DirectLinks:
    def __init__(self, security: Security, allocate: _Allocate = buffers.allocate) -> None:
        """`security` may lack the secret, which comes with the routes. `allocate` is for the results."""
        self._allocate = allocate
        self._security = security
        self._workers: dict[str, tuple[_Worker, asyncio.Task[None]]] = {}
        self._attempts = itertools.count(1)

    def update(self, addresses: Mapping[str, str], secret: bytes, coordinator_host: str) -> None:
        """Connects to the workers that are up, and leaves any other, whose calls are then tried elsewhere."""
        wanted = {name: links.dialable(address, coordinator_host) for name, address in addresses.items()}
        for name, (worker, connecting) in list(self._workers.items()):
            if wanted.get(name) != worker.address or secret != self._security.secret:
                connecting.cancel()
                del self._workers[name]
        self._security = dataclasses.replace(self._security, secret=secret)
        for name in wanted.keys() - self._workers.keys():
            worker = _Worker(name, wanted[name])
            self._workers[name] = (
                worker,
                asyncio.create_task(worker.stay_connected(self._security, self._allocate)),
            )

    def busy_workers(self) -> list[str]:
        return [name for name, (worker, _) in self._workers.items() if worker.waiting]

    async def run(self, call: ModelCall) -> list[Tensor] | None:
        """Runs a call on its least busy replica. Returns None if none can be reached, or that one is gone."""
        attempt = next(self._attempts)
        if (
            chosen := self._choose(call.version.targets.get((call.signature, call.outputs), ()), attempt)
        ) is None:
            return None
        target, worker, link = chosen
        message = Message()
        message.run.attempt, message.run.plan = attempt, target.plan
        message.run.resources.MergeFrom(target.resources)
        sending = link.send(message, [call.inputs[position] for position in target.tensors])
        waiting = worker.waiting[attempt] = asyncio.Future[_Answer]()
        try:
            answer = await waiting
        finally:
            if worker.waiting.pop(attempt, None) is not None:
                if sending is not None:
                    sending.cancel()
                link.send(Message(abort=attempt))
        if isinstance(answer, Error):
            raise answer
        return answer

    def _choose(
        self, targets: Sequence[Routes.Target], turn: int
    ) -> tuple[Routes.Target, _Worker, Link] | None:
        """Replicas that are equally busy take turns."""
        open_ones = []
        for target in targets:
            worker = self._workers[target.worker][0] if target.worker in self._workers else None
            if worker is not None and worker.link is not None and not worker.link.closed:
                open_ones.append((target, worker, worker.link))
        if len(open_ones) < 2:
            return open_ones[0] if open_ones else None
        now, first = time.perf_counter(), turn % len(open_ones)
        return min((*open_ones[first:], *open_ones[:first]), key=lambda way: way[1].load(now))
