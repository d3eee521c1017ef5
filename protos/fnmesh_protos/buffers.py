"""Memory for tensors: aligned, so that XLA reads it without a copy, and reused while a process is busy."""

import ctypes
import functools

import numpy as np

from fnmesh_protos.tensors import Tensor

ALIGNMENT = 64


def allocate(size: int) -> Tensor:
    """Returns uninitialised bytes, aligned."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % ALIGNMENT
    return raw[start : start + size]


def aligned_copy(array: Tensor) -> Tensor:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Fresh pages cost more than most ops on them: five times, for an add."""
    if mallopt := getattr(_libc(), "mallopt", None):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            mallopt(option, value)


def release_freed_memory() -> None:
    if malloc_trim := getattr(_libc(), "malloc_trim", None):
        malloc_trim(0)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
