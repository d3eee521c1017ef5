"""Reads and writes rows of a variable, at a cost that follows the rows and not the variable.

A commit writes the rows in place. If anything has seen the variable whole, it is copied first, so that a read
stays a snapshot.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fnmesh_protos import buffers, dtypes
from fnmesh_protos.tensors import Tensor
from fnmesh_worker import devices, inline_budget
from fnmesh_worker.values import gpu_rows
from fnmesh_worker.values.opaque import Editable, variable_value

# Below this size, copying a variable is quicker than keeping its edits apart.
_SMALL_BYTES = 1 << 12
_COPIED_IN_A_SECOND = 1 << 30
_LOCKED_BYTES = 4 << 20
_NO_IDS = np.empty(0, np.int64)


@dataclass
class _Base:
    array: Any  # NumPy's, unless it is on a GPU
    source: Any  # the value that the array views, until it is copied
    private: bool  # whether nothing else has seen the array, so that a commit may write into it
    pins: "weakref.WeakSet[PinnedRows]" = field(default_factory=weakref.WeakSet)
    lock: threading.Lock = field(default_factory=threading.Lock)  # keeps a commit and a pin's read apart

    @property
    def on_gpu(self) -> bool:
        return not isinstance(self.array, np.ndarray)

    def copy(self) -> "_Base":
        return _Base((gpu_rows.copy if self.on_gpu else buffers.aligned_copy)(self.array), None, private=True)

    @functools.cached_property
    def no_rows(self) -> Any:
        return self.take(_NO_IDS)

    def take(self, ids: Tensor) -> Any:
        return gpu_rows.take(self.array, ids) if self.on_gpu else self.array.take(ids, axis=0)

    def prepare_write(self, ids: Tensor, values: Tensor) -> Callable[[], Any]:
        """Returns the part of a write in place that cannot fail. It gives the array to use from then on."""
        if self.on_gpu:
            return gpu_rows.prepare_write(self.array, ids, values)

        def write() -> Any:
            self.array[ids] = values
            return self.array

        return write


class EditedRows(Editable, kind="rows"):
    """A variable's value as a base array and the rows that replace some of its own, which are on the host."""

    _write: Callable[[], Any]  # once it is prepared

    def __init__(self, base: _Base, ids: Tensor = _NO_IDS, values: Tensor | None = None) -> None:
        self._base = base
        self._ids = ids  # sorted, without repeats
        self._values = base.no_rows if values is None else values
        self.shape: tuple[int, ...] = base.array.shape
        self.dtype: dtypes.DType = base.array.dtype

    @property
    def nbytes(self) -> int:
        return int(self._base.array.nbytes)

    @property
    def on_gpu(self) -> bool:
        return self._base.on_gpu

    @property
    def commits_in_place(self) -> bool:
        return self._base.private

    def whole(self) -> Any:
        if not len(self._ids):
            self._base.private = False
            return self._base.array
        inline_budget.require(self.nbytes / _COPIED_IN_A_SECOND)
        return self._base.copy().prepare_write(self._ids, self._values)()

    def for_lookups(self) -> Any:
        """Returns the value as one array if that takes no copy, or else None. The caller must not keep it."""
        return None if len(self._ids) else self._base.array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Tensor:
        return np.asarray(self.whole())

    def gather(self, ids: Tensor) -> Tensor:
        flat = ids.ravel()
        found: Tensor = self._base.take(flat)
        _overlay(found, flat, self._ids, self._values)
        return found.reshape(ids.shape + self.shape[1:])

    def assign(self, ids: Tensor, values: Tensor) -> "EditedRows":
        if len(self._ids):
            ids, values = np.concatenate([self._ids, ids]), np.concatenate([self._values, values])
        elif is_increasing(ids):
            return EditedRows(self._base, ids, values)
        unique, from_end = np.unique(ids[::-1], return_index=True)
        return EditedRows(self._base, unique, values.take(len(ids) - 1 - from_end, axis=0))

    def parts(self) -> tuple[Any, ...]:
        return (np.asarray(self),)

    @classmethod
    def from_parts(cls, *parts: Any) -> Any:
        return parts[0]

    def edits_since(self, committed: Any) -> tuple[Any, ...] | None:
        related = (
            committed._base is self._base
            if isinstance(committed, EditedRows)
            else committed is self._base.source
        )
        return (self._ids, self._values) if related else None

    @classmethod
    def edited(cls, committed: Any, *edits: Any) -> "EditedRows":
        return _as_rows(committed).assign(*edits)

    def prepare(self) -> "EditedRows":
        prepared = EditedRows(
            self._base if self._base.private else self._base.copy(), self._ids, self._values
        )
        prepared._write = prepared._base.prepare_write(self._ids, self._values)
        return prepared

    def pinned(self) -> "EditedRows":
        return PinnedRows(self._base)

    def commit(self) -> "EditedRows":
        base = self._base
        with base.lock:
            if base.pins:
                old = base.take(self._ids)
                for pin in list(base.pins):
                    pin.keep(self._ids, old)
            base.array = self._write()
        return EditedRows(base)


