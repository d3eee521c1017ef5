"""Factorizations, solvers and functions of dense matrices. Each op takes a batch of them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.linalg import small_matrices
from fnmesh_worker.kernels.registry import Array, Xp, host_kernel, kernel


def matrices(x: Array) -> Array:
    """Checks the rank, and widens 16-bit floats, which LAPACK lacks."""
    if x.ndim < 2:
        raise invalid(f"expected a matrix or a batch of them, not shape {list(x.shape)}")
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def _square(x: Array) -> Array:
    if x.ndim >= 2 and x.shape[-1] != x.shape[-2]:
        raise invalid(f"expected square matrices, not shape {list(x.shape)}")
    return matrices(x)


def _right_sides(matrix: Array, rhs: Array) -> Array:
    if rhs.shape[:-1] != matrix.shape[:-1]:
        raise invalid(f"shapes {list(matrix.shape)} and {list(rhs.shape)} may differ only in their last axis")
    return matrices(rhs)


def broadcast_batches(xp: Xp, matrix: Array, rhs: Array) -> list[Array]:
    """Broadcasts the batches of a solver whose matrices have a column for each equation."""
    matrix, rhs = matrices(matrix), matrices(rhs)
    if matrix.shape[-1] != rhs.shape[-2]:
        raise invalid(f"rhs must have {matrix.shape[-1]} rows to match the matrix, not {rhs.shape[-2]}")
    batch = np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    return [xp.broadcast_to(x, batch + x.shape[-2:]) for x in (matrix, rhs)]


def _adjoint(x: Array) -> Array:
    return x.mT.conj()


def _each_matrix(function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """Maps a function whose result has the shape and dtype of its last argument."""
    results = np.empty(batches[-1].shape, batches[-1].dtype)
    for index in np.ndindex(results.shape[:-2]) if results.size else ():
        results[index] = function(*(batch[index] for batch in batches))
    return results


def _with_hermitian_gradient(x: Array) -> Array:
    """Returns the matrix unchanged.

    Cholesky reads one triangle, but TensorFlow shares its gradient between both.
    """
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: (tangent + _adjoint(tangent)) / 2)
    return identity(x)


def _unwanted(x: Array) -> Tensor:
    """Returns a stand-in for an output.

    TensorFlow returns a scalar in place of an output that was not asked for.
    """
    return np.zeros((), x.dtype)


@kernel("Cholesky")
def cholesky(xp: Xp, x: Array) -> Array:
    """Computes Cholesky factors. A matrix that is not positive definite gives NaN, and no error."""
    x = _square(x)
    if xp is not np:
        return jax.lax.linalg.cholesky(_with_hermitian_gradient(x), symmetrize_input=False)
    if small_matrices.are_many(x, x.shape[-1]):
        return small_matrices.cholesky(x)
    from scipy.linalg import get_lapack_funcs

    def factor(matrix: Tensor) -> Any:
        lower, failed = get_lapack_funcs("potrf", dtype=x.dtype)(matrix, lower=True)
        return np.tril(np.full_like(matrix, np.nan)) if failed else lower

    return _each_matrix(factor, x)


@kernel("CholeskyGrad")
def cholesky_grad(xp: Xp, factor: Array, grad: Array) -> Array:
    factor = xp.tril(_square(factor))
    middle = xp.tril(factor.mT @ xp.tril(_square(_right_sides(factor, grad))))
    middle = (middle + xp.tril(middle, -1).mT) / 2
    half = triangular_solve(xp, factor, middle, lower=True, adjoint=True)
    return triangular_solve(xp, factor, half.mT, lower=True, adjoint=True)


def _unless_nan(xp: Xp, x: Array, results: Array) -> Array:
    """Returns the result for each matrix, or NaN if it holds one. A GPU's LU can take a NaN for zero."""
    return xp.where(xp.isnan(x).any((-2, -1)), np.nan, results)


@kernel("Lu")
def lu(xp: Xp, x: Array) -> tuple[Array, Array]:
    x = _square(x)
    if not x.size:
        return x, np.zeros(x.shape[:-1], np.int32)
    packed: Array
    order: Array
    if xp is np and small_matrices.are_many(x, x.shape[-1]):
        packed, order = small_matrices.lu(x)
    elif xp is np:
        import scipy.linalg

        inverse_order, lower, upper = scipy.linalg.lu(x, p_indices=True, check_finite=False)
        packed, order = xp.tril(lower, -1) + upper, xp.argsort(inverse_order)
    else:
        packed, _, order = jax.lax.linalg.lu(x)
    pivots = _unless_nan(xp, x, abs(xp.linalg.diagonal(packed)).min(-1))
    require(pivots > 0, "Input is not invertible: a pivot is zero or NaN")
    return packed, order


