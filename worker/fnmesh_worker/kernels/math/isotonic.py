"""The closest sequence that never increases."""

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.registry import host_kernel


@host_kernel("IsotonicRegression")
def isotonic_regression(x: Tensor) -> tuple[Tensor, Tensor]:
    """Pools adjacent violators along the last axis. The second result numbers the pools."""
    if x.ndim == 0:
        raise invalid("the input must have at least one dimension, but is a scalar")
    fitted, segments = np.zeros(x.shape), np.zeros(x.shape, np.int32)
    for row in np.ndindex(x.shape[:-1]):
        totals: list[float] = []
        counts: list[int] = []
        for total in x[row].astype(np.float64).tolist():
            count = 1
            while totals and totals[-1] / counts[-1] < total / count:
                total, count = total + totals.pop(), count + counts.pop()
            totals.append(total)
            counts.append(count)
        segments[row] = np.repeat(np.arange(len(counts)), counts)
        fitted[row] = np.divide(totals, counts)[segments[row]]
    return fitted, segments
