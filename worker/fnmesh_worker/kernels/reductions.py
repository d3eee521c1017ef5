"""Reductions and running totals over axes."""

import math
from collections.abc import Callable

import numpy as np
from jax import lax

from fnmesh_protos.dtypes import is_float
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.numerics import (
    conjugate,
    is_integer,
    limits,
    positive_axis,
    scalar,
    truncated_quotient,
    widened,
)
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel


def _axes(x: Array, given: Static) -> tuple[int, ...]:
    axes = tuple([positive_axis(axis, x.ndim) for axis in given.ravel().tolist()])
    if len(set(axes)) < len(axes):
        raise invalid(f"the axes {given.tolist()} contain a duplicate dimension; name each axis once")
    return axes


@kernel("Sum")
def reduce_sum(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    x = widened(x)
    return x.sum(_axes(x, axes), x.dtype, keepdims=keep_dims)


@kernel("Prod")
def reduce_prod(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    x = widened(x)
    return x.prod(_axes(x, axes), x.dtype, keepdims=keep_dims)


@kernel("Mean")
def reduce_mean(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    reduced = _axes(x, axes)
    count = math.prod([x.shape[axis] for axis in reduced])
    # Integers are summed in 64 bits, so the mean of small ones does not wrap.
    total = widened(x).sum(reduced, keepdims=keep_dims)
    return truncated_quotient(xp, total, max(count, 1)) if is_integer(x) else total / count


@kernel("EuclideanNorm")
def euclidean_norm(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    x = widened(x)
    squares = reduce_sum(xp, x * conjugate(x), axes, keep_dims=keep_dims)
    return xp.sqrt(squares.astype(np.float64) if is_integer(x) else squares)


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


def _axis(x: Array, axis: Static) -> int:
    return positive_axis(scalar(axis, "the axis"), x.ndim)


@kernel("ArgMax")
def arg_max(xp: Xp, x: Array, axis: Static) -> Array:
    # `fmax` turns NaN into the bound, so that it is skipped.
    return (xp.fmax(x, -np.inf) if is_float(x.dtype) else x).argmax(_axis(x, axis))


@kernel("ArgMin")
def arg_min(xp: Xp, x: Array, axis: Static) -> Array:
    return (xp.fmin(x, np.inf) if is_float(x.dtype) else x).argmin(_axis(x, axis))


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
