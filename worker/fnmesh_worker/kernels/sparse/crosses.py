"""Feature crosses: for each row, every way to take one value from each column."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.sparse.coordinates import require_rows_inside
from fnmesh_worker.kernels.text import hashes, string_arrays

Sparse = tuple[Tensor, Tensor, Tensor]

_SEPARATOR = b"_X_"
# Roughly what the working arrays take for one value of one cross.
_BYTES_PER_PICK = 32


class _Column(NamedTuple):
    values: Tensor
    lengths: Tensor
    is_single: bool = False  # whether each row is known to have one value


def _dense_column(x: Tensor) -> _Column:
    rows, width = string_arrays.with_rank(x, 2, "a dense input").shape
    string_arrays.require_room(rows * _BYTES_PER_PICK, "the rows of a dense input")
    return _Column(x.ravel(), np.array(width).repeat(rows), width == 1)


def _ragged_column(values: Tensor, splits: Tensor) -> _Column:
    return _Column(
        values,
        string_arrays.row_lengths(splits, len(string_arrays.with_rank(values, 1, "values")), "row_splits"),
    )


def _sparse_columns(indices: list[Tensor], values: list[Tensor], shapes: list[Tensor]) -> list[_Column]:
    require(len(values) == len(indices), "each sparse input needs indices, values and a shape")
    return list(map(_sparse_column, indices, values, shapes))


def _sparse_column(indices: Tensor, values: Tensor, shape: Tensor) -> _Column:
    require(
        values.ndim == 1 and indices.shape == (len(values), 2) and shape.shape == (2,),
        "a sparse input must be a matrix: N values, indices of shape [N, 2], and a shape of 2 numbers",
    )
    rows, batch = indices[:, 0], int(shape[0])
    string_arrays.require_room(batch * _BYTES_PER_PICK, "the rows of a sparse input")
    if np.count_nonzero(rows[1:] < rows[:-1]):
        raise invalid("the rows of a sparse input are out of order; use tf.sparse.reorder")
    require_rows_inside(rows, batch, are_sorted=True)
    return _Column(values, np.bincount(rows, minlength=batch))


class _Crosses:
    def __init__(self, columns: Sequence[_Column]) -> None:
        if len(batches := {len(column.lengths) for column in columns}) != 1:
            raise invalid(f"the inputs have {sorted(batches)} rows; give one or more of the same batch size")
        self._columns = columns
        self._picks: Any
        if all(column.is_single for column in columns):
            self._pair_up(*batches)
        else:
            self._combine(np.array([column.lengths for column in columns]))

    def _pair_up(self, rows: int) -> None:
        """Each row has one cross, which is the usual case for dense features."""
        string_arrays.require_room(rows * len(self._columns) * _BYTES_PER_PICK, "the crosses")
        self.lengths = self._columns[0].lengths
        self._indices, self._shape = np.zeros((rows, 2), np.int64), np.array([rows, min(rows, 1)])
        self._indices[:, 0] = np.arange(rows)
        self._picks = [slice(None)] * len(self._columns)

    def _combine(self, lengths: Tensor) -> None:
        total = lengths.prod(0, np.float64).sum()
        string_arrays.require_room(total * len(lengths) * _BYTES_PER_PICK, "the crosses")
        self.lengths = lengths.prod(0, np.int64)
        self._indices, self._shape = string_arrays.sparse_layout(self.lengths)
        rows, rest = self._indices[:, 0], self._indices[:, 1]
        # For each column, the value that each cross takes. The last column varies fastest.
        self._picks = (lengths.cumsum(1) - lengths).take(rows, axis=1)
        if self._shape[1] > 1:
            for picks, counts in zip(self._picks[::-1], lengths[::-1]):
                rest, pick = np.divmod(rest, counts[rows])
                picks += pick

    def joined(self, separator: bytes) -> Tensor:
        texts = [x if x.dtype == STRING else string_arrays.each(b"%d".__mod__, x) for x, *_ in self._columns]
        size = sum(string_arrays.lengths_of(x)[picks].sum() for x, picks in zip(texts, self._picks))
        string_arrays.require_room(size + len(separator) * len(texts) * len(self._indices), "the crosses")
        return strings(list(map(separator.join, zip(*(x[picks] for x, picks in zip(texts, self._picks))))))

    def hashed(self, codes: Sequence[Tensor], num_buckets: int, hash_key: int | None = None) -> Tensor:
        """Hashes the crosses. `codes` holds a uint64 for each value of each column."""
        picked = [code[picks] for code, picks in zip(codes, self._picks)]
        if hash_key is not None:
            picked.insert(0, np.array([hash_key]).view(np.uint64))
        modulus = num_buckets if num_buckets > 0 else np.iinfo(np.int64).max
        chained: Tensor = functools.reduce(hashes.chain_fingerprints, picked)
        return chained % modulus

    def joined_or_hashed(self, dtype: DType, num_buckets: int, hash_key: int) -> Tensor:
        if dtype == STRING:
            return self.joined(_SEPARATOR)
        return self.hashed([_plain_codes(x) for x, *_ in self._columns], num_buckets, hash_key)

    def sparse(self, values: Tensor) -> Sparse:
        return self._indices, values, self._shape


def _plain_codes(x: Tensor) -> Tensor:
    return hashes.hash_all(hashes.fingerprint64, x.tolist()) if x.dtype == STRING else x.astype(np.uint64)


def _hashed_codes(function: hashes.Hash, x: Tensor) -> Tensor:
    # TensorFlow hashes only the low four bytes of an integer.
    return hashes.hash_all(function, (x if x.dtype == STRING else x.astype("<u4").view("V4")).tolist())


# The output's dtype alone decides between joining and hashing.
@host_kernel("SparseCross", ignores=("hashed_output",))
def sparse_cross(
    indices: list[Tensor],
    values: list[Tensor],
    shapes: list[Tensor],
    dense: list[Tensor],
    *,
    num_buckets: int,
    hash_key: int,
    out_type: DType,
    internal_type: DType,
) -> Sparse:
    if internal_type == STRING and any(x.dtype != STRING for x in (*values, *dense)):
        raise invalid("internal_type is string, but an input holds integers; set it to int64")
    crosses = _Crosses([*_sparse_columns(indices, values, shapes), *map(_dense_column, dense)])
    return crosses.sparse(crosses.joined_or_hashed(out_type, num_buckets, hash_key))


@host_kernel("SparseCrossV2")
def sparse_cross_joined(
    indices: list[Tensor], values: list[Tensor], shapes: list[Tensor], dense: list[Tensor], sep: Tensor
) -> Sparse:
    crosses = _Crosses([*_sparse_columns(indices, values, shapes), *map(_dense_column, dense)])
    return crosses.sparse(crosses.joined(string_arrays.scalar(sep, "sep")))


@host_kernel("SparseCrossHashed")
def sparse_cross_hashed(
    indices: list[Tensor],
    values: list[Tensor],
    shapes: list[Tensor],
    dense: list[Tensor],
    num_buckets: Tensor,
    strong_hash: Tensor,
    salt: Tensor,
) -> Sparse:
    crosses = _Crosses([*_sparse_columns(indices, values, shapes), *map(_dense_column, dense)])
    strong = string_arrays.scalar(strong_hash, "strong_hash")
    function = hashes.keyed_hash(salt.ravel().tolist()) if strong else hashes.fingerprint64
    codes = [_hashed_codes(function, x) for x in values]
    codes += [_hashed_codes(function, x.ravel()) if strong else _plain_codes(x.ravel()) for x in dense]
    return crosses.sparse(crosses.hashed(codes, string_arrays.scalar(num_buckets, "num_buckets")))


@host_kernel("RaggedCross", ignores=("hashed_output",))
def ragged_cross(
    ragged_values: list[Tensor],
    ragged_splits: list[Tensor],
    indices: list[Tensor],
    values: list[Tensor],
    shapes: list[Tensor],
    dense: list[Tensor],
    *,
    input_order: str,
    num_buckets: int,
    hash_key: int,
    out_values_type: DType,
) -> tuple[Tensor, Tensor]:
    require(len(ragged_values) == len(ragged_splits), "each ragged input needs values and row splits")
    by_letter = {
        "D": list(map(_dense_column, dense)),
        "R": list(map(_ragged_column, ragged_values, ragged_splits)),
        "S": _sparse_columns(indices, values, shapes),
    }
    letters = "".join(letter * len(columns) for letter, columns in by_letter.items())
    require(sorted(input_order) == list(letters), f"input_order is {input_order!r}; arrange {letters!r}")
    crosses = _Crosses([by_letter[letter].pop(0) for letter in input_order])
    return crosses.joined_or_hashed(out_values_type, num_buckets, hash_key), string_arrays.splits_of(
        crosses.lengths
    )
