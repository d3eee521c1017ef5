"""Memory that XLA can read without a copy."""

import numpy as np

from fnmesh_protos.tensors import Tensor

ALIGNMENT = 64


def allocate(size: int) -> Tensor:
    """Uninitialised bytes, aligned."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % ALIGNMENT
    return raw[start : start + size]


def aligned_copy(array: Tensor) -> Tensor:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
