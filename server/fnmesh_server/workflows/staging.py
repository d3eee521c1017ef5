"""Fills a private scope from a checkpoint, and empties one."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Self

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.tensors import Tensor
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.planning import sources
from fnmesh_server.planning.sources import GraphSource
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.resources import Reference, ResourceKey, Scope, new_private_scope
from fnmesh_server.tasks import on_thread, uninterrupted
from fnmesh_server.transactions.arguments import Argument
from fnmesh_server.transactions.calls import Answer
from fnmesh_server.transactions.operations import (
    DeleteVariable,
    FillScope,
    Request,
)
from fnmesh_storage.bundle.slices import TensorSlice

log = logging.getLogger(__name__)

# What may be on its way to the workers while the next block is read.
_MAX_BYTES_IN_FLIGHT = 32 << 20
_MAX_CALLS_IN_FLIGHT = 64
# Most variables are small, and a call for each would take longer than all the bytes do.
_SMALL_BYTES, _VALUES_PER_CALL = 1 << 15, 16


class StagingLock(NamedTuple):
    """The lock that is held while a scope is filled. A drain leaves the scope alone until it is free."""

    scope: Scope


class _Assignment(NamedTuple):
    key: ResourceKey
    value: Tensor
    size: int


class Staging:
    """A new private scope. Unless it is `kept`, whatever it holds is deleted when the block ends."""

    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        on_stored: Callable[[int], Awaitable[None]] | None = None,
        namespace: str = "",
    ) -> None:
        """`on_stored` is told the size of each block that has reached its worker.

        The scope may hold no more than the quota of `namespace`.
        """
        self.scope = new_private_scope()
        self.kept = False
        self._coordinator = coordinator
        self._catalog = catalog
        self._on_stored = on_stored
        self._namespace = namespace
        self._in_flight: deque[tuple[asyncio.Future[Answer], int]] = deque()
        self._waiting: dict[tuple[DType, str], list[_Assignment]] = {}  # by dtype and device
        self._lock: AbstractAsyncContextManager[object] = coordinator.reserve({StagingLock(self.scope): True})

    async def __aenter__(self) -> Self:
        await self._lock.__aenter__()
        return self

    async def __aexit__(self, *failure: object) -> None:
        for call, _ in reversed(self._in_flight):
            call.cancel()
        try:
            if not self.kept:
                await uninterrupted(empty_scope(self._coordinator, self._catalog, self.scope))
        finally:
            await self._lock.__aexit__(None, None, None)

    async def store(self, key: ResourceKey, tensor: TensorSlice, device: str) -> None:
        """Starts to give a variable its value. A large one is never whole outside its worker."""
        variable, dtype = Reference(key), tensor.dtype
        if dtype == dtypes.STRING:
            return await self.assign(key, await on_thread(tensor.read), device, tensor.size)
        blocks, start = _lazy_blocks(tensor), 0
        while True:
            block: Tensor = await on_thread(next, blocks)
            if block.shape == tensor.shape:
                return await self.assign(key, block, device, block.nbytes)
            place = np.array(tensor.shape, np.int64), np.array(start, np.int64)
            await self.start(sources.fill_rows(dtype), [variable, *place, block], device, block.nbytes)
            if (start := start + len(block)) == tensor.shape[0]:
                return None

    async def assign(self, key: ResourceKey, value: Tensor, device: str, size: int) -> None:
        """Starts to give a variable a value of so many bytes. A small one may wait for others."""
        if size > _SMALL_BYTES:
            await self._assign_all([_Assignment(key, value, size)], device)
            return
        waiting = self._waiting.setdefault((value.dtype, device), [])
        waiting.append(_Assignment(key, value, size))
        if len(waiting) == _VALUES_PER_CALL:
            await self._assign_all(self._waiting.pop((value.dtype, device)), device)

    async def _assign_all(self, assignments: Sequence[_Assignment], device: str) -> None:
        source = sources.assign(assignments[0].value.dtype, len(assignments))
        given: list[Argument] = [x for own in assignments for x in (Reference(own.key), own.value)]
        await self.start(source, given, device, sum(own.size for own in assignments))

    async def start(self, source: GraphSource, given: Sequence[Argument], device: str, size: int) -> None:
        fill = FillScope(source, given, self.scope, device, self._namespace)
        self._in_flight.append((self._coordinator.start(Request(fill)), size))
        while self._in_flight and (
            self._in_flight[0][0].done()
            or len(self._in_flight) > _MAX_CALLS_IN_FLIGHT
            or sum(size for _, size in self._in_flight) > _MAX_BYTES_IN_FLIGHT
        ):
            await self._await_oldest()

    async def finish(self) -> None:
        """Waits for all that was started."""
        while self._waiting:
            (_, device), assignments = self._waiting.popitem()
            await self._assign_all(assignments, device)
        while self._in_flight:
            await self._await_oldest()

    def check_nothing_lost(self) -> None:
        for resource in self._catalog.resources_in(self.scope):
            if resource.info.lost:
                raise unavailable(f"a worker died with the new value of {resource.key.name!r}; try again")

    async def _await_oldest(self) -> None:
        call, size = self._in_flight.popleft()
        if isinstance(answer := await call, Error):
            self.check_nothing_lost()
            raise answer
        if self._on_stored is not None:
            await self._on_stored(size)


async def empty_scope(coordinator: Coordinator, catalog: Catalog, scope: Scope) -> None:
    """Deletes all that a private scope holds, once the calls that are using it have ended."""
    async with coordinator.reserve({scope: True}):
        keys = [resource.key for resource in catalog.resources_in(scope)]
    for deletion in [coordinator.start(Request(DeleteVariable(Reference(key)))) for key in keys]:
        # A shard may have gone with its variable.
        if isinstance(answer := await deletion, Error) and answer.code is not StatusCode.NOT_FOUND:
            log.warning("a variable that is no longer needed stays until the next start: %s", answer)


def _lazy_blocks(tensor: TensorSlice) -> Iterator[Tensor]:
    """Yields a tensor's blocks.

    Even opening the tensor may read a file, so it waits for the thread that takes the first block.
    """
    yield from tensor.blocks()
