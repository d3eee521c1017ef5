"""Pooling, greyscale dilation and patches: the sliding windows other than convolutions."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.images.resampling import Resampling, take
from fnmesh_worker.kernels.nn.windows import DataFormat, Shape, Tap, Window, as_shape, require_shape
from fnmesh_worker.kernels.numerics import widened
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, xla_kernel

_NHWC = DataFormat(2)


def _pool_window(
    layout: DataFormat,
    shape: Shape,
    ksize: Shape,
    strides: Shape,
    padding: str,
    explicit_paddings: Shape = (),
) -> Window:
    if min(*ksize, *strides) < 1:
        raise invalid(f"ksize {ksize} and strides {strides} must be positive")
    return Window.over(
        shape[1:-1],
        layout.spatial(ksize, "ksize"),
        layout.spatial(strides, "strides"),
        layout.pads(padding, explicit_paddings),
    )


def lowest(x: Array) -> Any:
    return x.dtype.type((jnp.finfo if dtypes.is_float(x.dtype) else jnp.iinfo)(x.dtype).min)


def _pooled_shape(x: Array, window: Window) -> Shape:
    return window.output_shape(x.shape[0], x.shape[-1])


def _values_seen(x: Array, window: Window) -> Callable[[Tap], Array]:
    padded = window.padded(x, lowest(x))
    return lambda tap: window.seen(padded, tap)


def _maximum(x: Array, window: Window, candidates: Callable[[Tap], Array]) -> Array:
    """Returns the largest of the taps.

    Unlike `maximum`, a comparison skips NaN and gives the first of equals the whole derivative.
    """

    def step(best: Array, tap: Tap) -> Array:
        value = candidates(tap)
        return lax.select(value > best, value, best)

    return window.fold(step, jnp.full(_pooled_shape(x, window), lowest(x)))


def _best_tap(
    x: Array, window: Window, candidates: Callable[[Tap], Array], label: Callable[[Tap], Any]
) -> Array:
    """Returns the label of the first tap with the largest candidate, or -1 if none is above the
    lowest value.
    """

    def step(carry: tuple[Array, Array], tap: Tap) -> tuple[Array, Array]:
        value = candidates(tap)
        wins = value > carry[0]
        return lax.select(wins, value, carry[0]), jnp.where(wins, jnp.int32(label(tap)), carry[1])

    shape = _pooled_shape(x, window)
    return window.fold(step, (jnp.full(shape, lowest(x)), jnp.full(shape, -1, np.int32)))[1]


def _argmax(x: Array, window: Window, candidates: Callable[[Tap], Array]) -> Array:
    """Returns the index of each window's winner in the flattened input."""
    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim - 1)]
    shape = _pooled_shape(x, window)
    batch, *stops, channel = jnp.indices(shape, np.int32 if x.size < 2**30 else np.int64, sparse=True)
    corner = first_inside = batch * steps[0] + channel
    for stop, stride, (before, _), step in zip(stops, window.strides, window.pads, steps[1:]):
        corner += (stop * stride - before) * step
        first_inside += jnp.maximum(stop * stride - before, 0) * step

    def distance(tap: Tap) -> Any:
        return sum(index * dilation * step for index, dilation, step in zip(tap, window.dilations, steps[1:]))

    best = _best_tap(x, window, candidates, distance)
    return jnp.where(best < 0, first_inside, corner + best)


def _scattered(grad: Array, indices: Array, shape: Shape) -> Array:
    require_shape(grad, indices.shape, "the gradient")
    grad = widened(grad)
    return jnp.zeros(math.prod(shape), grad.dtype).at[indices.ravel()].add(grad.ravel()).reshape(shape)


def _gradient_window(x: Array, y: Array, layout: DataFormat, *geometry: Any) -> tuple[Array, Window]:
    """Returns the pool's input with its channels last, and the window that gave `y`."""
    x = layout.inward(x)
    window = _pool_window(layout, x.shape, *geometry)
    require_shape(layout.inward(y, "orig_output"), _pooled_shape(x, window), "orig_output")
    return x, window


def _tiled_gradient(x: Array, grad: Array, window: Window) -> Array:
    """Gives each window's gradient to its winner, for windows that tile the input. A scatter is slower."""
    require_shape(grad, _pooled_shape(x, window), "the gradient")
    numbers = np.arange(window.tap_count, dtype=np.int32).reshape(window.sizes)
    winners = jnp.maximum(_best_tap(x, window, _values_seen(x, window), jnp.asarray(numbers).__getitem__), 0)
    taps, stops = range(2, 2 * x.ndim - 2, 2), range(1, 2 * x.ndim - 2, 2)
    wins = jnp.expand_dims(winners, taps) == np.expand_dims(numbers, (0, *stops))
    lengths = [count * size for count, size in zip(window.outputs, window.sizes)]
    tiles = jnp.where(wins, jnp.expand_dims(grad, taps), 0).reshape(len(x), *lengths, x.shape[-1])
    edges = [(0, wanted - length, 0) for wanted, length in zip(x.shape, tiles.shape)]
    return lax.pad(tiles, tiles.dtype.type(0), edges)


