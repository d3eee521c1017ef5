"""Reads variables as they are at one moment, a block of rows at a time."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import numpy as np

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import Block, SnapshotRequest, VariableInfo
from fnmesh_server import sources
from fnmesh_server.arguments import Argument, Handle
from fnmesh_server.catalog import Variable, namespace_of
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.planner import Source
from fnmesh_server.variables.blocks import ReservedRead, read_rows
from fnmesh_storage.bundle.reader import BLOCK_BYTES

NOT_TENSORS = (dtypes.to_enum(dtypes.RESOURCE), dtypes.to_enum(dtypes.VARIANT))


async def snapshot(coordinator: Coordinator, request: SnapshotRequest) -> AsyncGenerator[Block, None]:
    namespace, names = namespace_of(request.namespace), [ref.name for ref in request.variables]
    async with coordinator.reserve(namespace, names, writing=False) as held:
        for ref in request.variables:
            info = coordinator.catalog.describe(namespace, ref.name)
            if info is None or ref.id not in (0, info.id):
                raise not_found(f"the variable {ref.name!r} does not exist, or was deleted")
            if info.dtype in NOT_TENSORS:
                raise invalid(f"{ref.name!r} is a table or a list, not a tensor; read it through a function")
        for name in names:
            start = 0
            async for block in blocks(coordinator, held[name]):
                yield Block(variable=name, start=start, rows=tensors.to_proto(block))
                start += len(block) if block.ndim else 0


async def blocks(coordinator: Coordinator, variable: Variable) -> AsyncIterator[Tensor]:
    """The rows of a variable whose lock a reservation holds."""
    for part in coordinator.catalog.parts(variable):
        assert part.info is not None
        for source, given in _reads(part.name, part.info):
            call = ReservedRead(namespace=variable.namespace, function=source, arguments=given)
            yield (await coordinator.run(call)).results[0]


def _reads(name: str, info: VariableInfo) -> Iterator[tuple[Source, list[Argument]]]:
    dtype, handle = dtypes.from_enum(info.dtype), Handle(name)
    if info.size <= BLOCK_BYTES or not info.shape:
        yield sources.read(dtype), [handle]
        return
    step = max(BLOCK_BYTES * info.shape[0] // info.size, 1)
    for start in range(0, info.shape[0], step):
        stop = min(start + step, info.shape[0])
        yield read_rows(dtype), [handle, np.array(start, np.int64), np.array(stop, np.int64)]
