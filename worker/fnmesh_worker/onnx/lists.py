"""Tensor lists as an ONNX graph holds them.

ONNX cannot update a tensor in place, so a write to a list is only noted. A loop gathers the writes of all
its steps, and they are applied together when it has ended. A list thus fills in linear time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fnmesh_protos.dtypes import DType
from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import NoFormError
from fnmesh_worker.onnx.scatters import scatter_rows
from fnmesh_worker.onnx.values import (
    INT64,
    Dim,
    Dims,
    Size,
    Value,
    as_vector,
    elementwise,
    is_natural,
    require,
    require_equal,
)


class Write(NamedTuple):
    position: Dim
    item: Value
    adds: bool = False  # whether it adds to the item that is there, as the gradient of a read does


@dataclass(eq=False)
class Usage:
    """What the versions of a list share. A loop cannot put off the writes to a list that it also reads."""

    was_read: bool = False


@dataclass(frozen=True, eq=False)
class SymbolicList:
    """A list whose items have one shape. An item is its newest write, or else a row, or else zeros."""

    dtype: DType
    length: Dim
    declared: Dims | None = None  # the shape of the items as the list was made, with -1 for an open size
    limit: Dim = -1  # on the length, unless it is negative
    rows: Value | None = None  # at least `length` of them, unless there are writes past their end
    repeated: Value | None = None  # in place of rows, the value that every item has
    writes: tuple[Write, ...] = ()
    # For each row, whether it still counts. The gradient of a write takes an item and leaves zeros.
    kept: Value | None = None
    was_popped: bool = False
    usage: Usage = field(default_factory=Usage)

    @property
    def item_shape(self) -> Dims | None:
        if self.rows is not None:
            return self.rows.shape[1:]
        item = self.writes[0].item if self.writes else self.repeated
        return None if item is None else item.shape

    def get(self, index: Dim) -> Value | None:
        """Returns the item at a checked index, or None if the list has no items yet."""
        self.usage.was_read = True
        if self.writes:
            return self.settled().get(index)
        if self.rows is None:
            return self.repeated
        item = arrays.take(self.rows, arrays.from_elements(index))
        return (
            item
            if self.kept is None
            else arrays.where(arrays.take(self.kept, arrays.from_elements(index)), item, 0)
        )

    def set(self, index: Dim, item: Value, length: Dim) -> "SymbolicList":
        """Returns the list with an item at a checked index, and with the given length."""
        require(item.dtype == self.dtype)
        require_fit(item.shape, self.declared)
        if (shape := self.item_shape) is not None:
            require_equal(shape, item.shape)
        if self.rows is not None and not self.writes and length == self.length and arrays.is_zeros(item):
            others = ~arrays.equal(arrays.arange(self.rows.shape[0]), as_vector(index))
            return replace(self, kept=others if self.kept is None else self.kept & others)
        return replace(self, length=length, writes=(*self.writes, Write(index, item)))

    def plus(self, other: "SymbolicList") -> "SymbolicList":
        require_equal([self.length], [other.length])
        for theirs, ours in sorted([(self, other), (other, self)], key=lambda pair: not pair[0].writes):
            if theirs.rows is None and theirs.repeated is None and len(theirs.writes) < 2:
                theirs.usage.was_read = True
                if ours.item_shape is not None and theirs.item_shape is not None:
                    require_equal(ours.item_shape, theirs.item_shape)
                return replace(ours, writes=(*ours.writes, *(w._replace(adds=True) for w in theirs.writes)))
        a, b = self.stacked(), other.stacked()
        require_equal(a.shape, b.shape)
        return self.holding(a + b)

    def zeros(self) -> "SymbolicList":
        shape = self.item_shape
        zero = None if shape is None else arrays.full(shape, 0, self.dtype)
        return SymbolicList(self.dtype, self.length, self.declared, self.limit, repeated=zero)

    def holding(self, rows: Value) -> "SymbolicList":
        """Returns a new list like this one, whose items are the given rows."""
        return SymbolicList(self.dtype, self.length, self.declared, self.limit, rows)

    def settled(self) -> "SymbolicList":
        """Returns the same list with its writes applied."""
        items = replace(self, writes=()) if self.writes else self
        for write in self.writes:
            row = arrays.reshape(write.item, [1, *write.item.shape])
            items = items.with_rows(as_vector(write.position), row, write.adds)
        return items

    def stacked(self, item_shape: Sequence[Dim] | None = None) -> Value:
        """Returns the items as one tensor. `item_shape` is needed only if the list has no items yet."""
        self.usage.was_read = True
        items = self.settled()
        if items.rows is not None:
            return arrays.sliced(items._kept_rows(), 0, 0, items.length)
        if items.repeated is not None:
            return arrays.broadcast_to(items.repeated, [items.length, *items.repeated.shape])
        if item_shape is None:
            raise NoFormError("the shape of a list's items is not known")
        return arrays.full([items.length, *item_shape], 0, self.dtype)

    def with_first_rows(self, rows: Value) -> "SymbolicList":
        """Returns the list after writes to its first items, which lie within its length."""
        count, shape = rows.shape[0], rows.shape[1:]
        if self.item_shape is not None:
            require_equal(self.item_shape, shape)
        if count == self.length:
            return self.holding(rows)
        if self.rows is not None:
            return self.with_rows(arrays.arange(count), rows, adds=False)
        rest = replace(self, length=arrays.maximum(self.length - count, 0)).stacked(shape)
        return self.holding(arrays.concat([rows, rest], 0))

    def with_rows(self, indices: Value, rows: Value, adds: bool) -> "SymbolicList":
        """Returns the list after many writes, which are given in order and lie within its length."""
        self.usage.was_read = True
        count, shape = rows.shape[0], rows.shape[1:]
        if self.item_shape is not None:
            require_equal(self.item_shape, shape)
        if adds:
            return self.holding(scatter_rows(self.stacked(shape), indices, rows, "add"))
        # Each item comes from the last write to its index. The old items follow the written ones.
        last = scatter_rows(arrays.full([self.length], -1, INT64), indices, arrays.arange(count), "max")
        filler = arrays.full(shape, 0, self.dtype) if self.repeated is None else self.repeated
        old = [] if self.rows is None else [self._kept_rows()]
        places = elementwise("Min", arrays.arange(self.length), as_vector(old[0].shape[0] if old else 0))
        pool = arrays.concat([rows, *old, arrays.reshape(filler, [1, *filler.shape])], 0)
        return self.holding(arrays.take(pool, arrays.where(last < 0, places + as_vector(count), last)))

    def _kept_rows(self) -> Value:
        assert self.rows is not None
        if self.kept is None:
            return self.rows
        return arrays.where(
            arrays.reshape(self.kept, [self.rows.shape[0], *[1] * (self.rows.ndim - 1)]), self.rows, 0
        )


def require_index(index: Dim, length: Dim) -> None:
    require(index >= 0)
    require(index + 1 <= length)


def require_fit(shape: Sequence[Dim], declared: Sequence[Dim] | None) -> None:
    """Checks a shape against one in which -1 stands for any size."""
    if declared is not None:
        require(len(shape) == len(declared))
        for size, wanted in zip(shape, declared):
            if is_natural(wanted):
                require_equal([size], [wanted])
            elif isinstance(wanted, Size):
                require((wanted.value < 0) | arrays.equal(wanted.value, as_vector(size)))
