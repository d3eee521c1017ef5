"""Reads a field of many serialized messages, with no Python object for any message.

Protobuf merges what it parses into what a message already holds: singular messages become one, and repeated
values are appended. So a schema in which every message is singular gathers a nested field into one list.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.fields import field_header, tag
from fnmesh_protos.tensors import Tensor, strings

_TYPES = {STRING: "TYPE_BYTES", np.dtype(np.float32): "TYPE_FLOAT", np.dtype(np.int64): "TYPE_INT64"}
# Field numbers in example.proto.
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
ITEMS = 1  # of every list and map
_LISTS = {
    STRING: (1, "bytes_list"),
    np.dtype(np.float32): (2, "float_list"),
    np.dtype(np.int64): (3, "int64_list"),
}
# Protobuf takes as long to start making an array as to list this many numbers.
_FEW = 64
_UNPACKED = {np.dtype(np.float32): 5, np.dtype(np.int64): 0}  # the wire types of single numbers
# With this many messages, of at most so many bytes on average, NumPy counts values sooner than a loop does.
_MANY_MESSAGES, _SHORT_MESSAGE = 160, 64
# A byte below this one ends a varint.
_CONTINUED = 0x80
_REMEMBERED_SIZES = 4096

Path = tuple[int, ...]  # field numbers, from the outermost message inwards
# For an error, a function that names the message at a position.
Place = Callable[[int], str]


def gather(messages: Sequence[bytes], path: Path, place: Place) -> tuple[Tensor, list[int]]:
    """Returns the strings at a path, and how many each message has."""
    values, counts = _merge_each(messages, path, STRING, place)
    return _as_tensor(values, STRING), counts


def gather_lists(features: Sequence[bytes], dtype: DType, place: Place) -> tuple[Tensor, list[int]]:
    """Returns the values of serialized Features, and how many each holds."""
    if len(features) >= _MANY_MESSAGES:
        # If a feature is malformed, the loop below finds out which.
        with contextlib.suppress(DecodeError, Error):
            if gathered := _gather_joined(features, dtype, place):
                return gathered
    values, counts = _merge_lists(features, dtype, place)
    return _as_tensor(values, dtype), counts


def gather_map(messages: Sequence[bytes], path: Path, place: Place) -> tuple[list[bytes], Tensor, Tensor]:
    """Returns, for the entries of a map, their keys, the positions of their messages, and their values."""
    counts = _merge_each(messages, path, STRING, place)[1]
    merged, (keys, values) = _merger(path, (_ENTRY_KEY, _ENTRY_VALUE), STRING)
    expected = 1
    for at, (message, count) in enumerate(zip(messages, counts)):
        try:
            merged.MergeFromString(message)
        except DecodeError:
            raise _malformed(place(at)) from None
        expected += count
        if not len(keys) == len(values) == expected:
            raise invalid(f"an entry of {place(at)} lacks its key or its value; write one of each")
    return keys[1:], np.arange(len(counts)).repeat(counts), _as_tensor(values, STRING)


def _merge_each(messages: Sequence[bytes], path: Path, dtype: DType, place: Place) -> tuple[Any, list[int]]:
    """Returns the repeated field that has gathered the values, and how many each message added to it."""
    merged, (values,) = _merger(path[:-1], path[-1:], dtype)
    ends = [1]
    try:
        for _ in map(merged.MergeFromString, messages):
            ends.append(len(values))
    except DecodeError:
        raise _malformed(place(len(ends) - 1)) from None
    return values, [*map(operator.sub, ends[1:], ends)]


def _merge_lists(features: Sequence[bytes], dtype: DType, place: Place) -> tuple[Any, list[int]]:
    """Does what `_merge_each` does, and refuses a Feature that has several lists or packed runs.

    TensorFlow's ops disagree on such a Feature: most read only its first run, and one reads them all.
    """
    (number, name), starts = _LISTS[dtype], _starts(dtype)
    merged = _merge_each(features, (number, ITEMS), dtype, place)
    is_plain = [*map(bytes.startswith, features, map(starts, map(len, features)))]
    if all(is_plain):
        return merged
    at = is_plain.index(False)
    if features[at][0] != tag(number):
        raise invalid(f"{place(at)} holds another kind of list, but its dtype asks for a {name}")
    raise invalid(
        f"{place(at)} is not one {name} written in one piece, so TensorFlow may drop some of its values; "
        "put them all in one list, and write the record with SerializeToString"
    )


@functools.cache
def _starts(dtype: DType) -> Callable[[int], tuple[bytes, ...]]:
    """Returns a function that tells how a Feature of some size may start if one list fills it."""

    @functools.lru_cache(_REMEMBERED_SIZES)
    def starts(size: int) -> tuple[bytes, ...]:
        if not size:
            return (b"",)
        header = _header(_LISTS[dtype][0], size)
        if dtype == STRING or len(header) == size:
            return (header,)
        return header + _header(ITEMS, size - len(header)), header + bytes([tag(ITEMS, _UNPACKED[dtype])])

    return starts


def _header(number: int, size: int) -> bytes:
    """Returns the tag and the length of a field that takes `size` bytes with them."""
    width = next(width for width in itertools.count(1) if size - 1 - width < _CONTINUED**width)
    return field_header(number, max(size - 1 - width, 0), width)


def _gather_joined(messages: Sequence[bytes], dtype: DType, place: Place) -> tuple[Tensor, list[int]] | None:
    """Parses all the messages as one, or returns None if that would save no time.

    No field can reach into the next message, since each is first checked by its header or parsed by itself.
    """
    sizes = np.fromiter(map(len, messages), np.int64, len(messages))
    if sizes.sum() > _SHORT_MESSAGE * len(messages):
        return None
    joined, path = b"".join(messages), (_LISTS[dtype][0], ITEMS)
    counts, is_counted = _count_by_headers(joined, sizes, path, dtype)
    (others,) = (~is_counted).nonzero()
    if 2 * len(others) > len(messages):
        return None
    counts[others] = _merge_lists([*map(messages.__getitem__, others.tolist())], dtype, place)[1]
    merged, (values,) = _merger(path[:-1], path[-1:], dtype)
    merged.MergeFromString(joined)
    return _as_tensor(values, dtype), counts.tolist()


def _count_by_headers(joined: bytes, sizes: Tensor, path: Path, dtype: DType) -> tuple[Tensor, Tensor]:
    """Returns how many values each message has, and for which messages that count holds.

    It holds for a message of under 130 bytes that has one string or one run of packed numbers and nothing
    else. Such a message starts with four bytes: the outer field's tag and length, and then the inner field's.
    """
    # The padding lets four bytes be read at the start of every message, and ends no varint.
    data = np.frombuffer(joined + bytes([_CONTINUED] * 4), np.uint8)
    starts = sizes.cumsum() - sizes
    outer_tag, inner_tag = map(tag, path)
    is_counted = sizes - 2 < _CONTINUED
    for offset, wanted in enumerate((outer_tag, sizes - 2, inner_tag, sizes - 4)):
        is_counted &= data[offset:].take(starts) == wanted
    if dtype == STRING:
        return np.ones_like(sizes), is_counted
    if dtype.kind == "f":
        return sizes // 4 - 1, is_counted & (sizes % 4 == 0)
    is_last = data < _CONTINUED
    return np.add.reduceat(is_last, starts, dtype=np.int64) - 4, is_counted & is_last[starts + sizes - 1]


def _as_tensor(field: Any, dtype: DType) -> Tensor:
    """Returns the values of a field from `_merger`, without the one that it started with."""
    if dtype == STRING:
        return strings(field[1:])
    return np.array(field[:] if len(field) < _FEW else field, dtype)[1:]


def _malformed(name: str) -> Error:
    return invalid(f"{name} is not a valid protobuf message; make it with SerializeToString")


def _merger(path: Path, numbers: tuple[int, ...], dtype: DType) -> tuple[Message, list[Any]]:
    """Returns a message to merge into, and the repeated fields of the one at `path` inside it.

    Each field starts with one value, since an empty one is a placeholder that may not show later merges.
    """
    merged = inner = _schema(path, numbers, dtype)()
    for _ in path:
        inner = inner.inner
    fields = [getattr(inner, f"field{number}") for number in numbers]
    for field in fields:
        field.append(b"" if dtype == STRING else 0)
    return merged, fields


@functools.cache
def _schema(path: Path, numbers: tuple[int, ...], dtype: DType) -> Any:
    file = FileDescriptorProto(name="path.proto")
    for depth, number in enumerate(path):
        file.message_type.add(name=f"Depth{depth}").field.add(
            name="inner", number=number, label="LABEL_OPTIONAL", type_name=f".Depth{depth + 1}"
        )
    innermost = file.message_type.add(name=f"Depth{len(path)}")
    for number in numbers:
        innermost.field.add(name=f"field{number}", number=number, label="LABEL_REPEATED", type=_TYPES[dtype])
    pool = DescriptorPool()
    pool.Add(file)
    return GetMessageClass(pool.FindMessageTypeByName("Depth0"))
