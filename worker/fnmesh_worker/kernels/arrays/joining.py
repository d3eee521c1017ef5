"""Ops that join tensors along an axis, cut them apart, or repeat them."""

import itertools

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_worker.kernels.layout import along, as_axis, as_int, as_ints, as_shape, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import (
    INT64,
    Dim,
    Value,
    constant,
    emit,
    emit_many,
    require,
    require_equal,
)


@kernel("ConcatV2")
def concat(xp: Xp, values: list[Array], axis: Static) -> Array:
    if axis.shape not in ((), (1,)):
        raise invalid(f"axis must be a scalar, but has shape {list(axis.shape)}")
    return xp.concatenate(values, axis.item())


@kernel("Concat")
def concat_axis_first(xp: Xp, axis: Static, values: list[Array]) -> Array:
    return concat(xp, values, axis)


@onnx_form("ConcatV2")
def concat_form(parts: list[Value], axis: Value) -> Value:
    along = as_axis(as_int(ox.known(axis), "axis"), parts[0].ndim)
    for part in parts:  # ONNX Runtime does not look at the shape of an empty one
        require_equal(*(x.shape[:along] + x.shape[along + 1 :] for x in (part, parts[0])))
        require(part.ndim == parts[0].ndim)
    return ox.concat(parts, along)


@kernel("ConcatOffset")
def concat_offset(xp: Xp, concat_dim: Static, shapes: list[Static]) -> list[Tensor]:
    sizes = np.array([as_ints(shape, "shape") for shape in shapes])
    axis = as_axis(as_int(concat_dim, "concat_dim"), sizes.shape[1], "concat_dim")
    if np.delete(sizes != sizes[0], axis, 1).any():
        raise invalid(f"the shapes {sizes.tolist()} must differ only on axis {axis}")
    offsets = np.zeros_like(sizes)
    offsets[1:, axis] = sizes[:-1, axis].cumsum()
    return list(offsets)


@onnx_form("ConcatOffset")
def concat_offset_form(concat_dim: Value, shapes: list[Value]) -> list[Value]:
    sizes = [*map(ox.integers, shapes)]
    rank = len(sizes[0])
    axis = as_axis(as_int(ox.known(concat_dim), "concat_dim"), rank, "concat_dim")
    for shape in sizes:
        require_equal(*(dims[:axis] + dims[axis + 1 :] for dims in (shape, sizes[0])))
    starts = itertools.accumulate((shape[axis] for shape in sizes[:-1]), initial=0)
    return [ox.from_elements(ox.replaced([0] * rank, axis, start)) for start in starts]


@kernel("Pack")
def pack(xp: Xp, values: list[Array], *, axis: int) -> Array:
    if xp is np and axis == 0 and values[0].dtype != object:
        return np.array(values)  # Several times faster than `stack` for the scalars that make up a shape.
    return xp.stack(values, axis)


@onnx_form("Pack")
def pack_form(parts: list[Value], *, axis: int) -> Value:
    axis = as_axis(axis, parts[0].ndim + 1)
    return concat_form([ox.with_new_axes(part, [axis]) for part in parts], constant(axis))


@kernel("ParallelConcat")
def parallel_concat(xp: Xp, values: list[Array], *, shape: Shape) -> Array:
    if not shape or shape[0] != len(values):
        raise invalid(f"shape is {describe_shape(shape)}, but must start with the number of values")
    for value in values:
        expect_shape(value, (1, *shape[1:]), "each value")
    return xp.concatenate(values)


@kernel("Unpack")
def unpack(xp: Xp, x: Array, *, num: int, axis: int) -> list[Array]:
    axis = as_axis(axis, x.ndim)
    if x.shape[axis] != num:
        raise invalid(f"axis {axis} of shape {list(x.shape)} must have the size {num} to be unpacked")
    return [x[along(axis, position)] for position in range(num)]


@onnx_form("Unpack")
def unpack_form(x: Value, *, num: int, axis: int) -> list[Value]:
    axis = as_axis(axis, x.ndim)
    require_equal([x.shape[axis]], [num])
    return [ox.take(x, constant(position, INT64), axis) for position in range(num)]


def _cut(x: Array, sizes: list[int], axis: int) -> list[Array]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [x[along(axis, slice(start, stop))] for start, stop in itertools.pairwise(bounds)]


@kernel("Split")
def split(xp: Xp, split_dim: Static, x: Array, *, num_split: int) -> list[Array]:
    axis = as_axis(as_int(split_dim, "split_dim"), x.ndim, "split_dim")
    size, left_over = divmod(x.shape[axis], num_split)
    if left_over:
        raise invalid(f"num_split must divide axis {axis} of shape {list(x.shape)}, but is {num_split}")
    return _cut(x, [size] * num_split, axis)


@kernel("SplitV")
def split_by_sizes(
    xp: Xp, x: Array, size_splits: Static, split_dim: Static, *, num_split: int
) -> list[Array]:
    axis = as_axis(split_dim.item(), x.ndim, "split_dim")
    expect_shape(size_splits, [num_split], "size_splits")
    sizes = size_splits.tolist()
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    if min(sizes) < 0 or sum(sizes) != x.shape[axis]:
        raise invalid(
            f"size_splits must add up to {x.shape[axis]}, with at most one -1, but is {size_splits.tolist()}"
        )
    return _cut(x, sizes, axis)


def _cut_form(x: Value, sizes: list[Dim], axis: int) -> list[Value]:
    for size in sizes:
        require(size >= 0)
    require_equal([sum(sizes)], [x.shape[axis]])
    results = [(x.dtype, ox.replaced(x.shape, axis, size)) for size in sizes]
    return emit_many("Split", [x, ox.from_elements(sizes)], results, axis=axis)


@onnx_form("Split")
def split_form(split_dim: Value, x: Value, *, num_split: int) -> list[Value]:
    axis = as_axis(as_int(ox.known(split_dim), "split_dim"), x.ndim, "split_dim")
    return _cut_form(x, [x.shape[axis] // num_split] * num_split, axis)


@onnx_form("SplitV")
def split_by_sizes_form(x: Value, size_splits: Value, split_dim: Value, *, num_split: int) -> list[Value]:
    axis, sizes = as_axis(ox.known(split_dim).item(), x.ndim, "split_dim"), ox.integers(size_splits)
    require(len(sizes) == num_split)
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.shape[axis] - (sum(sizes) + 1)
    return _cut_form(x, sizes, axis)


@kernel("Tile")
def tile(xp: Xp, x: Array, multiples: Static) -> Array:
    expect_shape(multiples, [x.ndim], "multiples")
    return xp.tile(x, as_shape(multiples, "multiples"))


@onnx_form("Tile")
def tile_form(x: Value, multiples: Value) -> Value:
    counts = ox.integers(multiples)
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    for count in counts:
        require(count >= 0)
    if all(1 in pair for pair in zip(x.shape, counts)):
        return ox.broadcast_to(x, shape)
    return emit("Tile", [x, ox.from_elements(counts)], shape)
