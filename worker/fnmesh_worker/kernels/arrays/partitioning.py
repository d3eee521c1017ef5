"""Dealing rows out to several tensors, and merging them again."""

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.layout import blank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, host_kernel, loop_kernel


@host_kernel("DynamicPartition")
def dynamic_partition(data: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor]:
    expect_shape(partitions, data.shape[: partitions.ndim], "partitions")
    require_in_range(partitions, num_partitions, "partitions")
    return [data[partitions == number] for number in range(num_partitions)]


# The largest index decides the shape. Outside loops the indices are often data, too costly to compile for.
@loop_kernel("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(xp: Xp, indices: list[Static], data: list[Array]) -> Array:
    row = data[0].shape[indices[0].ndim :]
    for part, targets in zip(data, indices):
        expect_shape(part, (*targets.shape, *row), "each tensor of data")
    targets = np.concatenate([part.ravel() for part in indices])
    if targets.min(initial=0) < 0:
        raise invalid(f"indices must not be negative, but hold {targets.min()}")
    # The last row to name a target wins, and a target that none names gets the blank row at the end.
    sources = np.full(targets.max(initial=-1) + 1, len(targets))
    sources[targets] = np.arange(len(targets))
    rows = [part.reshape(where.size, *row) for part, where in zip(data, indices)]
    return xp.concatenate([*rows, blank(xp, (1, *row), data[0].dtype)])[sources]
