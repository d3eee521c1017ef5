"""Factorizes and solves all the matrices of a large batch together, one column after another.

A call of LAPACK costs several microseconds for each matrix, which is many times the work on a small one.
Inside these functions the batch is the last axis, so that NumPy's inner loops are long.
"""

import math

import numpy as np

from fnmesh_protos.tensors import Tensor

# The NumPy calls for one column take as long as the calls of LAPACK for this many matrices.
_MATRICES_PER_COLUMN = 8
# A matrix with more multiplications than this is worth a call of its own.
_MOST_PRODUCTS = 1 << 12


def are_many(matrices: Tensor, columns: int) -> bool:
    """Returns whether a batch is quicker here, if each matrix works on so many columns."""
    *batch, _, size = matrices.shape
    is_small = 0 < size * size * columns <= _MOST_PRODUCTS
    return bool(is_small and math.prod(batch) >= _MATRICES_PER_COLUMN * size)


def _batch_last(x: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[-2:]).transpose(1, 2, 0).copy()


def _batch_first(x: Tensor, like: Tensor) -> Tensor:
    return np.ascontiguousarray(x.transpose(2, 0, 1)).reshape(like.shape)


def cholesky(x: Tensor) -> Tensor:
    """Reads the lower triangles. The factor of a matrix that is not positive definite is NaN."""
    work = _batch_last(x)
    failed = np.zeros(work.shape[-1], bool)
    for j in range(len(work)):
        column = work[j:, j]
        column -= (work[j:, :j] * work[j, :j].conj()).sum(1)
        failed |= column[0].real <= 0
        root = np.sqrt(column[0].real)
        column /= root
        column[0] = root
    work[..., failed] = np.nan
    return np.tril(_batch_first(work, x))


def lu(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both factors in one matrix, and the order of the rows that partial pivoting chose."""
    work = _batch_last(x)
    size, _, count = work.shape
    order, each = np.arange(size)[:, None].repeat(count, 1), np.arange(count)
    for j in range(size - 1):
        column = work[j:, j]
        pivots = j + (abs(column.real) + abs(column.imag)).argmax(0)  # as LAPACK chooses them
        for rows in (work, order[:, None]):
            rows[j], rows[pivots, :, each] = rows[pivots, :, each].T, rows[j].T.copy()
        work[j + 1 :, j] /= work[j, j]
        work[j + 1 :, j + 1 :] -= work[j + 1 :, j, None] * work[j, j + 1 :]
    return _batch_first(work, x), order.T.reshape(x.shape[:-1])


def triangular_solve(matrices: Tensor, rhs: Tensor, lower: bool) -> Tensor:
    triangles, solution = _batch_last(matrices), _batch_last(rhs)
    # With its rows and columns reversed, an upper triangle is a lower one.
    triangles, rows = (triangles, solution) if lower else (triangles[::-1, ::-1], solution[::-1])
    for j in range(len(rows)):
        rows[j] /= triangles[j, j]
        rows[j + 1 :] -= triangles[j + 1 :, j, None] * rows[j]
    return _batch_first(solution, rhs)
