"""The ops that use a dataset up: reductions and iterators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.rewrites.datasets import indexed, kernel_ops, streams
from fnmesh_graph.rewrites.datasets.indexed import Indexed
from fnmesh_graph.rewrites.datasets.scope import Scope, Values, only_tensors
from fnmesh_graph.rewrites.datasets.streams import Dataset, Element
from fnmesh_graph.rewrites.datasets.traits import ENDLESS, note_pass
from fnmesh_graph.rewrites.datasets.transformations import Site, maker, with_positions
from fnmesh_protos.errors import failed_precondition, unimplemented

# The dataset ops that make no dataset.
CONSUMERS: dict[str, Callable[..., Any]] = {}
_consumer = partial(maker, table=CONSUMERS)


class Unused:
    """A handle that nothing needs, such as that of a cache."""


@dataclass
class Iterator:
    scope: Scope
    source: Indexed | None = None
    position: Value | None = None  # a counter


@_consumer("ReduceDataset")
def _reduce(site: Site, source: Dataset, initial: Values, captured: Sequence[Any]) -> Values:
    note_pass(site.scope, source.traits)
    f = site.function(captured)
    start = [site.scope.flag(True), *initial]
    return source.fold(site.scope, start, lambda inner, state, x: [state[0], *f(inner, [*state[1:], *x])])[1:]


@_consumer("DatasetToSingleElement")
def _single_element(site: Site, source: Dataset) -> Values:
    def keep(inner: Scope, state: Values, element: Values) -> Values:
        count = inner.emit("AddV2", state[1], 1)
        return [inner.emit("Less", count, 2), count, *streams.pushed(inner, state[2:], element)]

    scope, types = site.scope, source.traits.types
    note_pass(scope, source.traits)
    initial = [scope.flag(True), scope.integer(0), *streams.empty_stores(scope, types)]
    _, count, *stores = source.fold(scope, initial, keep)
    scope.require(scope.emit("Equal", count, 1), "the dataset must have exactly one element")
    return indexed.stored(scope, stores, types).at(scope, scope.integer(0))


@_consumer("DatasetCardinality")
def _cardinality(site: Site, source: Dataset) -> Values:
    scope, earlier = site.scope, len(site.scope.effects)
    source = streams.begun(scope, source)
    # Asking for the length must not count as a pass over a shuffle.
    del scope.effects[earlier:]
    if not isinstance(source, Indexed):
        raise unimplemented(
            "the length of this dataset is not known in advance; count its elements with reduce"
        )
    return [
        scope.emit("SelectV2", scope.emit("Equal", source.length, ENDLESS), scope.integer(-1), source.length)
    ]


@_consumer("DummyMemoryCache", "DummySeedGenerator")
def _handle(site: Site) -> Sequence[Unused]:
    return [Unused()]


@_consumer("AnonymousIteratorV3")
def _iterator(site: Site) -> Sequence[Iterator]:
    return [Iterator(site.scope)]


@_consumer("MakeIterator")
def _start(site: Site, source: Dataset, iterator: Iterator) -> Values:
    if iterator.scope is not site.scope:
        raise unimplemented("an iterator cannot be started again inside a loop or a branch; make a new one")
    note_pass(site.scope, source.traits)
    iterator.source = with_positions(site.scope, streams.begun(site.scope, source))
    iterator.position = site.scope.counter()
    return []


def _advance(scope: Scope, iterator: Iterator) -> tuple[Indexed, Value]:
    """Returns the dataset, and the position of its next element."""
    if iterator.source is None or iterator.position is None:
        raise failed_precondition("the iterator has no dataset; run MakeIterator first")
    return iterator.source, scope.advance(iterator.position)


@_consumer("IteratorGetNext", "IteratorGetNextSync")
def _next(site: Site, iterator: Iterator) -> Element:
    source, position = _advance(site.scope, iterator)
    (position,) = site.scope.effect(kernel_ops.CHECK_POSITION, position, source.length)
    return source.at(site.scope, position)


@_consumer("IteratorGetNextAsOptional")
def _next_if_any(site: Site, iterator: Iterator) -> Values:
    source, position = _advance(site.scope, iterator)
    return site.scope.choose(
        site.scope.emit("Less", position, source.length),
        lambda inner: [inner.emit("OptionalFromValue", [*only_tensors(source.at(inner, position))])],
        [site.scope.emit("OptionalNone")],
    )
