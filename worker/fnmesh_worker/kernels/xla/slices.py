"""Slices, updates, padding and gathers. As in XLA, a start out of range moves to the nearest that fits."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnmesh_graph.xla import dimensions
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.layout import as_ints, expect_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form, xla_kernel
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import INT64, Dim, Value, as_vector, constant, elementwise, emit, require


def _starts(xp: Xp, x: Array, starts: Array, sizes: Sequence[int]) -> Array:
    if len(sizes) != x.ndim or not all(0 <= size <= extent for size, extent in zip(sizes, x.shape)):
        raise invalid(f"a block of shape {list(sizes)} does not fit a tensor of shape {list(x.shape)}")
    expect_shape(starts, [x.ndim], "the start indices")
    return xp.clip(starts.astype(np.int64), 0, np.array(x.shape, np.int64) - np.array(sizes, np.int64))


def _block(starts: Array, sizes: Sequence[int]) -> tuple[Any, ...]:
    return (*(slice(start, start + size) for start, size in zip(starts.tolist(), sizes)), ...)


@kernel("XlaDynamicSlice")
def dynamic_slice(xp: Xp, x: Array, start_indices: Array, size_indices: Static) -> Array:
    sizes = as_ints(size_indices, "size_indices")
    starts = _starts(xp, x, start_indices, sizes)
    if xp is np:
        return x[_block(starts, sizes)]
    return lax.dynamic_slice(x, list(starts), sizes, allow_negative_indices=False)


@kernel("XlaDynamicUpdateSlice")
def dynamic_update_slice(xp: Xp, x: Array, update: Array, indices: Array) -> Array:
    starts = _starts(xp, x, indices, update.shape)
    if xp is not np:
        return lax.dynamic_update_slice(x, update, list(starts), allow_negative_indices=False)
    updated = x.copy()
    updated[_block(starts, update.shape)] = update
    return updated


def _open_starts(x: Value, starts: Value, sizes: Sequence[Dim]) -> list[Dim]:
    found: list[Dim] = []
    for start, size, extent in zip(ox.integers(starts), sizes, x.shape, strict=True):
        require(size >= 0)
        require(extent >= size)
        found.append(0 if size == extent else ox.minimum(ox.maximum(start, 0), extent - size))
    return found


@onnx_form("XlaDynamicSlice")
def dynamic_slice_form(x: Value, start_indices: Value, size_indices: Value) -> Value:
    sizes = ox.integers(size_indices)
    for axis, (start, size) in enumerate(zip(_open_starts(x, start_indices, sizes), sizes)):
        x = ox.sliced(x, axis, start, start + size, length=size)
    return x


@onnx_form("XlaDynamicUpdateSlice")
def dynamic_update_slice_form(x: Value, update: Value, indices: Value) -> Value:
    """Writes whole rows, where a row spans the last axes, which the update is known to cover."""
    starts = _open_starts(x, indices, update.shape)
    depth = max((axis + 1 for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]), default=0)
    if not depth:
        return update
    require(update.size >= 1)
    grid = [*update.shape[:depth], 1]
    coordinates = [
        ox.broadcast_to(_along(ox.arange(grid[axis]) + as_vector(starts[axis]), axis, depth + 1), grid)
        for axis in range(depth)
    ]
    return emit("ScatterND", [x, ox.concat(coordinates, depth), update], x.shape)


def _along(vector: Value, axis: int, rank: int) -> Value:
    return ox.with_new_axes(vector, [other for other in range(rank) if other != axis])


@kernel("XlaPad")
def pad(xp: Xp, x: Array, fill: Array, low: Static, high: Static, interior: Static) -> Array:
    expect_rank(fill, 0, "padding_value")
    for name, widths in {"padding_low": low, "padding_high": high, "padding_interior": interior}.items():
        expect_shape(widths, [x.ndim], name)
    config = list(zip(low.tolist(), high.tolist(), interior.tolist()))
    shape = [a + b + size + max(size - 1, 0) * gap for size, (a, b, gap) in zip(x.shape, config)]
    if min([*shape, *interior], default=0) < 0:
        raise invalid(f"the padding {config} gives a tensor of shape {list(x.shape)} a negative size or gap")
    if xp is not np:
        return lax.pad(x, fill, config)
    sources: list[Any] = []
    targets: list[Any] = []
    for size, extent, (before, _, gap) in zip(x.shape, shape, config):
        step = gap + 1
        # A negative width cuts, so only these elements land within the result.
        kept = range(max(0, -(before // step)), min(size, -((before - extent) // step)))
        sources.append(slice(kept.start, kept.start + len(kept)))
        first = before + kept.start * step
        targets.append(slice(first, first + len(kept) * step, step))
    padded = np.full(shape, fill, x.dtype)
    padded[(*targets, ...)] = x[(*sources, ...)]
    return padded


@onnx_form("XlaPad")
def pad_form(x: Value, fill: Value, low: Value, high: Value, interior: Value) -> Value:
    require(fill.ndim == 0 and interior.shape == (x.ndim,) and not ox.known(interior).any())
    widths = list(zip(ox.integers(low), ox.integers(high), strict=True))
    require(len(widths) == x.ndim)
    for size, (before, after) in zip(x.shape, widths):
        require(size + ox.minimum(before, 0) + ox.minimum(after, 0) >= 1)
    return ox.pad(x, widths, fill)


def with_vector_last(indices: Array, numbers: Any) -> tuple[Array, tuple[int, ...]]:
    """Moves the index vectors to the last axis, as JAX wants them, and renumbers the batch axes to suit."""
    axis = numbers.vector_axis
    if not 0 <= axis <= indices.ndim:
        raise invalid(f"index_vector_dim must be in [0, {indices.ndim}], but is {axis}")
    moved = indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
    return moved, tuple(other - (other > axis) for other in numbers.indices_batch)


@xla_kernel("XlaGather", ignores=["indices_are_sorted"])
def gather(operand: Array, start_indices: Array, slice_sizes: Static, *, dimension_numbers: str) -> Array:
    numbers = dimensions.parse("Gather", dimension_numbers)
    indices, batch = with_vector_last(start_indices, numbers)
    axes = map(tuple, (numbers.offsets, numbers.collapsed, numbers.indexed, numbers.operand_batch, batch))
    sizes = as_ints(slice_sizes, "slice_sizes")
    return lax.gather(operand, indices, lax.GatherDimensionNumbers(*axes), sizes, mode="clip")


@onnx_form("XlaGather")
def gather_form(x: Value, indices: Value, slice_sizes: Value, *, dimension_numbers: str) -> Value:
    """Merges the axes that the indices choose along into one, and takes rows from that."""
    numbers, sizes = dimensions.parse("Gather", dimension_numbers), ox.integers(slice_sizes)
    indexed, offsets, collapsed = list(numbers.indexed), list(numbers.offsets), list(numbers.collapsed)
    require(not numbers.operand_batch and not numbers.indices_batch and len(sizes) == x.ndim)
    require(numbers.vector_axis == indices.ndim - 1 and indices.shape[-1] == len(indexed) > 0)
    require(collapsed == sorted(set(collapsed)) and all(axis >= 0 and sizes[axis] == 1 for axis in collapsed))
    others = [axis for axis in range(x.ndim) if axis not in indexed]
    for axis, (size, extent) in enumerate(zip(sizes, x.shape)):
        require(size >= 1)
        require(extent >= size)
        x = x if axis in indexed else ox.sliced(x, axis, 0, size, length=size)
    batch = indices.shape[:-1]
    rank, indices = len(batch) + len(indexed), ox.cast(indices, INT64)
    rows = constant(0, INT64)
    for at, axis in enumerate(indexed):
        start = ox.reshape(ox.sliced(indices, len(batch), at, at + 1), [*batch, *[1] * len(indexed)])
        start = elementwise("Min", elementwise("Max", start, 0), as_vector(x.shape[axis] - sizes[axis]))
        rows = rows * as_vector(x.shape[axis]) + start + _along(ox.arange(sizes[axis]), len(batch) + at, rank)
    merged = [math.prod(x.shape[axis] for axis in indexed), *(sizes[axis] for axis in others)]
    taken = ox.take(ox.reshape(ox.transpose(x, indexed + others), merged), rows)
    held = [axis for axis in indexed + others if axis not in collapsed]
    require(offsets == sorted(set(offsets)) and len(offsets) == len(held))
    order = list(range(len(batch)))
    for position, axis in zip(offsets, sorted(held)):
        require(0 <= position <= len(order))
        order.insert(position, len(batch) + held.index(axis))
    return ox.transpose(ox.reshape(taken, [*batch, *(sizes[axis] for axis in held)]), order)
