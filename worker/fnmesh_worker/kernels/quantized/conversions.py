"""Conversions from floats to quantized integers and back, and from 32 bits to 8."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.numerics import exact_quotient
from fnmesh_worker.kernels.quantized.ranges import Range, level_count, round_half_away
from fnmesh_worker.kernels.registry import Array, Xp, host_kernel, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import FLOAT32, Value, elementwise, require, require_equal

_FRACTION_BITS = 16


def _along(x: Array, low: Array, high: Array, axis: int) -> tuple[Array, Array]:
    """Returns the bounds, shaped to broadcast over x. An axis of -1 means one range for all of it."""
    if not -1 <= axis < x.ndim:
        raise invalid(f"axis is {axis}, and must be -1 or an axis of shape {list(x.shape)}")
    count = 1 if axis == -1 else x.shape[axis]
    if low.size != count or high.size != count or (axis != -1 and not low.ndim == high.ndim == 1):
        raise invalid(
            f"min_range and max_range must have {count} elements each, "
            f"but have shapes {list(low.shape)} and {list(high.shape)}"
        )
    shape = [count if other == axis else 1 for other in range(x.ndim)]
    return low.reshape(shape), high.reshape(shape)


def _half_range(dtype: DType) -> Any:
    return np.float32(-int(np.iinfo(dtype).min))


@host_kernel("QuantizeV2")
def quantize(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    T: DType,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
) -> tuple[Array, Array, Array]:
    low, high = _along(x, low, high, axis)
    if (high < low).any():
        raise invalid("max_range must not be below min_range")
    least_width = np.maximum(1, np.maximum(abs(low), abs(high))) * np.float32(ensure_minimum_range)
    low = np.minimum(low, 0)
    high = np.maximum(np.maximum(high, low + least_width), 0)
    if mode == "MIN_FIRST":
        levels = Range.of(low, high).quantize(x, T)
    elif mode == "MIN_COMBINED":
        scale = (level_count(T) / (high - low).astype(np.float64)).astype(np.float32)
        levels = (np.clip(x, low, high) - low) * scale
        levels = round_half_away(levels - _half_range(T)) if T.kind == "i" else levels + np.float32(0.5)
    else:
        first, last = np.float32(np.iinfo(T).min + narrow_range), np.float32(np.iinfo(T).max)
        most = np.finfo(np.float32).max
        # Zero stays put, so the end of the range that needs the coarser steps sets them for both.
        scale = np.minimum(
            np.where(first * low > 0, first / low, most), np.where(high > 0, last / high, most)
        )
        low, high = first / scale, last / scale
        levels = (np.rint if round_mode == "HALF_TO_EVEN" else round_half_away)(np.clip(x, low, high) * scale)
    shape = () if axis == -1 else (x.shape[axis],)
    return np.asarray(levels).astype(T), np.reshape(low, shape), np.reshape(high, shape)


class _Arithmetic(NamedTuple):
    """What dequantizing needs, on arrays or on symbolic tensors."""

    divide: Callable[[Any, Any], Any]
    floor: Callable[[Any], Any]
    where: Callable[[Any, Any, Any], Any]


def _dequantized(on: _Arithmetic, x: Any, low: Any, high: Any, dtype: DType, mode: str, narrow: bool) -> Any:
    lowest, highest = int(np.iinfo(dtype).min), np.float32(np.iinfo(dtype).max)
    if mode == "SCALED":
        step = on.divide(high, highest)
        if lowest:
            by_low = on.divide(low, np.float32(lowest + narrow))
            step = on.where(by_low < step, step, by_low)
        return x * step
    step = on.divide(high - low, np.float32(level_count(dtype)))
    if mode == "MIN_COMBINED":
        return (x + _half_range(dtype)) * step + low
    steps = on.floor(abs(ratio := on.divide(low, step)) + 0.5)
    nudged = on.where((high < low) | (high > low), on.where(ratio < 0, -steps, steps) * step, low)
    return (nudged - np.float32(lowest) * step) + x * step


@kernel("Dequantize")
def dequantize(
    xp: Xp, x: Array, low: Array, high: Array, *, mode: str, narrow_range: bool, axis: int
) -> Array:
    on = _Arithmetic(lambda a, b: exact_quotient(xp, a, b), xp.floor, xp.where)
    return _dequantized(on, x.astype(np.float32), *_along(x, low, high, axis), x.dtype, mode, narrow_range)


@onnx_form("Dequantize")
def dequantize_form(x: Value, low: Value, high: Value, *, mode: str, narrow_range: bool, axis: int) -> Value:
    require(-1 <= axis < x.ndim)
    for bound in (low, high):
        require_equal([bound.size] if axis == -1 else bound.shape, [1 if axis == -1 else x.shape[axis]])
    low, high = (
        ox.reshape(y, [x.shape[at] if at == axis else 1 for at in range(x.ndim)]) for y in (low, high)
    )
    on = _Arithmetic(lambda a, b: a / b, lambda y: elementwise("Floor", y), ox.where)
    result: Value = _dequantized(on, ox.cast(x, FLOAT32), low, high, x.dtype, mode, narrow_range)
    return result


def _to_eight_bits(x: Tensor, old: Range, new: Range) -> Tensor:
    """Requantizes in fixed-point arithmetic, as TensorFlow does."""
    if (width := np.float64(new.high - new.low)) == 0:
        return np.zeros(x.shape, np.uint8)
    one, middle = 1 << _FRACTION_BITS, (old.low + old.high) / 2
    scale = np.int64(255.0 * one * np.float64(old.high - old.low) / width)
    offset = np.int64(middle * np.float32(255 / width) * one) - np.int64(
        round_half_away(one * (np.float64(new.low) * 255) / width)
    )
    levels = ((x.astype(np.int64) * scale >> 32) + offset + one // 2) >> _FRACTION_BITS
    return np.asarray(np.clip(levels, 0, 255)).astype(np.uint8)


@host_kernel("Requantize")
def requantize(
    x: Tensor, low: Tensor, high: Tensor, new_low: Tensor, new_high: Tensor
) -> tuple[Tensor, Array, Array]:
    new = Range.of(new_low, new_high)
    if not new.low <= min(0, new.high):
        raise invalid(f"requested_output_min is {new.low}, and must not be above 0 or requested_output_max")
    return _to_eight_bits(x, Range.of(low, high), new), *new


@host_kernel("RequantizationRange")
def used_range(x: Tensor, low: Tensor, high: Tensor) -> Range:
    given, limits = Range.of(low, high), np.iinfo(x.dtype)
    least, most = (
        given.value_of(int(level), x.dtype)
        for level in (x.min(initial=limits.max), x.max(initial=limits.min))
    )
    return Range(min(np.float32(0), least), most)


@host_kernel("QuantizeDownAndShrinkRange")
def requantize_to_used_range(x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Array, Array]:
    new = used_range(x, low, high)
    return _to_eight_bits(x, Range.of(low, high), new), *new
