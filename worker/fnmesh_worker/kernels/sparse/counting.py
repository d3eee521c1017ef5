"""Counting values row by row, where the input or the result is sparse or ragged."""

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.layout import as_int
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.sparse.coordinates import distinct, require_inside, sparse_shape
from fnmesh_worker.kernels.sparse.ragged import check_nesting, row_ids


def _weights(values: Tensor, weights: Tensor) -> Tensor:
    """Returns a flat weight for each value. No weights at all stand for ones."""
    require(values >= 0, "the values to count must not be negative")
    if not weights.size:
        return np.ones(values.size, weights.dtype)
    if weights.size != values.size:
        raise invalid(f"there must be no weights, or {values.size}, one for each value, not {weights.size}")
    return weights.ravel()


def _sparse_rows(indices: Tensor, values: Tensor, shape: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Returns the row of each value, and the shape of the batch: a vector is one row, with no batch axis."""
    sizes = sparse_shape(indices, values, shape)
    if not sizes:
        raise invalid("dense_shape must have at least one element")
    require_inside(indices, sizes)
    return (indices[:, 0], sizes[:1]) if len(sizes) > 1 else (np.zeros(len(values), np.int64), ())


def _ragged_rows(splits: Tensor, values: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    check_nesting([splits], values.ravel())
    return row_ids(splits), (len(splits) - 1,)


def _dense_counts(
    rows: Tensor, batch: tuple[int, ...], values: Tensor, size: Tensor, weights: Tensor, binary: bool
) -> Tensor:
    bins = as_int(size, "size")
    if bins < 0:
        raise invalid(f"size must not be negative, but is {bins}")
    weights, values = _weights(values, weights), values.ravel()
    counts = np.zeros((*batch, bins), weights.dtype)
    kept = values < bins
    positions = rows[kept] * bins + values[kept]
    if binary:
        counts.reshape(-1)[positions] = 1
    else:
        np.add.at(counts.reshape(-1), positions, weights[kept])
    return counts


@host_kernel("SparseBincount")
def sparse_bincount(
    indices: Tensor, values: Tensor, shape: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool
) -> Tensor:
    return _dense_counts(*_sparse_rows(indices, values, shape), values, size, weights, binary_output)


@host_kernel("RaggedBincount")
def ragged_bincount(
    splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool
) -> Tensor:
    return _dense_counts(*_ragged_rows(splits, values), values, size, weights, binary_output)


def _sparse_counts(
    rows: Tensor, batch: tuple[int, ...], values: Tensor, weights: Tensor, least: int, most: int, binary: bool
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    weights, values = _weights(values, weights), values.ravel()
    kept = (values < most) | (most < 0)
    indices, places = distinct(np.column_stack([rows, values])[kept])
    counts = np.full(len(indices), binary, weights.dtype)
    if not binary:
        np.add.at(counts, places, weights[kept])
    bins = max(int(values.max(initial=0)) + 1, least) if most < 0 else most
    return indices if batch else indices[:, 1:], counts, (*batch, bins)


@host_kernel("DenseCountSparseOutput")
def count_dense(
    values: Tensor, weights: Tensor, *, minlength: int, maxlength: int, binary_output: bool
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    if values.ndim not in (1, 2) or values.shape[:-1] == (0,):
        raise invalid(f"values must be a vector, or a matrix with rows, but has shape {list(values.shape)}")
    rows = np.arange(values.size) // max(values.shape[-1], 1)
    return _sparse_counts(rows, values.shape[:-1], values, weights, minlength, maxlength, binary_output)


@host_kernel("SparseCountSparseOutput")
def count_sparse(
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    weights: Tensor,
    *,
    minlength: int,
    maxlength: int,
    binary_output: bool,
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    rows, batch = _sparse_rows(indices, values, shape)
    return _sparse_counts(rows, batch, values, weights, minlength, maxlength, binary_output)


@host_kernel("RaggedCountSparseOutput")
def count_ragged(
    splits: Tensor, values: Tensor, weights: Tensor, *, minlength: int, maxlength: int, binary_output: bool
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    rows, batch = _ragged_rows(splits, values)
    if batch == (0,):
        raise invalid("splits must describe at least one row")
    return _sparse_counts(rows, batch, values, weights, minlength, maxlength, binary_output)
