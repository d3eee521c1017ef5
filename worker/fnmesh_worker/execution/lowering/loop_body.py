"""The body of a loop as it is lowered, and the values that it carries from step to step."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import NoFormError, OnnxScope
from fnmesh_worker.onnx.lists import SymbolicList, Usage
from fnmesh_worker.onnx.values import (
    BOOL,
    INT64,
    Dim,
    Size,
    Value,
    as_vector,
    placeholder,
    require,
    require_equal,
)


class LoopVariable(NamedTuple):
    """A tensor that ONNX carries from step to step."""

    initial: Value
    arg: Value
    result: Value


class Body:
    """One lowering of a loop's body: what it carries, and what it collects from every step."""

    def __init__(self, scope: OnnxScope) -> None:
        assert scope.parent is not None
        self.scope, self.outer = scope, scope.parent
        self.counter = placeholder(INT64, [1])
        self.step = Size.of(self.counter, is_natural=True)
        self.slots: list[LoopVariable] = []
        self.collected: dict[Value, None] = {}
        self.finals: dict[Value, Value] = {}  # by a slot's argument, once the loop is built
        self.stacks: dict[Value, Value] = {}  # by what was collected

    def is_invariant(self, value: Value) -> bool:
        return value.scope.depth < self.scope.depth

    def outer_shape(self, value: Value) -> list[Dim | None]:
        """Returns a value's shape, without the sizes that exist only within a step."""
        return [dim if isinstance(dim, int) or self.is_invariant(dim.value) else None for dim in value.shape]

    @property
    def steps(self) -> Dim:
        count = self.finals[self.counter]
        return Size.of(count, is_natural=True) if count.known is None else int(count.known[0])


class _CarriedTensor:
    """A tensor that a loop carries. Each of its sizes is first guessed to stay the same."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._shape: list[Dim | None] = list(initial.shape)

    def enter(self, body: Body) -> Value:
        self._arg = placeholder(self._initial.dtype, self._shape)
        return self._arg

    def agrees(self, body: Body, result: Any) -> bool:
        """Returns whether the step bears out the guesses. If not, they are revised."""
        require(
            isinstance(result, Value) and (result.dtype, result.ndim) == (self._arg.dtype, self._arg.ndim)
        )
        guessed = self._shape
        self._shape = [
            dim if _stays(dim, new) else None for dim, new in zip(guessed, body.outer_shape(result))
        ]
        body.slots.append(LoopVariable(self._initial, self._arg, result))
        return self._shape == guessed

    def leave(self, body: Body) -> Value:
        return body.finals[self._arg]


class _CarriedCounter(_CarriedTensor):
    """An integer that is guessed to count the steps, so that it need not be carried."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial)
        self._start = arrays.integer(initial)
        self._counts = True

    def enter(self, body: Body) -> Value:
        if not self._counts:
            return super().enter(body)
        return arrays.from_elements(self._start + body.step, self._initial.dtype)

    def agrees(self, body: Body, result: Any) -> bool:
        if not self._counts:
            return super().agrees(body, result)
        is_followed = result.dims == () and result.elements is not None
        self._counts = is_followed and result.elements.item() - (self._start + body.step) == 1
        return self._counts

    def leave(self, body: Body) -> Value:
        if not self._counts:
            return super().leave(body)
        return arrays.from_elements(self._start + body.steps, self._initial.dtype)


def carry(value: Any) -> "_CarriedTensor | _CarriedList":
    if isinstance(value, SymbolicList):
        return _CarriedList(value)
    is_count = (
        value.dims == ()
        and value.dtype in (np.int32, INT64)
        and value.known is not None
        and 0 <= value.known < 2
    )
    return _CarriedCounter(value) if is_count else _CarriedTensor(value)


def _stays(before: Dim | None, after: Dim | None) -> bool:
    """Returns whether a size stays the same from step to step.

    A size that is only broadcast against others, such as the batches of two inputs, is checked to stay.
    """
    if isinstance(before, Size) and isinstance(after, Size) and after.broadcasts:
        if not after.broadcasts >= (before.broadcasts or {before}):
            return False
        require_equal([before], [after])
        return True
    return before == after


