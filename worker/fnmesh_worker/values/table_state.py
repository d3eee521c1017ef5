"""The state of a lookup table: a committed dict, and the edits that a call has made on top of it."""

import dataclasses
import enum
import functools
import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.tensors import Tensor, describe_shape, strings
from fnmesh_worker.values.opaque import Editable

# A key or a value: a string, the raw bytes of its numbers, or a tuple of strings. Unlike a slice of an
# array it can be hashed, and keeps no larger array alive.
Cell: TypeAlias = bytes | tuple[bytes, ...]
# None removes a key.
Edits: TypeAlias = Mapping[Cell, Cell | None]

# What a dict slot and the headers of two bytes objects take.
_ENTRY_BYTES = 120


@dataclass(frozen=True)
class CellType:
    """The dtype and the shape of each key, or of each value."""

    dtype: DType
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, stacked: Tensor) -> "CellType":
        return cls(stacked.dtype, stacked.shape[1:])

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def cells(self, x: Tensor, count: int) -> list[Cell]:
        rows = np.ascontiguousarray(x).reshape(count, self.size)
        if self.dtype == STRING:
            return list(map(tuple, rows.tolist())) if self.shape else rows.ravel().tolist()
        return (
            rows.view(f"V{self.size * self.dtype.itemsize}").ravel().tolist() if self.size else [b""] * count
        )

    def stack(self, cells: Sequence[Any]) -> Tensor:
        if self.dtype == STRING:
            flat = strings(list(itertools.chain.from_iterable(cells)) if self.shape else cells)
        else:
            flat = np.frombuffer(b"".join(cells), self.dtype)
        return flat.reshape(len(cells), *self.shape)

    def __str__(self) -> str:
        return dtypes.name(self.dtype) + (describe_shape(self.shape) if self.shape else "")


class Flavor(enum.IntEnum):
    STATIC = 0
    MUTABLE = 1
    DENSE = 2


@dataclass(frozen=True)
class TableType:
    flavor: Flavor
    key: CellType
    value: CellType
    # Only for a dense table: its empty and its deleted key, and what decides the size of its export.
    reserved: tuple[Cell, ...] = ()
    min_buckets: int = 0
    max_load: float = 0.0

    def __str__(self) -> str:
        return f"a {self.flavor.name.lower()} table from {self.key} to {self.value}"


def _weight(key: Cell, value: Cell) -> int:
    cells = (key, value)
    return _ENTRY_BYTES + sum(len(cell) if isinstance(cell, bytes) else sum(map(len, cell)) for cell in cells)


@dataclass(frozen=True, eq=False, repr=False)
class Table(Editable, kind="table"):
    type: TableType
    _base: dict[Cell, Cell]
    # Oldest first, each more than twice the size of the next. However many writes a call makes there are
    # few layers to search, and a key is copied only a few times. A layer never changes.
    _layers: tuple[Edits, ...]
    size: int
    _nbytes: int
    # The pinned states that share the base. While there are any, a commit copies it.
    _pins: "weakref.WeakSet[Table]" = dataclasses.field(default_factory=weakref.WeakSet)

    @classmethod
    def holding(cls, table_type: TableType, entries: dict[Cell, Cell]) -> "Table":
        """Returns a table that is related to no other, and that owns `entries` from now on."""
        return cls(table_type, entries, (), len(entries), sum(itertools.starmap(_weight, entries.items())))

    def find(self, keys: Sequence[Cell]) -> list[Cell | None]:
        found = list(map(self._base.get, keys))
        for layer in self._layers:
            found = list(map(layer.get, keys, found))
        return found

    def find_or(self, keys: Sequence[Cell], defaults: Sequence[Cell]) -> list[Cell]:
        """Returns the value of each key, or its default if the table lacks the key."""
        if not self._layers:
            return list(map(self._base.get, keys, defaults))
        return [other if cell is None else cell for cell, other in zip(self.find(keys), defaults)]

    def entries(self) -> Mapping[Cell, Cell]:
        """Returns everything in the table, in a mapping that is valid until the next commit."""
        return self._fold_into(dict(self._base)) if self._layers else self._base

    def write(self, edits: Edits) -> "Table":
        size, nbytes = self.size, self._nbytes
        for (key, new), old in zip(edits.items(), self.find(list(edits))):
            if old is not None:
                size, nbytes = size - 1, nbytes - _weight(key, old)
            if new is not None:
                size, nbytes = size + 1, nbytes + _weight(key, new)
        layers = list(self._layers)
        while layers and len(layers[-1]) <= 2 * len(edits):
            edits = {**layers.pop(), **edits}
        return Table(self.type, self._base, (*layers, edits), size, nbytes, self._pins) if edits else self

    def _fold_into(self, entries: dict[Cell, Cell]) -> dict[Cell, Cell]:
        for layer in self._layers:
            for key, value in layer.items():
                if value is None:
                    entries.pop(key, None)
                else:
                    entries[key] = value
        return entries

    def arrays(self, entries: Mapping[Cell, Cell]) -> tuple[Tensor, Tensor]:
        return self.type.key.stack(list(entries)), self.type.value.stack(list(entries.values()))

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def pinned(self) -> "Table":
        self._pins.add(pin := dataclasses.replace(self))
        return pin

    def commit(self) -> "Table":
        if self._layers and self._pins:
            return Table(self.type, self._fold_into(dict(self._base)), (), self.size, self._nbytes)
        self._fold_into(self._base)
        return dataclasses.replace(self, _layers=())

    def edits_since(self, committed: Any) -> tuple[Any, ...] | None:
        if not isinstance(committed, Table) or committed._base is not self._base:
            return None
        edits = {key: value for layer in self._layers for key, value in layer.items()}
        written = {key: value for key, value in edits.items() if value is not None}
        return *self.arrays(written), self.type.key.stack([key for key in edits if key not in written])

    @classmethod
    def edited(cls, committed: Any, *edits: Any) -> "Table":
        keys, values, removed = edits
        table: Table = committed
        removals = dict.fromkeys(table.type.key.cells(removed, len(removed)))
        return table.write({**pairs(table.type, keys, values, len(keys)), **removals})

    def parts(self) -> tuple[Any, ...]:
        table_type = self.type
        return (
            np.array([table_type.flavor, table_type.min_buckets], np.int64),
            np.array(table_type.max_load),
            table_type.key.stack(table_type.reserved),
            *self.arrays(self.entries()),
        )

    @classmethod
    def from_parts(cls, *parts: Any) -> "Table":
        settings, max_load, reserved, keys, values = parts
        flavor, min_buckets = settings.tolist()
        key, value = CellType.of(keys), CellType.of(values)
        markers = tuple(key.cells(reserved, len(reserved)))
        table_type = TableType(Flavor(flavor), key, value, markers, min_buckets, float(max_load))
        return cls.holding(table_type, pairs(table_type, keys, values, len(keys)))


def pairs(table_type: TableType, keys: Tensor, values: Tensor, count: int) -> dict[Cell, Cell]:
    """Pairs keys with their values. Of the values of a repeated key, the last one stays."""
    return dict(zip(table_type.key.cells(keys, count), table_type.value.cells(values, count)))
