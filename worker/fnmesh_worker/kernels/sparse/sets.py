"""Ops that treat the last axis of a tensor as a set, or as a sequence to compare with another."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.arrays.finding import labels
from fnmesh_worker.kernels.layout import expect_min_rank
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.sparse.coordinates import (
    distinct,
    ranks_in_runs,
    require_inside,
    require_ordered,
    sparse_shape,
)

Sparse: TypeAlias = tuple[Tensor, Tensor, tuple[int, ...]]

_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "a-b": np.setdiff1d,
    "b-a": lambda a, b: np.setdiff1d(b, a),
    "intersection": np.intersect1d,
    "union": np.union1d,
}


class _Groups(NamedTuple):
    """The values of a tensor, each with the flat position of its group among all but the last axis."""

    shape: tuple[int, ...]
    owners: Tensor
    values: Tensor


def _from_dense(x: Tensor) -> _Groups:
    expect_min_rank(x, 2, "a tensor of sets")
    return _Groups(x.shape[:-1], np.arange(math.prod(x.shape[:-1])).repeat(x.shape[-1]), x.ravel())


def _owners(indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    require_inside(indices[:, :-1], shape)
    return np.ravel_multi_index(tuple(indices.T[:-1]), shape) if len(indices) else np.zeros(0, np.int64)


def _batched_shape(indices: Tensor, values: Tensor, shape: Tensor) -> tuple[int, ...]:
    sizes = sparse_shape(indices, values, shape)
    if len(sizes) < 2:
        raise invalid(f"the sparse tensor must have rank 2 or more, but has shape {list(sizes)}")
    return sizes


def _from_sparse(indices: Tensor, values: Tensor, shape: Tensor, ordered: bool) -> _Groups:
    sizes = _batched_shape(indices, values, shape)
    require_inside(indices, sizes)
    if ordered:
        require_ordered(np, indices)
    return _Groups(sizes[:-1], _owners(indices, sizes[:-1]), values)


def _combined(a: _Groups, b: _Groups, operation: str) -> Sparse:
    if operation.lower() not in _OPERATIONS:
        raise invalid(f"set_operation must be one of {list(_OPERATIONS)}, but is {operation!r}")
    if a.shape != b.shape:
        raise invalid(
            f"the sets must agree in all but the last size, not {list(a.shape)} and {list(b.shape)}"
        )
    vocabulary, words = np.unique(np.concatenate([a.values, b.values]), return_inverse=True)
    members, places = distinct(np.column_stack([np.concatenate([a.owners, b.owners]), words]))
    kept = _OPERATIONS[operation.lower()](places[: len(a.values)], places[len(a.values) :])
    owners, words = members[kept].T
    ranks = ranks_in_runs(owners)
    indices = np.column_stack([*np.unravel_index(owners, [size or 1 for size in a.shape]), ranks])
    return indices, vocabulary[words], (*a.shape, ranks.max(initial=-1) + 1)


@host_kernel("DenseToDenseSetOperation", ignores=["validate_indices"])
def dense_with_dense(a: Tensor, b: Tensor, *, set_operation: str) -> Sparse:
    return _combined(_from_dense(a), _from_dense(b), set_operation)


@host_kernel("DenseToSparseSetOperation")
def dense_with_sparse(
    a: Tensor, indices: Tensor, values: Tensor, shape: Tensor, *, set_operation: str, validate_indices: bool
) -> Sparse:
    return _combined(_from_dense(a), _from_sparse(indices, values, shape, validate_indices), set_operation)


@host_kernel("SparseToSparseSetOperation")
def sparse_with_sparse(
    a_indices: Tensor,
    a_values: Tensor,
    a_shape: Tensor,
    b_indices: Tensor,
    b_values: Tensor,
    b_shape: Tensor,
    *,
    set_operation: str,
    validate_indices: bool,
) -> Sparse:
    a = _from_sparse(a_indices, a_values, a_shape, validate_indices)
    return _combined(a, _from_sparse(b_indices, b_values, b_shape, validate_indices), set_operation)


@host_kernel("SetSize")
def set_size(indices: Tensor, values: Tensor, shape: Tensor, *, validate_indices: bool) -> Tensor:
    sets = _from_sparse(indices, values, shape, validate_indices)
    members, _ = distinct(np.column_stack([sets.owners, labels(values)]))
    return np.bincount(members[:, 0], minlength=math.prod(sets.shape)).reshape(sets.shape)


def _sequences(owners: Tensor, symbols: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the sequences as the rows of a padded matrix, and their lengths."""
    lengths = np.bincount(owners, minlength=count)
    padded = np.full((count, lengths.max(initial=0)), -1)
    padded[owners, ranks_in_runs(owners)] = symbols
    return padded, lengths


@host_kernel("EditDistance")
def edit_distance(
    guess_indices: Tensor,
    guess_values: Tensor,
    guess_shape: Tensor,
    truth_indices: Tensor,
    truth_values: Tensor,
    truth_shape: Tensor,
    *,
    normalize: bool,
) -> Tensor:
    guess_sizes = _batched_shape(guess_indices, guess_values, guess_shape)
    truth_sizes = _batched_shape(truth_indices, truth_values, truth_shape)
    if len(guess_sizes) != len(truth_sizes):
        raise invalid(
            f"hypothesis and truth must have one rank, not {len(guess_sizes)} and {len(truth_sizes)}"
        )
    shape = tuple(map(max, guess_sizes[:-1], truth_sizes[:-1]))
    count = math.prod(shape)
    symbols = np.split(labels(np.concatenate([guess_values, truth_values])), [len(guess_values)])
    guesses, guess_lengths = _sequences(_owners(guess_indices, shape), symbols[0], count)
    truths, truth_lengths = _sequences(_owners(truth_indices, shape), symbols[1], count)
    # Levenshtein's table, one row at a time for all pairs. A running minimum accounts for insertions.
    columns = np.arange(truths.shape[1] + 1)
    costs = np.tile(columns, (count, 1))
    for step, symbol in enumerate(guesses.T):
        best = costs + 1
        np.minimum(best[:, 1:], costs[:, :-1] + (truths != symbol[:, None]), out=best[:, 1:])
        best = np.minimum.accumulate(best - columns, 1) + columns
        costs = np.where((step < guess_lengths)[:, None], best, costs)
    distances: Tensor = costs[np.arange(count), truth_lengths].astype(np.float32)
    if normalize:
        np.divide(distances, truth_lengths.astype(np.float32), out=distances, where=distances != 0)
    return distances.reshape(shape)
