"""Arithmetic on sparse tensors."""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.arrays.gathering import flat_positions
from fnmesh_worker.kernels.arrays.scattering import scattered
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.layout import as_axis, expect_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, host_kernel, kernel
from fnmesh_worker.kernels.sparse.coordinates import (
    distinct,
    require_inside,
    row_major_order,
    sparse_shape,
    union,
    values_at,
)


def _widened(x: Array) -> Array:
    """Sums of 16-bit floats would lose most of their terms."""
    return x.astype(np.float32) if x.dtype in (np.float16, dtypes.BFLOAT16) else x


def _aligned(a: tuple[Tensor, Tensor, Tensor], b: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Returns the coordinates that either sparse tensor has, the values of each there, and where both have
    one.
    """
    if sparse_shape(*a) != sparse_shape(*b) or not len(a[2]):
        raise invalid(f"the operands must have one shape, not a scalar's: {a[2].tolist()}, {b[2].tolist()}")
    indices, a_places, b_places = union(a[0], b[0])
    values, present = np.zeros((2, len(indices)), a[1].dtype), np.zeros((2, len(indices)), bool)
    for side, (places, given) in enumerate([(a_places, a[1]), (b_places, b[1])]):
        np.add.at(values[side], places, given)
        present[side, places] = True
    return indices, values[0], values[1], present[0] & present[1]


@host_kernel("SparseAdd")
def add(
    a_indices: Tensor,
    a_values: Tensor,
    a_shape: Tensor,
    b_indices: Tensor,
    b_values: Tensor,
    b_shape: Tensor,
    threshold: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    expect_rank(threshold, 0, "thresh")
    indices, a, b, shared = _aligned((a_indices, a_values, a_shape), (b_indices, b_values, b_shape))
    total = a + b
    kept = ~shared | (abs(total) >= threshold)
    return indices[kept], total[kept], a_shape


@host_kernel("SparseAddGrad")
def add_grad(grad: Tensor, a_indices: Tensor, b_indices: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    expect_rank(indices, 2, "sum_indices")
    expect_shape(grad, [len(indices)], "backprop_val_grad")
    return values_at(a_indices, indices, grad), values_at(b_indices, indices, grad)


def _declare_extreme(op: str, pick: np.ufunc) -> None:
    @host_kernel(op)
    def extreme(
        a_indices: Tensor,
        a_values: Tensor,
        a_shape: Tensor,
        b_indices: Tensor,
        b_values: Tensor,
        b_shape: Tensor,
    ) -> tuple[Tensor, Tensor]:
        indices, a, b, _ = _aligned((a_indices, a_values, a_shape), (b_indices, b_values, b_shape))
        return indices, pick(a, b)


_declare_extreme("SparseSparseMaximum", np.maximum)
_declare_extreme("SparseSparseMinimum", np.minimum)


@kernel("SparseTensorDenseAdd")
def add_to_dense(xp: Xp, indices: Array, values: Array, shape: Static, dense: Array) -> Array:
    sizes = sparse_shape(indices, values, shape)
    expect_shape(dense, sizes, "the dense operand")
    return scattered(xp, dense, len(sizes), flat_positions(xp, indices, sizes), values, "add")


def _divide(xp: Xp, a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return a / b
    require(b != 0, "the dense operand holds a zero, and integers cannot be divided by it")
    return (a - xp.fmod(a, b)) // b


def _declare_with_dense(op: str, combine: Callable[[Xp, Array, Array], Array]) -> None:
    @kernel(op)
    def with_dense(xp: Xp, indices: Array, values: Array, shape: Static, dense: Array) -> Array:
        sizes = sparse_shape(indices, values, shape)
        added = len(sizes) - dense.ndim
        if (
            not sizes
            or added < 0
            or any(own not in (1, size) for own, size in zip(dense.shape, sizes[added:]))
        ):
            raise invalid(f"the dense operand's shape {list(dense.shape)} must broadcast to {list(sizes)}")
        require_inside(indices, sizes)
        if not dense.size:
            return values
        at = tuple(indices[:, added + axis] if size > 1 else 0 for axis, size in enumerate(dense.shape))
        return combine(xp, values, dense[at])


_declare_with_dense("SparseDenseCwiseAdd", lambda xp, a, b: a + b)
_declare_with_dense("SparseDenseCwiseMul", lambda xp, a, b: a * b)
_declare_with_dense("SparseDenseCwiseDiv", _divide)


@kernel("SparseTensorDenseMatMul")
def matmul(
    xp: Xp, indices: Array, values: Array, shape: Static, dense: Array, *, adjoint_a: bool, adjoint_b: bool
) -> Array:
    sizes = sparse_shape(indices, values, shape)
    expect_shape(shape, [2], "a_shape")
    expect_rank(dense, 2, "b")
    values, dense = _widened(values), _widened(dense)
    if adjoint_a:
        indices, values, sizes = indices[:, ::-1], values.conj(), sizes[::-1]
    if adjoint_b:
        dense = dense.conj().T
    if sizes[1] != len(dense):
        raise invalid(f"cannot multiply {list(sizes)} by {list(dense.shape)}; the inner sizes must be equal")
    if not (sizes[0] and dense.size and values.size):
        return xp.zeros((sizes[0], dense.shape[1]), dense.dtype)
    require_inside(indices, sizes)
    rows, columns = indices.T
    if xp is np:
        return scipy.sparse.coo_matrix((values, (rows, columns)), sizes) @ dense
    return xp.zeros((sizes[0], dense.shape[1]), dense.dtype).at[rows].add(values[:, None] * dense[columns])


def _fold(combine: np.ufunc, values: Tensor, groups: Tensor) -> Tensor:
    """Combines the values of each group. Groups are numbered from zero, and none is empty."""
    order = groups.argsort(kind="stable")
    counts = np.bincount(groups)
    folded: Tensor = combine.reduceat(_widened(values)[order], counts.cumsum() - counts)
    return folded


def _declare_reduction(op: str, combine: np.ufunc) -> None:
    @host_kernel(f"{op}Sparse")
    def to_sparse(
        indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, *, keep_dims: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        rank = len(sparse_shape(indices, values, shape))
        if axes.ndim > 1:
            raise invalid(f"reduction_axes must be a scalar or a vector, but has shape {list(axes.shape)}")
        kept = np.ones(rank, bool)
        kept[[as_axis(axis, rank) for axis in axes.ravel().tolist()]] = False
        remaining, groups = distinct(indices * kept if keep_dims else indices[:, kept])
        return (
            remaining,
            _fold(combine, values, groups),
            np.where(kept, shape, 1) if keep_dims else shape[kept],
        )

    @host_kernel(op)
    def to_dense(indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
        indices, values, shape = to_sparse(indices, values, shape, axes, keep_dims=keep_dims)
        dense = np.zeros(shape, values.dtype)
        dense.reshape(-1)[flat_positions(np, indices, dense.shape)] = values
        return dense


_declare_reduction("SparseReduceSum", np.add)
_declare_reduction("SparseReduceMax", np.maximum)


@host_kernel("SparseSoftmax")
def softmax(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    if len(sparse_shape(indices, values, shape)) < 2:
        raise invalid(f"the logits must have rank 2 or more, but have shape {shape.tolist()}")
    # TensorFlow answers in row-major order, whatever the order of the input.
    order = row_major_order(indices)
    logits, (_, rows) = _widened(values)[order], distinct(indices[order, :-1])
    weights = np.exp(logits - _fold(np.maximum, logits, rows)[rows])
    shares: Tensor = weights / _fold(np.add, weights, rows)[rows]
    return shares
