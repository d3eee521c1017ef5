"""Values as a short description and raw bytes, for the internal link and the journal.

A value's description is a run of little-endian int64s. For a tensor: its DataType, its bytes, its rank
and its sizes. For a composite: 0, the length of its kind, its number of parts, the code point of each
letter of the kind, and then the parts.
The tensors' bytes lie one after another, each padded to a multiple of 64.
"""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.buffers import ALIGNMENT
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.values import Composite, Portable

_MAX_DEPTH = 80
_PADDING = bytes(ALIGNMENT)
# Up to this size, a copy of an array is made sooner than a view of its bytes.
_SMALL_BYTES = 1 << 15


class Packed(NamedTuple):
    layout: bytes
    buffers: list[bytes | memoryview]
    size: int


def tensor_bytes(array: Tensor) -> memoryview:
    """Returns the elements in row-major order. Strings are every length as a uint64, then all the bytes."""
    if array.dtype == STRING:
        items = array.ravel().tolist()
        return memoryview(b"".join([struct.pack(f"<{len(items)}Q", *map(len, items)), *items]))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def tensor_from_bytes(raw: Tensor, dtype: DType, shape: Sequence[int]) -> Tensor:
    """Undoes `tensor_bytes`, for bytes from outside. Numbers are not copied."""
    count = tensors.count_elements(shape)
    if dtypes.is_numeric(dtype):
        return tensors.from_bytes(raw, dtype, shape)
    if dtype != STRING:
        raise invalid(f"a tensor cannot have the dtype {dtypes.name(dtype)}")
    lengths = struct.unpack_from(f"<{count}Q", raw.data) if 8 * count <= len(raw) else None
    if lengths is None or 8 * count + sum(lengths) != len(raw):
        raise invalid(f"{len(raw)} bytes do not hold a tensor of {count} strings")
    return tensors.cut_strings(raw[8 * count :].tobytes(), lengths).reshape(shape)


def pack(values: Sequence[Portable]) -> Packed:
    layout: list[bytes] = []
    buffers: list[bytes | memoryview] = []
    size = 0
    pending = list(reversed(values))
    while pending:
        value = pending.pop()
        if isinstance(value, Composite):
            layout.append(_numbers(0, len(value.kind), len(value.parts), *value.kind.encode()))
            pending += reversed(value.parts)
            continue
        is_small = value.nbytes <= _SMALL_BYTES and value.dtype != STRING
        raw = value.tobytes() if is_small else tensor_bytes(value)
        layout.append(_description(value.dtype, value.shape, len(raw)))
        padding = -len(raw) % ALIGNMENT
        buffers += (raw, _PADDING[:padding])
        size += len(raw) + padding
    return Packed(b"".join(layout), buffers, size)


@functools.lru_cache(1024)
def _description(dtype: DType, shape: tuple[int, ...], size: int) -> bytes:
    return _numbers(dtypes.to_enum(dtype), size, len(shape), *shape)


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


@functools.lru_cache(1024)
def _plain_dtype(code: int, shape: tuple[int, ...], size: int) -> DType | None:
    """Returns the dtype of a described tensor if any bytes of that size are a valid one, or else None."""
    dtype, count = dtypes.from_enum(code), tensors.count_elements(shape)
    return (
        dtype if dtypes.is_numeric(dtype) and dtype.kind != "b" and size == count * dtype.itemsize else None
    )


def unpack(layout: bytes | memoryview, payload: Tensor) -> list[Portable]:
    """Returns the values, as views of the payload's bytes."""
    numbers = struct.unpack_from(f"<{len(layout) // 8}q", layout)
    values: list[Portable] = []
    # Each composite that still lacks parts: its kind, its number of parts, and the values before it.
    enclosing: list[tuple[str, int, list[Portable]]] = []
    at = offset = 0
    while at + 3 <= len(numbers):
        code, size, count = numbers[at : at + 3]
        if size < 0 or count < 0 or len(enclosing) > _MAX_DEPTH:
            raise invalid("the description of the values is damaged")
        start, at = at + 3, at + 3 + (count if code else size)
        if at > len(numbers):
            break
        if code:
            shape = numbers[start:at]
            if offset + size <= len(payload) and (dtype := _plain_dtype(code, shape, size)) is not None:
                values.append(np.ndarray(shape, dtype, payload, offset))
            else:
                values.append(
                    tensor_from_bytes(payload[offset : offset + size], dtypes.from_enum(code), shape)
                )
            offset += size + -size % ALIGNMENT
        else:
            enclosing.append(("".join([chr(letter & 0x7F) for letter in numbers[start:at]]), count, values))
            values = []
        while enclosing and len(values) == enclosing[-1][1]:
            kind, _, before = enclosing.pop()
            before.append(Composite(kind, tuple(values)))
            values = before
    if enclosing or 8 * at != len(layout):
        raise invalid("the description of the values is cut short")
    return values
