"""Reads a field of many serialized messages, with no Python object for any message.

Protobuf merges what it parses into what a message already holds: singular messages become one, and repeated
values are appended. So a schema in which every message is singular gathers a nested field into one list.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import Error, invalid

_TYPES = {STRING: "TYPE_BYTES", np.dtype(np.float32): "TYPE_FLOAT", np.dtype(np.int64): "TYPE_INT64"}
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
# Protobuf takes as long to start making an array as to list this many numbers.
_FEW = 64

Path = tuple[int, ...]  # field numbers, from the outermost message inwards
# For an error, a function that names the message at a position.
Place = Callable[[int], str]


def gather(messages: Iterable[bytes], path: Path, dtype: DType, place: Place) -> tuple[Any, list[int]]:
    """Returns the strings at a path as a list, or the numbers as an array, and how many each message has."""
    merged, (values,) = _merger(path[:-1], path[-1:], dtype)
    ends = [1]
    try:
        for _ in map(merged.MergeFromString, messages):
            ends.append(len(values))
    except DecodeError:
        raise _malformed(place(len(ends) - 1)) from None
    counts = [*map(operator.sub, ends[1:], ends)]
    if dtype == STRING:
        return values[1:], counts
    return np.array(values[:] if ends[-1] < _FEW else values, dtype)[1:], counts


def gather_map(
    messages: Sequence[bytes], path: Path, place: Place
) -> tuple[list[bytes], list[int], list[bytes]]:
    """Returns, for the entries of a map, their keys, the positions of their messages, and their values."""
    counts = gather(messages, path, STRING, place)[1]
    merged, (keys, values) = _merger(path, (_ENTRY_KEY, _ENTRY_VALUE), STRING)
    positions: list[int] = []
    for at, (message, count) in enumerate(zip(messages, counts)):
        try:
            merged.MergeFromString(message)
        except DecodeError:
            raise _malformed(place(at)) from None
        positions += [at] * count
        if not len(keys) == len(values) == len(positions) + 1:
            raise invalid(f"an entry of {place(at)} lacks its key or its value; write one of each")
    return keys[1:], positions, values[1:]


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
