"""What the kernels over strings share: mapping, limits, and rows of uneven length."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import exhausted, invalid
from fnmesh_protos.tensors import Tensor, describe_shape, strings
from fnmesh_worker.memory import budget

# The most that an op may make of a small input. Strings grow piece by piece, so no allocation would fail
# before the worker was out of memory.
MAX_OUTPUT_BYTES = 1 << 30


def each(function: Callable[[Any], bytes], tensor: Tensor) -> Tensor:
    return strings([function(item) for item in tensor.ravel().tolist()], tensor.shape)


def as_array(items: Sequence[Any], dtype: DType) -> Tensor:
    return strings(items) if dtype == STRING else np.array(items, dtype)


def with_rank(tensor: Tensor, rank: int, name: str) -> Tensor:
    if tensor.ndim != rank:
        kind = ("a scalar", "a vector", "a matrix")[rank]
        raise invalid(f"{name} has the shape {describe_shape(tensor.shape)}; it must be {kind}")
    return tensor


def scalar(tensor: Tensor, name: str) -> Any:
    return with_rank(tensor, 0, name).item()


def show(text: bytes) -> str:
    """Returns a string as an error message quotes it."""
    return repr(text[:60].decode(errors="replace")) + "..." * (len(text) > 60)


def require_room(nbytes: float, what: str, earlier: float = 0) -> None:
    """Asks for memory for a result, of which the op has already asked for `earlier` bytes."""
    if earlier + nbytes > MAX_OUTPUT_BYTES:
        raise exhausted(f"{what} would pass the limit of {MAX_OUTPUT_BYTES} bytes; ask for less in one op")
    budget.reserve(nbytes)


def lengths_of(rows: Iterable[Sequence[Any]]) -> Tensor:
    return np.fromiter(map(len, rows), np.int64)


def flatten(rows: Iterable[Sequence[Any]], dtype: DType = STRING) -> Tensor:
    return as_array(list(itertools.chain.from_iterable(rows)), dtype)


def splits_of(lengths: Tensor | list[int]) -> Tensor:
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=splits[1:])
    return splits


def row_lengths(splits: Tensor, size: int, name: str) -> Tensor:
    """Returns the lengths of the rows into which `splits` cuts `size` values."""
    lengths = np.diff(with_rank(splits, 1, name).astype(np.int64))
    if not len(splits) or splits[0] != 0 or splits[-1] != size or (lengths < 0).any():
        raise invalid(f"{name} must rise from 0 to the number of values, which is {size}")
    return lengths


def cut(items: Sequence[Any], lengths: Tensor) -> list[Any]:
    return [items[start:stop] for start, stop in itertools.pairwise(splits_of(lengths).tolist())]


def sparse_layout(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the indices and the shape of a sparse matrix whose rows are filled from the left."""
    rows = np.arange(len(lengths)).repeat(lengths)
    indices = np.zeros((len(rows), 2), np.int64)
    indices[:, 0] = rows
    # Most features have at most one value in a row.
    if len(rows) == np.count_nonzero(lengths):
        return indices, np.array([len(lengths), min(len(rows), 1)])
    indices[:, 1] = np.arange(len(rows)) - (lengths.cumsum() - lengths).repeat(lengths)
    return indices, np.array([len(lengths), lengths.max()])