@kernel("MatrixSolve")
def solve(xp: Xp, matrix: Array, rhs: Array, *, adjoint: bool) -> Array:
    matrix = _adjoint(_square(matrix)) if adjoint else _square(matrix)
    rhs = _right_sides(matrix, rhs)
    if not rhs.size:
        return rhs
    lu(xp, matrix)  # so that both backends refuse the same matrices
    return xp.linalg.solve(matrix, rhs)


@kernel("MatrixInverse")
def inverse(xp: Xp, x: Array, *, adjoint: bool) -> Array:
    identity = xp.eye(_square(x).shape[-1], dtype=x.dtype)
    return solve(xp, x, xp.broadcast_to(identity, x.shape), adjoint=adjoint)


@kernel("MatrixTriangularSolve")
def triangular_solve(xp: Xp, matrix: Array, rhs: Array, *, lower: bool, adjoint: bool) -> Array:
    """Solves triangular systems. A zero on the diagonal gives infinities or NaN, and no error."""
    matrix = _square(matrix)
    repeated, rhs = broadcast_batches(xp, matrix, rhs)
    if xp is not np:
        return jax.lax.linalg.triangular_solve(
            repeated, rhs, left_side=True, lower=lower, transpose_a=adjoint, conjugate_a=adjoint
        )
    if matrix.size < repeated.size:
        solution = _substitute_shared(matrix, rhs, lower, adjoint)
        # With more columns, BLAS can turn an infinity into NaN.
        if np.isfinite(solution).all():
            return solution
    return _substitute(repeated, rhs, lower, adjoint)


def _substitute_shared(matrix: Tensor, rhs: Tensor, lower: bool, adjoint: bool) -> Tensor:
    """Makes more columns of the batch axes that share a matrix, as the points of a Gaussian's density do."""
    matrix = matrix.reshape((1,) * (rhs.ndim - matrix.ndim) + matrix.shape)
    shared = tuple(axis for axis in range(rhs.ndim - 2) if matrix.shape[axis] != rhs.shape[axis])
    own, last = matrix.squeeze(shared), range(-len(shared), 0)
    moved = np.moveaxis(rhs, shared, last)
    columns = moved.reshape(*own.shape[:-1], math.prod(moved.shape[own.ndim - 1 :]))
    return np.moveaxis(_substitute(own, columns, lower, adjoint).reshape(moved.shape), last, shared)


def _substitute(matrix: Tensor, rhs: Tensor, lower: bool, adjoint: bool) -> Tensor:
    if small_matrices.are_many(matrix, rhs.shape[-1]):
        return small_matrices.triangular_solve(_adjoint(matrix) if adjoint else matrix, rhs, lower != adjoint)
    from scipy.linalg import get_blas_funcs

    trsm = get_blas_funcs("trsm", dtype=matrix.dtype)
    return _each_matrix(lambda a, b: trsm(1, a, b, lower=lower, trans_a=2 * adjoint), matrix, rhs)


@kernel("MatrixSolveLs")
def least_squares(xp: Xp, matrix: Array, rhs: Array, l2_regularizer: Array, *, fast: bool) -> Array:
    matrix = matrices(matrix)
    rhs = _right_sides(matrix, rhs)
    if l2_regularizer.ndim:
        raise invalid(f"l2_regularizer must be a scalar, not of shape {list(l2_regularizer.shape)}")
    require(l2_regularizer >= 0, "l2_regularizer must not be negative")
    height, width = matrix.shape[-2:]
    if not matrix.size or not rhs.size:
        return _adjoint(matrix) @ rhs
    if not fast:
        return xp.linalg.pinv(matrix, rtol=min(height, width) * np.finfo(matrix.dtype).eps) @ rhs
    tall = height >= width
    gram = _adjoint(matrix) @ matrix if tall else matrix @ _adjoint(matrix)
    root = cholesky(xp, gram + l2_regularizer.astype(gram.dtype) * xp.eye(gram.shape[-1], dtype=gram.dtype))
    require(
        ~xp.isnan(root) | xp.isnan(gram).any(),
        "the matrix is rank deficient or ill-conditioned; set fast=False or a larger l2_regularizer",
    )
    half = triangular_solve(xp, root, _adjoint(matrix) @ rhs if tall else rhs, lower=True, adjoint=False)
    solution = triangular_solve(xp, root, half, lower=True, adjoint=True)
    return solution if tall else _adjoint(matrix) @ solution


