"""Datasets that can only be run through from their start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.rewrites.datasets.scope import Scope, Values
from fnmesh_protos.dtypes import DType

# Takes a state and an element, and gives the next state. A state starts with whether more are wanted.
Consumer: TypeAlias = Callable[[Scope, Values, Values], Values]


@dataclass(frozen=True)
class Dataset:
    # Writes the nodes that pass the elements to a consumer, given its first state. Returns its last.
    fold: Callable[[Scope, Values, Consumer], Values]
    # Whether computing an element writes a resource or draws random numbers.
    has_effects: bool
    # The others are set only for a dataset that stands for a node.
    types: Sequence[DType] = field(default=(), kw_only=True)
    # Whether computing an element earlier or again might give another result.
    is_unsteady: bool = field(default=False, kw_only=True)
    may_be_endless: bool = field(default=False, kw_only=True)


class Outcome(NamedTuple):
    """What a transformation makes of one element."""

    state: Values
    element: Values
    is_kept: Value | None = None
    wants_more: Value | None = None


def transformed(
    source: Dataset,
    state: Values,
    step: Callable[[Scope, Values, Values], Outcome],
    starts: Value | None = None,
    has_effects: bool = False,
) -> Dataset:
    """Passes each element through `step`, with a state of its own. Unless it `starts`, it takes none."""

    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        def visit(inner: Scope, carried: Values, element: Values) -> Values:
            outcome, theirs = step(inner, carried[1 : 1 + len(state)], element), carried[1 + len(state) :]
            if outcome.is_kept is None:
                after = consume(inner, theirs, outcome.element)
            else:
                after = inner.choose(
                    outcome.is_kept, lambda kept: consume(kept, theirs, outcome.element), theirs
                )
            return [_both(inner, after[0], outcome.wants_more), *outcome.state, *after]

        return source.fold(scope, [_both(scope, initial[0], starts), *state, *initial], visit)[
            1 + len(state) :
        ]

    return Dataset(fold, source.has_effects or has_effects)


def _both(scope: Scope, first: Value, second: Value | None) -> Value:
    return first if second is None else scope.emit("LogicalAnd", first, second)


def numbered(
    scope: Scope,
    source: Dataset,
    step: Callable[[Scope, Value, Values], Outcome],
    starts: Value | None = None,
) -> Dataset:
    """A transformation whose only state is the position of the element."""

    def counting(inner: Scope, state: Values, element: Values) -> Outcome:
        return step(inner, state[0], element)._replace(state=[inner.emit("AddV2", state[0], 1)])

    return transformed(source, [scope.integer(0)], counting, starts)


def chained(first: Dataset, second: Dataset) -> Dataset:
    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        return second.fold(scope, first.fold(scope, initial, consume), consume)

    return Dataset(fold, first.has_effects or second.has_effects)


def flattened(
    source: Dataset, expand: Callable[[Scope, Values], Dataset], has_effects: bool = False
) -> Dataset:
    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        return source.fold(
            scope, initial, lambda inner, state, element: expand(inner, element).fold(inner, state, consume)
        )

    return Dataset(fold, source.has_effects or has_effects)


def repeated(source: Dataset, count: Value) -> Dataset:
    """`count` must not be negative. A pass that finds no element is the last."""

    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        def note(inner: Scope, state: Values, element: Values) -> Values:
            return [*consume(inner, state[:-1], element), inner.flag(True)]

        def one_pass(inner: Scope, state: Values) -> Values:
            *theirs, has_elements = source.fold(inner, [*state[2:], inner.flag(False)], note)
            left = inner.emit("Sub", state[1], 1)
            return [
                _both(inner, _both(inner, theirs[0], has_elements), inner.emit("Greater", left, 0)),
                left,
                *theirs,
            ]

        starts = _both(scope, initial[0], scope.emit("Greater", count, 0))
        return scope.loop([starts, count, *initial], one_pass)[2:]

    return Dataset(fold, source.has_effects)


def empty_lists(scope: Scope, types: Sequence[DType]) -> Values:
    return [scope.emit("EmptyTensorList", -1, -1, element_dtype=dtype) for dtype in types]


def pushed(scope: Scope, lists: Values, element: Values) -> Values:
    return [scope.emit("TensorListPushBack", items, x) for items, x in zip(lists, element)]


def stacked(scope: Scope, lists: Values, types: Sequence[DType]) -> Values:
    return [scope.emit("TensorListStack", items, -1, element_dtype=t) for items, t in zip(lists, types)]


def collect(scope: Scope, source: Dataset, types: Sequence[DType]) -> Values:
    """Returns a tensor list for each component."""
    initial = [scope.flag(True), *empty_lists(scope, types)]
    return source.fold(scope, initial, lambda inner, state, x: [state[0], *pushed(inner, state[1:], x)])[1:]


def batched(source: Dataset, size: Value, drops_rest: Value, types: Sequence[DType]) -> Dataset:
    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        def flush(inner: Scope, state: Values) -> Values:
            batch = stacked(inner, state[len(initial) + 1 :], types)
            return [
                *consume(inner, state[: len(initial)], batch),
                inner.integer(0),
                *empty_lists(inner, types),
            ]

        def gather(inner: Scope, state: Values, element: Values) -> Values:
            count = inner.emit("AddV2", state[len(initial)], 1)
            state = [*state[: len(initial)], count, *pushed(inner, state[len(initial) + 1 :], element)]
            return inner.choose(inner.emit("Equal", count, size), lambda full: flush(full, state), state)

        last = source.fold(scope, [*initial, scope.integer(0), *empty_lists(scope, types)], gather)
        has_rest = _both(
            scope, scope.emit("Greater", last[len(initial)], 0), scope.emit("LogicalNot", drops_rest)
        )
        return scope.choose(has_rest, lambda rest: flush(rest, last)[: len(initial)], last[: len(initial)])

    return Dataset(fold, source.has_effects)
