"""Values as a short description and raw bytes, for the internal link and the journal.

A value's description is a run of little-endian int64s. For a tensor: its DataType, its bytes, its rank
and its sizes. For a composite: 0, the length of its kind, its number of parts, the code point of each
letter of the kind, and then the parts.
The tensors' bytes lie one after another, each padded to a multiple of 64.
"""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.buffers import ALIGNMENT
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.values import Composite, Portable

_MAX_DEPTH = 80
_PADDING = bytes(ALIGNMENT)
_SMALL_BYTES = 1024
_MAX_KNOWN = 1024

# A shape, a dtype and an offset.
_View: TypeAlias = tuple[tuple[int, ...], DType, int]
# Calls repeat their shapes, so a description is read and checked once for each size of payload.
_known_layouts: dict[tuple[bytes, int], list[_View]] = {}


class Packed(NamedTuple):
    layout: bytes
    buffers: list[bytes | memoryview]
    size: int


def tensor_bytes(array: Tensor) -> memoryview:
    """Returns the elements in row-major order. Strings are every length as a uint64, then all the bytes."""
    if array.dtype == STRING:
        items = array.ravel().tolist()
        return memoryview(b"".join([np.array([len(item) for item in items], np.uint64).tobytes(), *items]))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def tensor_from_bytes(raw: Tensor, dtype: DType, shape: Sequence[int]) -> Tensor:
    """Undoes `tensor_bytes`, for bytes from outside. Numbers are not copied."""
    count = tensors.count_elements(shape)
    if dtypes.is_numeric(dtype):
        return tensors.from_bytes(raw, dtype, count).reshape(shape)
    if dtype != STRING:
        raise invalid(f"a tensor cannot have the dtype {dtypes.name(dtype)}")
    lengths = raw[: 8 * count].view(np.uint64) if 8 * count <= len(raw) else None
    if lengths is None or 8 * count + sum(lengths.tolist()) != len(raw):
        raise invalid(f"{len(raw)} bytes do not hold a tensor of {count} strings")
    text, ends = raw[8 * count :].tobytes(), np.cumsum(lengths).tolist()
    return tensors.strings([text[start:end] for start, end in zip([0, *ends], ends)], shape)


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


def unpack(layout: bytes | memoryview, payload: Tensor) -> list[Portable]:
    """Returns the values, as views of the payload's bytes."""
    key = (bytes(layout), len(payload)) if len(layout) <= _SMALL_BYTES else None
    if key is not None and (views := _known_layouts.get(key)) is not None:
        return [np.ndarray(shape, dtype, payload, offset) for shape, dtype, offset in views]
    if len(layout) % 8:
        raise invalid("the description of the values is cut short")
    reader = _LayoutReader(struct.unpack(f"<{len(layout) // 8}q", layout), payload)
    try:
        values = [reader.read(code, 0) for code in reader.numbers]
    except StopIteration:
        raise invalid("the description of the values is cut short") from None
    if key is not None and reader.views is not None:
        if len(_known_layouts) >= _MAX_KNOWN:
            _known_layouts.clear()
        _known_layouts[key] = reader.views
    return values


class _LayoutReader:
    """A class and not a closure, which would refer to itself and so keep the payload alive."""

    def __init__(self, numbers: Sequence[int], payload: Tensor) -> None:
        self.numbers = iter(numbers)
        self._payload = payload
        self._offset = 0
        self.views: list[_View] | None = []  # None once there is a value whose bytes must be looked at

    def read(self, code: int, depth: int) -> Portable:
        numbers = self.numbers
        first, count = next(numbers), next(numbers)
        if first < 0 or count < 0 or depth > _MAX_DEPTH:
            raise invalid("the description of the values is damaged")
        if code == 0:
            self.views = None
            kind = "".join([chr(next(numbers) & 0x7F) for _ in range(first)])
            return Composite(kind, tuple([self.read(next(numbers), depth + 1) for _ in range(count)]))
        raw = self._payload[self._offset : self._offset + first]
        tensor = tensor_from_bytes(raw, dtypes.from_enum(code), [next(numbers) for _ in range(count)])
        if tensor.dtype.kind in "bO" or not tensor.size:
            self.views = None
        elif self.views is not None:
            self.views.append((tensor.shape, tensor.dtype, self._offset))
        self._offset += first + -first % ALIGNMENT
        return tensor
