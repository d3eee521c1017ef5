"""The ops that use a dataset up: reductions and iterators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fnmesh_graph import ops
from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_graph.rewrites.datasets import streams
from fnmesh_graph.rewrites.datasets.indexed import ENDLESS, Indexed
from fnmesh_graph.rewrites.datasets.scope import Scope, Values
from fnmesh_graph.rewrites.datasets.streams import Dataset
from fnmesh_graph.rewrites.datasets.transformations import Site, maker, with_positions
from fnmesh_protos.errors import failed_precondition, unimplemented


class Unused:
    """A handle that nothing needs, such as that of a cache."""


@dataclass
class Iterator:
    scope: Scope
    position: Value  # the handle of a variable that lives as long as the call
    source: Indexed | None = None


@maker("ReduceDataset")
def _reduce(site: Site, source: Dataset, initial: Values, captured: Sequence[Any]) -> Values:
    f = site.function(captured)
    start = [site.scope.flag(True), *initial]
    return source.fold(site.scope, start, lambda inner, state, x: [state[0], *f(inner, [*state[1:], *x])])[1:]


@maker("DatasetToSingleElement")
def _single_element(site: Site, source: Dataset) -> Values:
    def keep(inner: Scope, state: Values, element: Values) -> Values:
        count = inner.emit("AddV2", state[1], 1)
        return [inner.emit("Less", count, 2), count, *streams.pushed(inner, state[2:], element)]

    scope = site.scope
    initial = [scope.flag(True), scope.integer(0), *streams.empty_lists(scope, site.types)]
    _, count, *lists = source.fold(scope, initial, keep)
    scope.require(scope.emit("Equal", count, 1), "the dataset must have exactly one element")
    return [scope.emit("TensorListGetItem", x, 0, -1, element_dtype=t) for x, t in zip(lists, site.types)]


@maker("DatasetCardinality")
def _cardinality(site: Site, source: Dataset) -> Values:
    if not isinstance(source, Indexed):
        raise unimplemented(
            "the length of this dataset is not known in advance; count its elements with reduce"
        )
    scope = site.scope
    return [
        scope.emit("SelectV2", scope.emit("Equal", source.length, ENDLESS), scope.integer(-1), source.length)
    ]


@maker("DummyMemoryCache")
def _cache(site: Site) -> Sequence[Unused]:
    return [Unused()]


@maker("AnonymousIteratorV3")
def _iterator(site: Site) -> Sequence[Iterator]:
    position = site.scope.emit(ops.VARIABLE_HANDLE, dtype=INT64, shape=(), shared_name=ops.ANONYMOUS)
    return [Iterator(site.scope, position)]


@maker("MakeIterator")
def _start(site: Site, source: Dataset, iterator: Iterator) -> Values:
    if iterator.scope is not site.scope:
        raise unimplemented("an iterator cannot be started again inside a loop or a branch; make a new one")
    iterator.source = with_positions(site, source)
    site.scope.effect("AssignVariableOp", iterator.position, site.scope.integer(0))
    return []


def _advance(scope: Scope, iterator: Iterator) -> tuple[Indexed, Value, Value]:
    """Returns the dataset, the position of its next element, and whether there is one."""
    if iterator.source is None:
        raise failed_precondition("the iterator has no dataset; run MakeIterator first")
    position = scope.emit("ReadVariableOp", iterator.position, dtype=INT64)
    scope.effect("AssignVariableOp", iterator.position, scope.emit("AddV2", position, 1))
    return iterator.source, position, scope.emit("Less", position, iterator.source.length)


@maker("IteratorGetNext", "IteratorGetNextSync")
def _next(site: Site, iterator: Iterator) -> Values:
    source, position, has_next = _advance(site.scope, iterator)
    site.scope.require(has_next, "End of sequence")
    return source.at(site.scope, position)


@maker("IteratorGetNextAsOptional")
def _next_if_any(site: Site, iterator: Iterator) -> Values:
    source, position, has_next = _advance(site.scope, iterator)
    return site.scope.choose(
        has_next,
        lambda inner: [inner.emit("OptionalFromValue", [*source.at(inner, position)])],
        [site.scope.emit("OptionalNone")],
    )
