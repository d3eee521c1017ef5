"""Reads numbers from text as TensorFlow does, which is nearly as C does."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.text import string_arrays

_INTEGER = re.compile(rb"\s*+([+-]?)0*(\d{1,20})\s*+")
_HEX_FLOAT = re.compile(rb"(?i)\s*+[+-]?0x([\da-f.]++)")
_NAN_WITH_PAYLOAD = re.compile(rb"(?i)\s*+([+-]?nan)\(\w*+\)\s*+")
# The bits of a float64 that a float32 lacks, and what they are halfway between two float32 values.
_DROPPED_BITS, _HALFWAY = (1 << 29) - 1, 1 << 28


def parse(texts: Sequence[bytes], dtype: DType, place: Callable[[int], str]) -> Tensor:
    """Returns a vector of the numbers. For an error, `place` names the text at a position."""
    carrier = np.dtype(np.float64) if dtype.kind == "f" else dtype
    numbers = _parse_ordinary(texts, carrier)
    if numbers is None:
        numbers = np.empty(len(texts), carrier)
        for at, text in enumerate(texts):
            try:
                numbers[at] = _parse_float(text) if dtype.kind == "f" else _parse_integer(text, dtype)
            except (ValueError, OverflowError):
                shown = string_arrays.show(text)
                raise invalid(f"{place(at)} is {shown}, which is not a valid {dtype}") from None
    return _to_float32(numbers, texts) if dtype == np.float32 else numbers


def _parse_ordinary(texts: Sequence[bytes], dtype: DType) -> Tensor | None:
    """Leaves the work to Python, unless a text is malformed or has a form that Python reads otherwise."""
    joined = b"".join(texts)
    if b"_" not in joined and not (dtype.kind == "u" and b"-" in joined):
        with contextlib.suppress(ValueError, OverflowError):
            return np.fromiter(map(float if dtype.kind == "f" else int, texts), dtype, len(texts))
    return None


def _parse_integer(text: bytes, dtype: DType) -> int:
    match = _INTEGER.fullmatch(text)
    if not match or (dtype.kind == "u" and match[1] == b"-"):
        raise ValueError(text)
    return int(match[1] + match[2])


def _parse_float(text: bytes) -> float:
    if match := _NAN_WITH_PAYLOAD.fullmatch(text):
        return float(match[1])
    if not _HEX_FLOAT.match(text):
        # Python alone lets underscores group digits.
        return float(text.replace(b"_", b"?"))
    try:
        return float.fromhex(text.decode())
    except OverflowError:
        return -math.inf if text.lstrip().startswith(b"-") else math.inf


def _to_float32(numbers: Tensor, texts: Sequence[bytes]) -> Tensor:
    """Rounds as if straight from the texts: one that was rounded to a tie must not be rounded to even."""
    bits = numbers.view(np.int64)
    for at in (bits & _DROPPED_BITS == _HALFWAY).nonzero()[0].tolist():
        bits[at] += _compare_magnitudes(texts[at], numbers.item(at))
    return numbers.astype(np.float32)


def _compare_magnitudes(text: bytes, tie: float) -> int:
    """Returns -1, 0 or 1 as a text is exactly smaller than, equal to or larger than its nearest float."""
    if not (match := _HEX_FLOAT.match(text)):
        return int(Decimal(text.decode()).copy_abs().compare(Decimal.from_float(abs(tie))))
    # Both lie between the same powers of two, so their digits decide.
    exact, rounded = int(match[1].replace(b".", b""), 16), abs(tie).as_integer_ratio()[0]
    exact, rounded = exact << rounded.bit_length(), rounded << exact.bit_length()
    return (exact > rounded) - (exact < rounded)
