"""The committed state of a worker's resources, and writes on their way to it."""

import itertools
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fnmesh_protos import buffers, dtypes
from fnmesh_protos.errors import exhausted
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import shared_memory
from fnmesh_protos.v1.link_pb2 import Done
from fnmesh_protos.values import Composite, Portable
from fnmesh_worker.devices import HOST, Device
from fnmesh_worker.values import opaque
from fnmesh_worker.values.filling import Filling
from fnmesh_worker.values.opaque import MISSING, Editable, Opaque
from fnmesh_worker.values.rows import EditedRows

_QUICK_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class Prepared:
    """Writes that can no longer fail, and the memory set aside for them."""

    states: Mapping[int, Any]
    sizes: Mapping[int, int]
    growth: int
    stamp: int = 0  # names the write, as the journal does. 0 is equal to no stamp
    reshaped: Collection[int] = ()  # the resources whose dtype, shape or size the writes may change


class Store:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._states: dict[int, Any] = {}
        self._sizes: dict[int, int] = {}
        self._stamps: dict[int, int] = {}
        self.used = 0  # committed or set aside

    def get(self, resource: int) -> Any:
        return self._states.get(resource, MISSING)

    def get_all(self, resources: Iterable[int]) -> list[Any]:
        return list(map(self._states.get, resources, itertools.repeat(MISSING)))

    def has_all(self, resources: Iterable[int]) -> bool:
        return all(map(self._states.__contains__, resources))

    def pin(self, resources: Iterable[int]) -> dict[int, Any]:
        """Returns the states in a form that later commits leave as it is."""
        return {resource: opaque.pinned(self.get(resource)) for resource in resources}

    def move(self, resource: int, old: Any, new: Any) -> Any:
        """Replaces a state by its copy on another device, unless the state has changed. Returns the copy."""
        if self._states.get(resource) is old:
            self._states[resource] = new
        return new

    def prepare(self, states: Mapping[int, Any], stamp: int = 0) -> Prepared:
        """Sets memory aside for states that are `storable`."""
        reshaped = {
            resource: opaque.size_of(state)
            for resource, state in states.items()
            if not _are_alike(state, self._states.get(resource))
        }
        sizes = {resource: self._sizes.get(resource, 0) for resource in states} | reshaped
        growth = max(0, sum(size - self._sizes.get(resource, 0) for resource, size in reshaped.items()))
        free = max(0, self._limit - self.used)
        if self._limit and growth > free:
            raise exhausted(
                f"the write needs {growth:,} more bytes, and {free:,} of the worker's "
                f"{self._limit:,} are free; delete variables, use another worker, or raise --memory"
            )
        self.used += growth
        return Prepared(states, sizes, growth, stamp, reshaped.keys())

    def abort(self, prepared: Prepared) -> None:
        self.used -= prepared.growth

    def commit(self, prepared: Prepared) -> None:
        self.used -= prepared.growth
        for resource, state in prepared.states.items():
            self.used += prepared.sizes[resource] - self._sizes.pop(resource, 0)
            if state is MISSING:
                self._states.pop(resource, None)
                self._stamps.pop(resource, None)
            else:
                self._states[resource] = state.commit() if isinstance(state, Editable) else state
                self._sizes[resource], self._stamps[resource] = prepared.sizes[resource], prepared.stamp

    def keep_only(self, stamps: Mapping[int, int]) -> None:
        """Drops every value that was not made by the write with its resource's stamp."""
        others = [
            resource for resource, own in self._stamps.items() if not own or own != stamps.get(resource)
        ]
        self.commit(Prepared(dict.fromkeys(others, MISSING), dict.fromkeys(others, 0), 0))

    def journal_value(self, resource: int, state: Any, whole: Container[int]) -> tuple[Portable, bool]:
        """Returns a new state as the journal keeps it, and whether that is only the edits to the committed
        one.
        """
        if (
            isinstance(state, Editable)
            and resource not in whole
            and (edits := state.edits_since(self.get(resource))) is not None
        ):
            return Composite(state.kind, tuple(map(opaque.to_portable, edits))), True
        return opaque.to_portable(state), False

    def restore(self, resource: int, value: Portable, is_edits: bool, stamp: int = 0) -> None:
        """Takes back what `journal_value` gave. What was once committed is not subject to the limit.

        The state stays on the host until a call says which device it belongs to.
        """
        if is_edits and isinstance(value, Composite):
            editable = opaque.class_of(value.kind)
            assert issubclass(editable, Editable)
            state = editable.edited(self.get(resource), *map(opaque.from_portable, value.parts))
        else:
            state = opaque.from_portable(value)
        self.commit(Prepared({resource: storable(state, HOST)}, {resource: opaque.size_of(state)}, 0, stamp))


def _are_alike(new: Any, old: Any) -> bool:
    """Returns whether two states are sure to have the same dtype, shape and size."""
    if type(new) is not type(old):
        return False
    if type(new) in (np.ndarray, EditedRows):
        return bool(new.shape == old.shape and new.dtype == old.dtype != dtypes.STRING)
    # The results of one compiled function share their descriptions, which are slow to compare.
    return isinstance(new, jax.Array) and (new.aval is old.aval or new.aval == old.aval)


def describe(write: Done.Write, state: Any, size: int) -> None:
    if state is MISSING:
        return
    write.size = size
    if hasattr(state, "shape"):
        write.dtype = dtypes.to_enum(state.dtype)
        write.shape.extend(state.shape)
    else:
        write.dtype = dtypes.to_enum(dtypes.RESOURCE if isinstance(state, Editable) else dtypes.VARIANT)


def storable(state: Any, device: Device, is_for_xla: bool = True) -> Any:
    """Returns a new state as it is kept on its device, with all of the commit that could fail behind it."""
    if isinstance(state, Editable):
        state = state.prepare()
    if isinstance(state, Opaque):
        return state
    if not isinstance(state, np.ndarray):
        return device.put(state) if device.has_siblings else state
    if state.dtype == dtypes.STRING or not (state.ndim or device.is_gpu):
        return state.copy()
    if _needs_own_memory(state):
        state = buffers.aligned_copy(state)
    # Even on the CPU, compiled code takes JAX's own arrays sooner than NumPy's.
    return device.put(state) if is_for_xla else state


def _needs_own_memory(array: Tensor) -> bool:
    """Returns whether an array must be copied to be stored.

    A small view must not keep a large buffer alive, nor any view another process's.
    """
    is_small_view = getattr(array.base, "nbytes", 0) > 2 * array.nbytes + 2 * buffers.ALIGNMENT
    return is_small_view or shared_memory.is_borrowed(array)


def is_slow_to_store(state: Any, is_for_xla: bool) -> bool:
    if isinstance(state, EditedRows):
        return not state.commits_in_place and (state.on_gpu or state.nbytes > _QUICK_COPY_BYTES)
    if not isinstance(state, (np.ndarray, Filling)) or state.nbytes <= _QUICK_COPY_BYTES:
        return False
    return (
        isinstance(state, Filling) or is_for_xla or state.dtype == dtypes.STRING or _needs_own_memory(state)
    )


def is_on_wrong_device(state: Any, device: Device) -> bool:
    """Returns whether a state is not yet on its device, as after a restore."""
    if isinstance(state, EditedRows):
        return device.is_gpu and not state.on_gpu
    if isinstance(state, np.ndarray):
        return device.is_gpu and state.dtype != dtypes.STRING
    return device.is_foreign(state)
