"""Writes protobuf fields around buffers. A message would copy them twice while it holds the GIL."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Buffer: TypeAlias = bytes | memoryview

_LENGTH_DELIMITED = 2
# Numbers are encoded this many at a time, since each takes ten bytes of scratch memory.
_BLOCK = 1 << 16


def delimited(number: int, parts: Sequence[Buffer]) -> list[Buffer]:
    """Returns a field that holds bytes, a message or packed numbers.

    Each of its parts must be a buffer of bytes.
    """
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, parts))), *parts]


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def varints(integers: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Returns the bytes of a vector of integers, seven bits to each. A negative one takes ten."""
    blocks = []
    for start in range(0, len(integers), _BLOCK):
        values = integers[start : start + _BLOCK].astype(np.uint64)
        shifted = values[:, None] >> np.arange(0, int(values.max()).bit_length() or 1, 7, dtype=np.uint64)
        is_used = shifted != 0
        is_used[:, 0] = True
        blocks.append((shifted.astype(np.uint8) & 0x7F | (shifted > 0x7F).view(np.uint8) << 7)[is_used])
    return np.concatenate([np.empty(0, np.uint8), *blocks])