@xla_kernel("MaxPool", "MaxPool3D")
def max_pool(
    x: Array, *, ksize: Shape, strides: Shape, padding: str, data_format: str, explicit_paddings: Shape = ()
) -> Array:
    layout = DataFormat.of(data_format)
    x = layout.inward(x)
    if len(ksize) == x.ndim == 4 and (depth := layout.ordered(ksize, "ksize")[-1]) > 1:
        if math.prod(ksize) != depth or ksize != strides or x.shape[-1] % depth:
            raise unimplemented(
                "pooling over channels needs a window that tiles the channels and nothing else"
            )
        return layout.outward(x.reshape(*x.shape[:-1], x.shape[-1] // depth, depth).max(-1))
    window = _pool_window(layout, x.shape, ksize, strides, padding, explicit_paddings)
    return layout.outward(_maximum(x, window, _values_seen(x, window)))


@xla_kernel("MaxPoolGrad", "MaxPool3DGrad")
def max_pool_grad(
    x: Array,
    y: Array,
    grad: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    data_format: str,
    explicit_paddings: Shape = (),
) -> Array:
    layout = DataFormat.of(data_format)
    x, window = _gradient_window(x, y, layout, ksize, strides, padding, explicit_paddings)
    grad = layout.inward(grad, "the gradient")
    if window.sizes == window.strides and not any(before for before, _ in window.pads):
        return layout.outward(_tiled_gradient(x, grad, window))
    return layout.outward(_scattered(grad, _argmax(x, window, _values_seen(x, window)), x.shape))


@xla_kernel("MaxPoolGradGrad", "MaxPool3DGradGrad")
def max_pool_grad_grad(
    x: Array, y: Array, grad: Array, *, ksize: Shape, strides: Shape, padding: str, data_format: str
) -> Array:
    layout = DataFormat.of(data_format)
    require_shape(grad, x.shape, "the gradient")
    x, window = _gradient_window(x, y, layout, ksize, strides, padding)
    winners = _argmax(x, window, _values_seen(x, window))
    return layout.outward(take(layout.inward(grad).ravel(), winners, 0))


def _as_attrs(ksize: Array, strides: Array) -> dict[str, Any]:
    return {"ksize": as_shape(ksize, "ksize"), "strides": as_shape(strides, "strides")}


@xla_kernel("MaxPoolV2")
def max_pool_v2(x: Array, ksize: Static, strides: Static, *, padding: str, data_format: str) -> Array:
    return max_pool(x, **_as_attrs(ksize, strides), padding=padding, data_format=data_format)


@xla_kernel("MaxPoolGradV2")
def max_pool_grad_v2(
    x: Array, y: Array, grad: Array, ksize: Static, strides: Static, *, padding: str, data_format: str
) -> Array:
    return max_pool_grad(x, y, grad, **_as_attrs(ksize, strides), padding=padding, data_format=data_format)


@xla_kernel("MaxPoolGradGradV2")
def max_pool_grad_grad_v2(
    x: Array, y: Array, grad: Array, ksize: Static, strides: Static, *, padding: str, data_format: str
) -> Array:
    return max_pool_grad_grad(
        x, y, grad, **_as_attrs(ksize, strides), padding=padding, data_format=data_format
    )


def _batch_starts(x: Array) -> Array:
    return (np.arange(x.shape[0]) * math.prod(x.shape[1:])).reshape(-1, 1, 1, 1)


@xla_kernel("MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Array, *, ksize: Shape, strides: Shape, padding: str, include_batch_in_index: bool
) -> tuple[Array, Array]:
    window = _pool_window(_NHWC, _NHWC.inward(x).shape, ksize, strides, padding)
    winners = _argmax(x, window, _values_seen(x, window))
    return take(x.ravel(), winners, 0), winners if include_batch_in_index else winners - _batch_starts(x)


def _given_winners(x: Array, argmax: Array, include_batch_in_index: bool, *geometry: Any) -> Array:
    window = _pool_window(_NHWC, _NHWC.inward(x).shape, *geometry)
    require_shape(argmax, _pooled_shape(x, window), "argmax")
    winners = argmax if include_batch_in_index else argmax + _batch_starts(x)
    require_in_range(winners, x.size, "argmax")
    return winners


@xla_kernel("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(
    x: Array,
    grad: Array,
    argmax: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    include_batch_in_index: bool,
) -> Array:
    return _scattered(
        grad, _given_winners(x, argmax, include_batch_in_index, ksize, strides, padding), x.shape
    )


@xla_kernel("MaxPoolGradGradWithArgmax")
def max_pool_grad_grad_with_argmax(
    x: Array,
    grad: Array,
    argmax: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    include_batch_in_index: bool,
) -> Array:
    require_shape(grad, x.shape, "the gradient")
    return take(grad.ravel(), _given_winners(x, argmax, include_batch_in_index, ksize, strides, padding), 0)


def _averaging(window: Window, axis: int) -> Resampling:
    """Returns the mean along one axis of the window. Padding counts for nothing, in the divisor too."""
    coordinates = window.coordinates(axis)
    inside = (coordinates >= 0) & (coordinates < window.inputs[axis])
    return Resampling(np.where(inside, coordinates, 0), inside / inside.sum(1, keepdims=True))


@xla_kernel("AvgPool", "AvgPool3D")
def avg_pool(x: Array, *, ksize: Shape, strides: Shape, padding: str, data_format: str) -> Array:
    layout = DataFormat.of(data_format)
    x = widened(layout.inward(x))
    window = _pool_window(layout, x.shape, ksize, strides, padding)
    padded = window.padded(x)
    mean = window.fold(
        lambda total, tap: total + window.seen(padded, tap), jnp.zeros(_pooled_shape(x, window), x.dtype)
    )
    for axis in range(layout.spatial_rank):
        share = _averaging(window, axis).weights.max(1).astype(x.dtype)
        mean *= share.reshape(share.shape + (1,) * (layout.spatial_rank - axis))
    return layout.outward(mean)


@xla_kernel("AvgPoolGrad", "AvgPool3DGrad")
def avg_pool_grad(
    input_shape: Static, grad: Array, *, ksize: Shape, strides: Shape, padding: str, data_format: str
) -> Array:
    layout = DataFormat.of(data_format)
    shape = layout.ordered(as_shape(input_shape, "orig_input_shape"), "the input")
    window = _pool_window(layout, shape, ksize, strides, padding)
    grad = widened(layout.inward(grad, "the gradient"))
    require_shape(grad, window.output_shape(shape[0], shape[-1]), "the gradient")
    if not grad.size:
        return layout.outward(jnp.zeros(shape, grad.dtype))
    for axis, length in enumerate(window.inputs):
        grad = _averaging(window, axis).transposed(length).apply(grad, axis + 1)
    return layout.outward(grad)


def _dilation(
    x: Array, filters: Array, strides: Shape, rates: Shape, padding: str
) -> tuple[Window, Callable[[Tap], Array]]:
    if x.ndim != 4 or filters.shape[2:] != x.shape[3:]:
        raise invalid(
            "the input must be [batch, height, width, channels] and the filter [height, width, channels], "
            f"but their shapes are {x.shape} and {filters.shape}"
        )
    strides, rates = _NHWC.spatial(strides, "strides"), _NHWC.spatial(rates, "rates")
    window = Window.over(x.shape[1:3], filters.shape[:2], strides, padding, rates)
    padded, inside = window.padded(x), window.padded(jnp.ones((1, *window.inputs, 1), bool))
    return window, lambda tap: jnp.where(
        window.seen(inside, tap), window.seen(padded, tap) + filters[tap], lowest(x)
    )


@xla_kernel("Dilation2D")
def dilation(x: Array, filters: Array, *, strides: Shape, rates: Shape, padding: str) -> Array:
    return _maximum(x, *_dilation(x, filters, strides, rates, padding))


@xla_kernel("Dilation2DBackpropInput")
def dilation_backprop_input(
    x: Array, filters: Array, grad: Array, *, strides: Shape, rates: Shape, padding: str
) -> Array:
    return _scattered(grad, _argmax(x, *_dilation(x, filters, strides, rates, padding)), x.shape)


@xla_kernel("Dilation2DBackpropFilter")
def dilation_backprop_filter(
    x: Array, filters: Array, grad: Array, *, strides: Shape, rates: Shape, padding: str
) -> Array:
    window, candidates = _dilation(x, filters, strides, rates, padding)
    _, width, channels = filters.shape
    winners = jnp.maximum(_best_tap(x, window, candidates, lambda tap: tap[0] * width + tap[1]), 0)
    return _scattered(grad, winners * channels + np.arange(channels), filters.shape)


@kernel("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(
    xp: Xp, x: Array, *, ksizes: Shape, strides: Shape, padding: str, rates: Shape = (1, 1, 1, 1, 1)
) -> Array:
    layout = DataFormat(len(ksizes) - 2)
    sizes, strides = layout.spatial(ksizes, "ksizes"), layout.spatial(strides, "strides")
    window = Window.over(
        layout.inward(x).shape[1:-1], sizes, strides, padding, layout.spatial(rates, "rates")
    )
    patches = window.padded(x, xp=xp)
    for axis in reversed(range(layout.spatial_rank)):
        patches = take(patches, window.coordinates(axis) + window.pads[axis][0], axis + 1)
    last = patches.ndim - 1
    patches = patches.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
    return patches.reshape(window.output_shape(x.shape[0], window.tap_count * x.shape[-1]))
