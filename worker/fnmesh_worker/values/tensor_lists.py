"""Tensor lists: as the host holds them, and as a compiled loop does. Both are immutable."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnmesh_protos import buffers, dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.checks import UntraceableError
from fnmesh_worker.values.opaque import MISSING, Opaque


class ListType(NamedTuple):
    dtype: DType
    element: Shape
    limit: int = -1  # on the length


def zeros(shape: tuple[int, ...], dtype: DType) -> Tensor:
    return np.full(shape, b"", dtype) if dtype == dtypes.STRING else np.zeros(shape, dtype)


def _aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Returns zeros in aligned memory. XLA reads these without a copy."""
    array = buffers.allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    array.fill(0)
    return array


def zeros_like(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return jnp.zeros_like(value)
    return value.zeros_like() if isinstance(value, Opaque) else zeros(value.shape, value.dtype)  # type: ignore[attr-defined]


@dataclass
class _Writes:
    """Items that successive versions of a list share, so that filling a list takes linear time."""

    items: dict[int, tuple[int, Any]] = field(default_factory=dict)  # the version that wrote it, and the item
    versions: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))


@dataclass(frozen=True, eq=False)
class TensorList(Opaque, kind="list"):
    """An item is the one written at its index, or else a row of `base`, or else unset (None).

    The base and the items are NumPy's arrays, except on a GPU, where they may be JAX's.
    """

    type: ListType
    length: int
    base: Any = None
    writes: _Writes = field(default_factory=_Writes)
    version: int = 0

    @classmethod
    def from_array(cls, type: ListType, array: Any) -> "TensorList":
        return cls(type, len(array), array)

    @classmethod
    def repeating(cls, type: ListType, item: Any, length: int) -> "TensorList":
        if isinstance(item, jax.Array):
            return cls.from_items(type, [item] * length)
        return cls.from_array(type, np.broadcast_to(item, (length, *item.shape)))

    @classmethod
    def from_items(cls, type: ListType, items: list[Any]) -> "TensorList":
        return cls(
            type,
            len(items),
            None,
            _Writes({i: (0, item) for i, item in enumerate(items) if item is not None}),
        )

    def __len__(self) -> int:
        return self.length

    def get(self, index: Any) -> Any:
        version, item = self.writes.items.get(int(index), (0, None))
        if item is not None and version <= self.version:
            return item
        return self.base[int(index), ...] if self.base is not None and index < len(self.base) else None

    def items(self) -> list[Any]:
        return [self.get(index) for index in range(self.length)]

    def set(self, index: Any, item: Any) -> "TensorList":
        """Returns the list with an item replaced, made longer if the index is past its end."""
        index, length = int(index), max(self.length, int(index) + 1)
        if (
            index <= self.length
            and index not in self.writes.items
            and next(self.writes.versions) == self.version + 1
        ):
            self.writes.items[index] = (self.version + 1, item)
            return replace(self, length=length, version=self.version + 1)
        own = {
            i: (0, old)
            for i, (version, old) in list(self.writes.items.items())
            if version <= self.version and i < self.length
        }
        base = None if self.base is None else self.base[: self.length]
        return TensorList(self.type, length, base, _Writes(own | {index: (0, item)}))

    def pop(self) -> tuple["TensorList", Any]:
        return replace(self, length=self.length - 1), self.get(self.length - 1)

    def item_shapes(self) -> "frozenset[tuple[int, ...]]":
        if self._is_array():
            return frozenset([self.base.shape[1:]] if self.base is not None and self.length else [])
        return frozenset(getattr(item, "shape", ()) for item in self.items() if item is not None)

    def padded(self, element: tuple[int, ...], capacity: int) -> Any:
        """Returns the items in one array, with zeros for those that are unset and after the last."""
        if self._is_array() and self.base is not None and capacity == self.length > 0:
            return self.base[:capacity]
        if self._is_on_gpu():
            return self._padded_on_gpu(element, capacity)
        make = _aligned_zeros if dtypes.is_numeric(self.type.dtype) else zeros
        array = make((capacity, *element), self.type.dtype)
        if self.base is not None and self.length and self.base.shape[1:] == element:
            array[: min(self.length, len(self.base))] = self.base[: self.length]
        for index, (version, item) in list(self.writes.items.items()):
            if version <= self.version and index < self.length:
                array[index, ...] = item
        return array

    def _padded_on_gpu(self, element: tuple[int, ...], capacity: int) -> Any:
        blank = jnp.zeros(element, self.type.dtype)
        if not self.length:
            return jnp.broadcast_to(blank, (capacity, *element))
        if self._is_array():
            rows = self.base[: self.length]
        else:
            rows = jnp.stack([blank if item is None else item for item in self.items()])
        return jnp.pad(rows, [(0, capacity - self.length), *[(0, 0)] * len(element)])

    def repeats(self) -> bool:
        """Returns whether one array in memory stands for all of its items."""
        if self.length > 1 and self.base is None and isinstance(first := self.get(0), jax.Array):
            return all(item is first for item in self.items())
        is_view = self._is_array() and isinstance(self.base, np.ndarray)
        return is_view and self.length > 1 and self.base.strides[0] == 0

    def _is_on_gpu(self) -> bool:
        written = (item for _, item in list(self.writes.items.values()))
        return DEVICE.get().is_gpu and any(isinstance(x, jax.Array) for x in (self.base, *written))

    def _is_array(self) -> bool:
        return not self.writes.items and (self.base is None or len(self.base) >= self.length)

    def zeros_like(self) -> "TensorList":
        if self._is_array():
            return TensorList(self.type, self.length, None if self.base is None else zeros_like(self.base))
        return TensorList.from_items(
            self.type, [None if item is None else zeros_like(item) for item in self.items()]
        )

    def __add__(self, other: Any) -> Any:
        if isinstance(other, TracedList):
            return TracedList.of(self) + other
        if len(self) != len(other):
            raise invalid(f"cannot add tensor lists of lengths {len(self)} and {len(other)}")
        sums = [b if a is None else a if b is None else a + b for a, b in zip(self.items(), other.items())]
        return TensorList.from_items(
            self.type, [np.asarray(item) if isinstance(item, np.generic) else item for item in sums]
        )

    def parts(self) -> tuple[Any, ...]:
        dtype, element, limit = self.type
        header = np.array(
            [dtypes.to_enum(dtype), limit, self.length, element is None, *(element or ())], np.int64
        )
        if self._is_array():
            return (header, MISSING if self.base is None else self.base[: self.length])
        return (header, MISSING, *(MISSING if item is None else item for item in self.items()))

    @classmethod
    def from_parts(cls, *parts: Any) -> "TensorList":
        header, base, *items = parts
        dtype, limit, length, is_unknown, *element = header.tolist()
        type = ListType(dtypes.from_enum(dtype), None if is_unknown else tuple(element), limit)
        if items:
            return cls.from_items(type, [None if item is MISSING else item for item in items])
        return cls(type, length, None if base is MISSING else base)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TracedList(Opaque):
    """A list within a compiled loop. Its items have one shape, and unset ones are zeros."""

    type: ListType = field(metadata={"static": True})
    capacity: int = field(metadata={"static": True})
    buffer: Any  # None until something is written
    length: Any
    # For a list of shapes or positions: each element that all items share, and None for the others.
    constant: tuple[int | None, ...] | None = field(default=None, metadata={"static": True})
    # The one write to a list without a buffer. The gradient of a read adds such a list to another at
    # every step, which must not cost the whole buffer.
    only: tuple[Any, Any] | None = None
    # In place of a buffer, the value that every item has.
    repeated: Any = None

    @classmethod
    def of(cls, items: "TensorList | TracedList") -> "TracedList":
        if isinstance(items, TracedList):
            return items
        shapes = items.item_shapes()
        if len(shapes) > 1:
            raise UntraceableError("the items of a list differ in shape")
        buffer = jnp.asarray(items.padded(next(iter(shapes)), len(items))) if shapes else None
        return cls(items.type, len(items), buffer, np.int32(len(items)))

    def item_shapes(self) -> frozenset[tuple[int, ...]]:
        buffer = self.dense()
        return frozenset([] if buffer is None else [buffer.shape[1:]])

    def dense(self) -> Any:
        if self.repeated is not None:
            return jnp.broadcast_to(self.repeated, (self.capacity, *self.repeated.shape))
        if self.only is None:
            return self.buffer
        index, item = self.only
        return _store(jnp.zeros((self.capacity, *item.shape), item.dtype), index, item)

    def get(self, index: Any) -> Any:
        if (buffer := self.dense()) is None:
            return None
        if self.constant is not None and None not in self.constant:
            return np.array(self.constant, buffer.dtype).reshape(buffer.shape[1:])
        item = self.repeated
        if item is None:
            item = jax.lax.dynamic_index_in_dim(buffer, index, keepdims=False)
        if self.constant is not None:
            checks.note_elements(item, list(self.constant))
        return item

    def set(self, index: Any, item: Any) -> "TracedList":
        if checks.is_traced(index):
            checks.require(index < self.capacity, "the list is full")
        elif index >= self.capacity:
            return self._widened(int(index) + 1).set(index, item)
        buffer = self.dense()
        if buffer is None:
            return replace(self, constant=None, only=(index, item))
        if buffer.shape[1:] != item.shape:
            raise UntraceableError(
                f"a list holds items of shape {describe_shape(buffer.shape[1:])} and others"
            )
        return self._holding(_store(buffer, index, item))

    def has_items_of(self, other: "TracedList") -> bool:
        """Returns whether nothing was written between the two."""
        return self.buffer is other.buffer and self.only is other.only and self.repeated is other.repeated

    def with_buffer(self, capacity: int, written: "TracedList") -> "TracedList":
        """Returns the list with a buffer of no less than its capacity, for items like those of `written`."""
        widened = self._widened(capacity)
        if widened.buffer is not None or (example := written.dense()) is None:
            return widened
        return widened._holding(jnp.zeros((capacity, *example.shape[1:]), example.dtype))

    def _holding(self, buffer: Any) -> "TracedList":
        return TracedList(self.type, self.capacity, buffer, self.length)

    def _widened(self, capacity: int) -> "TracedList":
        if (buffer := self.dense()) is not None:
            buffer = jnp.pad(buffer, [(0, capacity - self.capacity), *[(0, 0)] * (buffer.ndim - 1)])
        return replace(self, capacity=capacity, buffer=buffer, only=None, repeated=None)

    def pop(self) -> tuple["TracedList", Any]:
        return replace(self, length=self.length - 1), self.get(self.length - 1)

    def zeros_like(self) -> "TracedList":
        buffer = self.dense()
        return TracedList(
            self.type, self.capacity, None if buffer is None else jnp.zeros_like(buffer), self.length
        )

    def __add__(self, other: Any) -> "TracedList":
        ours, theirs = sorted([self, TracedList.of(other)], key=lambda items: items.buffer is None)
        checks.require(ours.length == theirs.length, "cannot add tensor lists of different lengths")
        buffer = ours.dense()
        if buffer is None:
            return theirs
        if theirs.only is not None:
            index, item = theirs.only
            return ours.set(index, ours.get(index) + item)
        addend = theirs.dense()
        return ours._holding(buffer if addend is None else buffer + addend)

    def parts(self) -> tuple[Any, ...]:
        raise UntraceableError("a traced list cannot leave its loop")

    @classmethod
    def from_parts(cls, *parts: Any) -> Any:
        return TensorList.from_parts(*parts)


def _store(buffer: Any, index: Any, item: Any) -> Any:
    return jax.lax.dynamic_update_index_in_dim(buffer, item, index, 0) if len(buffer) else buffer
