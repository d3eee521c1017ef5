"""A channels-last convolution and its two gradients, each in the form that the backend runs fastest.

Filters are [*window, input channels of a group, output channels]. No array here is empty.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnmesh_worker.devices import DEVICE
from fnmesh_worker.kernels.nn import depthwise_lowerings
from fnmesh_worker.kernels.nn.windows import Shape, Tap, Window
from fnmesh_worker.kernels.registry import Array

# Below this, a product for each tap is too thin to keep a matrix kernel busy.
_FEWEST_CHANNELS_FOR_MATMUL = 32
# Eigen takes the batch for the channels of a filter's gradient, and needs this many to fill its vectors.
_FEWEST_IMAGES_FOR_EIGEN = 8
# Code is unrolled for at most this many taps or planes.
_MOST_UNROLLED = 27
# Up to this many values for each stop, copying them out is faster than Eigen's way of gathering them.
_LARGEST_PATCH = 32


def on_cpu() -> bool:
    return not DEVICE.get().is_gpu


def convolve(x: Array, filters: Array, window: Window) -> Array:
    if not on_cpu():
        return _native(x, filters, window)
    if _is_depthwise(x.shape, filters.shape):
        return depthwise_lowerings.convolve(x, filters, window)
    groups = x.shape[-1] // filters.shape[-2]
    if _Planes.suit(window):
        planes = _Planes(window, groups)
        images = convolve(planes.images(x), planes.filters(filters), planes.window)
        return images.reshape(window.output_shape(len(x), filters.shape[-1]))
    if groups == 1 and (window.tap_count == 1 or window.tap_count * x.shape[-1] <= _LARGEST_PATCH):
        return _product_of_patches(x, filters, window)
    return _native(x, filters, window)


def input_gradient(shape: Shape, filters: Array, grad: Array, window: Window) -> Array:
    if not on_cpu():
        return _transposed(lambda x: _native(x, filters, window), shape, grad)
    if _is_depthwise(shape, filters.shape):
        return depthwise_lowerings.input_gradient(shape, filters, grad, window)
    groups = shape[-1] // filters.shape[-2]
    if _Planes.suit(window):
        planes, grad = _Planes(window, groups), lax.collapse(grad, 0, 2)
        of_images = input_gradient(planes.image_shape(shape), planes.filters(filters), grad, planes.window)
        return _transposed(planes.images, shape, of_images)
    if groups == 1 and _phases_pay(window):
        return _input_gradient_by_phase(shape, filters, grad, window)
    if groups == 1 and _spreading_pays(filters, grad, window):
        return _spread_input_gradient(shape, filters, grad, window)
    return _native_input_gradient(shape, filters, grad, window)


def filter_gradient(x: Array, shape: Shape, grad: Array, window: Window) -> Array:
    if not on_cpu():
        return _transposed(lambda filters: _native(x, filters, window), shape, grad)
    if _is_depthwise(x.shape, shape):
        return depthwise_lowerings.filter_gradient(x, shape, grad, window)
    groups = x.shape[-1] // shape[-2]
    if _Planes.suit(window):
        planes, grad = _Planes(window, groups), lax.collapse(grad, 0, 2)
        flat_shape = (*shape[1:3], shape[0] * shape[3], shape[4])
        flat = filter_gradient(planes.images(x), flat_shape, grad, planes.window)
        return _transposed(planes.filters, shape, flat)
    suits_eigen = shape[-2] < _FEWEST_CHANNELS_FOR_MATMUL or len(x) >= _FEWEST_IMAGES_FOR_EIGEN
    if groups > 1 or window.tap_count == 1 or not suits_eigen:
        return _filter_gradient_by_tap(x, shape, grad, window)
    return _native_filter_gradient(x, grad, window)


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


def _native_filter_gradient(x: Array, grad: Array, window: Window) -> Array:
    """Convolves the input, its batch and channels exchanged, with the gradient."""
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
    return wasteful and window.tap_count <= _MOST_UNROLLED


def _spread_input_gradient(shape: Shape, filters: Array, grad: Array, window: Window) -> Array:
    """Computes the input's gradient.

    One product gives every tap's share, and each share is then added where its tap read.
    """
    shares = (_rows(grad) @ _rows(filters).T).reshape(*grad.shape[:-1], *window.sizes, shape[-1])

    def add_share(total: Array, tap: Tap) -> Array:
        return total + window.placed(shares[(..., *tap, slice(None))], tap, window.inputs)

    return window.fold(add_share, jnp.zeros(shape, grad.dtype))


def _phases_pay(window: Window) -> bool:
    """Returns whether a strided window divides evenly into phases, or has too many taps to spread."""
    is_even = not any(size % stride for size, stride in zip(window.sizes, window.strides))
    is_strided = max(window.strides) > 1 and max(window.dilations) == 1
    return is_strided and (is_even or window.tap_count > _MOST_UNROLLED)


def _input_gradient_by_phase(shape: Shape, filters: Array, grad: Array, window: Window) -> Array:
    """Returns the input's gradient for a strided convolution, from that for one in single steps.

    That one sees the input in tiles of one stride each, and takes a tile's places, or phases, for channels.
    """
    rank, strides = len(window.sizes), window.strides
    sizes = tuple(math.ceil(size / stride) for size, stride in zip(window.sizes, strides))
    tiles = tuple(count + size - 1 for count, size in zip(window.outputs, sizes))
    missing = [(0, -size % stride) for size, stride in zip(window.sizes, strides)]
    tiled = jnp.pad(filters, [*missing, (0, 0), (0, 0)])
    tiled = tiled.reshape(*itertools.chain(*zip(sizes, strides)), *filters.shape[-2:])
    tiled = jnp.moveaxis(tiled, range(1, 2 * rank, 2), range(rank, 2 * rank))
    tiled = tiled.reshape(*sizes, -1, filters.shape[-1])
    by_tile = input_gradient(
        (shape[0], *tiles, tiled.shape[-2]), tiled, grad, Window.over(tiles, sizes, (1,) * rank, "VALID")
    ).reshape(shape[0], *tiles, *strides, shape[-1])
    lengths = np.multiply(tiles, strides).tolist()
    padded = jnp.moveaxis(by_tile, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))
    edges = [
        (-before, n + before - full, 0) for (before, _), n, full in zip(window.pads, window.inputs, lengths)
    ]
    return lax.pad(
        padded.reshape(shape[0], *lengths, shape[-1]), grad.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)]
    )


def _filter_gradient_by_tap(x: Array, shape: Shape, grad: Array, window: Window) -> Array:
    padded, groups = window.padded(x), x.shape[-1] // shape[-2]
    grad = grad.reshape(-1, groups, shape[-1] // groups)

    def of_tap(tap: Tap) -> Array:
        return jnp.einsum("pgi,pgo->igo", window.seen(padded, tap).reshape(-1, groups, shape[-2]), grad)

    return lax.map(of_tap, window.taps()).reshape(shape)


class _Planes:
    """A convolution in three dimensions as one in two, which Eigen runs several times as fast.

    Each stop in depth is an image, whose channels are those of all the planes that it sees.
    """

    def __init__(self, window: Window, groups: int) -> None:
        self._depth, self.window = window.along(slice(1)), window.along(slice(1, None))
        self._groups = groups

    def images(self, x: Array) -> Array:
        padded = self._depth.padded(x.reshape(*x.shape[:2], -1))
        seen = [self._depth.seen(padded, tap) for tap in np.ndindex(self._depth.sizes)]
        by_group = [
            plane.reshape(-1, *x.shape[2:4], self._groups, x.shape[-1] // self._groups) for plane in seen
        ]
        return jnp.concatenate(by_group, -1).reshape(self.image_shape(x.shape))

    def image_shape(self, shape: Shape) -> Shape:
        return (shape[0] * self._depth.outputs[0], *shape[2:4], self._depth.sizes[0] * shape[-1])

    @staticmethod
    def filters(filters: Array) -> Array:
        return jnp.moveaxis(filters, 0, 2).reshape(*filters.shape[1:3], -1, filters.shape[-1])

    @staticmethod
    def suit(window: Window) -> bool:
        return len(window.sizes) == 3 and window.sizes[0] <= _MOST_UNROLLED
