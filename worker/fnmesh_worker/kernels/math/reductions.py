"""Reductions and running totals over axes."""

import math
from collections.abc import Callable

import numpy as np
from jax import lax

from fnmesh_protos.dtypes import is_float
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.arrays.reshaping import UNBROADCAST
from fnmesh_worker.kernels.nn.global_pooling_forms import max_of_planes, mean_of_planes
from fnmesh_worker.kernels.numerics import (
    conjugate,
    exact_quotient,
    is_integer,
    limits,
    positive_axis,
    scalar,
    sum_over,
    truncated_quotient,
    widened,
)
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import INT64, Size, Value, elementwise, emit


def _axes(x: Array, given: Static) -> tuple[int, ...]:
    axes = tuple([positive_axis(axis, x.ndim) for axis in given.ravel().tolist()])
    if len(set(axes)) < len(axes):
        raise invalid(f"the axes {given.tolist()} contain a duplicate dimension; name each axis once")
    return axes


@kernel("Sum")
def reduce_sum(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    return sum_over(widened(x), _axes(x, axes), keep_dims)


@kernel("Prod")
def reduce_prod(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    x = widened(x)
    return x.prod(_axes(x, axes), x.dtype, keepdims=keep_dims)


@kernel("Mean")
def reduce_mean(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    reduced = _axes(x, axes)
    count = math.prod([x.shape[axis] for axis in reduced])
    if is_integer(x):  # they are summed in 64 bits, so the mean of small ones does not wrap
        return truncated_quotient(xp, x.sum(reduced, keepdims=keep_dims), max(count, 1))
    total = sum_over(widened(x), reduced, keep_dims)
    return exact_quotient(xp, total, xp.asarray(count, total.dtype))


@kernel("EuclideanNorm")
def euclidean_norm(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    wide = widened(x)
    squares = reduce_sum(xp, wide * conjugate(wide), axes, keep_dims=keep_dims)
    # As in TensorFlow, the sum overflows if it does not fit the input's dtype.
    squares = squares.astype(np.float64 if is_integer(x) else x.dtype)
    return xp.where(squares == np.inf, squares, xp.sqrt(squares))  # XLA takes sqrt(x * x) for abs(x)


@kernel("Max")
def reduce_max(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    if x.size:
        return x.max(_axes(x, axes), keepdims=keep_dims)
    lowest = limits(x.dtype).min if is_integer(x) else -np.inf
    return x.max(_axes(x, axes), keepdims=keep_dims, initial=x.dtype.type(lowest))


@kernel("Min")
def reduce_min(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    if x.size:
        return x.min(_axes(x, axes), keepdims=keep_dims)
    highest = limits(x.dtype).max if is_integer(x) else np.inf
    return x.min(_axes(x, axes), keepdims=keep_dims, initial=x.dtype.type(highest))


@kernel("All")
def reduce_all(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    return x.all(_axes(x, axes), keepdims=keep_dims)


@kernel("Any")
def reduce_any(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    return x.any(_axes(x, axes), keepdims=keep_dims)


@onnx_form("Sum")
def sum_form(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    if axes.known is not None:
        return ox.total(x, _axes(x, axes.known), keep_dims)
    count = None
    # The gradient of a broadcast sums over the axes where the operand's size was 1.
    if axes.source[0] == UNBROADCAST and keep_dims and len(axes.source[1][0]) == x.ndim:
        operand, other = axes.source[1]
        changed = [axis for axis, size in enumerate(operand) if size != x.shape[axis] and size == 1]
        unsure = [a for a, size in enumerate(operand) if size != x.shape[a] and isinstance(size, Size)]
        if not unsure:
            for axis in changed:
                values.require_equal([x.shape[axis]], [other[axis]])  # or equal shapes would name no axis
            return ox.total(x, changed, keep_dims)
        count = math.prod(x.shape[axis] for axis in changed + unsure)
    values.require(axes.ndim == 1)
    shape = [None] * x.ndim if keep_dims else None
    given = ox.cast(axes, INT64)
    if axes.source[0] != UNBROADCAST:
        _require_distinct_axes(given, x.ndim)
    return ox.accumulate(
        x,
        count,
        lambda terms: emit(
            "ReduceSum", [terms, given], shape, keepdims=int(keep_dims), noop_with_empty_axes=1
        ),
    )


def _require_distinct_axes(axes: Value, rank: int) -> None:
    values.require((axes >= -rank) & (axes < rank))
    column = ox.reshape(elementwise("Mod", axes, max(rank, 1)), [axes.shape[0], 1])
    values.require(ox.reduce("ReduceSum", ox.cast(ox.equal(column, ox.arange(rank)), INT64), [0]) <= 1)


def _nonempty_axes(x: Value, axes: Value) -> tuple[int, ...]:
    """Fails the run if a reduced axis is empty.

    The kernels give the value of a reduction over nothing, which differs from ONNX's.
    """
    reduced = _axes(x, ox.known(axes))
    for axis in reduced:
        values.require(x.shape[axis] >= 1)
    return reduced


@onnx_form("Mean")
def mean_form(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    values.require(not is_integer(x))
    reduced = _axes(x, ox.known(axes))
    if (pooled := mean_of_planes(x, reduced, keep_dims)) is not None:
        return pooled
    count = math.prod([x.shape[axis] for axis in reduced])
    return ox.total(x, reduced, keep_dims) / ox.cast(ox.from_elements(count), x.dtype)


@onnx_form("Prod")
def prod_form(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    reduced = _nonempty_axes(x, axes)
    return ox.accumulate(x, 1, lambda factors: ox.reduce("ReduceProd", factors, reduced, keep_dims))


def _extreme_form(op: str, onnx_op: str) -> None:
    @onnx_form(op)
    def form(x: Value, axes: Value, *, keep_dims: bool) -> Value:
        reduced = _nonempty_axes(x, axes)
        if op == "Max" and (pooled := max_of_planes(x, reduced, keep_dims)) is not None:
            return pooled
        extreme = ox.reduce(onnx_op, x, reduced, keep_dims)
        if not is_float(x.dtype):
            return extreme
        # ONNX Runtime may skip a NaN. A sum of magnitudes never does, and makes none of its own.
        return ox.where(ox.is_nan(ox.rough_total(abs(x), reduced, keep_dims)), np.nan, extreme)


_extreme_form("Max", "ReduceMax")
_extreme_form("Min", "ReduceMin")


@onnx_form("Any")
def any_form(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    return ox.any_along(x, _nonempty_axes(x, axes), keep_dims)


@onnx_form("All")
def all_form(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    return ~ox.any_along(~x, _nonempty_axes(x, axes), keep_dims)


def _axis(x: Array, axis: Static) -> int:
    return positive_axis(scalar(axis, "the axis"), x.ndim)


@kernel("ArgMax")
def arg_max(xp: Xp, x: Array, axis: Static) -> Array:
    # `fmax` turns NaN into the bound, so that it is skipped.
    return (xp.fmax(x, -np.inf) if is_float(x.dtype) else x).argmax(_axis(x, axis))


@kernel("ArgMin")
def arg_min(xp: Xp, x: Array, axis: Static) -> Array:
    return (xp.fmin(x, np.inf) if is_float(x.dtype) else x).argmin(_axis(x, axis))


def _arg_extreme_form(op: str, worst: float) -> None:
    @onnx_form(op)
    def form(x: Value, axis: Value) -> Value:
        along = _axis(x, ox.known(axis))
        values.require(x.shape[along] >= 1)
        candidates = ox.where(ox.is_nan(x), worst, x) if is_float(x.dtype) else x
        return emit(op, [candidates], ox.replaced(x.shape, along), INT64, axis=along, keepdims=0)


_arg_extreme_form("ArgMax", -np.inf)
_arg_extreme_form("ArgMin", np.inf)


def _cumulative(op: str, ufunc: np.ufunc, compiled: Callable[[Array, int], Array], identity: float) -> None:
    @kernel(op)
    def accumulate(xp: Xp, x: Array, axis: Static, *, exclusive: bool, reverse: bool) -> Array:
        along = _axis(x, axis)
        x = widened(xp.flip(x, along) if reverse else x)
        if exclusive and x.size:
            before = (slice(None),) * along
            start = xp.full_like(x[(*before, slice(1))], identity)
            x = xp.concatenate([start, x[(*before, slice(-1))]], along)
        totals = ufunc.accumulate(x, along, x.dtype) if xp is np else compiled(x, along)
        return xp.flip(totals, along) if reverse else totals


_cumulative("Cumsum", np.add, lax.cumsum, 0)
_cumulative("Cumprod", np.multiply, lax.cumprod, 1)
_cumulative("CumulativeLogsumexp", np.logaddexp, lax.cumlogsumexp, -np.inf)


@onnx_form("Cumsum")
def cumsum_form(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    along = values.constant(_axis(x, ox.known(axis)), INT64)
    return emit("CumSum", [x, along], x.shape, exclusive=int(exclusive), reverse=int(reverse))
