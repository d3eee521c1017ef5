"""Ops that give a tensor another shape, fill a shape, or work out how shapes broadcast."""

import math
from collections import Counter

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.layout import as_axis, as_ints, as_shape, blank, expect_rank
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.lists import SymbolicList
from fnmesh_worker.onnx.values import INT64, Dim, Size, Value, emit
from fnmesh_worker.values.opaque import Opaque

# The source of the axes that a broadcast has stretched. It has the operand's sizes and the other's.
UNBROADCAST = "axes of a broadcast"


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


@onnx_form("Reshape")
def reshape_form(x: Value, shape: Value) -> Value:
    if shape.ndim == 1 and isinstance(shape.shape[0], Size):
        return emit("Reshape", [x, ox.cast(shape, INT64)], None, allowzero=1)
    sizes = ox.integers(shape) if shape.ndim else [ox.integer(shape)]
    if all(map(values.is_natural, sizes)):
        return ox.reshape(x, sizes)
    values.require(0 not in sizes)  # beside a -1, only the kernel knows TensorFlow's rule
    stated = [size if values.is_natural(size) else None for size in sizes]
    if -1 in sizes and stated.count(None) == 1 and x.dims is not None:
        given = math.prod(size for size in sizes if size != -1)
        if (missing := _exact_quotient(x.size, given)) is not None:
            values.require(given >= 1)
            return ox.reshape(x, [missing if size == -1 else size for size in sizes])
    return emit("Reshape", [x, ox.from_elements(sizes)], stated, allowzero=1)


def _exact_quotient(total: Dim, part: Dim) -> Dim | None:
    """Returns the quotient, if the one size is plainly a multiple of the other."""
    (a, ours), (b, theirs) = values.factors_of(total), values.factors_of(part)
    if not b or a % b or Counter(theirs) - Counter(ours):
        return None
    return values.product_of(a // b, (Counter(ours) - Counter(theirs)).elements())


@kernel("ExpandDims")
def expand_dims(xp: Xp, x: Array, dim: Static) -> Array:
    axis = as_axis(dim.item(), x.ndim + 1, "dim")
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


@kernel("Squeeze")
def squeeze(xp: Xp, x: Array, *, squeeze_dims: tuple[int, ...]) -> Array:
    return x.squeeze(tuple({as_axis(axis, x.ndim) for axis in squeeze_dims}) or None)


@onnx_form("ExpandDims")
def expand_dims_form(x: Value, dim: Value) -> Value:
    axis = as_axis(ox.known(dim).item(), x.ndim + 1, "dim")
    return ox.with_new_axes(x, [axis])


@onnx_form("Squeeze")
def squeeze_form(x: Value, *, squeeze_dims: tuple[int, ...]) -> Value:
    axes = {as_axis(axis, x.ndim) for axis in squeeze_dims}
    axes = axes or {axis for axis, size in enumerate(x.shape) if ox.fixed(size) == 1}
    values.require_equal([x.shape[axis] for axis in axes], [1] * len(axes))
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return emit("Squeeze", [x, values.constant(sorted(axes), INT64)], shape) if axes else x


@kernel("Transpose")
def transpose(xp: Xp, x: Array, perm: Static) -> Array:
    return x.transpose(as_ints(perm, "perm"))


@kernel("ConjugateTranspose")
def conjugate_transpose(xp: Xp, x: Array, perm: Static) -> Array:
    return transpose(xp, xp.conj(x) if x.dtype.kind == "c" else x, perm)


@onnx_form("Transpose", "ConjugateTranspose")
def transpose_form(x: Value, perm: Value) -> Value:
    return ox.transpose(x, as_ints(ox.known(perm), "perm"))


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


@onnx_form("Fill")
def fill_form(dims: Value, value: Value) -> Value:
    values.require(value.ndim == 0)
    return ox.broadcast_to(value, ox.integers(dims))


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


@onnx_form("ZerosLike")
def zeros_like_form(x: Value | SymbolicList) -> Value | SymbolicList:
    return x.zeros() if isinstance(x, SymbolicList) else ox.full(x.shape, 0, x.dtype)


@onnx_form("OnesLike")
def ones_like_form(x: Value) -> Value:
    return ox.full(x.shape, 1, x.dtype)


@kernel("BroadcastTo")
def broadcast_to(xp: Xp, x: Array, shape: Static) -> Array:
    sizes = as_shape(shape)
    if x.shape == sizes:
        return x
    return xp.broadcast_to(x, sizes)


@onnx_form("BroadcastTo")
def broadcast_to_form(x: Value, shape: Value) -> Value:
    sizes = ox.integers(shape)
    values.require(x.ndim <= len(sizes))
    for size, wanted in zip(reversed(x.shape), reversed(sizes)):
        if size not in (1, wanted):
            values.require(_is_one(size) | ox.equal(values.as_vector(size), values.as_vector(wanted)))
    return ox.broadcast_to(x, sizes)


def _is_one(size: Dim) -> Value:
    return ox.equal(values.as_vector(size), 1)


def _aligned(first: Tensor, second: Tensor) -> list[tuple[int, int]]:
    """Returns the sizes that meet on each axis when two shapes broadcast."""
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


def _aligned_form(first: Value, second: Value) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """Returns two shapes at one rank, checked to broadcast, and the shape that they broadcast to."""
    left, right = ox.integers(first), ox.integers(second)
    rank = max(len(left), len(right))
    left, right = [1] * (rank - len(left)) + left, [1] * (rank - len(right)) + right
    both = []
    for a, b in zip(left, right):
        if a == b or 1 in (a, b):
            both.append(b if a == 1 else a)
            continue
        ours, theirs = values.as_vector(a), values.as_vector(b)
        values.require(_is_one(a) | _is_one(b) | ox.equal(ours, theirs))
        both.append(Size.of(ox.where(_is_one(a), theirs, ours)))
    return left, right, both


@onnx_form("BroadcastArgs")
def broadcast_args_form(first: Value, second: Value) -> Value:
    return ox.from_elements(_aligned_form(first, second)[2])


@onnx_form("BroadcastGradientArgs")
def broadcast_gradient_args_form(first: Value, second: Value, *, T: DType) -> list[Value]:
    left, right, _ = _aligned_form(first, second)
    ours, theirs = ox.from_elements(left), ox.from_elements(right)
    if first.shape == second.shape and left == right:
        return [values.constant([], T)] * 2
    differ = values.constant(True)
    if first.shape == second.shape:
        differ = ~ox.reduce("ReduceMin", ox.equal(ours, theirs), [0])
    results = []
    for vector, operand, other in ((ours, left, right), (theirs, right, left)):
        axes = emit("Compress", [values.constant(range(len(left)), T), ox.equal(vector, 1) & differ], [None])
        axes.source = UNBROADCAST, (operand, other)
        results.append(axes)
    return results
