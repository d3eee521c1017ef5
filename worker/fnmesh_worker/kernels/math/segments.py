"""Reductions of the rows that share a segment id."""

import math
from typing import Any

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels import scipy_internals
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.numerics import is_integer, limits, scalar, truncated_quotient, widened
from fnmesh_worker.kernels.registry import Array, Static, Xp, host_kernel, kernel, onnx_form
from fnmesh_worker.kernels.sparse.ragged import ROW_IDS
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.scatters import refuse_many_rows, scatter_rows
from fnmesh_worker.onnx.values import INT64, Dim, Value

# For each reduction, NumPy's ufunc and the method of JAX's `array.at[ids]`.
_COMBINERS: dict[str, tuple[np.ufunc, str]] = {
    "Sum": (np.add, "add"),
    "Prod": (np.multiply, "multiply"),
    "Max": (np.maximum, "max"),
    "Min": (np.minimum, "min"),
}
_MOSTLY_EMPTY = 4


def _identity(reduction: str, dtype: DType) -> Any:
    if reduction in ("Max", "Min"):
        return limits(dtype).min if reduction == "Max" else limits(dtype).max
    return int(reduction == "Prod")


def reduce_segments(xp: Xp, reduction: str, rows: Array, ids: Array, count: int) -> Array:
    """Reduces rows into `count` segments, by a vector of ids below `count`. A negative id drops its row."""
    ufunc, method = _COMBINERS[reduction]
    identity = _identity(reduction, rows.dtype)
    rows = widened(rows)
    if xp is not np and count > _MOSTLY_EMPTY * (len(ids) + 1) and rows.ndim > 1:
        # Each segment is reduced in the place of its first row. XLA fuses the gather into what follows, such
        # as an optimizer's update of an embedding, and so never writes the whole result.
        firsts = reduce_segments(xp, "Min", xp.arange(len(ids), dtype=np.int32), ids, count).clip(
            max=len(ids)
        )
        places = xp.where(ids < 0, -1, firsts.take(ids, mode="clip"))
        return reduce_segments(xp, reduction, rows, places, len(ids) + 1).take(firsts, axis=0, mode="clip")
    if xp is np:
        return _reduce_on_host(ufunc, identity, rows, ids, count)
    result = xp.full((count, *rows.shape[1:]), identity, rows.dtype)
    return getattr(result.at[ids], method)(rows, mode="drop", wrap_negative_indices=False)


def _reduce_on_host(ufunc: np.ufunc, identity: Any, rows: Array, ids: Array, count: int) -> Array:
    if ids.min(initial=0) < 0:
        rows, ids = rows[ids >= 0], ids[ids >= 0]
    shape, width = (count, *rows.shape[1:]), math.prod(rows.shape[1:])
    if ufunc is np.add and rows.dtype.kind == "f" and width > 1:
        # SciPy checks no index, and would write out of bounds.
        require_in_range(ids, count, "segment_ids")
        return scipy_internals.sum_rows(rows, ids, count)
    result = np.full(shape, identity, rows.dtype)
    # `ufunc.at` is many times faster on flat arrays than on rows.
    elements = ids if width == 1 else ids.astype(np.intp)[:, np.newaxis] * width + np.arange(width)
    ufunc.at(result.reshape(-1), elements.ravel(), rows.ravel())
    return result


def _count(value: Static, name: str = "num_segments") -> int:
    count: int = scalar(value, name)
    if count < 0:
        raise invalid(f"{name} is {count}, and must not be negative")
    return count


def normalized(xp: Xp, reduction: str, totals: Array, ids: Array) -> Array:
    """Turns the sums of segments into the results of "Mean" or "SqrtN". No id may be out of range."""
    if reduction == "Sum":
        return totals
    count = len(totals)
    sizes = np.bincount(ids, minlength=count) if xp is np else xp.bincount(ids, length=count)
    sizes = xp.maximum(sizes, 1).astype(totals.dtype).reshape(count, *[1] * (totals.ndim - 1))
    if is_integer(totals):
        return truncated_quotient(xp, totals, sizes)
    return totals / (sizes if reduction == "Mean" else xp.sqrt(sizes))


def _require_sorted(ids: Array, rows: Array) -> None:
    if ids.ndim != 1 or ids.shape != rows.shape[:1]:
        raise invalid(
            f"segment_ids of shape {list(ids.shape)} must be a vector with an id for each row of "
            f"shape {list(rows.shape)}"
        )
    require(ids[:1] >= 0, "segment ids must be >= 0")
    require(ids[1:] >= ids[:-1], "segment ids are not increasing; sort them, or use an UnsortedSegment op")


def _sorted_count(ids: Array) -> int:
    return int(ids.max(initial=-1)) + 1


def _unsorted(reduction: str) -> None:
    @kernel(f"UnsortedSegment{reduction}", f"Segment{reduction}V2")
    def unsorted(xp: Xp, data: Array, ids: Array, num_segments: Static) -> Array:
        count = _count(num_segments)
        if data.shape[: ids.ndim] != ids.shape:
            raise invalid(f"data.shape = {data.shape} does not start with segment_ids.shape = {ids.shape}")
        rows = data.reshape(ids.size, *data.shape[ids.ndim :])
        if rows.size:
            require(
                ids.astype(np.int64) < count,
                lambda: f"segment id {ids.max()} is out of range [0, {count}); raise num_segments",
            )
        return reduce_segments(xp, reduction, rows, ids.ravel(), count)


