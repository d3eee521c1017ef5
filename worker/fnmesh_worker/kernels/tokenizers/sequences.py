"""Joins tokens into n-grams, and trims segments of tokens to a common budget."""

import numpy as np

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays
from fnmesh_worker.kernels.tokenizers import batches


# Registration refuses any axis but the last.
@host_kernel("TFText>NgramsStringJoin", ignores=["axis"])
def join_ngrams(
    x: Tensor, nested_splits: list[Tensor], *, width: int, string_separator: str
) -> tuple[Tensor, list[Tensor]]:
    require(width > 0, f"width is {width}; an n-gram needs at least one token")
    require(x.ndim > 0, "the tokens are a scalar; give at least a vector")
    splits = (
        nested_splits[-1] if nested_splits else np.arange(np.prod(x.shape[:-1], dtype=int) + 1) * x.shape[-1]
    )
    rows, separator = batches.rows(x, splits, "input_row_splits"), as_bytes(string_separator)
    count = sum(max(len(row) - width + 1, 0) for row in rows)
    most_copies = min(width, count)
    string_arrays.require_room(
        most_copies * sum(map(len, x.flat)) + count * (width - 1) * len(separator), "the n-grams"
    )
    ngrams = [[separator.join(row[at : at + width]) for at in range(len(row) - width + 1)] for row in rows]
    if nested_splits:
        return string_arrays.flatten(ngrams), [*nested_splits[:-1], batches.row_splits(ngrams)]
    return string_arrays.flatten(ngrams).reshape(*x.shape[:-1], max(x.shape[-1] - width + 1, 0)), []


@host_kernel("TFText>RoundRobinTrim")
def trim(limit: Tensor, values: list[Tensor], splits: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    lengths = _lengths(values, splits)
    shares = _shares(lengths, limit)
    kept = [segment.ravel()[mask] for segment, mask in zip(values, map(_mask, lengths, shares))]
    return kept, list(map(string_arrays.splits_of, shares))


@host_kernel("TFText>RoundRobinGenerateMasks")
def generate_masks(limit: Tensor, values: list[Tensor], splits: list[Tensor]) -> list[Tensor]:
    lengths = _lengths(values, splits)
    return list(map(_mask, lengths, _shares(lengths, limit)))


def _lengths(values: list[Tensor], splits: list[Tensor]) -> Tensor:
    """Returns the length of each segment in each row, with the shape [segments, rows]."""
    lengths = [string_arrays.row_lengths(each, x.size, "input_row_splits") for x, each in zip(values, splits)]
    require(
        len(set(map(len, lengths))) == 1, "the segments differ in their number of rows; give each the same"
    )
    return np.stack(lengths)


def _shares(lengths: Tensor, limit: Tensor) -> Tensor:
    """Returns what each segment gets if they take one token each in turn until the limit is reached."""
    room = max(string_arrays.scalar(limit, "max_sequence_length"), 0)
    ascending = np.sort(lengths, axis=0)
    # The shortest segments are kept whole, and the others divide what those leave.
    left = room - (np.cumsum(ascending, axis=0) - ascending)
    full_rounds = (left // np.arange(len(lengths), 0, -1)[:, None]).max(axis=0)
    shares = np.minimum(lengths, full_rounds)
    wants_more = lengths > full_rounds
    result: Tensor = shares + (wants_more & (np.cumsum(wants_more, axis=0) <= room - shares.sum(axis=0)))
    return result


def _mask(lengths: Tensor, shares: Tensor) -> Tensor:
    return np.arange(lengths.sum()) < np.repeat(string_arrays.splits_of(lengths)[:-1] + shares, lengths)
