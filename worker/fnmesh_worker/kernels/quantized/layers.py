"""The layers of a network whose activations are quantized too.

Sums of products are taken in float64, which holds them exactly and has fast matrix products.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.arrays.joining import concat
from fnmesh_worker.kernels.arrays.reshaping import reshape
from fnmesh_worker.kernels.linalg.products import matmul
from fnmesh_worker.kernels.nn.windows import DataFormat, Window
from fnmesh_worker.kernels.quantized.ranges import Range
from fnmesh_worker.kernels.registry import host_kernel

# The integers, and the two ends of their range.
Quantized: TypeAlias = tuple[Any, Any, Any]

_INT32, _IMAGES = np.dtype(np.int32), DataFormat(2)
# How many times wider than its inputs' range TensorFlow makes that of a sum.
_ROOM_FOR_BIAS, _ROOM_FOR_SUM = 1 << 17, 1 << 14


def _wide_range(low: Tensor, high: Tensor) -> Range:
    own = Range.of(low, high)
    if not own.high > own.low:
        raise invalid(f"an input's max is {own.high}, and must be larger than its min, which is {own.low}")
    return own


def _centred(x: Tensor, own: Range) -> Tensor:
    """Returns the integers less the one that stands for zero."""
    return np.asarray(x.astype(np.float64) - own.level_of(0, x.dtype))


def _product(levels: Tensor, a: Tensor, of_a: Range, b: Tensor, of_b: Range) -> Quantized:
    step, limits = of_a.step(a.dtype) * of_b.step(b.dtype), np.iinfo(_INT32)
    return np.asarray(levels).astype(np.int64), step * np.float32(limits.min), step * np.float32(limits.max)


@host_kernel("QuantizedMatMul", ignores=["Tactivation"])
def quantized_matmul(
    a: Tensor, b: Tensor, low_a: Tensor, high_a: Tensor, low_b: Tensor, high_b: Tensor,
    *, transpose_a: bool, transpose_b: bool,
) -> Quantized:  # fmt: skip
    of_a, of_b = _wide_range(low_a, high_a), _wide_range(low_b, high_b)
    levels = matmul(
        np, _centred(a, of_a), _centred(b, of_b), transpose_a=transpose_a, transpose_b=transpose_b
    )
    return _product(levels, a, of_a, b, of_b)


@host_kernel("QuantizedMul")
def multiply(x: Tensor, y: Tensor, low_x: Tensor, high_x: Tensor, low_y: Tensor, high_y: Tensor) -> Quantized:
    of_x, of_y = _wide_range(low_x, high_x), _wide_range(low_y, high_y)
    return _product(_centred(x, of_x) * _centred(y, of_y), x, of_x, y, of_y)


def _taps(window: Window, x: Tensor, fill: int = 0) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Yields each position in the window, and what it sees at every stop."""
    padded = window.padded(x, fill, np)
    for tap in itertools.product(*map(range, window.sizes)):
        stops = zip(tap, window.outputs, window.strides)
        yield tap, padded[:, *(slice(at, at + count * stride, stride) for at, count, stride in stops)]


@host_kernel("QuantizedConv2D")
def convolve(
    x: Tensor, filters: Tensor, low: Tensor, high: Tensor, low_filter: Tensor, high_filter: Tensor,
    *, strides: tuple[int, ...], padding: str,
) -> Quantized:  # fmt: skip
    if x.ndim != 4 or filters.ndim != 4 or x.shape[3] != filters.shape[2]:
        raise invalid(
            f"an input of shape {list(x.shape)} does not suit a filter of shape {list(filters.shape)}"
        )
    if not x.size or not filters.size:
        raise invalid("the input and the filter of a quantized convolution must not be empty")
    of_x, of_filters = Range.of(low, high), Range.of(low_filter, high_filter)
    window = Window.over(x.shape[1:3], filters.shape[:2], _IMAGES.spatial(strides, "strides"), padding)
    weights, total = _centred(filters, of_filters), np.zeros(window.output_shape(len(x), filters.shape[3]))
    for tap, seen in _taps(window, _centred(x, of_x)):
        total += np.tensordot(seen, weights[tap], 1)
    return _product(total, x, of_x, filters, of_filters)


