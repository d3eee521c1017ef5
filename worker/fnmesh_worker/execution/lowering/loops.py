"""Lowers a While to ONNX's Loop, which takes any number of steps and sees a cancellation at each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fnmesh_graph.graph import Graph
from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import BUILDER, NoFormError, Scope, Subgraph
from fnmesh_worker.onnx.lists import SymbolicList, Usage
from fnmesh_worker.onnx.values import (
    BOOL,
    INT64,
    Dim,
    Size,
    Value,
    as_vector,
    constant,
    emit_many,
    placeholder,
    require,
    require_equal,
)

# A body is lowered again whenever it proves a guess wrong, so the work multiplies with each level.
_MOST_NESTING = 4
_MOST_GUESSES = 8


class _Slot(NamedTuple):
    """A tensor that ONNX carries from step to step."""

    initial: Value
    arg: Value
    result: Value


class _Body:
    """One lowering of a loop's body: what it carries, and what it collects from every step."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.counter = placeholder(INT64, [1])
        self.step = Size.of(self.counter, is_natural=True)
        self.slots: list[_Slot] = []
        self.collected: dict[Value, None] = {}
        self.finals: dict[Value, Value] = {}  # by a slot's argument, once the loop is built
        self.stacks: dict[Value, Value] = {}  # by what was collected

    def is_invariant(self, value: Value) -> bool:
        return value.scope.depth < self.scope.depth

    def outer_shape(self, value: Value) -> list[Dim | None]:
        """A value's shape, without the sizes that exist only within a step."""
        return [dim if isinstance(dim, int) or self.is_invariant(dim.value) else None for dim in value.shape]

    @property
    def steps(self) -> Size:
        return Size.of(self.finals[self.counter], is_natural=True)


