"""Dtype and axis rules that the math kernels share."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from jax import lax

from fnmesh_protos.dtypes import BFLOAT16, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.registry import Array, Xp

HALVES = frozenset({np.dtype(np.float16), BFLOAT16})
# The rounding errors of adding this many floats one after another are negligible.
_FEW_TERMS = 1 << 12


def widened(x: Array) -> Array:
    """Returns 16-bit floats as float32, so that a long sum or a formula of several steps rounds only once."""
    return x.astype(np.float32) if x.dtype in HALVES else x


def sum_over(x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    """Sums over axes, in the input's dtype, with an error that hardly grows with the number of terms.

    NumPy sums in pairs only along the axis that is contiguous. Along others it adds one term after another,
    which is off by a hundredth over the pixels of a photograph.
    """
    is_inexact = type(x) is np.ndarray and x.dtype.kind in "fc"
    strided = [axis for axis in axes if x.strides[axis] != x.itemsize] if is_inexact else []
    is_one_run = is_inexact and len(axes) == x.ndim and x.flags.forc
    if math.prod([x.shape[axis] for axis in strided]) > _FEW_TERMS and not is_one_run:
        for axis in strided:
            x = _with_fewer_terms(x, axis).sum(axis, keepdims=True)
    return x.sum(axes, x.dtype, keepdims=keepdims)


def _with_fewer_terms(x: Array, axis: int) -> Array:
    """Shortens a long axis to the square root of its length, by adding up its blocks."""
    if (length := x.shape[axis]) <= _FEW_TERMS:
        return x
    width, terms = math.isqrt(length), np.moveaxis(x, axis, 0)
    count, left = divmod(length, width)
    sums = terms[: length - left].reshape(count, width, *terms.shape[1:]).sum(0)
    sums[:left] += terms[length - left :]
    return np.moveaxis(sums, 0, axis)


def is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def limits(dtype: DType) -> Any:
    """Returns the finite `min` and `max` of a dtype, and for a float `nmant`, the bits in its mantissa."""
    if dtype.kind in "iu":
        return np.iinfo(dtype)
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def conjugate(x: Array) -> Array:
    return x.conj() if x.dtype.kind == "c" else x


def exact_quotient(xp: Xp, x: Array, y: Array) -> Array:
    """Returns x / y, correctly rounded. XLA would multiply by 1 / y, and ceil(21 / 7) would be 4."""
    if xp is np:
        return x / y
    return x / lax.optimization_barrier(xp.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape)))


def truncated_quotient(xp: Xp, x: Array, y: Array) -> Array:
    """Divides integers, and rounds towards zero as C does."""
    return (x - xp.fmod(x, y)) // y


def scalar(value: Tensor, name: str) -> Any:
    if value.ndim:
        raise invalid(f"{name} must be a scalar, but has shape {list(value.shape)}")
    return value.item()


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise invalid(f"axis {axis} is not in [{-rank}, {rank}), the axes of an input of rank {rank}")
    return axis % rank


def require_same_shape(**arrays: Array) -> None:
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = " and ".join(str(list(array.shape)) for array in arrays.values())
        raise invalid(f"{' and '.join(arrays)} must have the same shape, but have {shapes}")
