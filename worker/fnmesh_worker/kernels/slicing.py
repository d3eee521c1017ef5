"""Reading and writing slices. Inside a compiled loop, a slice may start at a position that is traced."""

from typing import Any, TypeAlias

import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import PartlyKnown, is_traced, require
from fnmesh_worker.kernels.layout import as_ints, as_shape, blank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, StaticUnlessLooping, Xp, kernel

# For each axis a slice or a position from the front, perhaps traced, and None where an axis is inserted.
Index: TypeAlias = tuple[Any, ...]


def _positions(vector: Any, name: str) -> list[Any]:
    if not isinstance(vector, PartlyKnown):
        return as_ints(vector, name)
    return [vector.traced[at] if known is None else known for at, known in enumerate(vector.known)]


def _known(vector: Any, positions: list[Any], at: int) -> Any:
    """A position that decides the shape of a slice, and so cannot be traced."""
    return vector.concrete()[at] if is_traced(positions[at]) else positions[at]


@kernel("Slice")
def slice_(xp: Xp, x: Array, begin: StaticUnlessLooping, size: Static) -> Array:
    starts, sizes = _positions(begin, "begin"), as_ints(size, "size")
    if not len(starts) == len(sizes) == x.ndim:
        raise invalid(f"begin and size must have {x.ndim} elements, but have {len(starts)} and {len(sizes)}")
    fits: Any = True
    for axis, extent in enumerate(x.shape):
        if sizes[axis] == -1:
            sizes[axis] = extent - _known(begin, starts, axis)
        fits &= (starts[axis] >= 0) & (starts[axis] <= extent - sizes[axis])
        if not 0 <= sizes[axis] <= extent:
            fits = False
            break
    require(fits, lambda: f"a slice of size {size.tolist()} at {starts} must lie in shape {list(x.shape)}")
    if isinstance(begin, PartlyKnown):
        return lax.dynamic_slice(x, [xp.asarray(start, np.int64) for start in starts], sizes)
    return x[tuple(slice(start, start + length) for start, length in zip(starts, sizes))]


def _from_front(position: Any, size: int, axis: int) -> Any:
    require(
        size > 0 and (position >= -size) & (position < size),
        lambda: f"slice index {position} of dimension {axis} is out of bounds for the size {size}",
    )
    return position + size * (position < 0)


def _index(
    shape: tuple[int, ...],
    begin: Any,
    end: Any,
    strides: Static,
    masks: tuple[int, int, int, int, int],
) -> Index:
    """Turns the operands of a strided slice back into the Python index that they encode."""
    open_begin, open_end, ellipsis, new_axis, shrink = masks
    starts, stops, steps = _positions(begin, "begin"), _positions(end, "end"), as_ints(strides, "strides")
    if not len(starts) == len(stops) == len(steps) < 32:
        raise invalid("begin, end and strides must have the same number of elements, fewer than 32")
    if ellipsis & (ellipsis - 1):
        raise invalid("a slice may hold only one ellipsis")
    indexed = len(steps) - ((ellipsis | new_axis) & ((1 << len(steps)) - 1)).bit_count()
    if indexed > len(shape):
        raise invalid(f"a slice has {indexed} indices, but shape {list(shape)} has only {len(shape)} axes")
    index: list[Any] = []
    axis = 0
    for at, step in enumerate(steps):
        bit = 1 << at
        if ellipsis & bit:
            index += [slice(None)] * (len(shape) - indexed)
            axis += len(shape) - indexed
        elif new_axis & bit:
            index.append(None)
        elif step == 0 or (step < 0 and shrink & bit):
            raise invalid(f"strides[{at}] is {step}; it must not be zero, nor negative for a single position")
        elif shrink & bit:
            index.append(_from_front(starts[at], shape[axis], axis))
            axis += 1
        else:
            start = None if open_begin & bit else _known(begin, starts, at)
            index.append(slice(start, None if open_end & bit else _known(end, stops, at), step))
            axis += 1
    return (*index, *[slice(None)] * (len(shape) - axis))


def _sliced_shape(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    sizes = iter(shape)
    parts = [(slice(None), 1) if part is None else (part, next(sizes)) for part in index]
    return tuple(len(range(size)[part]) for part, size in parts if isinstance(part, slice))


def _assigned(xp: Xp, x: Array, index: Index, value: Array) -> Array:
    """Writes a value of the slice's shape. On the host that changes `x`, which must be the caller's own."""
    if xp is np:
        x[(*index, ...)] = value
        return x
    spans = [
        range(size)[part] if isinstance(part, slice) else part
        for part, size in zip((part for part in index if part is not None), x.shape)
    ]
    if any(isinstance(span, range) and span.step != 1 for span in spans):
        return x.at[index].set(value)
    # XLA updates a block in place far more cheaply than it scatters.
    starts = [xp.asarray(span.start if isinstance(span, range) else span, np.int64) for span in spans]
    block = value.reshape([len(span) if isinstance(span, range) else 1 for span in spans])
    return lax.dynamic_update_slice(x, block, starts)


@kernel("StridedSlice")
def strided_slice(
    xp: Xp,
    x: Array,
    begin: StaticUnlessLooping,
    end: StaticUnlessLooping,
    strides: Static,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return x[_index(x.shape, begin, end, strides, masks)]


@kernel("StridedSliceGrad")
def strided_slice_grad(
    xp: Xp,
    shape: Static,
    begin: StaticUnlessLooping,
    end: StaticUnlessLooping,
    strides: Static,
    dy: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    sizes = as_shape(shape)
    index = _index(sizes, begin, end, strides, masks)
    expect_shape(dy, _sliced_shape(sizes, index), "dy")
    return _assigned(xp, blank(xp, sizes, dy.dtype), index, dy)


@kernel("ResourceStridedSliceAssign", writes=["ref"])
@kernel("TensorStridedSliceUpdate")
def strided_slice_update(
    xp: Xp,
    x: Array,
    begin: StaticUnlessLooping,
    end: StaticUnlessLooping,
    strides: Static,
    value: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    index = _index(x.shape, begin, end, strides, masks)
    shape = _sliced_shape(x.shape, index)
    if 0 in shape:
        return x
    return _assigned(xp, x.copy() if xp is np else x, index, xp.broadcast_to(value, shape))
