"""Ops that move blocks of the spatial axes into the batch or the depth, and back."""

import math

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.arrays.padding import margins, margins_form, pad
from fnmesh_worker.kernels.layout import as_ints, expect_min_rank, expect_rank
from fnmesh_worker.kernels.nn.dilation_forms import as_dilated
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Value


def _block_sizes(x: Array, block_shape: Tensor) -> list[int]:
    blocks = as_ints(block_shape, "block_shape")
    if min(blocks, default=1) < 1:
        raise invalid(f"block_shape must be positive, but is {blocks}")
    expect_min_rank(x, len(blocks) + 1, "input")
    return blocks


def _divided(size: int, divisor: int, name: str) -> int:
    if size % divisor:
        raise invalid(f"{name} must be a multiple of {divisor}, but is {size}")
    return size // divisor


@kernel("SpaceToBatchND")
def space_to_batch(xp: Xp, x: Array, block_shape: Static, paddings: Static) -> Array:
    blocks = _block_sizes(x, block_shape)
    spatial = len(blocks)
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[1 : spatial + 1] = np.reshape(margins(paddings, spatial), (spatial, 2))
    x = pad(xp, x, widths)
    counts = [_divided(size, block, "a padded size") for size, block in zip(x.shape[1:], blocks)]
    rest = x.shape[spatial + 1 :]
    split = x.reshape(len(x), *(size for pair in zip(counts, blocks) for size in pair), math.prod(rest))
    moved = split.transpose(*range(2, split.ndim, 2), 0, *range(1, split.ndim, 2))
    return moved.reshape(len(x) * math.prod(blocks), *counts, *rest)


@kernel("BatchToSpaceND")
def batch_to_space(xp: Xp, x: Array, block_shape: Static, crops: Static) -> Array:
    blocks = _block_sizes(x, block_shape)
    spatial = len(blocks)
    batch = _divided(len(x), math.prod(blocks), "the batch size")
    counts, rest = x.shape[1 : spatial + 1], x.shape[spatial + 1 :]
    sizes = [count * block for count, block in zip(counts, blocks)]
    kept = [slice(front, size - back) for size, (front, back) in zip(sizes, margins(crops, spatial, "crops"))]
    if any(span.stop < span.start for span in kept):
        raise invalid(f"crops {crops.tolist()} must not exceed the sizes {sizes}")
    split = x.reshape(*blocks, batch, *counts, math.prod(rest))
    interleaved = [axis for block in range(spatial) for axis in (spatial + 1 + block, block)]
    return split.transpose(spatial, *interleaved, split.ndim - 1).reshape(batch, *sizes, *rest)[:, *kept]


@onnx_form("SpaceToBatchND")
def space_to_batch_form(x: Value, block_shape: Value, paddings: Value) -> Value:
    blocks = _block_sizes(x, ox.known(block_shape))
    spatial = len(blocks)
    x = ox.pad(x, [[0, 0], *margins_form(paddings, spatial), *[[0, 0]] * (x.ndim - spatial - 1)])
    values.require_equal([size % block for size, block in zip(x.shape[1:], blocks)], [0] * spatial)
    counts, rest = [size // block for size, block in zip(x.shape[1:], blocks)], x.shape[spatial + 1 :]
    split = ox.reshape(
        x, [x.shape[0], *(size for pair in zip(counts, blocks) for size in pair), math.prod(rest)]
    )
    moved = ox.transpose(split, [*range(2, split.ndim, 2), 0, *range(1, split.ndim, 2)])
    return ox.reshape(moved, [x.shape[0] * math.prod(blocks), *counts, *rest])


@onnx_form("BatchToSpaceND")
def batch_to_space_form(x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = _block_sizes(x, ox.known(block_shape))
    spatial = len(blocks)
    cropped = margins_form(crops, spatial)
    if (convolved := as_dilated(x, blocks, cropped)) is not None:
        return convolved
    values.require_equal([x.shape[0] % math.prod(blocks)], [0])
    batch, counts, rest = x.shape[0] // math.prod(blocks), x.shape[1 : spatial + 1], x.shape[spatial + 1 :]
    split = ox.reshape(x, [*blocks, batch, *counts, math.prod(rest)])
    interleaved = [axis for block in range(spatial) for axis in (spatial + 1 + block, block)]
    sizes = [count * block for count, block in zip(counts, blocks)]
    x = ox.reshape(ox.transpose(split, [spatial, *interleaved, split.ndim - 1]), [batch, *sizes, *rest])
    for axis, (size, (front, back)) in enumerate(zip(sizes, cropped), 1):
        values.require(front + back <= size)
        x = ox.sliced(x, axis, front, size - back)
    return x


@kernel("SpaceToBatch")
def square_space_to_batch(xp: Xp, x: Array, paddings: Static, *, block_size: int) -> Array:
    expect_rank(x, 4, "input")
    return space_to_batch(xp, x, np.full(2, block_size), paddings)


@kernel("BatchToSpace")
def square_batch_to_space(xp: Xp, x: Array, crops: Static, *, block_size: int) -> Array:
    expect_rank(x, 4, "input")
    return batch_to_space(xp, x, np.full(2, block_size), crops)


def _channels_last(x: Array, data_format: str) -> Array:
    expect_rank(x, 4, "input")
    return x if data_format == "NHWC" else x.transpose(0, 2, 3, 1)


def _in_format(x: Array, data_format: str) -> Array:
    return x if data_format == "NHWC" else x.transpose(0, 3, 1, 2)


@kernel("SpaceToDepth")
def space_to_depth(xp: Xp, x: Array, *, block_size: int, data_format: str) -> Array:
    x = _channels_last(x, data_format)
    batch, height, width, depth = x.shape
    rows, columns = _divided(height, block_size, "the height"), _divided(width, block_size, "the width")
    blocks = x.reshape(batch, rows, block_size, columns, block_size, depth).swapaxes(2, 3)
    return _in_format(blocks.reshape(batch, rows, columns, depth * block_size**2), data_format)


@kernel("DepthToSpace")
def depth_to_space(xp: Xp, x: Array, *, block_size: int, data_format: str) -> Array:
    x = _channels_last(x, data_format)
    batch, rows, columns, stacked = x.shape
    depth = _divided(stacked, block_size**2, "the depth")
    blocks = x.reshape(batch, rows, columns, block_size, block_size, depth).swapaxes(2, 3)
    return _in_format(blocks.reshape(batch, rows * block_size, columns * block_size, depth), data_format)


@onnx_form("SpaceToDepth")
def space_to_depth_form(x: Value, *, block_size: int, data_format: str) -> Value:
    values.require(data_format == "NHWC")
    batch, height, width, depth = x.shape
    values.require_equal([height % block_size, width % block_size], [0, 0])
    rows, columns = height // block_size, width // block_size
    blocks = ox.transpose(
        ox.reshape(x, [batch, rows, block_size, columns, depth * block_size]), [0, 1, 3, 2, 4]
    )
    return ox.reshape(blocks, [batch, rows, columns, depth * block_size**2])


@onnx_form("DepthToSpace")
def depth_to_space_form(x: Value, *, block_size: int, data_format: str) -> Value:
    values.require(data_format == "NHWC")
    batch, rows, columns, stacked = x.shape
    values.require_equal([stacked % block_size**2], [0])
    depth = stacked // block_size**2
    blocks = ox.transpose(
        ox.reshape(x, [batch, rows, columns, block_size, depth * block_size]), [0, 1, 3, 2, 4]
    )
    return ox.reshape(blocks, [batch, rows * block_size, columns * block_size, depth])
