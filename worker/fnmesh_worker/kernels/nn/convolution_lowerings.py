"""A channels-last convolution and its two gradients, each in the form that the backend runs fastest.

Filters are [*window, input channels of a group, output channels]. No array here is empty.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnmesh_worker.devices import DEVICE
from fnmesh_worker.kernels.nn.windows import Shape, Tap, Window
from fnmesh_worker.kernels.registry import Array

# Below this, a product for each tap is too thin to keep a matrix kernel busy.
_FEWEST_CHANNELS_FOR_MATMUL = 32
# Eigen takes the batch for the channels of a filter's gradient, and needs this many to fill its vectors.
_FEWEST_IMAGES_FOR_EIGEN = 8
# These two bound the size of unrolled code.
_MOST_TAPS_FOR_MATMUL = 27
_WIDEST_ROW = 11
# Up to this many values for each stop, copying them out is faster than Eigen's way of gathering them.
_LARGEST_PATCH = 32


def on_cpu() -> bool:
    return not DEVICE.get().is_gpu


def convolve(x: Array, filters: Array, window: Window) -> Array:
    if on_cpu() and _is_depthwise(x.shape, filters.shape):
        return _depthwise(x, filters, window)
    is_thin = window.tap_count == 1 or window.tap_count * x.shape[-1] <= _LARGEST_PATCH
    if on_cpu() and is_thin and x.shape[-1] == filters.shape[-2]:
        return _product_of_patches(x, filters, window)
    return _native(x, filters, window)


def input_gradient(shape: Shape, filters: Array, grad: Array, window: Window) -> Array:
    if on_cpu() and _is_depthwise(shape, filters.shape):
        return _depthwise_input_gradient(shape, filters, grad, window)
    if on_cpu() and shape[-1] == filters.shape[-2] and _spreading_pays(filters, grad, window):
        return _spread_input_gradient(shape, filters, grad, window)
    return _native_input_gradient(shape, filters, grad, window)


def filter_gradient(x: Array, shape: Shape, grad: Array, window: Window) -> Array:
    if on_cpu() and _is_depthwise(x.shape, shape) and x.ndim == 4 and window.sizes[1] <= _WIDEST_ROW:
        return _depthwise_filter_gradient(x, grad, window).reshape(shape)
    grouped = x.shape[-1] != shape[-2]
    suits_eigen = shape[-2] < _FEWEST_CHANNELS_FOR_MATMUL or (
        x.ndim <= 4 and len(x) >= _FEWEST_IMAGES_FOR_EIGEN
    )
    if on_cpu() and (grouped or window.tap_count == 1 or not suits_eigen):
        return _filter_gradient_by_tap(x, shape, grad, window)
    return _native_filter_gradient(x, shape, grad, window)


def _is_depthwise(input_shape: Shape, filter_shape: Shape) -> bool:
    return filter_shape[-2] == 1 and input_shape[-1] > 1


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _transposed(linear: Callable[[Array], Array], shape: Shape, grad: Array) -> Array:
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, grad.dtype))(grad)[0]


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """Returns the only layout that XLA gives to Eigen, for arrays of a rank.

    It rearranges any other, except inside a loop or a branch, where it runs scalar code 20 times as slowly.
    """
    images = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(images, (rank - 1, rank - 2, *range(rank - 2)), images)


def _native(x: Array, filters: Array, window: Window) -> Array:
    groups = x.shape[-1] // filters.shape[-2]
    return lax.conv_general_dilated(
        x, filters, window.strides, window.pads, None, window.dilations, channels_last(x.ndim), groups
    )


def _native_input_gradient(shape: Shape, filters: Array, grad: Array, window: Window) -> Array:
    """Convolves the gradient, its strides filled by zeros, with the mirrored filters."""
    if not on_cpu():
        return _transposed(lambda x: _native(x, filters, window), shape, grad)
    rank, groups = len(window.sizes), shape[-1] // filters.shape[-2]
    by_group = jnp.flip(filters, range(rank)).reshape(*filters.shape[:-1], groups, -1)
    mirrored = by_group.swapaxes(-3, -1).reshape(*window.sizes, -1, shape[-1])
    pads = [
        (reach - 1 - before, length + before - span)
        for reach, span, length, (before, _) in zip(window.reaches, window.spans, window.inputs, window.pads)
    ]
    return lax.conv_general_dilated(
        grad, mirrored, (1,) * rank, pads, window.strides, window.dilations, channels_last(grad.ndim), groups
    )


def _native_filter_gradient(x: Array, shape: Shape, grad: Array, window: Window) -> Array:
    """Convolves the input, its batch and channels exchanged, with the gradient."""
    if not on_cpu():
        return _transposed(lambda filters: _native(x, filters, window), shape, grad)
    pads = [
        (before, reach - 1 + span - length - before)
        for reach, span, length, (before, _) in zip(window.reaches, window.spans, window.inputs, window.pads)
    ]
    images, filters = x.swapaxes(0, -1), jnp.moveaxis(grad, 0, -2)
    by_channel = lax.conv_general_dilated(
        images, filters, window.dilations, pads, None, window.strides, channels_last(x.ndim)
    )
    return jnp.moveaxis(by_channel, 0, -2)


def _product_of_patches(x: Array, filters: Array, window: Window) -> Array:
    padded = window.padded(x)
    patches = jnp.concatenate([window.seen(padded, tap) for tap in np.ndindex(window.sizes)], -1)
    return (_rows(patches) @ _rows(filters)).reshape(*patches.shape[:-1], -1)


def _spreading_pays(filters: Array, grad: Array, window: Window) -> bool:
    """Returns whether spreading the gradient is quicker.

    A transposed convolution multiplies the zeros between strides, and first rearranges the filters.
    """
    filters_dominate = grad.size < filters.size
    wasteful = window.tap_count == 1 or max(window.strides) > 1 or filters_dominate
    return wasteful and window.tap_count <= _MOST_TAPS_FOR_MATMUL


def _spread_input_gradient(shape: Shape, filters: Array, grad: Array, window: Window) -> Array:
    """Computes the input's gradient.

    One product gives every tap's share, and each share is then added where its tap read.
    """
    shares = (_rows(grad) @ _rows(filters).T).reshape(*grad.shape[:-1], *window.sizes, shape[-1])

    def add_share(total: Array, tap: Tap) -> Array:
        return total + _placed(shares[(..., *tap, slice(None))], window, tap, window.inputs)

    return window.fold(add_share, jnp.zeros(shape, grad.dtype))


def _placed(grad: Array, window: Window, tap: Tap, lengths: Shape) -> Array:
    """Zeros of the given spatial size, with each stop's value at the place that `tap` reads from there."""
    edges = []
    for axis, length in enumerate(lengths):
        first = tap[axis] * window.dilations[axis] - window.pads[axis][0]
        edges.append((first, length - first - window.spans[axis], window.strides[axis] - 1))
    return lax.pad(grad, grad.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])


