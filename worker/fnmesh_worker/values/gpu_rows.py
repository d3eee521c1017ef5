"""Moves rows between the host and a table on a GPU, without moving or copying the table.

Counts of rows are rounded up to a power of two, so that few programs are compiled.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnmesh_protos.tensors import Tensor

_FEWEST_ROWS = 16


def take(table: Any, ids: Tensor) -> Tensor:
    """Returns a new array of the rows at a vector of checked ids."""
    if not len(ids):
        return np.empty((0, *table.shape[1:]), table.dtype)
    found = _take(_pinned(table), _padded(ids.astype(np.int64)))
    return np.array(np.asarray(found)[: len(ids)])


def copy(table: Any) -> Any:
    return _pinned(table).copy().block_until_ready()


def prepare_write(table: Any, ids: Tensor, values: Tensor) -> Callable[[], Any]:
    """Compiles and uploads. What is left to do takes no more memory: it uses up the table, and gives the new.

    The ids are sorted and do not repeat.
    """
    if not len(ids):
        return lambda: table
    targets = _padded(ids.astype(np.int64))
    targets[len(ids) :] = len(table) + np.arange(len(targets) - len(ids))
    edits = jax.block_until_ready(jax.device_put((targets, _padded(values)), table.device))
    return functools.partial(_writer(table.shape, table.dtype, table.sharding, len(targets)), table, *edits)


def _pinned(table: Any) -> Any:
    """Keeps an array on its device.

    JAX would take what compiled code has just returned to the thread's default device.
    """
    return table if table.committed else jax.device_put(table, table.device)


def _padded(array: Tensor) -> Tensor:
    padded = np.zeros((max(_FEWEST_ROWS, 1 << (len(array) - 1).bit_length()), *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


@jax.jit
def _take(table: Any, ids: Any) -> Any:
    return table.take(ids, axis=0, mode="clip")


@functools.lru_cache(maxsize=256)
def _writer(shape: tuple[int, ...], dtype: Any, sharding: Any, count: int) -> Callable[..., Any]:
    def write(table: Any, ids: Any, values: Any) -> Any:
        return table.at[ids].set(values, mode="drop", indices_are_sorted=True, unique_indices=True)

    args = (shape, dtype), ((count,), np.int64), ((count, *shape[1:]), dtype)
    outlines = [jax.ShapeDtypeStruct(*arg, sharding=sharding) for arg in args]
    return jax.jit(write, donate_argnums=0).lower(*outlines).compile()
