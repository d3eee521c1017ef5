"""Ops that write updates at coordinates, into a blank tensor, a copy of a tensor, or a variable."""

import math

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels import scipy_internals
from fnmesh_worker.kernels.arrays.gathering import flat_positions
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.layout import as_shape, blank, expect_min_rank, expect_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, State, Static, Xp, kernel, loop_kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.scatters import refuse_many_rows, scatter_rows
from fnmesh_worker.onnx.values import INT64, Value
from fnmesh_worker.values import rows

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "subtract": np.subtract, "min": np.minimum, "max": np.maximum}


def without_nan(xp: Xp, updates: Array, method: str) -> Array:
    """Returns updates for a method. As in TensorFlow, a NaN changes no minimum or maximum."""
    if method not in ("min", "max") or not dtypes.is_float(updates.dtype):
        return updates
    return xp.where(
        xp.isnan(updates), np.array(np.inf if method == "min" else -np.inf, updates.dtype), updates
    )


def scattered(xp: Xp, x: Array, depth: int, positions: Array, updates: Array, method: str) -> Array:
    """Returns a copy of `x` with updates at flat positions of its first `depth` axes.

    `method` is "set", for which the last of repeated positions wins, or "add", "subtract", "min" or "max".
    """
    if not updates.size:
        return x
    slots = x.reshape(-1, *x.shape[depth:])
    if xp is np:
        slots = slots.copy()
        if method == "set":
            slots[positions] = updates
        elif method == "add" and x.dtype in (np.float32, np.float64) and slots.ndim > 1:
            # SciPy checks no index, and would write out of bounds.
            require_in_range(positions, len(slots))
            scipy_internals.add_rows(slots, updates, positions)
        else:
            _UFUNCS[method].at(slots, positions, updates)
    elif method == "set":
        slots = rows.assign(xp, slots, positions, updates)
    else:
        method = "max" if method == "add" and x.dtype == bool else method  # XLA does not add bools.
        slots = getattr(slots.at[positions], method)(updates, mode="drop")
    return slots.reshape(x.shape)


def _flattened(
    xp: Xp, shape: tuple[int, ...], indices: Array, updates: Array, policy: str
) -> tuple[int, Array, Array]:
    """Checks a scatter, and gives its depth, a vector of flat positions and an update for each."""
    expect_min_rank(indices, 2, "indices")
    depth = indices.shape[-1]
    if not 1 <= depth <= len(shape):
        raise invalid(
            f"indices into shape {list(shape)} must have 1 to {len(shape)} coordinates, not {depth}"
        )
    expect_shape(updates, (*indices.shape[:-1], *shape[depth:]), "updates")
    if indices.size and 0 in shape:
        raise invalid(f"a tensor of shape {list(shape)} has no elements to update")
    positions = flat_positions(xp, indices, shape[:depth], policy).ravel()
    updates = updates.reshape(len(positions), *shape[depth:])
    if xp is np and policy == "IGNORE":
        inside = positions < math.prod(shape[:depth])
        return depth, positions[inside], updates[inside]
    return depth, positions, updates


@kernel("ScatterNd")
def scatter_nd(xp: Xp, indices: Array, updates: Array, shape: Static, *, bad_indices_policy: str) -> Array:
    zeros = blank(xp, as_shape(shape), updates.dtype)
    return scattered(xp, zeros, *_flattened(xp, zeros.shape, indices, updates, bad_indices_policy), "add")


@onnx_form("ScatterNd")
def scatter_nd_form(indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str) -> Value:
    zeros = ox.full(ox.integers(shape), 0, updates.dtype)
    return _scattered_form(zeros, indices, updates, bad_indices_policy, "add")


@onnx_form("TensorScatterUpdate")
def scatter_update_form(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str) -> Value:
    return _scattered_form(x, indices, updates, bad_indices_policy, "none")


@onnx_form("TensorScatterAdd")
def scatter_add_form(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str) -> Value:
    return _scattered_form(x, indices, updates, bad_indices_policy, "add")


def _scattered_form(x: Value, indices: Value, updates: Value, policy: str, reduction: str) -> Value:
    depth = ox.fixed(indices.shape[-1])
    values.require(indices.ndim >= 2 and 1 <= depth <= x.ndim and policy in ("", "DEFAULT", "ERROR"))
    outer, row, count = x.shape[:depth], x.shape[depth:], math.prod(indices.shape[:-1])
    values.require_equal(updates.shape, indices.shape[:-1] + row)
    values.require(x.size >= 1)
    if reduction == "add":
        refuse_many_rows(updates, math.prod(outer), row)
    coordinates = ox.reshape(ox.cast(indices, INT64), [count, depth])
    values.require((coordinates >= 0) & (coordinates < ox.from_elements(list(outer))))
    positions = ox.sliced(coordinates, 1, 0, 1)
    for axis in range(1, depth):
        positions = positions * values.as_vector(outer[axis]) + ox.sliced(coordinates, 1, axis, axis + 1)
    slots, new = ox.reshape(x, [math.prod(outer), *row]), ox.reshape(updates, [count, *row])
    return ox.reshape(scatter_rows(slots, positions, new, reduction), x.shape)


def _declare_scatters(suffix: str, method: str, *aliases: str) -> None:
    @kernel(f"TensorScatter{suffix}", *aliases)
    def into_tensor(xp: Xp, x: Array, indices: Array, updates: Array, *, bad_indices_policy: str) -> Array:
        updates = without_nan(xp, updates, method)
        return scattered(xp, x, *_flattened(xp, x.shape, indices, updates, bad_indices_policy), method)

    @loop_kernel(f"ResourceScatterNd{suffix}", writes=["ref"], ignores=["use_locking"])
    def into_variable(
        xp: Xp, state: State, indices: Array, updates: Array, *, bad_indices_policy: str
    ) -> State:
        updates = without_nan(xp, updates, method)
        shape, held = rows.shape_of(state), rows.dtype_of(state)
        if held != updates.dtype:
            raise invalid(f"the variable holds {dtypes.name(held)}; cast the updates to that")
        coordinates = indices[:, None] if indices.ndim == 1 else indices
        depth, positions, updates = _flattened(xp, shape, coordinates, updates, bad_indices_policy)
        if xp is not np or not updates.size:
            return scattered(xp, state, depth, positions, updates, method)
        # Only the rows that change are read and written, however large the variable.
        per_row = math.prod(shape[1:depth])
        ids, inverse = np.unique(positions // per_row, return_inverse=True)
        local = inverse * per_row + positions % per_row
        changed = scattered(np, rows.gather(np, state, ids), depth, local, updates, method)
        return rows.assign(np, state, ids, changed)


_declare_scatters("Update", "set")
_declare_scatters("Add", "add", "ScatterNdNonAliasingAdd")
_declare_scatters("Sub", "subtract")
_declare_scatters("Min", "min")
_declare_scatters("Max", "max")


def _declare_row_update(op: str, method: str) -> None:
    @kernel(op)
    def update_rows(xp: Xp, x: Array, ids: Array, updates: Array) -> Array:
        expect_min_rank(x, 1, "x")
        expect_rank(ids, 1, "i")
        expect_shape(updates, (len(ids), *x.shape[1:]), "v")
        return scattered(xp, x, 1, ids % len(x), updates, method) if x.size else x


_declare_row_update("InplaceUpdate", "set")
_declare_row_update("InplaceAdd", "add")
_declare_row_update("InplaceSub", "subtract")