class _CarriedList:
    """A tensor list that a loop carries.

    Its length is guessed to change by a fixed amount at each step, and at first by none.
    """

    def __init__(self, initial: SymbolicList) -> None:
        self._initial = initial.settled()
        self._growth: int | None = 0  # None if the loop must carry the length
        self._is_guess_tried = self._clears = False

    def enter(self, body: Body) -> SymbolicList:
        items = self._initial
        if self._growth is None:
            length: Dim = Size.of(placeholder(INT64, [1]))
        else:
            length = items.length + body.step * self._growth
        kept = (
            placeholder(BOOL, items.rows.shape[:1]) if self._clears and items.rows is not None else items.kept
        )
        self._arg = replace(items, length=length, kept=kept, usage=Usage())
        return self._arg

    def agrees(self, body: Body, result: Any) -> bool:
        arg = self._arg
        if not isinstance(result, SymbolicList) or result.usage is not arg.usage:
            raise NoFormError("the loop replaces a list")
        if result.writes and (arg.usage.was_read or len({write.adds for write in result.writes}) > 1):
            raise NoFormError("the loop reads a list that it writes")
        self._result, guessed = result, (self._growth, self._clears)
        self._clears |= result.kept is not arg.kept
        if self._growth is None:
            body.slots.append(
                LoopVariable(*(as_vector(items.length) for items in (self._initial, arg, result)))
            )
        elif (growth := result.length - arg.length) != self._growth:
            self._growth = growth if isinstance(growth, int) and not self._is_guess_tried else None
            self._is_guess_tried = True
        if guessed != (self._growth, self._clears):
            return False
        if self._clears:
            assert arg.kept is not None and result.kept is not None
            initial = (
                arrays.full(arg.kept.shape, True, BOOL) if self._initial.kept is None else self._initial.kept
            )
            body.slots.append(LoopVariable(initial, arg.kept, result.kept))
        if result.writes:
            self._collect_writes(body)
        return True

    def _collect_writes(self, body: Body) -> None:
        first, *others = writes = self._result.writes
        self._indices = self._last = None
        self._is_in_order = False
        self._items = first.item
        is_alone = not others and not first.adds
        if is_alone and self._initial.length == 0 and self._growth == 1 and first.position is body.step:
            # These are the values that a gradient needs, and many are the same at every step.
            if not body.is_invariant(first.item):
                body.collected[first.item] = None
        elif is_alone and body.is_invariant(as_vector(first.position)):
            # Every step overwrites the one before.
            shape = body.outer_shape(first.item)
            self._last = placeholder(first.item.dtype, shape)
            nothing = arrays.full([dim or 0 for dim in shape], 0, first.item.dtype)
            body.slots.append(LoopVariable(nothing, self._last, first.item))
        elif not others and first.position is body.step:
            self._is_in_order = True
            body.collected[first.item] = None
        else:
            self._indices = arrays.concat([as_vector(write.position) for write in writes], 0)
            if others:
                self._items = arrays.concat([arrays.reshape(w.item, [1, *w.item.shape]) for w in writes], 0)
            body.collected.update(dict.fromkeys([self._indices, self._items]))

    def leave(self, body: Body) -> SymbolicList:
        arg, result = self._arg, self._result
        self._initial.usage.was_read |= arg.usage.was_read
        if self._growth is None:
            length: Dim = Size.of(body.finals[as_vector(arg.length)])
        else:
            length = self._initial.length + body.steps * self._growth
        kept = body.finals[arg.kept] if self._clears and arg.kept is not None else arg.kept
        items = replace(self._initial, length=length, kept=kept, was_popped=result.was_popped)
        if not result.writes:
            return items
        first = result.writes[0]
        if self._last is not None:
            last = body.finals[self._last]
            return items.with_rows(
                as_vector(first.position), arrays.reshape(last, [1, *last.shape]), adds=False
            )
        if self._is_in_order:
            rows = body.stacks[self._items]
            if first.adds and items.item_shape is not None:
                return items.with_rows(arrays.arange(body.steps), rows, adds=True)
            return items.with_first_rows(rows)
        if self._indices is None and body.is_invariant(first.item):
            return SymbolicList(items.dtype, length, items.declared, items.limit, repeated=first.item)
        rows = body.stacks[self._items]
        if self._indices is None:
            return items.holding(rows)
        count = body.steps * len(result.writes)
        rows = arrays.reshape(rows, [count, *rows.shape[rows.ndim - first.item.ndim :]])
        return items.with_rows(arrays.reshape(body.stacks[self._indices], [count]), rows, first.adds)
