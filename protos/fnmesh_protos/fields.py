"""Writes and finds protobuf fields around buffers. A message would copy them twice while it holds the GIL."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Buffer: TypeAlias = bytes | memoryview

_LENGTH_DELIMITED = 2
# Protobuf's own parser is the faster for a message with more.
_MOST_FIELDS = 64
# Numbers are encoded this many at a time, since each takes ten bytes of scratch memory.
_BLOCK = 1 << 16


def delimited(number: int, parts: Sequence[Buffer]) -> list[Buffer]:
    """Returns a field that holds bytes, a message or packed numbers.

    Each of its parts must be a buffer of bytes.
    """
    return [field_header(number, sum(map(len, parts))), *parts]


def field_header(number: int, length: int, width: int = 1) -> bytes:
    """Returns a field's tag and the length of its content, which is written in at least `width` bytes."""
    return _varint(tag(number)) + _varint(length, width)


def tag(number: int, wire_type: int = _LENGTH_DELIMITED) -> int:
    return number << 3 | wire_type


class Field(NamedTuple):
    number: int
    whole: memoryview  # with its tag, and so a message by itself
    content: memoryview | None  # None for a number


def split(message: memoryview) -> list[Field] | None:
    """Returns a message's fields, or None if they are many, or one is damaged or has a fixed width."""
    found: list[Field] = []
    at = 0
    while at < len(message) and len(found) < _MOST_FIELDS:
        start = at
        key, at = _read_varint(message, at)
        value, inside = _read_varint(message, at)
        if key & 7 not in (0, _LENGTH_DELIMITED):
            return None
        at = inside + value if key & 7 else inside
        found.append(Field(key >> 3, message[start:at], message[inside:at] if key & 7 else None))
    return found if at == len(message) else None


def cut_out(message: memoryview, path: Sequence[int]) -> tuple[bytes, memoryview] | None:
    """Takes a field of bytes out of nested messages, whose numbers are the path. Returns the rest and it.

    It returns None unless the field is there once, and the messages can be `split`.
    """
    present = split(message) or []
    wanted = [field.content for field in present if field.number == path[0]]
    if len(wanted) != 1 or (content := wanted[0]) is None:
        return None
    rest = [field.whole for field in present if field.number != path[0]]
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


def _varint(value: int, width: int = 1) -> bytes:
    if value < 0x80 and width <= 1:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7, width - 1)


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
