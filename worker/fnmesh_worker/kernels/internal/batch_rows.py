"""Gives a replica of a data-parallel step its rows of a tensor that spans the batch."""

import math

from fnmesh_graph import shard_ops
from fnmesh_protos.dtypes import DType
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.internal.shards import DRAWS
from fnmesh_worker.kernels.random.distributions import keyed_stream
from fnmesh_worker.kernels.random.philox import Stream
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel


def _own(size: int, extent: Array) -> slice:
    rows, start, own, _ = extent.shape
    require(
        size % rows == 0,
        lambda: f"a tensor with {size} rows meets a batch of {rows}; give it the batch's size",
    )
    return slice(start * size // rows, (start + own) * size // rows)


@kernel(shard_ops.BATCH_ROWS)
def batch_rows(xp: Xp, x: Array, extent: Array, *, axis: int, broadcasts: bool) -> Array:
    if broadcasts and (x.ndim < -axis or x.shape[axis] == 1):
        return x
    require(
        -x.ndim <= axis < x.ndim, "a tensor that meets the batch lacks its axis; give it the batch's shape"
    )
    return x[(slice(None),) * (axis % x.ndim) + (_own(x.shape[axis], extent),)]


@kernel(shard_ops.RANDOM_BATCH_ROWS)
def random_batch_rows(
    xp: Xp, shape: Static, key: Array, counter: Array, alg: Static, extent: Array, *, dtype: DType, op: str
) -> Array:
    size, *inner = shape.tolist()
    own, stream = _own(size, extent), keyed_stream(xp, key, counter, alg)
    if not isinstance(stream, Stream):  # only Philox can skip ahead
        return getattr(stream, DRAWS[op])((size, *inner), dtype)[own]
    return getattr(stream, DRAWS[op])((own.stop - own.start, *inner), dtype, own.start * math.prod(inner))
