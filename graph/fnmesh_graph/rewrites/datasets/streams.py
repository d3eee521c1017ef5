"""Datasets that can only be run through from their start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.rewrites.datasets import kernel_ops
from fnmesh_graph.rewrites.datasets.scope import Scope, Values, only_tensors
from fnmesh_graph.rewrites.datasets.traits import ENDLESS, Traits
from fnmesh_protos.dtypes import DType

# Each component is a tensor or, as for a window, a dataset.
Element: TypeAlias = Sequence[Any]
# Takes a state and an element, and gives the next state. A state starts with whether more are wanted.
Consumer: TypeAlias = Callable[[Scope, Values, Element], Values]
# Takes a store for each component, and gives a batch.
Stacker: TypeAlias = Callable[[Scope, Values], Values]


@dataclass(frozen=True)
class Dataset:
    # Writes the nodes that pass the elements to a consumer, given its first state. Returns its last.
    fold: Callable[[Scope, Values, Consumer], Values]
    # They are set only for a dataset that the user's function can name.
    traits: Traits = field(default=Traits(), kw_only=True)


@dataclass(frozen=True)
class Reshuffled(Dataset):
    """A dataset that has another order in each pass."""

    # Writes the nodes that begin a pass, and returns the dataset of that one pass.
    begin: Callable[[Scope], Dataset]


def reshuffled(begin: Callable[[Scope], Dataset]) -> Reshuffled:
    return Reshuffled(lambda scope, initial, consume: begin(scope).fold(scope, initial, consume), begin)


def begun(scope: Scope, source: Dataset) -> Dataset:
    """Returns the dataset of the next pass."""
    return replace(source.begin(scope), traits=source.traits) if isinstance(source, Reshuffled) else source


class Outcome(NamedTuple):
    """What a transformation makes of one element."""

    state: Values
    element: Element
    is_kept: Value | None = None
    wants_more: Value | None = None


def transformed(
    source: Dataset,
    state: Values,
    step: Callable[[Scope, Values, Values], Outcome],
    starts: Value | None = None,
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

    return Dataset(fold)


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

    return Dataset(fold)


def flattened(source: Dataset, expand: Callable[[Scope, Element], Dataset]) -> Dataset:
    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        return source.fold(
            scope, initial, lambda inner, state, element: expand(inner, element).fold(inner, state, consume)
        )

    return Dataset(fold)


def repeated(source: Dataset, count: Value) -> Dataset:
    """`count` must not be negative. If it is endless, a pass that finds no element is the last."""

    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        def note(inner: Scope, state: Values, element: Values) -> Values:
            return [*consume(inner, state[:-1], element), inner.flag(True)]

        def one_pass(inner: Scope, state: Values) -> Values:
            *theirs, goes_on = source.fold(inner, [*state[2:], inner.emit("Less", count, ENDLESS)], note)
            left = inner.emit("Sub", state[1], 1)
            return [
                _both(inner, _both(inner, theirs[0], goes_on), inner.emit("Greater", left, 0)),
                left,
                *theirs,
            ]

        starts = _both(scope, initial[0], scope.emit("Greater", count, 0))
        return scope.loop([starts, count, *initial], one_pass)[2:]

    return Dataset(fold)


def empty_stores(scope: Scope, types: Sequence[DType]) -> Values:
    return [scope.emit(kernel_ops.EMPTY_STORE, T=dtype) for dtype in types]


def pushed(scope: Scope, stores: Values, element: Element, op: str = kernel_ops.APPEND) -> Values:
    return [scope.emit(op, store, x) for store, x in zip(stores, only_tensors(element))]


def extended(scope: Scope, stores: Values, source: Dataset, op: str = kernel_ops.APPEND) -> Values:
    """Adds all elements of a dataset to a store for each component."""
    initial = [scope.flag(True), *stores]
    return source.fold(scope, initial, lambda inner, state, x: [state[0], *pushed(inner, state[1:], x, op)])[
        1:
    ]


def collect(scope: Scope, source: Dataset, types: Sequence[DType]) -> Values:
    return extended(scope, empty_stores(scope, types), source)


def stacked(scope: Scope, stores: Values, types: Sequence[DType]) -> Values:
    positions = scope.emit("Range", scope.integer(0), scope.emit(kernel_ops.STORE_LENGTH, stores[0]), 1)
    return [scope.emit(kernel_ops.STORE_ITEM, x, positions, T=dtype) for x, dtype in zip(stores, types)]


def batched(source: Dataset, size: Value, drops_rest: Value, stack: Stacker) -> Dataset:
    types = source.traits.types

    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        def flush(inner: Scope, state: Values) -> Values:
            batch = stack(inner, state[len(initial) + 1 :])
            return [
                *consume(inner, state[: len(initial)], batch),
                inner.integer(0),
                *empty_stores(inner, types),
            ]

        def gather(inner: Scope, state: Values, element: Values) -> Values:
            count = inner.emit("AddV2", state[len(initial)], 1)
            state = [*state[: len(initial)], count, *pushed(inner, state[len(initial) + 1 :], element)]
            return inner.choose(inner.emit("Equal", count, size), lambda full: flush(full, state), state)

        last = source.fold(scope, [*initial, scope.integer(0), *empty_stores(scope, types)], gather)
        has_rest = _both(
            scope, scope.emit("Greater", last[len(initial)], 0), scope.emit("LogicalNot", drops_rest)
        )
        return scope.choose(has_rest, lambda rest: flush(rest, last)[: len(initial)], last[: len(initial)])

    return Dataset(fold)
