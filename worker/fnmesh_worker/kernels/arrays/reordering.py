"""Ops that reverse or rotate a tensor, and that translate between data formats."""

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.layout import as_axis, as_ints, expect_min_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Value


@kernel("ReverseV2")
def reverse(xp: Xp, x: Array, axes: Static) -> Array:
    flipped = tuple(as_axis(axis, x.ndim) for axis in as_ints(axes, "axis"))
    if len(set(flipped)) < len(flipped):
        raise invalid(f"axis must name each axis only once, but is {axes.tolist()}")
    return xp.flip(x, flipped)


@onnx_form("ReverseV2")
def reverse_form(x: Value, axes: Value) -> Value:
    flipped = [as_axis(axis, x.ndim) for axis in as_ints(ox.known(axes), "axis")]
    values.require(len(set(flipped)) == len(flipped))
    for axis in flipped:
        size = x.shape[axis]
        x = ox.take(x, values.as_vector(size - 1) - ox.arange(size), axis)
    return x


@kernel("Reverse")
def reverse_by_mask(xp: Xp, x: Array, dims: Static) -> Array:
    if not x.ndim:
        return x
    expect_shape(dims, [x.ndim], "dims")
    return reverse(xp, x, np.flatnonzero(dims))


@kernel("ReverseSequence")
def reverse_sequence(xp: Xp, x: Array, lengths: Array, *, seq_dim: int, batch_dim: int) -> Array:
    if seq_dim == batch_dim or not (0 <= seq_dim < x.ndim and 0 <= batch_dim < x.ndim):
        raise invalid(f"seq_dim={seq_dim} and batch_dim={batch_dim} must be two axes of {list(x.shape)}")
    expect_shape(lengths, [x.shape[batch_dim]], "seq_lengths")
    require_in_range(lengths, x.shape[seq_dim] + 1, "seq_lengths")
    steps, ends = xp.arange(x.shape[seq_dim]), lengths[:, None]
    sources = xp.where(steps < ends, ends - 1 - steps, steps)
    sequences = xp.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    return xp.moveaxis(sequences[xp.arange(len(lengths))[:, None], sources], (0, 1), (batch_dim, seq_dim))


@onnx_form("ReverseSequence")
def reverse_sequence_form(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    values.require(seq_dim != batch_dim and 0 <= seq_dim < x.ndim and 0 <= batch_dim < x.ndim)
    order = [batch_dim, seq_dim, *(axis for axis in range(x.ndim) if axis not in (batch_dim, seq_dim))]
    batch, length, *rest = (x.shape[axis] for axis in order)
    values.require_equal(lengths.shape, [batch])
    steps, ends = ox.arange(length), ox.with_new_axes(ox.cast(lengths, values.INT64), [1])
    values.require((ends >= 0) & (ends <= values.as_vector(length)))
    starts = ox.with_new_axes(ox.arange(batch), [1]) * values.as_vector(length)
    rows = ox.reshape(ox.transpose(x, order), [batch * length, *rest])
    taken = ox.take(rows, starts + ox.where(steps < ends, ends - 1 - steps, steps))
    return ox.transpose(taken, [order.index(axis) for axis in range(x.ndim)])


@kernel("Roll")
def roll(xp: Xp, x: Array, shift: Array, axes: Static) -> Array:
    expect_min_rank(x, 1, "input")
    if axes.ndim > 1:
        raise invalid(f"axis must be a scalar or a vector, but has shape {list(axes.shape)}")
    expect_shape(shift, axes.shape, "shift")
    for at, axis in enumerate([as_axis(axis, x.ndim) for axis in axes.ravel().tolist()]):
        x = xp.roll(x, shift.ravel()[at], axis) if x.size else x
    return x


@onnx_form("Roll")
def roll_form(x: Value, shift: Value, axes: Value) -> Value:
    given = ox.known(axes)
    values.require(x.ndim >= 1 and given.ndim <= 1 and shift.shape == given.shape)
    shifts = ox.reshape(ox.cast(shift, values.INT64), [given.size])
    for at, axis in enumerate([as_axis(axis, x.ndim) for axis in given.ravel().tolist()]):
        period = values.as_vector(ox.maximum(x.shape[axis], 1))
        steps = values.elementwise("Mod", ox.sliced(shifts, 0, at, at + 1), period)
        x = ox.take(x, ox.arange(x.shape[axis]) - steps, axis)  # a negative index counts from the end
    return x


def _check_formats(source: str, target: str) -> None:
    if len(source) not in (4, 5) or sorted(source) != sorted(target):
        raise invalid(f"the formats {source!r} and {target!r} must order the same 4 or 5 letters")


@kernel("DataFormatDimMap")
def data_format_dim_map(xp: Xp, x: Array, *, src_format: str, dst_format: str) -> Array:
    _check_formats(src_format, dst_format)
    rank = len(src_format)
    require((x >= -rank) & (x < rank), f"each axis of {src_format} must be in [{-rank}, {rank})")
    return xp.asarray([dst_format.index(letter) for letter in src_format])[x % rank]


@kernel("DataFormatVecPermute")
def data_format_vec_permute(xp: Xp, x: Array, *, src_format: str, dst_format: str) -> Array:
    _check_formats(src_format, dst_format)
    rank = len(src_format)
    if x.shape not in ((rank,), (rank, 2), (rank - 2,), (rank - 2, 2)):
        raise invalid(f"x must have a value or a pair for each axis, or each spatial axis, of {src_format}")
    letters = src_format if len(x) == rank else [letter for letter in src_format if letter in "DHW"]
    return x[np.array([letters.index(letter) for letter in dst_format if letter in letters])]
