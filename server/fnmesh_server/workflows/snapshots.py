"""Reads variables as they are at one moment, a block of rows at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import Block
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.planning import sources
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.resources import Reference, Resource, ResourceKey
from fnmesh_server.transactions import invocations
from fnmesh_server.transactions.operations import (
    ReadReserved,
    Request,
)
from fnmesh_storage.bundle.reader import BLOCK_BYTES

NOT_TENSORS = (dtypes.to_enum(dtypes.RESOURCE), dtypes.to_enum(dtypes.VARIANT))


async def snapshot(
    coordinator: Coordinator,
    catalog: Catalog,
    variables: Sequence[Reference],
    send: Callable[[Block], Awaitable[None]],
) -> None:
    async with coordinator.reserve({variable.key: False for variable in variables}) as delays_others:
        for variable in variables:
            if invocations.find(variable, catalog).info.dtype in NOT_TENSORS:
                raise invalid(
                    f"{variable.key.name!r} is a table or a list, not a tensor; read it through a function"
                )
        for variable in variables:
            start = 0
            async for rows in blocks(coordinator, catalog, variable.key):
                block = Block(variable=variable.key.name, start=start, rows=tensors.to_proto(rows))
                await _unless_stalled(send(block), delays_others)
                start += len(rows) if rows.ndim else 0


async def blocks(coordinator: Coordinator, catalog: Catalog, key: ResourceKey) -> AsyncIterator[Tensor]:
    """Yields the rows of a variable whose lock a reservation holds."""
    for shard in catalog.shards(invocations.find(Reference(key), catalog)):
        for read in _reads(shard):
            (rows,) = (await coordinator.run(Request(read))).results
            assert isinstance(rows, np.ndarray)
            yield rows


def _reads(shard: Resource) -> Iterator[ReadReserved]:
    info, reference, scope = shard.info, Reference(shard.key), shard.key.scope
    dtype = dtypes.from_enum(info.dtype)
    if info.size <= BLOCK_BYTES or not info.shape:
        yield ReadReserved(sources.read(dtype), [reference], scope)
        return
    step = max(BLOCK_BYTES * info.shape[0] // info.size, 1)
    for start in range(0, info.shape[0], step):
        bounds = np.array(start, np.int64), np.array(min(start + step, info.shape[0]), np.int64)
        yield ReadReserved(sources.read_rows(dtype), [reference, *bounds], scope)


async def _unless_stalled(sending: Awaitable[None], delays_others: Callable[[], bool]) -> None:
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