class PinnedRows(EditedRows):
    """A committed value that stays as it is. Each later commit hands it the rows that it overwrites."""

    def __init__(self, base: _Base) -> None:
        super().__init__(base)
        # Sorted ids and their rows, oldest first. Each is more than twice the size of the next.
        self._kept: list[tuple[Tensor, Tensor]] = []
        base.pins.add(self)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for _, values in self._kept)

    @property
    def commits_in_place(self) -> bool:
        return True

    def keep(self, ids: Tensor, values: Tensor) -> None:
        while self._kept and len(self._kept[-1][0]) <= 2 * len(ids):
            older_ids, older_values = self._kept.pop()
            ids, first = np.unique(np.concatenate([older_ids, ids]), return_index=True)
            values = np.concatenate([older_values, values])[first]
        self._kept.append((ids, values))

    def gather(self, ids: Tensor) -> Tensor:
        flat = ids.ravel()
        with self._base.lock:
            found: Tensor = self._base.take(flat)
            kept = list(self._kept)
        for own_ids, values in reversed(kept):
            _overlay(found, flat, own_ids, values)
        return found.reshape(ids.shape + self.shape[1:])

    def whole(self) -> Any:
        inline_budget.require(self._base.array.nbytes / _COPIED_IN_A_SECOND)
        # In blocks, so that no commit waits long for the lock.
        count = 1 + self._base.array.nbytes // _LOCKED_BYTES
        return np.concatenate([self.gather(ids) for ids in np.array_split(np.arange(self.shape[0]), count)])

    def for_lookups(self) -> None:
        return None

    def assign(self, ids: Tensor, values: Tensor) -> EditedRows:
        return _as_rows(self.whole()).assign(ids, values)

    def edits_since(self, committed: Any) -> None:
        return None

    def pinned(self) -> EditedRows:
        return self

    prepare = commit = pinned


def is_increasing(ids: Tensor) -> bool:
    """Returns whether a vector is sorted, without repeats."""
    return not np.count_nonzero(ids[1:] <= ids[:-1])  # `any` takes longer to start


def _overlay(found: Tensor, wanted: Tensor, ids: Tensor, values: Tensor) -> None:
    """Replaces those of the rows that were `found` for `wanted` whose ids are among the sorted `ids`."""
    if len(ids):
        at = np.searchsorted(ids, wanted).clip(max=len(ids) - 1)
        edited = ids[at] == wanted
        found[edited] = values[at[edited]]


def _as_rows(state: Any) -> EditedRows:
    if isinstance(state, EditedRows):
        return state
    return EditedRows(_Base(state if devices.on_gpu(state) else np.asarray(state), state, private=False))


def shape_of(state: Any) -> tuple[int, ...]:
    return tuple((state if isinstance(state, EditedRows) else variable_value(state)).shape)


def dtype_of(state: Any) -> dtypes.DType:
    dtype: dtypes.DType = (state if isinstance(state, EditedRows) else variable_value(state)).dtype
    return dtype


def gather(xp: Any, state: Any, ids: Any) -> Any:
    """Returns the rows at `ids`, which the caller has checked."""
    if isinstance(state, EditedRows) or (xp is np and devices.on_gpu(state)):
        return _as_rows(state).gather(ids)
    return xp.take(variable_value(state), ids, axis=0, mode="clip")


def assign(xp: Any, state: Any, ids: Any, values: Any) -> Any:
    """Returns the state with the rows at a vector of checked `ids` replaced.

    Of repeated ids, the last wins.
    """
    dtype = dtype_of(state)
    shape = (len(ids), *shape_of(state)[1:])
    values = (values if values.shape == shape else xp.broadcast_to(values, shape)).astype(dtype, copy=False)
    if xp is not np:
        positions = xp.arange(len(ids))
        order = xp.argsort(ids, stable=True)
        overwritten = (ids[order] == xp.roll(ids[order], -1)) & (positions < len(ids) - 1)
        targets = xp.where(overwritten, len(state), ids[order].astype(np.int64))
        return state.at[targets].set(values[order], mode="drop")
    if (
        isinstance(state, EditedRows)
        or devices.on_gpu(state)
        or (state.nbytes > _SMALL_BYTES and dtype != dtypes.STRING)
    ):
        return _as_rows(state).assign(ids, values)
    copy = np.array(state)
    copy[ids] = values
    return copy
