"""Reads variables as they are at one moment, a block of rows at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import Block, VariableInfo
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.planning import sources
from fnmesh_server.planning.sources import GraphSource
from fnmesh_server.state.catalog import Catalog, joined
from fnmesh_server.state.outcomes import Reply
from fnmesh_server.state.resources import Reference, Resource, ResourceKey, ResourceKind, new_private_scope
from fnmesh_server.tasks import uninterrupted
from fnmesh_server.transactions import invocations
from fnmesh_server.transactions.operations import CallFunction, ReadReserved, Request
from fnmesh_server.workflows.staging import empty_scope
from fnmesh_storage.bundle.reader import BLOCK_BYTES

NOT_TENSORS = (dtypes.to_enum(dtypes.RESOURCE), dtypes.to_enum(dtypes.VARIANT))


@dataclass
class Moment:
    """Some variables and tables as they were at one moment."""

    coordinator: Coordinator
    shards: Mapping[ResourceKey, Sequence[Resource]]  # their entries at that moment, by their keys
    pins: Mapping[ResourceKey, ResourceKey]  # what keeps each shard's value; empty if locks do
    delays_others: Callable[[], bool]

    def describe(self, key: ResourceKey) -> VariableInfo:
        return joined([shard.info for shard in self.shards[key]])

    async def read(self, shard: Resource, source: GraphSource, *bounds: Tensor) -> Reply:
        """Runs a graph that only reads on the value that a shard had."""
        key = self.pins.get(shard.key, shard.key)
        # A pin is locked for each read, since a drain may move it.
        kind = CallFunction if self.pins else ReadReserved
        return await self.coordinator.run(Request(kind(source, [Reference(key), *bounds], key.scope)))

    async def blocks(self, key: ResourceKey) -> AsyncIterator[Tensor]:
        """Yields the rows of a variable."""
        for shard in self.shards[key]:
            async for rows in self.blocks_of(shard):
                yield rows

    async def blocks_of(self, shard: Resource) -> AsyncIterator[Tensor]:
        for source, *bounds in _reads(shard.info):
            (rows,) = (await self.read(shard, source, *bounds)).results
            assert isinstance(rows, np.ndarray)
            yield rows


@contextlib.asynccontextmanager
async def one_moment(
    coordinator: Coordinator, catalog: Catalog, keys: Sequence[ResourceKey]
) -> AsyncIterator[Moment]:
    """Keeps the values that some variables have now for the block, leaving out any that no longer exist.

    The workers pin the values, and writes go on. If they lack the memory for that, writes wait for the block.
    """
    scope = new_private_scope()
    async with contextlib.AsyncExitStack() as cleanup, contextlib.AsyncExitStack() as locks:
        delays_others = await locks.enter_async_context(coordinator.reserve(dict.fromkeys(keys, False)))
        shards = {key: catalog.shards(first) for key in keys if (first := catalog.get(key))}
        own = [shard.key for held in shards.values() for shard in held]
        pins = {key: ResourceKey(scope, str(i), kind=ResourceKind.SNAPSHOT) for i, key in enumerate(own)}
        cleanup.push_async_callback(lambda: uninterrupted(empty_scope(coordinator, catalog, scope)))
        pairs = [Reference(end) for key, pin in pins.items() for end in (pin, key)]
        try:
            if pins:
                await coordinator.run(Request(ReadReserved(sources.pin(len(pins)), pairs, scope)))
        except Error as error:
            if error.code is not StatusCode.RESOURCE_EXHAUSTED:
                raise
            yield Moment(coordinator, shards, {}, delays_others)
        else:
            await locks.aclose()
            yield Moment(coordinator, shards, pins, lambda: False)


async def snapshot(
    coordinator: Coordinator,
    catalog: Catalog,
    variables: Sequence[Reference],
    send: Callable[[Block], Awaitable[None]],
) -> None:
    async with one_moment(coordinator, catalog, [variable.key for variable in variables]) as moment:
        for variable in variables:
            if invocations.find(variable, catalog).info.dtype in NOT_TENSORS:
                raise invalid(
                    f"{variable.key.name!r} is a table or a list, not a tensor; read it through a function"
                )
            if variable.key not in moment.shards:
                raise not_found(f"the variable {variable.key.name!r} did not exist when the snapshot began")
        for variable in variables:
            start = 0
            async for rows in moment.blocks(variable.key):
                block = Block(variable=variable.key.name, start=start, rows=tensors.to_proto(rows))
                await unless_stalled(send(block), moment.delays_others)
                start += len(rows) if rows.ndim else 0


def _reads(info: VariableInfo) -> Iterator[tuple[Any, ...]]:
    """Yields the graph that reads each block of a shard, followed by its bounds."""
    dtype = dtypes.from_enum(info.dtype)
    if info.size <= BLOCK_BYTES or not info.shape:
        yield (sources.read(dtype),)
        return
    step = max(BLOCK_BYTES * info.shape[0] // info.size, 1)
    for start in range(0, info.shape[0], step):
        yield (
            sources.read_rows(dtype),
            np.array(start, np.int64),
            np.array(min(start + step, info.shape[0]), np.int64),
        )


async def unless_stalled(sending: Awaitable[None], delays_others: Callable[[], bool]) -> None:
    """Waits for the client to take a block: for as long as it likes, unless other calls wait too."""
    task, stalled_seconds = asyncio.ensure_future(sending), 0
    try:
        while not (await asyncio.wait([task], timeout=1))[0]:
            stalled_seconds += 1
            if stalled_seconds >= limits.SNAPSHOT_STALL_SECONDS and delays_others():
                raise Error(
                    StatusCode.ABORTED,
                    f"the snapshot took no block for {stalled_seconds} seconds while other calls waited "
                    "for its variables; take the blocks without pausing, or use save",
                )
        task.result()
    finally:
        task.cancel()
