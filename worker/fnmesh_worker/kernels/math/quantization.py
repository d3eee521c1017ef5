"""Rounding floats to the values that a few bits can hold, as quantization-aware training does."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.numerics import (
    exact_quotient,
    limits,
    require_same_shape,
    scalar,
    sum_over,
    widened,
)
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Value, elementwise


def _with_gradient_of(xp: Xp, smooth: Array, rounded: Array) -> Array:
    """Returns the rounded values, whose own derivative is zero, with the derivative of the smooth ones."""
    if xp is np:
        return rounded
    return lax.stop_gradient(rounded) + xp.where(xp.isfinite(smooth), smooth - lax.stop_gradient(smooth), 0)


class _Grid(NamedTuple):
    """A set of evenly spaced values over a range that was nudged so that zero is one of them."""

    low: Array
    high: Array
    step: Array
    steps_per_unit: Array


def _grid(xp: Xp, low: Array, high: Array, num_bits: int, narrow_range: bool) -> _Grid:
    if not 2 <= num_bits <= 16:
        raise invalid(f"num_bits is {num_bits}, and must be between 2 and 16")
    first, last = np.float32(narrow_range), np.float32(2**num_bits - 1)
    step = exact_quotient(xp, high - low, last - first)
    zero = xp.floor(xp.clip(first - exact_quotient(xp, low, step), first, last) + 0.5)
    return _Grid((first - zero) * step, (last - zero) * step, step, (last - first) / (high - low))


def _fake_quant(xp: Xp, x: Array, low: Array, high: Array, num_bits: int, narrow_range: bool) -> Array:
    grid = _grid(xp, low, high, num_bits, narrow_range)
    zero = xp.floor(0.5 - grid.low * grid.steps_per_unit)
    steps = xp.floor((xp.clip(x, grid.low, grid.high) - grid.low) * grid.steps_per_unit - zero + 0.5)
    rounded = xp.where((low == 0) & (high == 0), 0, steps * grid.step)
    return _with_gradient_of(xp, xp.where(x < grid.low, low, xp.where(x > grid.high, high, x)), rounded)


def _fake_quant_form(x: Value, low: Value, high: Value, num_bits: int, narrow_range: bool) -> Value:
    """Takes the steps of `_grid` and `_fake_quant`. The kernel takes a range that is empty or not finite."""
    values.require(2 <= num_bits <= 16)
    values.require((high > low) & (high - low < np.inf))
    first, last = np.float32(narrow_range), np.float32(2**num_bits - 1)

    def clip(y: Value, least: Any, most: Any) -> Value:
        return elementwise("Min", elementwise("Max", y, least), most)

    step, steps_per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = elementwise("Floor", clip(first - low / step, first, last) + 0.5)
    low, high = (first - zero) * step, (last - zero) * step
    zero = elementwise("Floor", 0.5 - low * steps_per_unit)
    return elementwise("Floor", (clip(x, low, high) - low) * steps_per_unit - zero + 0.5) * step


def _fake_quant_gradients(
    xp: Xp, dy: Array, x: Array, low: Array, high: Array, num_bits: int, narrow_range: bool
) -> tuple[Array, Array, Array]:
    require_same_shape(gradients=dy, inputs=x)
    grid = _grid(xp, low, high, num_bits, narrow_range)
    inside = ((x >= grid.low) & (x <= grid.high)) | ((low == 0) & (high == 0))
    axes = tuple(range(x.ndim - low.ndim))
    below, above = _masked(xp, dy, x < grid.low), _masked(xp, dy, x > grid.high)
    return _masked(xp, dy, inside), sum_over(below, axes), sum_over(above, axes)


def _masked(xp: Xp, x: Array, mask: Array) -> Array:
    """Returns `x * mask`. XLA would make a selection of that, and lose a NaN."""
    return xp.where(mask, x, x * 0)


def _fixed_range(low: float, high: float) -> tuple[Array, Array]:
    if not low < high:
        raise invalid(f"min is {low}, and must be smaller than max, which is {high}")
    return np.float32(low), np.float32(high)


def _require_range_shape(low: Array, high: Array, shape: tuple[int, ...]) -> None:
    if not low.shape == high.shape == shape:
        raise invalid(
            f"min and max must have shape {list(shape)}, but have {list(low.shape)} and {list(high.shape)}"
        )


def _channels(x: Array, axis: int) -> tuple[int]:
    if not -x.ndim <= axis < x.ndim:
        raise invalid(f"an input of shape {list(x.shape)} has no axis {axis} for the channels")
    return (x.shape[axis],)


@kernel("FakeQuantWithMinMaxArgs")
def fake_quant_fixed(xp: Xp, x: Array, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Array:
    return _fake_quant(xp, x, *_fixed_range(min, max), num_bits, narrow_range)


@onnx_form("FakeQuantWithMinMaxArgs")
def fake_quant_fixed_form(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    low, high = map(values.constant, _fixed_range(min, max))
    return _fake_quant_form(x, low, high, num_bits, narrow_range)


@kernel("FakeQuantWithMinMaxArgsGradient")
def fake_quant_fixed_gradient(
    xp: Xp, dy: Array, x: Array, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Array:
    return _fake_quant_gradients(xp, dy, x, *_fixed_range(min, max), num_bits, narrow_range)[0]


def _learned_range(op: str, per_channel: bool) -> None:
    @kernel(op)
    def forward(xp: Xp, x: Array, low: Array, high: Array, *, num_bits: int, narrow_range: bool) -> Array:
        _require_range_shape(low, high, _channels(x, -1) if per_channel else ())
        return _fake_quant(xp, x, low, high, num_bits, narrow_range)

    @onnx_form(op)
    def form(x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool) -> Value:
        for bound in (low, high):
            values.require_equal(bound.shape, [x.shape[-1]] if per_channel else [])
        return _fake_quant_form(x, low, high, num_bits, narrow_range)

    @kernel(f"{op}Gradient")
    def backward(
        xp: Xp, dy: Array, x: Array, low: Array, high: Array, *, num_bits: int, narrow_range: bool
    ) -> tuple[Array, Array, Array]:
        _require_range_shape(low, high, _channels(x, -1) if per_channel else ())
        return _fake_quant_gradients(xp, dy, x, low, high, num_bits, narrow_range)


_learned_range("FakeQuantWithMinMaxVars", per_channel=False)
_learned_range("FakeQuantWithMinMaxVarsPerChannel", per_channel=True)


def _range_along(x: Array, low: Array, high: Array, axis: int) -> tuple[Array, Array]:
    """Returns the bounds, shaped to broadcast over x. An axis of -1 means one range for all of it."""
    _require_range_shape(low, high, () if axis == -1 else _channels(x, axis))
    shape = [-1 if other == axis else 1 for other in range(x.ndim)]
    return low.reshape(shape), high.reshape(shape)


def _integer_range(num_bits: int, signed: bool, narrow_range: bool) -> tuple[int, int]:
    if not 0 < num_bits < 63 - signed:
        raise invalid(f"num_bits is {num_bits}, and must be between 1 and {62 - signed}")
    return (
        (narrow_range - (1 << num_bits - 1), (1 << num_bits - 1) - 1) if signed else (0, (1 << num_bits) - 1)
    )


@kernel("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    xp: Xp,
    x: Array,
    low: Array,
    high: Array,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool,
    axis: int,
) -> Array:
    if not -1 <= axis < x.ndim:
        raise invalid(f"axis is {axis}, and must be -1 or an axis of shape {list(x.shape)}")
    x = widened(x)
    first, last = map(x.dtype.type, _integer_range(num_bits, signed_input, narrow_range))
    if range_given:
        low, high = _range_along(x, widened(low), widened(high), axis)
        require(low <= high, "Invalid range: input_min must not be above input_max")
    else:
        others = tuple(other for other in range(x.ndim) if other != axis)
        low, high = x.min(others, keepdims=True, initial=0), x.max(others, keepdims=True, initial=0)
    # Zero stays put, so the end of the range that needs the coarser steps sets them for both.
    low_scale = xp.where(first * low > 0, first / low, limits(x.dtype).max)
    high_scale = xp.where(last * high > 0, last / high, limits(x.dtype).max)
    by_low = low_scale < high_scale
    step = exact_quotient(xp, xp.where(by_low, low, high), xp.where(by_low, first, last))
    if range_given:
        x = xp.clip(x, xp.where(by_low, low, first * step), xp.where(by_low, last * step, high))
    scaled = x * xp.minimum(low_scale, high_scale)
    steps = xp.floor(scaled + 0.5) if round_mode == "HALF_UP" else xp.rint(scaled)
    return _with_gradient_of(xp, x, steps * step)


@kernel("QuantizeAndDequantizeV3")
def quantize_and_dequantize_to_given_bits(
    xp: Xp,
    x: Array,
    low: Array,
    high: Array,
    num_bits: Static,
    *,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
) -> Array:
    return quantize_and_dequantize(
        xp,
        x,
        low,
        high,
        signed_input=signed_input,
        num_bits=scalar(num_bits, "num_bits"),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@kernel("QuantizeAndDequantizeV4Grad")
def quantize_and_dequantize_gradient(
    xp: Xp, dy: Array, x: Array, low: Array, high: Array, *, axis: int
) -> tuple[Array, Array, Array]:
    require_same_shape(gradients=dy, input=x)
    lowest, highest = _range_along(x, low, high, axis)
    return _masked(xp, dy, (x >= lowest) & (x <= highest)), xp.zeros_like(low), xp.zeros_like(high)
