"""Goes through a batch of strings or of ids, and gathers the tokens of its rows into ragged tensors."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.text import string_arrays
from fnmesh_worker.memory import budget

INT64: DType = np.dtype(np.int64)
# The columns of a token that is its text, and the offsets of its first byte and of the byte after its last.
WITH_OFFSETS = (STRING, INT64, INT64)
# What Python's objects for a token take. There can be a token for each byte of a text.
TOKEN_BYTES = 200
# A batch that needs no more memory than this asks for it at once, and is soon done.
_SMALL_BATCH_BYTES = 1 << 21


def texts(x: Tensor, bytes_per_byte: int = TOKEN_BYTES) -> Iterator[bytes]:
    """Gives each string once there is memory to work on it, unless the call has been stopped."""
    listed = x.ravel().tolist()
    if (needed := bytes_per_byte * (len(listed) + sum(map(len, listed)))) > _SMALL_BATCH_BYTES:
        return _one_by_one(listed, bytes_per_byte)
    check_stopped()
    budget.reserve(needed)
    return iter(listed)


def _one_by_one(listed: list[bytes], bytes_per_byte: int) -> Iterator[bytes]:
    for text in listed:
        check_stopped()
        budget.reserve(bytes_per_byte * len(text))
        yield text


def check_stopped() -> None:
    if (claim := budget.CLAIM.get()) is not None:
        claim.check_stopped()


def rows(values: Tensor, splits: Tensor, name: str) -> list[list[Any]]:
    """Returns the rows of a ragged tensor. `name` is that of its splits."""
    budget.reserve(TOKEN_BYTES * values.size)
    return string_arrays.cut(values.ravel().tolist(), string_arrays.row_lengths(splits, values.size, name))


def gather(token_rows: Iterable[Sequence[tuple[Any, ...]]], dtypes: Sequence[DType]) -> list[Tensor]:
    """Returns the row splits, and then a flat tensor for each column of the tokens."""
    listed = list(token_rows)
    fields = list(itertools.chain.from_iterable(itertools.chain.from_iterable(listed)))
    columns = (string_arrays.as_array(fields[i :: len(dtypes)], dtype) for i, dtype in enumerate(dtypes))
    return [row_splits(listed), *columns]


def row_splits(listed: Iterable[Sequence[Any]]) -> Tensor:
    return string_arrays.splits_of(string_arrays.lengths_of(listed))


def join_pieces(id_rows: Sequence[Sequence[int]], pieces: Sequence[bytes]) -> list[bytes]:
    """Returns the concatenation of each row's pieces. The ids must be in range."""
    chosen = [[pieces[at] for at in row] for row in id_rows]
    string_arrays.require_room(sum(sum(map(len, row)) for row in chosen), "the detokenized text")
    return list(map(b"".join, chosen))
