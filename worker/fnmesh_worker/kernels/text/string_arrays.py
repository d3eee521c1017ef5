"""What the kernels over strings share: mapping, limits, rows of uneven length, and reading numbers."""

import itertools
import re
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

_HEX_FLOAT = re.compile(rb"\s*[+-]?0[xX]")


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


def require_room(nbytes: float, what: str) -> None:
    if nbytes > MAX_OUTPUT_BYTES:
        raise exhausted(f"{what} would pass the limit of {MAX_OUTPUT_BYTES} bytes; ask for less in one op")
    budget.reserve(nbytes)


def lengths_of(rows: Iterable[Sequence[Any]]) -> Tensor:
    return np.fromiter(map(len, rows), np.int64)


def flatten(rows: Iterable[Sequence[Any]], dtype: DType = STRING) -> Tensor:
    return as_array(list(itertools.chain.from_iterable(rows)), dtype)


def splits_of(lengths: Tensor) -> Tensor:
    return np.concatenate([[0], np.cumsum(lengths)])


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
    rows = np.repeat(np.arange(len(lengths)), lengths)
    columns = np.arange(len(rows)) - splits_of(lengths)[rows]
    return np.stack([rows, columns], 1), np.array([len(lengths), lengths.max(initial=0)])


def parse_numbers(texts: Sequence[bytes], dtype: DType, place: Callable[[int], str]) -> Tensor:
    """Reads numbers as C does. For an error, `place` names the text at a position."""
    parse = _parse_float if dtype.kind == "f" else _integer_parser(dtype)
    numbers: list[float] = []
    for text in texts:
        try:
            # Python alone lets underscores group digits.
            numbers.append(parse(text.replace(b"_", b"?")))
        except (ValueError, OverflowError):
            raise invalid(f"{place(len(numbers))} is {show(text)}, which is not a valid {dtype}") from None
    with np.errstate(over="ignore"):
        return np.array(numbers, dtype)


def _parse_float(text: bytes) -> float:
    return float.fromhex(text.decode()) if _HEX_FLOAT.match(text) else float(text)


def _integer_parser(dtype: DType) -> Callable[[bytes], float]:
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max

    def parse(text: bytes) -> int:
        number = int(text)
        if not lowest <= number <= highest:
            raise OverflowError
        return number

    return parse
