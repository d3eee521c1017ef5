"""Reading and writing slices. Inside a compiled loop, a slice may start at a position that is traced."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import PartlyKnown, is_traced, require
from fnmesh_worker.kernels.layout import as_ints, as_shape, blank, expect_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, StaticUnlessLooping, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.lists import require_index
from fnmesh_worker.onnx.values import Dim, Size, Value

# For each axis a slice or a position from the front, perhaps traced, and None where an axis is inserted.
Index: TypeAlias = tuple[Any, ...]
# A strided slice's masks: begin, end, ellipsis, new axis and shrink.
Masks: TypeAlias = tuple[int, int, int, int, int]


class _Part(enum.Enum):
    WHOLE = enum.auto()
    NEW_AXIS = enum.auto()
    POSITION = enum.auto()
    RANGE = enum.auto()


def _positions(vector: Any, name: str) -> list[Any]:
    if not isinstance(vector, PartlyKnown):
        return as_ints(vector, name)
    expect_rank(vector.traced, 1, name)
    return [vector.traced[at] if known is None else known for at, known in enumerate(vector.known)]


def _known(vector: Any, positions: list[Any], at: int) -> Any:
    """Returns a position that decides the shape of a slice, and so cannot be traced."""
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


@onnx_form("Slice")
def slice_form(x: Value, begin: Value, size: Value) -> Value:
    for axis, (start, length, extent) in enumerate(
        zip(ox.integers(begin), ox.integers(size), x.shape, strict=True)
    ):
        length = extent - start if length == -1 else length
        for condition in (start >= 0, length >= 0, start + length <= extent):
            values.require(condition)
        x = ox.sliced(x, axis, start, start + length, length=length)
    return x


def _from_front(position: Any, size: int, axis: int) -> Any:
    require(
        size > 0 and (position >= -size) & (position < size),
        lambda: f"slice index {position} of dimension {axis} is out of bounds for the size {size}",
    )
    return position + size * (position < 0)


def _parts(rank: int, steps: list[int], masks: Masks) -> Iterator[tuple[_Part, int]]:
    """Yields what a strided slice does at each place of its index, and the position of the operands that say
    how.
    """
    _, _, ellipsis, new_axis, shrink = masks
    if ellipsis & (ellipsis - 1):
        raise invalid("a slice may hold only one ellipsis")
    indexed = len(steps) - ((ellipsis | new_axis) & ((1 << len(steps)) - 1)).bit_count()
    if indexed > rank:
        raise invalid(f"a slice has {indexed} indices, but the tensor has only {rank} axes")
    skipped = [(_Part.WHOLE, 0)] * (rank - indexed)
    for at, step in enumerate(steps):
        bit = 1 << at
        if ellipsis & bit:
            yield from skipped
            skipped = []
        elif new_axis & bit:
            yield _Part.NEW_AXIS, at
        elif step == 0 or (step < 0 and shrink & bit):
            raise invalid(f"strides[{at}] is {step}; it must not be zero, nor negative for a single position")
        else:
            yield _Part.POSITION if shrink & bit else _Part.RANGE, at
    yield from skipped


def _index(shape: tuple[int, ...], begin: Any, end: Any, strides: Static, masks: Masks) -> Index:
    """Turns the operands of a strided slice back into the Python index that they encode."""
    open_begin, open_end, *_ = masks
    starts, stops, steps = _positions(begin, "begin"), _positions(end, "end"), as_ints(strides, "strides")
    if not len(starts) == len(stops) == len(steps) < 32:
        raise invalid("begin, end and strides must have the same number of elements, fewer than 32")
    index: list[Any] = []
    axis = 0
    for part, at in _parts(len(shape), steps, masks):
        if part is _Part.POSITION:
            index.append(_from_front(starts[at], shape[axis], axis))
        elif part is _Part.RANGE:
            start = None if open_begin >> at & 1 else _known(begin, starts, at)
            index.append(slice(start, None if open_end >> at & 1 else _known(end, stops, at), steps[at]))
        else:
            index.append(None if part is _Part.NEW_AXIS else slice(None))
        axis += part is not _Part.NEW_AXIS
    return tuple(index)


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


class _Span(NamedTuple):
    """The positions that a strided slice takes from one axis, counted from the front."""

    start: Dim
    length: Dim
    step: int


def _wrapped(position: Dim, size: Dim) -> Dim:
    if isinstance(position, int) or position.is_natural:
        return position if values.is_natural(position) else size + position
    return Size.of(ox.where(position.value < 0, position.value + values.as_vector(size), position.value))


def _span(size: Dim, start: Dim | None, stop: Dim | None, step: int) -> _Span:
    """Clamps the bounds as Python does. None stands for one that is open."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Dim | None, default: Dim) -> Dim:
        return default if bound is None else ox.minimum(ox.maximum(_wrapped(bound, size), low), high)

    first, end = clamped(start, low if step > 0 else high), clamped(stop, high if step > 0 else low)
    distance = (
        size if start is None and stop is None else ox.maximum(end - first if step > 0 else first - end, 0)
    )
    return _Span(first, (distance + (abs(step) - 1)) // abs(step), step)


def _spans(
    shape: Sequence[Dim], begin: Value, end: Value, strides: Value, masks: Masks
) -> tuple[list[_Span], list[Dim]]:
    """Returns a span for each axis of the input, and the shape of the slice."""
    starts, stops, steps = ox.integers(begin), ox.integers(end), as_ints(ox.known(strides), "strides")
    values.require(len(starts) == len(stops) == len(steps) < 32)
    spans: list[_Span] = []
    result: list[Dim] = []
    for part, at in _parts(len(shape), steps, masks):
        if part is _Part.NEW_AXIS:
            result.append(1)
            continue
        size = shape[len(spans)]
        if part is _Part.POSITION:
            spans.append(_Span(_wrapped(starts[at], size), 1, 1))
            require_index(spans[-1].start, size)
            continue
        start, stop = (
            (None if mask >> at & 1 else bounds[at] for mask, bounds in zip(masks, (starts, stops)))
            if part is _Part.RANGE
            else (None, None)
        )
        spans.append(_span(size, start, stop, steps[at] if part is _Part.RANGE else 1))
        result.append(spans[-1].length)
    return spans, result


@onnx_form("StridedSlice")
def strided_slice_form(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Value:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    spans, shape = _spans(x.shape, begin, end, strides, masks)
    for axis, (start, length, step) in enumerate(spans):
        if step > 0:
            x = ox.sliced(x, axis, start, start + length * step, step, length)
        else:
            # ONNX would read a stop of -1 as the last position, so this counts both from the end.
            size = x.shape[axis]
            values.require(length >= 1)
            x = ox.sliced(x, axis, start - size, start + length * step - size, step, length)
    return ox.reshape(x, shape)


@onnx_form("StridedSliceGrad")
def strided_slice_grad_form(
    shape: Value,
    begin: Value,
    end: Value,
    strides: Value,
    dy: Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Value:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    sizes = ox.integers(shape)
    for size in sizes:
        values.require(size >= 0)
    spans, sliced = _spans(sizes, begin, end, strides, masks)
    values.require(all(span.step == 1 for span in spans))
    values.require_equal(dy.shape, sliced)
    widths = [(start, size - start - length) for size, (start, length, _) in zip(sizes, spans)]
    return ox.pad(ox.reshape(dy, [span.length for span in spans]), widths, shape=sizes)
