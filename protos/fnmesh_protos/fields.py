"""Writes and finds protobuf fields around buffers. A message would copy them twice while it holds the GIL."""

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


def cut_out(message: memoryview, path: Sequence[int]) -> tuple[bytes, memoryview] | None:
    """Takes a field of bytes out of nested messages, whose numbers are the path. Returns the rest and it.

    It returns None unless the field is there once, and no field beside it has a fixed width.
    """
    found, at = [], 0
    while at < len(message):
        start = at
        tag, at = _read_varint(message, at)
        value, at = _read_varint(message, at)
        if tag & 7 == _LENGTH_DELIMITED:
            found += [(start, at, at + value)] * (tag >> 3 == path[0])
            at += value
        elif tag & 7:
            return None
    if at != len(message) or len(found) != 1:
        return None
    ((start, inside, end),) = found
    rest, content = [message[:start], message[end:]], message[inside:end]
    if len(path) == 1:
        return b"".join(rest), content
    if (inner := cut_out(content, path[1:])) is None:
        return None
    return b"".join([*rest, *delimited(path[0], [inner[0]])]), inner[1]


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """Returns the number and its end, which is past the message's if it is cut short."""
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return 0, len(message) + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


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