@kernel("MatrixDeterminant")
def determinant(xp: Xp, x: Array) -> Array:
    return _unless_nan(xp, x, xp.linalg.det(_square(x)))


@kernel("LogMatrixDeterminant")
def log_determinant(xp: Xp, x: Array) -> tuple[Array, Array]:
    sign, log_abs = xp.linalg.slogdet(_square(x))
    log_abs = _unless_nan(xp, x, log_abs)
    return xp.where(xp.isnan(log_abs), log_abs, sign), log_abs


@kernel("Qr")
def qr(xp: Xp, x: Array, *, full_matrices: bool) -> tuple[Array, ...]:
    return tuple(xp.linalg.qr(matrices(x), "complete" if full_matrices else "reduced"))


@kernel("Svd")
def svd(xp: Xp, x: Array, *, compute_uv: bool, full_matrices: bool) -> tuple[Array, ...]:
    # LAPACK fails or hangs on a matrix that is not finite, where TensorFlow gives NaN.
    finite = xp.isfinite(matrices(x)).all((-2, -1))[..., None, None]
    x = xp.where(finite, matrices(x), 0)
    if not compute_uv:
        return xp.where(finite[..., 0], xp.linalg.svd(x, compute_uv=False), np.nan), *[_unwanted(x)] * 2
    u, s, vh = xp.linalg.svd(x, full_matrices=full_matrices)
    return xp.where(finite[..., 0], s, np.nan), *(xp.where(finite, y, np.nan) for y in (u, _adjoint(vh)))


@kernel("SelfAdjointEigV2")
def eigh(xp: Xp, x: Array, *, compute_v: bool) -> tuple[Array, Array]:
    x = _square(x)
    require(xp.isfinite(xp.tril(x)), "the eigendecomposition failed: the matrix is not finite")
    x = xp.tril(x) + _adjoint(xp.tril(x, -1))
    return xp.linalg.eigh(x) if compute_v else (xp.linalg.eigvalsh(x), _unwanted(x))


@kernel("SelfAdjointEig")
def packed_eigh(xp: Xp, x: Array) -> Array:
    values, vectors = eigh(xp, x, compute_v=True)
    return xp.concatenate([values[..., None, :], vectors], -2)


@kernel("Eig")
def eig(xp: Xp, x: Array, *, compute_v: bool) -> tuple[Array, Array]:
    """Returns eigenvalues in order of magnitude.

    So are TensorFlow's for complex input; for real input they have no order.
    """
    x = _square(x)
    finite = xp.isfinite(x)
    require(finite, "the eigendecomposition failed: the matrix is not finite")
    x = xp.where(finite, x, 0)
    values, vectors = xp.linalg.eig(x) if compute_v else (xp.linalg.eigvals(x), _unwanted(x))
    order = xp.argsort(abs(values), stable=True)
    if compute_v:
        vectors = xp.take_along_axis(vectors, order[..., None, :], -1)
    return xp.take_along_axis(values, order, -1), vectors


def _matrix_function(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a function to matrices.

    It gives NaN for one that is not finite, or that is real and has no real result.
    """

    def apply(matrix: Tensor) -> Any:
        if not np.isfinite(matrix).all():
            return np.nan
        result = function(matrix.astype(np.result_type(matrix, np.float64)))
        if np.iscomplexobj(matrix):
            return result
        # Rounding can take a zero eigenvalue just below zero.
        is_real = abs(result.imag).max() <= np.sqrt(np.finfo(np.float64).eps) * abs(result).max()
        return result.real if is_real else np.nan

    return _each_matrix(apply, _square(x))


@host_kernel("MatrixSquareRoot")
def square_root(x: Tensor) -> Tensor:
    from scipy.linalg import sqrtm

    return _matrix_function(sqrtm, x)


@host_kernel("MatrixLogarithm")
def logarithm(x: Tensor) -> Tensor:
    from scipy.linalg import logm

    return _matrix_function(logm, x)


@host_kernel("MatrixExponential")
def exponential(x: Tensor) -> Tensor:
    from scipy.linalg import expm

    return _matrix_function(expm, x)
