"""Ops that pick elements by their indices."""

import math

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.layout import as_axis, as_int, blank, expect_min_rank, expect_rank
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, loop_kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import INT64, Value, emit


def _take(xp: Xp, params: Array, indices: Array, axis: int, batch_dims: int = 0) -> Array:
    shape = (*params.shape[:axis], *indices.shape[batch_dims:], *params.shape[axis + 1 :])
    if 0 in shape:
        return blank(xp, shape, params.dtype)
    require_in_range(indices, params.shape[axis])
    if not batch_dims:
        return params.take(indices, axis, mode="clip")
    batches, outer = math.prod(params.shape[:batch_dims]), math.prod(params.shape[batch_dims:axis])
    blocks = params.reshape(batches, outer, params.shape[axis], -1)
    return xp.take_along_axis(blocks, indices.reshape(batches, 1, -1, 1), 2).reshape(shape)


@kernel("Gather", ignores=["validate_indices"])
def gather_rows(xp: Xp, params: Array, indices: Array) -> Array:
    expect_min_rank(params, 1, "params")
    return _take(xp, params, indices, 0)


@kernel("GatherV2")
def gather(xp: Xp, params: Array, indices: Array, axis: Static, *, batch_dims: int) -> Array:
    along = as_axis(as_int(axis, "axis"), params.ndim)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if not 0 <= batch <= min(along, indices.ndim) or params.shape[:batch] != indices.shape[:batch]:
        raise invalid(
            f"batch_dims={batch_dims} must count axes before axis {along} that params, of shape "
            f"{list(params.shape)}, shares with indices, of shape {list(indices.shape)}"
        )
    return _take(xp, params, indices, along, batch)


@onnx_form("Gather", "ResourceGather")
def gather_rows_form(
    params: Value, indices: Value, *, batch_dims: int = 0, dtype: DType | None = None
) -> Value:
    values.require(dtype is None or dtype == params.dtype)
    return gather_form(params, indices, values.constant(batch_dims), batch_dims=batch_dims)


@onnx_form("GatherV2")
def gather_form(params: Value, indices: Value, axis: Value, *, batch_dims: int) -> Value:
    along = as_axis(as_int(ox.known(axis), "axis"), params.ndim)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    values.require(batch in (0, along) and batch <= indices.ndim)
    if not batch and (given := ox.before_wrapping(indices, params.shape[along])) is not None:
        return ox.take(params, given, along)
    values.require(ox.is_non_negative(indices) or indices >= 0)
    if not batch:
        return ox.take(params, indices, along)
    values.require_equal(params.shape[:batch], indices.shape[:batch])
    coordinates = ox.with_new_axes(ox.cast(indices, INT64), [indices.ndim])
    return emit(
        "GatherND", [params, coordinates], indices.shape + params.shape[batch + 1 :], batch_dims=batch
    )


def flat_positions(xp: Xp, indices: Array, shape: tuple[int, ...], policy: str = "") -> Array:
    """Returns row-major positions for the coordinates on the last axis of `indices`.

    Coordinates outside the shape are an error or, if the policy ignores them, get the position after the end.
    """
    if policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise invalid(f"bad_indices_policy must be DEFAULT, ERROR or IGNORE, but is {policy!r}")
    inside, positions = xp.ones(indices.shape[:-1], bool), xp.zeros(indices.shape[:-1], np.int64)
    # NumPy takes many times as long to reduce along so short an axis.
    for axis, size in enumerate(shape):
        coordinates = indices[..., axis].astype(np.int64)
        inside &= (coordinates >= 0) & (coordinates < size)
        positions = positions * size + coordinates
    if policy == "IGNORE":
        return xp.where(inside, positions, math.prod(shape))

    def message() -> str:
        at = np.argwhere(~inside)[0].tolist()
        return f"indices{at or ''} = {indices[tuple(at)].tolist()} does not index into shape {list(shape)}"

    require(inside, message)
    return positions


@loop_kernel("ResourceGatherNd")
@kernel("GatherNd")
def gather_nd(xp: Xp, params: Array, indices: Array, *, bad_indices_policy: str = "") -> Array:
    expect_min_rank(params, 1, "params")
    expect_min_rank(indices, 1, "indices")
    depth = indices.shape[-1]
    expect_min_rank(params, depth, f"for indices of {depth} coordinates, params")
    outer, inner = params.shape[:depth], params.shape[depth:]
    if 0 in indices.shape[:-1]:
        return blank(xp, (*indices.shape[:-1], *inner), params.dtype)
    if not params.size:
        raise invalid(f"params must have elements to gather, but has shape {list(params.shape)}")
    rows = params.reshape(-1, *inner)
    if bad_indices_policy == "IGNORE":
        rows = xp.concatenate([rows, blank(xp, (1, *inner), params.dtype)])
    return rows.take(flat_positions(xp, indices, outer, bad_indices_policy), 0, mode="clip")


@onnx_form("GatherNd")
def gather_nd_form(params: Value, indices: Value, *, bad_indices_policy: str) -> Value:
    depth = ox.fixed(indices.shape[-1])
    values.require(0 < depth <= params.ndim and bad_indices_policy in ("", "DEFAULT", "ERROR"))
    values.require(params.size >= 1)
    values.require(indices >= 0)
    return emit("GatherND", [params, ox.cast(indices, INT64)], indices.shape[:-1] + params.shape[depth:])


@kernel("OneHot")
def one_hot(xp: Xp, indices: Array, depth: Static, on: Array, off: Array, *, axis: int) -> Array:
    expect_rank(on, 0, "on_value")
    expect_rank(off, 0, "off_value")
    classes = as_int(depth, "depth")
    if classes < 0:
        raise invalid(f"depth must not be negative, but is {classes}")
    if not -1 <= axis <= indices.ndim:
        raise invalid(f"axis must be in [-1, {indices.ndim}], but is {axis}")
    axis %= indices.ndim + 1
    labels = xp.arange(classes, dtype=np.int32).reshape(classes, *[1] * (indices.ndim - axis))
    return xp.where(indices.reshape(*indices.shape[:axis], 1, *indices.shape[axis:]) == labels, on, off)


@onnx_form("OneHot")
def one_hot_form(indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    classes = ox.integer(depth)
    values.require(on.ndim == off.ndim == 0 and -1 <= axis <= indices.ndim)
    values.require(classes >= 0)
    axis %= indices.ndim + 1
    labels = ox.with_new_axes(ox.arange(classes), range(1, 1 + indices.ndim - axis))
    return ox.where(ox.equal(ox.with_new_axes(ox.cast(indices, INT64), [axis]), labels), on, off)
