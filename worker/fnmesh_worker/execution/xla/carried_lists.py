"""How a compiled loop holds a tensor list: as a buffer of fixed capacity, and a length."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import MAX_RANK, Shape
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution.routine import Routine
from fnmesh_worker.execution.xla.padding import padded_size
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.checks import UntraceableError
from fnmesh_worker.values.tensor_lists import ListType, TensorList, TracedList

# A list that fills up grows by this factor, and each capacity is compiled anew.
_GROWTH = 4
_LEAST_CAPACITY = 64
_MAX_RESERVED = 4096
_MAX_LENGTH = 2**31 - 2


@dataclass(frozen=True)
class ListLayout:
    type: ListType
    element: Shape  # None while no element is known
    capacity: int
    length: int | None  # None if the loop changes it
    pushes: int = 0  # in each step
    # What all items share, as in `TracedList`. The gradient of a loop reads shapes from such lists.
    constant: tuple[int | None, ...] | None = None
    # Whether all items are equal. The buffer is then one item, or None while the loop fills the list.
    repeats: bool = False
    is_padded: bool = False  # whether the layout stands for every length up to its capacity

    @property
    def shape(self) -> tuple[int, ...]:
        return self.capacity, *(self.element or ())

    def padded(self) -> "ListLayout":
        """Returns the layout that lists of about this length share, so that they share the compiled loop."""
        capacity = padded_size(self.capacity)
        return replace(self, capacity=capacity, length=capacity, is_padded=capacity > 0)

    def enter(self, items: TensorList) -> tuple[Any, Any]:
        length = np.int32(len(items))
        if self.element is None:
            return None, length
        if DEVICE.get().is_gpu and not items.item_shapes():  # or the zeros would be uploaded
            return jnp.zeros(self.shape, self.type.dtype), length
        return items.get(0) if self.repeats else items.padded(self.element, self.capacity), length

    def leave(self, arrays: tuple[Any, Any], before: TensorList) -> TensorList:
        buffer, length = arrays
        if buffer is None:
            return before
        buffer = buffer if DEVICE.get().is_gpu else np.asarray(buffer)
        if self.repeats:
            return TensorList.repeating(self.type, buffer, int(length))
        return TensorList.from_array(self.type, buffer[: int(length)])

    def traced(self, arrays: tuple[Any, Any]) -> TracedList:
        buffer, length = arrays
        length = length if self.length is None else np.int32(self.length)
        if self.repeats:
            return TracedList(self.type, self.capacity, None, length, self.constant, repeated=buffer)
        return TracedList(self.type, self.capacity, buffer, length, self.constant)

    def arrays(self, items: TracedList) -> tuple[Any, Any]:
        if self.constant is not None and items.constant is None:
            raise UntraceableError("the loop writes to a list of shapes")
        if self.repeats and self.element is not None and items.repeated is None:
            raise UntraceableError("the loop replaces a list of equal items")
        return items.repeated if self.repeats else items.dense(), jnp.asarray(items.length, np.int32)

    def has_room(self, arrays: tuple[Any, Any]) -> Any:
        return arrays[1] + self.pushes <= self.capacity


def changes(before: tuple[Any, Any], after: tuple[Any, Any]) -> tuple[Any, Any]:
    """Returns what compiled code returns of a list. It would copy a buffer that it has only read."""
    buffer, length = after
    return None if buffer is before[0] else buffer, length


def updated(before: tuple[Any, Any], changed: tuple[Any, Any]) -> tuple[Any, Any]:
    buffer, length = changed
    return before[0] if buffer is None else buffer, length


def describe_list(items: TensorList, decides_shape: bool, gets_invariant: bool) -> ListLayout:
    """Returns the layout of a list as it enters a loop, before it is known what the loop does to it."""
    shapes = items.item_shapes()
    if len(shapes) > 1 or not dtypes.is_numeric(items.type.dtype):
        raise UntraceableError("the list is not one array of numbers")
    if gets_invariant and not len(items):
        return ListLayout(items.type, None, 0, 0, repeats=True)
    element, constant = next(iter(shapes), None), None
    if decides_shape and element is not None and _could_be_shape(items.type.dtype, element):
        rows = np.asarray(items.padded(element, len(items))).reshape(len(items), -1 if all(element) else 0)
        shared = (rows == rows[0]).all(axis=0)
        if shared.any() or not shared.size:
            constant = tuple(int(value) if same else None for value, same in zip(rows[0], shared))
    return ListLayout(items.type, element, len(items), len(items), constant=constant, repeats=items.repeats())


def _could_be_shape(dtype: DType, element: tuple[int, ...]) -> bool:
    return dtype.kind == "i" and len(element) <= 1 and sum(element) <= MAX_RANK


def find_layouts(
    body: Routine, state: list[Any], fixed: dict[int, Any], lists: dict[int, ListLayout]
) -> dict[int, ListLayout]:
    """Traces one step, to see the shapes that it writes into each list and how it changes their lengths."""
    layouts: dict[int, ListLayout] = {}

    def probe(arrays: list[Any], entropy: Any) -> None:
        args = [fixed.get(i, value) for i, value in enumerate(arrays)]
        for i, layout in lists.items():
            rows = () if layout.repeats else (layout.capacity,)
            buffer = None if layout.element is None else jnp.zeros(rows + layout.element, layout.type.dtype)
            args[i] = layout.traced((buffer, None))
        with checks.tracing(entropy):
            results = body(args)
        layouts.update((i, _settle(layout, TracedList.of(results[i]))) for i, layout in lists.items())

    jax.eval_shape(
        probe, [None if i in lists else value for i, value in enumerate(state)], checks.new_entropy()
    )
    return layouts


def _settle(before: ListLayout, after: TracedList) -> ListLayout:
    if before.repeats and before.element is None:
        return replace(before, capacity=_MAX_LENGTH, length=None)
    buffer = after.dense()
    layout = replace(
        before,
        element=before.element if buffer is None else buffer.shape[1:],
        constant=None if after.constant is None else before.constant,
        repeats=before.repeats and after.repeated is not None,
    )
    change = None if checks.is_traced(after.length) else int(after.length) - before.capacity
    if change == 0 and not before.is_padded:
        return layout
    if change is not None and change <= 0:
        return replace(layout, length=None)
    capacity = _LEAST_CAPACITY
    while capacity < before.capacity + (change or 1):
        capacity *= _GROWTH
    if before.capacity + (change or 1) <= before.type.limit <= _MAX_RESERVED:
        capacity = before.type.limit
    return replace(layout, capacity=capacity, length=None, pushes=change or 0)
