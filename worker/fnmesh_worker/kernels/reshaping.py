"""Ops that give a tensor another shape, fill a shape, or work out how shapes broadcast."""

import math

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.layout import as_axis, as_ints, as_shape, blank, expect_rank
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel
from fnmesh_worker.opaque import Opaque


@kernel("Reshape")
def reshape(xp: Xp, x: Array, shape: Static) -> Array:
    sizes = as_ints(shape, "shape") if shape.ndim else [int(shape)]
    if sizes and min(sizes) < -1:
        raise invalid(f"shape must hold sizes and at most one -1, but is {sizes}")
    if not x.size and sizes.count(-1) == 1:
        # With zeros on both sides, TensorFlow infers the missing size from the others.
        elements = math.prod(filter(None, x.shape)) if 0 in sizes else 0
        sizes[sizes.index(-1)] = elements // -math.prod(filter(None, sizes))
    return x.reshape(sizes)


@kernel("ExpandDims")
def expand_dims(xp: Xp, x: Array, dim: Static) -> Array:
    axis = as_axis(dim.item(), x.ndim + 1, "dim")
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


@kernel("Squeeze")
def squeeze(xp: Xp, x: Array, *, squeeze_dims: tuple[int, ...]) -> Array:
    return x.squeeze(tuple({as_axis(axis, x.ndim) for axis in squeeze_dims}) or None)


@kernel("Transpose")
def transpose(xp: Xp, x: Array, perm: Static) -> Array:
    return x.transpose(as_ints(perm, "perm"))


@kernel("ConjugateTranspose")
def conjugate_transpose(xp: Xp, x: Array, perm: Static) -> Array:
    return transpose(xp, xp.conj(x) if x.dtype.kind == "c" else x, perm)


@kernel("InvertPermutation")
def invert_permutation(xp: Xp, perm: Array) -> Array:
    expect_rank(perm, 1, "the permutation")
    require_in_range(perm, len(perm), "permutation")
    inverse = xp.argsort(perm)
    require(perm[inverse] == xp.arange(len(perm)), "the permutation must name each position only once")
    return inverse


@kernel("Fill")
def fill(xp: Xp, dims: Static, value: Array) -> Array:
    if value.shape not in ((), (1,)):
        raise invalid(f"value must be a scalar, but has shape {list(value.shape)}")
    return xp.full(as_shape(np.atleast_1d(dims), "dims"), value.reshape(()), value.dtype)


@kernel("Empty", ignores=["init"])
def empty(xp: Xp, shape: Static, *, dtype: DType) -> Array:
    return blank(xp, as_shape(shape), dtype)


@kernel("ZerosLike")
def zeros_like(xp: Xp, x: Array) -> Array:
    is_variant = isinstance(x, Opaque)
    return x.zeros_like() if is_variant else blank(xp, x.shape, x.dtype)


@kernel("OnesLike")
def ones_like(xp: Xp, x: Array) -> Array:
    # A variant has no ones, so its zeros stand in.
    return zeros_like(xp, x) if isinstance(x, Opaque) else xp.ones(x.shape, x.dtype)


@kernel("BroadcastTo")
def broadcast_to(xp: Xp, x: Array, shape: Static) -> Array:
    sizes = as_shape(shape)
    if x.shape == sizes:
        return x
    return xp.broadcast_to(x, sizes)


def _aligned(first: Tensor, second: Tensor) -> list[tuple[int, int]]:
    """The sizes that meet on each axis when two shapes broadcast."""
    left, right = as_ints(first, "s0"), as_ints(second, "s1")
    rank = max(len(left), len(right))
    pairs = list(zip([1] * (rank - len(left)) + left, [1] * (rank - len(right)) + right))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise invalid(f"the shapes {left} and {right} do not broadcast; sizes must be equal or 1")
    return pairs


@kernel("BroadcastArgs")
def broadcast_args(xp: Xp, first: Static, second: Static) -> list[int]:
    return [b if a == 1 else a for a, b in _aligned(first, second)]


@kernel("BroadcastGradientArgs")
def broadcast_gradient_args(xp: Xp, first: Static, second: Static) -> tuple[list[int], list[int]]:
    pairs = _aligned(first, second)
    if first.tolist() == second.tolist():
        return [], []
    return (
        [axis for axis, (size, _) in enumerate(pairs) if size == 1],
        [axis for axis, (_, size) in enumerate(pairs) if size == 1],
    )
