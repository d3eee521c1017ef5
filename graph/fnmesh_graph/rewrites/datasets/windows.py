"""Steps that hold several elements at once: `window`, and the buffer that it shares with `shuffle`."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.rewrites.datasets import indexed, kernel_ops, streams
from fnmesh_graph.rewrites.datasets.indexed import Indexed
from fnmesh_graph.rewrites.datasets.scope import Scope, Values
from fnmesh_graph.rewrites.datasets.streams import Consumer, Dataset, Element
from fnmesh_graph.rewrites.datasets.traits import Traits
from fnmesh_graph.rewrites.datasets.transformations import Site, maker

# Takes a buffer and the number of earlier turns. Gives the elements to pass on, and the positions to keep.
Turn: TypeAlias = Callable[[Scope, Indexed, Value], tuple[Dataset, Value]]


def buffered(source: Dataset, capacity: Value, least: Value, turn: Turn) -> Dataset:
    """Takes a turn whenever the buffer is full, and at the end while it holds `least` elements or more."""
    types = source.traits.types

    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        # A state is the consumer's, the number of turns, and a store for each component.
        own = len(initial)

        def buffer(inner: Scope, state: Values) -> Indexed:
            return indexed.stored(inner, state[own + 1 :], types)

        def take_turn(inner: Scope, state: Values) -> Values:
            passed, kept = turn(inner, buffer(inner, state), state[own])
            theirs = passed.fold(inner, state[:own], consume)
            stores = [inner.emit(kernel_ops.STORE_GATHER, store, kept) for store in state[own + 1 :]]
            return [*theirs, inner.emit("AddV2", state[own], 1), *stores]

        def gather(inner: Scope, state: Values, element: Element) -> Values:
            state = [*state[: own + 1], *streams.pushed(inner, state[own + 1 :], element)]
            is_full = inner.emit("Equal", buffer(inner, state).length, capacity)
            return inner.choose(is_full, lambda full: take_turn(full, state), state)

        def with_condition(inner: Scope, state: Values) -> Values:
            has_enough = inner.emit("GreaterEqual", buffer(inner, state).length, least)
            return [inner.emit("LogicalAnd", state[0], has_enough), *state]

        last = source.fold(scope, [*initial, scope.integer(0), *streams.empty_stores(scope, types)], gather)
        return scope.loop(
            with_condition(scope, last), lambda inner, x: with_condition(inner, take_turn(inner, x[1:]))
        )[1 : own + 1]

    return Dataset(fold)


@maker("WindowDataset")
def _window(
    site: Site, source: Dataset, size: Value, shift: Value, stride: Value, drops_rest: Value
) -> Dataset:
    scope = site.scope
    for name, value in {"size": size, "shift": shift, "stride": stride}.items():
        scope.require(scope.emit("Greater", value, 0), f"the {name} of a window must be greater than zero")
    span = (scope.local(size) - 1) * scope.local(stride) + 1
    least = scope.emit("SelectV2", drops_rest, span, scope.integer(1))

    def window(inner: Scope, rows: Indexed, start: Value) -> Element:
        """Returns a dataset for each component."""
        whole = indexed.strided(inner, rows, start, stride)
        length = inner.emit("Minimum", whole.length, size)

        def component(at: int) -> Dataset:
            return indexed.indexed(length, lambda row, i: [whole.at(row, i)[at]], whole.takes_vectors)

        types = source.traits.types
        return [replace(component(at), traits=Traits([dtype])) for at, dtype in enumerate(types)]

    # Windows overlap, so an element that takes more than a lookup is computed once and kept.
    if isinstance(source, Indexed) and source.takes_vectors:
        starts = scope.emit("Maximum", scope.local(source.length) - least + 1, 0)
        length = indexed.unless_endless(scope, source.length, indexed.rounded_up(scope, starts, shift))
        return indexed.indexed(length, lambda inner, i: window(inner, source, inner.emit("Mul", i, shift)))

    def turn(inner: Scope, rows: Indexed, earlier: Value) -> tuple[Dataset, Value]:
        first = window(inner, rows, inner.integer(0))
        passed = Dataset(lambda scope, state, consume: consume(scope, state, first))
        return passed, inner.emit("Range", inner.emit("Minimum", shift, rows.length), rows.length, 1)

    return buffered(source, scope.emit("Maximum", span, shift), least, turn)