class _CarriedTensor:
    """Each of its sizes is first guessed to stay the same."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._shape: list[Dim | None] = list(initial.shape)

    def enter(self, body: _Body) -> Value:
        self._arg = placeholder(self._initial.dtype, self._shape)
        return self._arg

    def agrees(self, body: _Body, result: Any) -> bool:
        """Whether the step bears out the guesses. If not, they are revised."""
        require(
            isinstance(result, Value) and (result.dtype, result.ndim) == (self._arg.dtype, self._arg.ndim)
        )
        guessed = self._shape
        self._shape = [
            dim if _stays(dim, new) else None for dim, new in zip(guessed, body.outer_shape(result))
        ]
        body.slots.append(_Slot(self._initial, self._arg, result))
        return self._shape == guessed

    def leave(self, body: _Body) -> Value:
        return body.finals[self._arg]


def _stays(before: Dim | None, after: Dim | None) -> bool:
    """A size that is only broadcast against others, such as the batches of two inputs, is checked to stay."""
    if isinstance(before, Size) and isinstance(after, Size) and after.broadcasts:
        if not after.broadcasts >= (before.broadcasts or {before}):
            return False
        require_equal([before], [after])
        return True
    return before == after


class _CarriedList:
    """Its length is guessed to change by a fixed amount at each step, and at first by none."""

    def __init__(self, initial: SymbolicList) -> None:
        self._initial = initial.settled()
        self._growth: int | None = 0  # None if the loop must carry the length
        self._is_guess_tried = self._clears = False

    def enter(self, body: _Body) -> SymbolicList:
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

    def agrees(self, body: _Body, result: Any) -> bool:
        arg = self._arg
        if not isinstance(result, SymbolicList) or result.usage is not arg.usage:
            raise NoFormError("the loop replaces a list")
        if result.writes and (arg.usage.was_read or len({write.adds for write in result.writes}) > 1):
            raise NoFormError("the loop reads a list that it writes")
        self._result, guessed = result, (self._growth, self._clears)
        self._clears |= result.kept is not arg.kept
        if self._growth is None:
            body.slots.append(_Slot(*(as_vector(items.length) for items in (self._initial, arg, result))))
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
            body.slots.append(_Slot(initial, arg.kept, result.kept))
        if result.writes:
            self._collect_writes(body)
        return True

    def _collect_writes(self, body: _Body) -> None:
        first, *others = writes = self._result.writes
        # Indices are left out when the items come in order, as the values that a gradient needs do.
        self._indices = self._last = None
        self._items = first.item
        is_alone = not others and not first.adds
        if is_alone and self._initial.length == 0 and self._growth == 1 and first.index is body.step:
            if not body.is_invariant(first.item):
                body.collected[first.item] = None
        elif is_alone and body.is_invariant(as_vector(first.index)):
            # Every step overwrites the one before.
            self._last = placeholder(first.item.dtype, [None] * first.item.ndim)
            nothing = arrays.full([0] * first.item.ndim, 0, first.item.dtype)
            body.slots.append(_Slot(nothing, self._last, first.item))
        else:
            self._indices = arrays.concat([as_vector(write.index) for write in writes], 0)
            if others:
                self._items = arrays.concat([arrays.reshape(w.item, [1, *w.item.shape]) for w in writes], 0)
            body.collected.update(dict.fromkeys([self._indices, self._items]))

    def leave(self, body: _Body) -> SymbolicList:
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
            last = body.finals[self._last].with_shape(body.outer_shape(first.item))
            return items.with_rows(as_vector(first.index), arrays.reshape(last, [1, *last.shape]), adds=False)
        if self._indices is None and body.is_invariant(first.item):
            return SymbolicList(items.dtype, length, items.declared, items.limit, repeated=first.item)
        rows = body.stacks[self._items]
        if self._indices is None:
            return items.holding(rows)
        count = body.steps * len(result.writes)
        rows = arrays.reshape(rows, [count, *rows.shape[rows.ndim - first.item.ndim :]])
        return items.with_rows(arrays.reshape(body.stacks[self._indices], [count]), rows, first.adds)


def lower_loop(
    graph: Graph, inputs: Sequence[Any], lower: Callable[[Graph, Sequence[Any]], list[Any]]
) -> list[Any]:
    builder = BUILDER.get()
    if sum(not scope.is_branch for scope in builder.scope.outwards()) > _MOST_NESTING:
        raise NoFormError("its loops are nested too deeply")
    carried = {
        i: _CarriedList(value) if isinstance(value, SymbolicList) else _CarriedTensor(value)
        for i, value in enumerate(inputs)
        if not graph.passes_through(i)
    }
    for _ in range(_MOST_GUESSES):
        with builder.nested(is_branch=False) as scope:
            body = _Body(scope)
            results = lower(
                graph, [carried[i].enter(body) if i in carried else x for i, x in enumerate(inputs)]
            )
            agreements = [value.agrees(body, results[i]) for i, value in carried.items()]
            if all(agreements):
                subgraph = _close(body, results[0])
                break
    else:
        raise NoFormError("the shapes of the loop's values do not settle")
    if any(isinstance(results[i], SymbolicList) and results[i].writes for i in carried):
        require(inputs[0])  # without a step, nothing tells the shape of the items
    _build(body, subgraph, inputs[0])
    return [carried[i].leave(body) if i in carried else value for i, value in enumerate(inputs)]


def _close(body: _Body, goes_on: Value) -> Subgraph:
    """Ends the body. The checks that are the same at every step move out of it."""
    scope = body.scope
    assert scope.parent is not None
    scope.parent.conditions.update({check: None for check in scope.conditions if body.is_invariant(check)})
    scope.conditions = {check: None for check in scope.conditions if not body.is_invariant(check)}
    body.slots.append(_Slot(constant([0], INT64), body.counter, as_vector(body.step + 1)))
    return Subgraph(
        scope,
        [placeholder(INT64, []), placeholder(BOOL, []), *(slot.arg for slot in body.slots)],
        [_after_checks(goes_on), *(slot.result for slot in body.slots), *body.collected],
        optional=len(body.collected),
    )


def _build(body: _Body, subgraph: Subgraph, starts: Value) -> None:
    outputs = emit_many(
        "Loop",
        [None, _after_checks(starts), *(slot.initial for slot in body.slots)],
        [(slot.arg.dtype, body.outer_shape(slot.arg)) for slot in body.slots]
        + [(value.dtype, None) for value in body.collected],
        body=subgraph,
    )
    body.finals = {slot.arg: output for slot, output in zip(body.slots, outputs)}
    for value, output in zip(body.collected, outputs[len(body.slots) :]):
        body.stacks[value] = output.with_shape([body.steps, *body.outer_shape(value)])
    require(body.finals[body.counter] >= 0)  # so that a loop runs even if it only checks something


def _after_checks(condition: Value) -> Value:
    """A loop must not go on past a failed check, since it might then never end."""
    require(condition.ndim == 0)
    passed = arrays.all_passed()
    return condition if passed.known is not None else condition & passed