@host_kernel("QuantizedBiasAdd")
def add_bias(
    x: Tensor, bias: Tensor, low: Tensor, high: Tensor, low_bias: Tensor, high_bias: Tensor
) -> Quantized:
    if x.ndim < 2 or bias.shape != x.shape[-1:] or not bias.size:
        raise invalid(f"a bias of shape {list(bias.shape)} does not suit an input of shape {list(x.shape)}")
    of_x, of_bias = Range.of(low, high), Range.of(low_bias, high_bias)
    wide = Range.around_zero(*of_x, *of_bias, headroom=_ROOM_FOR_BIAS)
    terms = [wide.quantize(own.dequantize(y), _INT32) for y, own in ((x, of_x), (bias, of_bias))]
    return terms[0] + terms[1] + wide.clamped_level_of(0, _INT32), *wide


@host_kernel("QuantizedAdd")
def add(x: Tensor, y: Tensor, low_x: Tensor, high_x: Tensor, low_y: Tensor, high_y: Tensor) -> Quantized:
    of_x, of_y = _wide_range(low_x, high_x), _wide_range(low_y, high_y)
    wide = Range.around_zero(min(of_x.low, of_y.low), max(of_x.high, of_y.high), headroom=_ROOM_FOR_SUM)

    def converted(levels: Tensor, own: Range, is_single: bool) -> Any:
        if is_single:
            return np.full(levels.shape, wide.level_of(own.value_of(levels.item(), levels.dtype), _INT32))
        zero, one = (wide.level_of(own.value_of(level, levels.dtype), _INT32) for level in range(2))
        return zero + levels.astype(np.int64) * (one - zero)

    return converted(x, of_x, x.size == 1) + converted(y, of_y, y.size == 1 and x.size != 1), *wide


@host_kernel("QuantizedRelu")
def relu(x: Tensor, low: Tensor, high: Tensor) -> Quantized:
    own = Range.of(low, high)
    return np.maximum(x, own.clamped_level_of(0, x.dtype)), *own


@host_kernel("QuantizedRelu6")
def relu6(x: Tensor, low: Tensor, high: Tensor) -> Quantized:
    own = Range.of(low, high)
    return np.clip(x, own.clamped_level_of(0, x.dtype), own.clamped_level_of(6, x.dtype)), *own


def _pooling_window(x: Tensor, ksize: tuple[int, ...], strides: tuple[int, ...], padding: str) -> Window:
    inputs = _IMAGES.ordered(x.shape, "the input")[1:3]
    return Window.over(inputs, _IMAGES.spatial(ksize, "ksize"), _IMAGES.spatial(strides, "strides"), padding)


@host_kernel("QuantizedMaxPool")
def max_pool(
    x: Tensor, low: Tensor, high: Tensor, *, ksize: tuple[int, ...], strides: tuple[int, ...], padding: str
) -> Quantized:
    taps = _taps(_pooling_window(x, ksize, strides, padding), x, np.iinfo(x.dtype).min)
    return functools.reduce(np.maximum, (seen for _, seen in taps)), *Range.of(low, high)


@host_kernel("QuantizedAvgPool")
def average_pool(
    x: Tensor, low: Tensor, high: Tensor, *, ksize: tuple[int, ...], strides: tuple[int, ...], padding: str
) -> Quantized:
    window = _pooling_window(x, ksize, strides, padding)
    total, count = (
        sum(seen for _, seen in _taps(window, y))
        for y in (x.astype(np.float64), np.ones((1, *x.shape[1:3], 1)))
    )
    return np.trunc(total / count), *Range.of(low, high)


@host_kernel("QuantizedReshape")
def quantized_reshape(x: Tensor, shape: Tensor, low: Tensor, high: Tensor) -> Quantized:
    return reshape(np, x, shape), *Range.of(low, high)


@host_kernel("QuantizedConcat")
def quantized_concat(axis: Tensor, parts: list[Tensor], lows: list[Tensor], highs: list[Tensor]) -> Quantized:
    ranges, dtype = [*map(Range.of, lows, highs)], parts[0].dtype
    if dtype.kind not in "iu":
        raise invalid(f"QuantizedConcat takes quantized tensors, not {dtype}")
    joined = Range(min(np.float32(0), *(own.low for own in ranges)), max(own.high for own in ranges))
    if dtype.kind == "i":
        joined = Range.around_zero(*joined)
    parts = [
        x if own == joined else joined.quantize(own.dequantize(x), dtype) for x, own in zip(parts, ranges)
    ]
    return concat(np, parts, axis), *joined
