"""A depthwise convolution and its two gradients on a CPU, as sums of slices that XLA fuses.

The channels are last, and filters are [*window, 1, output channels].
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnmesh_worker.kernels.nn.windows import Shape, Tap, Window
from fnmesh_worker.kernels.registry import Array

# The filters' gradient adds up this many stops in one step. More compile slowly, and fewer run slowly.
_BLOCK_STOPS = 32


def convolve(x: Array, filters: Array, window: Window) -> Array:
    padded = window.padded(_repeated(x, filters.shape[-1]))
    zeros = jnp.zeros(window.output_shape(x.shape[0], filters.shape[-1]), x.dtype)
    return window.fold(lambda total, tap: total + window.seen(padded, tap) * filters[(*tap, 0)], zeros)


def input_gradient(shape: Shape, filters: Array, grad: Array, window: Window) -> Array:
    """Slides the mirrored filters in single steps over the gradient, with its strides filled by zeros."""
    rank = len(window.sizes)
    last_tap = tuple(size - 1 for size in window.sizes)
    lengths = tuple(length + reach - 1 for length, reach in zip(window.inputs, window.reaches))
    mirrored = Window.over(lengths, window.sizes, (1,) * rank, "VALID", window.dilations)
    spread = convolve(window.placed(grad, last_tap, lengths), jnp.flip(filters, range(rank)), mirrored)
    return spread.reshape(*shape, -1).sum(-1)


def filter_gradient(x: Array, shape: Shape, grad: Array, window: Window) -> Array:
    """Slides one block of the gradient after another over the input, as if it were each image's filters.

    A plain sum over all the stops would not use vectors, since they lie along the leading axes.
    """
    images, channels, sizes = len(x), grad.shape[-1], _block_sizes(window.outputs)
    missing = [-count % size for count, size in zip(window.outputs, sizes)]
    pads = [
        (before, after + n * step) for (before, after), n, step in zip(window.pads, missing, window.strides)
    ]
    padded = dataclasses.replace(window, pads=tuple(pads)).padded(_repeated(x, channels))
    grad = jnp.pad(grad, [(0, 0), *((0, n) for n in missing), (0, 0)])
    lengths = tuple(
        reach + (size - 1) * step for reach, size, step in zip(window.reaches, sizes, window.strides)
    )
    block = Window.over(lengths, sizes, window.dilations, "VALID", window.strides)

    def add_block(totals: Array, first: Tap) -> tuple[Array, None]:
        corner = [stop * step for stop, step in zip(first, window.strides)]
        region = lax.dynamic_slice(padded, (0, *corner, 0), (images, *lengths, channels))
        weights = lax.dynamic_slice(grad, (0, *first, 0), (images, *sizes, channels))
        for stop in np.ndindex(sizes):
            weight = lax.slice(weights, (0, *stop, 0), (images, *np.add(stop, 1), channels))
            totals += block.seen(region, stop) * weight
        return totals, None

    firsts = np.meshgrid(
        *(range(0, count, size) for count, size in zip(window.outputs, sizes)), indexing="ij"
    )
    zeros = jnp.zeros(block.output_shape(images, channels), grad.dtype)
    totals, _ = lax.scan(add_block, zeros, tuple(axis.ravel() for axis in firsts))
    return totals.sum(0).reshape(shape)


def _block_sizes(stops: Shape) -> Shape:
    """Returns the sizes of a block that divides the stops almost evenly, and is longest in the last axes."""
    sizes: Shape = ()
    for count in reversed(stops):
        blocks = math.ceil(count / (_BLOCK_STOPS // math.prod(sizes)))
        sizes = (math.ceil(count / blocks), *sizes)
    return sizes


def _repeated(x: Array, channels: int) -> Array:
    return x if x.shape[-1] == channels else jnp.repeat(x, channels // x.shape[-1], -1)
