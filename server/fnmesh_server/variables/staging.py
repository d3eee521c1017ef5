"""Fills a private namespace from a checkpoint, and empties one."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Self

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.tensors import Tensor
from fnmesh_server import sources
from fnmesh_server.arguments import Argument, Handle
from fnmesh_server.calls import Call
from fnmesh_server.catalog import new_scope
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.planner import Source
from fnmesh_server.tasks import on_thread, uninterrupted
from fnmesh_server.variables.blocks import SetUpCall, fill_rows
from fnmesh_server.variables.calls import DeletePart
from fnmesh_storage.bundle.slices import TensorSlice

log = logging.getLogger(__name__)

# What may be on its way to the workers while the next block is read.
_MAX_BYTES_IN_FLIGHT = 32 << 20
_MAX_CALLS_IN_FLIGHT = 64


async def _ignore(size: int) -> None:
    """Nobody watches the progress."""


def _lazy_blocks(tensor: TensorSlice) -> Iterator[Tensor]:
    """Even opening the tensor may read a file, so it waits for the thread that takes the first block."""
    yield from tensor.blocks()


class Staging:
    """A new private namespace. Unless it is `kept`, whatever it holds is deleted when the block ends."""

    def __init__(self, coordinator: Coordinator, advance: Callable[[int], Awaitable[None]] = _ignore) -> None:
        self.scope = new_scope()
        self.kept = False
        self._coordinator = coordinator
        self._advance = advance
        self._flying: deque[tuple[Call, int]] = deque()

    async def __aenter__(self) -> Self:
        self._coordinator.catalog.staging.add(self.scope)
        return self

    async def __aexit__(self, *failure: object) -> None:
        while self._flying:
            self._coordinator.abandon(self._flying.pop()[0])
        try:
            if not self.kept:
                await uninterrupted(empty_scope(self._coordinator, self.scope))
        finally:
            self._coordinator.catalog.staging.discard(self.scope)

    async def store(self, name: str, tensor: TensorSlice, device: str) -> None:
        """Starts to give a variable its value. A large one is never whole outside its worker."""
        if tensor.dtype == dtypes.STRING:
            value = await on_thread(tensor.read)
            await self.start(sources.assign(tensor.dtype), [Handle(name), value], device, tensor.size)
            return
        blocks, start = _lazy_blocks(tensor), 0
        while True:
            block: Tensor = await on_thread(next, blocks)
            if block.shape == tensor.shape:
                await self.start(sources.assign(tensor.dtype), [Handle(name), block], device, block.nbytes)
                return
            place = np.array(tensor.shape, np.int64), np.array(start, np.int64)
            await self.start(fill_rows(tensor.dtype), [Handle(name), *place, block], device, block.nbytes)
            if (start := start + len(block)) == tensor.shape[0]:
                return

    async def start(self, source: Source, given: Sequence[Argument], device: str, size: int) -> None:
        call = SetUpCall(namespace=self.scope, function=source, arguments=list(given), device=device)
        self._coordinator.submit(call)
        self._flying.append((call, size))
        while self._flying and (
            self._flying[0][0].answer.done()
            or len(self._flying) > _MAX_CALLS_IN_FLIGHT
            or sum(size for _, size in self._flying) > _MAX_BYTES_IN_FLIGHT
        ):
            await self._land()

    async def finish(self) -> None:
        """Waits for all that was started."""
        while self._flying:
            await self._land()

    def check_whole(self) -> None:
        for variable in self._coordinator.catalog.view(self.scope).variables.values():
            if variable.info is not None and variable.info.lost:
                raise unavailable(f"a worker died with the new value of {variable.name!r}; try again")

    async def _land(self) -> None:
        call, size = self._flying[0]
        answer = await asyncio.shield(call.answer)
        self._flying.popleft()
        if isinstance(answer, Error):
            self.check_whole()
            raise answer
        await self._advance(size)


async def empty_scope(coordinator: Coordinator, scope: str) -> None:
    deletions = [
        DeletePart(namespace=scope, arguments=[Handle(name)])
        for name in coordinator.catalog.view(scope).variables
    ]
    for call in deletions:
        coordinator.submit(call)
    for call in deletions:
        if isinstance(answer := await call.answer, Error) and answer.code is not StatusCode.NOT_FOUND:
            log.warning("a variable that is no longer needed stays until the next start: %s", answer)