@onnx_form("UnsortedSegmentSum")
def unsorted_sum_form(data: Value, ids: Value, num_segments: Value) -> Value:
    count, row = ox.integer(num_segments), data.shape[ids.ndim :]
    values.require_equal(data.shape[: ids.ndim], ids.shape)
    flat = ox.reshape(ox.cast(ids, INT64), [ids.size])
    values.require(flat < values.as_vector(count))
    values.require(count >= 0)
    if data.source[0] == "Fill":
        # A mean counts its terms in this way. All the columns are equal, so one is enough.
        column = ox.broadcast_to(data.source[1][1], [ids.size, *[1] * len(row)])
        return ox.broadcast_to(_sum_rows(column, flat, count, ids), [count, *row])
    if ids.source[0] != ROW_IDS:
        refuse_many_rows(data, count, row)
    return _sum_rows(ox.reshape(data, [ids.size, *row]), flat, count, ids)


def _sum_rows(rows: Value, flat: Value, count: Dim, ids: Value) -> Value:
    row = rows.shape[1:]
    if ids.source[0] == ROW_IDS:
        return scatter_rows(ox.full([count, *row], 0, rows.dtype), flat, rows, "add")
    # A negative id drops its row, so it is sent to one more segment.
    places = ox.where(flat < 0, values.as_vector(count), flat)
    # Most segments of an embedding's gradient are empty, and a scatter is slow in so large a tensor. So each
    # sum is made in the place of its first row, and the empty segments share a last row of zeros.
    firsts = scatter_rows(
        ox.broadcast_to(values.as_vector(ids.size), [count + 1]), places, ox.arange(ids.size), "min"
    )
    sums = scatter_rows(ox.full([ids.size + 1, *row], 0, rows.dtype), ox.take(firsts, places), rows, "add")
    return ox.take(sums, ox.sliced(firsts, 0, 0, count))


def _sorted(reduction: str) -> None:
    @host_kernel(f"Segment{reduction}")
    def in_order(data: Array, ids: Array) -> Array:
        _require_sorted(ids, data)
        count = _sorted_count(ids)
        if reduction == "Mean":
            return normalized(np, reduction, reduce_segments(np, "Sum", data, ids, count), ids)
        if reduction in ("Sum", "Prod"):
            return reduce_segments(np, reduction, data, ids, count)
        # Unlike the unsorted ops, these keep a segment of infinities infinite, and make an empty one zero.
        infinity = -np.inf if reduction == "Max" else np.inf
        identity = _identity(reduction, data.dtype) if is_integer(data) else infinity
        result = _reduce_on_host(_COMBINERS[reduction][0], identity, widened(data), ids, count)
        result[np.bincount(ids, minlength=count) == 0] = 0
        return result


def _gathered(data: Array, indices: Array, name: str) -> Array:
    if indices.ndim != 1 or data.ndim == 0:
        raise invalid(
            f"{name} must be a vector that picks rows, but has shape {list(indices.shape)} and picks "
            f"from shape {list(data.shape)}"
        )
    require_in_range(indices, len(data), name)
    return data.take(indices, axis=0)


def _sparse(reduction: str) -> None:
    def reduce(xp: Xp, data: Array, indices: Array, ids: Array, count: int) -> Array:
        rows = _gathered(data, indices, "indices")
        _require_sorted(ids, rows)
        require_in_range(ids, count, "segment_ids")
        return normalized(xp, reduction, reduce_segments(xp, "Sum", rows, ids, count), ids)

    # `sparse_gradient` only tells TensorFlow which of the gradient ops to use.
    @host_kernel(f"SparseSegment{reduction}", ignores=["sparse_gradient"])
    def up_to_last_id(data: Array, indices: Array, ids: Array) -> Array:
        return reduce(np, data, indices, ids, _sorted_count(ids))

    @kernel(f"SparseSegment{reduction}WithNumSegments", ignores=["sparse_gradient"])
    def with_count(xp: Xp, data: Array, indices: Array, ids: Array, num_segments: Static) -> Array:
        return reduce(xp, data, indices, ids, _count(num_segments))


def _sparse_gradients(reduction: str) -> None:
    def row_gradients(xp: Xp, grad: Array, indices: Array, ids: Array, count: int) -> Array:
        if grad.ndim == 0 or ids.ndim != 1 or indices.shape != ids.shape:
            raise invalid(
                "grad must have rows, and indices and segment_ids must be vectors of one length, but "
                f"their shapes are {list(grad.shape)}, {list(indices.shape)} and {list(ids.shape)}"
            )
        require_in_range(indices, count)
        require_in_range(ids, len(grad), "segment_ids")
        return normalized(xp, reduction, widened(grad), ids)[ids]

    @kernel(f"SparseSegment{reduction}Grad")
    def dense(xp: Xp, grad: Array, indices: Array, ids: Array, output_dim0: Static) -> Array:
        count = _count(output_dim0, "output_dim0")
        return reduce_segments(xp, "Sum", row_gradients(xp, grad, indices, ids, count), indices, count)

    @host_kernel(f"SparseSegment{reduction}GradV2")
    def used_rows_only(grad: Array, indices: Array, ids: Array, dense_dim0: Array) -> tuple[Array, Array]:
        rows = row_gradients(np, grad, indices, ids, _count(dense_dim0, "dense_output_dim0"))
        used, positions = np.unique(indices, return_inverse=True)
        return reduce_segments(np, "Sum", rows, positions, len(used)), used


for _reduction in _COMBINERS:
    _unsorted(_reduction)
for _reduction in (*_COMBINERS, "Mean"):
    _sorted(_reduction)
for _reduction in ("Sum", "Mean", "SqrtN"):
    _sparse(_reduction)
    _sparse_gradients(_reduction)