def _repeated(x: Array, channels: int) -> Array:
    return x if x.shape[-1] == channels else jnp.repeat(x, channels // x.shape[-1], -1)


def _depthwise(x: Array, filters: Array, window: Window) -> Array:
    padded = window.padded(_repeated(x, filters.shape[-1]))
    zeros = jnp.zeros(window.output_shape(x.shape[0], filters.shape[-1]), x.dtype)
    return window.fold(lambda total, tap: total + window.seen(padded, tap) * filters[(*tap, 0)], zeros)


def _depthwise_input_gradient(shape: Shape, filters: Array, grad: Array, window: Window) -> Array:
    """Slides the mirrored filters in single steps over the gradient, with its strides filled by zeros."""
    rank = len(window.sizes)
    last_tap = tuple(size - 1 for size in window.sizes)
    lengths = tuple(length + reach - 1 for length, reach in zip(window.inputs, window.reaches))
    mirrored = dataclasses.replace(
        window, inputs=lengths, strides=(1,) * rank, pads=((0, 0),) * rank, outputs=window.inputs
    )
    spread = _depthwise(_placed(grad, window, last_tap, lengths), jnp.flip(filters, range(rank)), mirrored)
    return spread.reshape(*shape, -1).sum(-1)


def _depthwise_filter_gradient(x: Array, grad: Array, window: Window) -> Array:
    """Accumulates one row of one image at a time, since XLA sums over leading axes without vectors."""
    padded = window.padded(_repeated(x, grad.shape[-1]))
    (height, width), (down, across) = window.sizes, window.strides
    band_shape = (1, window.reaches[0], *padded.shape[2:])

    def add_row(row: Array, totals: list[Array]) -> list[Array]:
        image, stop = row // window.outputs[0], row % window.outputs[0]
        band = lax.dynamic_slice(padded, (image, stop * down, 0, 0), band_shape)[0, :: window.dilations[0]]
        return [
            total
            + band[:, column * window.dilations[1] :: across][:, : window.outputs[1]] * grad[image, stop]
            for column, total in enumerate(totals)
        ]

    zeros = jnp.zeros((height, *grad.shape[2:]), grad.dtype)
    totals = lax.fori_loop(0, grad.shape[0] * grad.shape[1], add_row, [zeros] * width)
    return jnp.stack(totals, 1).sum(2)


def _filter_gradient_by_tap(x: Array, shape: Shape, grad: Array, window: Window) -> Array:
    padded, groups = window.padded(x), x.shape[-1] // shape[-2]
    grad = grad.reshape(-1, groups, shape[-1] // groups)

    def of_tap(tap: Tap) -> Array:
        return jnp.einsum("pgi,pgo->igo", window.seen(padded, tap).reshape(-1, groups, shape[-2]), grad)

    return lax.map(of_tap, window.taps()).reshape(shape)
