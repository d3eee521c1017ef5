"""Sorting values into bins, and counting them."""

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.math.segments import reduce_segments
from fnmesh_worker.kernels.numerics import exact_quotient, require_same_shape, scalar
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values as symbolic
from fnmesh_worker.onnx.values import Value


def _count_rows(xp: Xp, values: Array, size: Static, weights: Array, binary: bool) -> Array:
    """Returns a row of bins for each row of a matrix. Values of `size` or more are left out."""
    width = scalar(size, "size")
    if width < 0:
        raise invalid(f"size is {width}, and must not be negative")
    require(values >= 0, "Input arr must be non-negative! Shift or mask the negative values")
    rows = len(values)
    bins = xp.where(values < width, values + width * xp.arange(rows)[:, np.newaxis], -1).ravel()
    if binary and xp is np:
        # The last element takes the values that are left out.
        flags = np.zeros(rows * width + 1, weights.dtype)
        flags[bins] = 1
        return flags[:-1].reshape(rows, width)
    if binary:
        return (reduce_segments(xp, "Sum", xp.ones_like(bins), bins, rows * width) > 0).reshape(rows, width)
    amounts = weights.ravel() if weights.size else xp.ones_like(bins)
    return reduce_segments(xp, "Sum", amounts, bins, rows * width).reshape(rows, width)


@kernel("Bincount")
def bincount(xp: Xp, values: Array, size: Static, weights: Array) -> Array:
    if weights.size not in (0, values.size):
        raise invalid(f"there are {weights.size} weights for {values.size} values; give one each, or none")
    return _count_rows(xp, values.reshape(1, values.size), size, weights, binary=False)[0]


@kernel("DenseBincount")
def dense_bincount(xp: Xp, values: Array, size: Static, weights: Array, *, binary_output: bool) -> Array:
    if values.ndim > 2:
        raise invalid(f"input must have rank 2 at most, but has shape {list(values.shape)}")
    if weights.size:
        require_same_shape(input=values, weights=weights)
    counts = _count_rows(xp, xp.atleast_2d(values), size, weights, binary_output)
    return counts if values.ndim == 2 else counts[0]


@onnx_form("DenseBincount")
def dense_bincount_form(values: Value, size: Value, weights: Value, *, binary_output: bool) -> Value:
    width = scalar(ox.known(size), "size")
    symbolic.require(values.ndim in (1, 2) and width >= 0)
    symbolic.require(values >= 0)
    if weights.size != 0:
        symbolic.require_equal(values.shape, weights.shape)
    if weights.size == 0 or binary_output:
        weights = ox.full(values.shape, 1, weights.dtype)
    # One more bin takes the values that are left out.
    empty, axis = ox.full([*values.shape[:-1], width + 1], 0, weights.dtype), values.ndim - 1
    inputs = [empty, symbolic.elementwise("Min", values, width), weights]
    reduction = "none" if binary_output else "add"
    counts = symbolic.emit("ScatterElements", inputs, empty.shape, axis=axis, reduction=reduction)
    return ox.sliced(counts, axis, 0, width)


@kernel("HistogramFixedWidth")
def fixed_width_histogram(xp: Xp, values: Array, value_range: Array, nbins: Static, *, dtype: DType) -> Array:
    count = scalar(nbins, "nbins")
    if count <= 0:
        raise invalid(f"nbins is {count}, and must be positive")
    if value_range.shape != (2,):
        raise invalid(f"value_range must be [low, high], but has shape {list(value_range.shape)}")
    low, high = value_range.astype(np.float64)
    is_range = (low < high) & xp.isfinite(low) & xp.isfinite(high)
    require(is_range, lambda: f"value_range is [{low}, {high}], and must be finite and increasing")
    values = values.ravel().astype(np.float64)
    require(~xp.isnan(values), "Histogram values must not contain NaN; mask them first")
    divisor = np.float64(count)
    step = exact_quotient(xp, high, divisor) - exact_quotient(xp, low, divisor)
    bins = xp.clip(exact_quotient(xp, values - low, step), 0, count - 1).astype(np.int64)
    return reduce_segments(xp, "Sum", xp.ones(bins.shape, dtype), bins, count)


@kernel("Bucketize")
def bucketize(xp: Xp, x: Array, *, boundaries: tuple[float, ...]) -> Array:
    if list(boundaries) != sorted(boundaries):
        raise invalid(f"the boundaries {list(boundaries)} must be sorted")
    dtype = x.dtype if x.dtype == np.float64 else np.float32
    return xp.searchsorted(np.array(boundaries, dtype), x.astype(dtype), side="right")
