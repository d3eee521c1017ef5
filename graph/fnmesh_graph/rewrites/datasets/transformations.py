"""Makes the dataset that each of TensorFlow's dataset ops stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from fnmesh_graph.attrs import Attrs
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.rewrites.datasets import indexed, kernel_ops, streams
from fnmesh_graph.rewrites.datasets.indexed import Indexed
from fnmesh_graph.rewrites.datasets.scope import Scope, Values
from fnmesh_graph.rewrites.datasets.streams import Dataset, Element, Outcome, Reshuffled, Stacker
from fnmesh_graph.rewrites.datasets.traits import ENDLESS, Traits
from fnmesh_protos.errors import invalid, unimplemented

_UNSTEADY = "draws random numbers, or uses variables in a call that writes any,"

Maker = TypeVar("Maker", bound=Callable[..., Any])
# The function that an op names, with the values that it captures.
Function: TypeAlias = Callable[[Scope, Element], Element]


@dataclass(frozen=True)
class Site:
    """A dataset op. Its inputs come apart from this, grouped as its signature has them."""

    scope: Scope
    attrs: Attrs
    function: Callable[[Sequence[Any]], Function]  # takes the captured inputs
    traits: Traits  # of the dataset that it makes, if any


MAKERS: dict[str, Callable[..., Any]] = {}


def maker(*ops: str, table: dict[str, Callable[..., Any]] = MAKERS) -> Callable[[Maker], Maker]:
    def declare(function: Maker) -> Maker:
        table.update(dict.fromkeys(ops, function))
        return function

    return declare


def require_storable(use: str, is_unsteady: bool, may_be_endless: bool) -> None:
    """Refuses a dataset whose elements cannot all be computed in advance."""
    if is_unsteady or may_be_endless:
        cause = _UNSTEADY if is_unsteady else "may never end, for want of take with a constant count,"
        raise unimplemented(f"a dataset that {cause} cannot be {use}")


def with_positions(scope: Scope, source: Dataset) -> Indexed:
    """Unless its elements can be found by position, runs through a dataset now and keeps them."""
    if isinstance(source, Indexed):
        return source
    traits = source.traits
    require_storable(
        "given to an iterator or zipped with another such, unless its length is known; loop over it instead",
        traits.is_unsteady,
        traits.may_be_endless,
    )
    return indexed.stored(scope, streams.collect(scope, source, traits.types), traits.types)


@maker("TensorSliceDataset")
def _slices(site: Site, components: Values) -> Dataset:
    return indexed.slices(site.scope, components)


@maker("TensorDataset")
def _single(site: Site, components: Values) -> Dataset:
    return indexed.indexed(site.scope.integer(1), lambda scope, position: components)


@maker("RangeDataset")
def _range(site: Site, start: Value, stop: Value, step: Value) -> Dataset:
    return indexed.numbers(site.scope, start, stop, step, site.traits.types[0])


@maker("PrefetchDataset", "OptionsDataset", "RewriteDataset", "FinalizeDataset", "ModelDataset")
def _unchanged(site: Site, source: Dataset, *tuning: Value) -> Dataset:
    return source


@maker("CacheDataset", "CacheDatasetV2")
def _cache(site: Site, source: Dataset, filename: Value, cache: object = None) -> Dataset:
    """Nothing is kept: the elements are computed again in each pass."""
    name = filename.known()
    if name is None or name.size != 1 or name.item():
        raise unimplemented("a dataset cannot be cached in a file; call cache() without a name")
    if isinstance(source, Reshuffled):
        raise unimplemented("a dataset that is shuffled in each pass cannot be cached; cache it first")
    if source.traits.is_unsteady:
        raise unimplemented(f"a dataset that {_UNSTEADY} cannot be cached; leave out cache()")
    return source


@maker("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2")
def _map(site: Site, source: Dataset, captured: Sequence[Any], parallelism: object = None) -> Dataset:
    f = site.function(captured)
    if isinstance(source, Indexed):
        at = source.at
        return indexed.indexed(source.length, lambda scope, i: f(scope, at(scope, i)))
    return streams.transformed(source, [], lambda scope, _, x: Outcome([], f(scope, x)))


@maker("FilterDataset")
def _filter(site: Site, source: Dataset, captured: Sequence[Any]) -> Dataset:
    f = site.function(captured)
    return streams.transformed(source, [], lambda scope, _, x: Outcome([], x, *f(scope, x)))


@maker("TakeWhileDataset")
def _take_while(site: Site, source: Dataset, captured: Sequence[Any]) -> Dataset:
    f = site.function(captured)

    def step(scope: Scope, state: Values, element: Values) -> Outcome:
        (holds,) = f(scope, element)
        return Outcome([], element, holds, holds)

    return streams.transformed(source, [], step)


@maker("ScanDataset")
def _scan(site: Site, source: Dataset, initial: Values, captured: Sequence[Any]) -> Dataset:
    f = site.function(captured)

    def step(scope: Scope, state: Values, element: Values) -> Outcome:
        results = f(scope, [*state, *element])
        return Outcome(results[: len(state)], results[len(state) :])

    return streams.transformed(source, initial, step)


def expansion(site: Site, captured: Sequence[Any]) -> Callable[[Scope, Element], Dataset]:
    """Returns the op's function, which makes a dataset of each element."""
    f = site.function(captured)

    def expand(scope: Scope, element: Element) -> Dataset:
        (found,) = f(scope, element)
        if not isinstance(found, Dataset):
            raise invalid("the function of flat_map or interleave must return a dataset")
        return found

    return expand


@maker("FlatMapDataset")
def _flat_map(site: Site, source: Dataset, captured: Sequence[Any]) -> Dataset:
    return streams.flattened(source, expansion(site, captured))


@maker("UnbatchDataset")
def _unbatch(site: Site, source: Dataset) -> Dataset:
    return streams.flattened(source, indexed.slices)


def _batched(
    scope: Scope, source: Dataset, size: Value, drops_rest: Value | None, pad: Stacker | None
) -> Dataset:
    scope.require(scope.emit("Greater", size, 0), "Batch size must be greater than zero")
    drops_rest = drops_rest or scope.flag(False)
    # TensorFlow computes the elements that it drops, and their effects must not be lost.
    if isinstance(source, Indexed) and not source.traits.has_effects:
        return indexed.batched(scope, source, size, drops_rest, pad)
    return streams.batched(
        source, size, drops_rest, pad or partial(streams.stacked, types=source.traits.types)
    )


@maker("BatchDataset", "BatchDatasetV2")
def _batch(site: Site, source: Dataset, size: Value, drops_rest: Value | None = None) -> Dataset:
    return _batched(site.scope, source, size, drops_rest, None)


@maker("PaddedBatchDataset", "PaddedBatchDatasetV2")
def _padded_batch(
    site: Site,
    source: Dataset,
    size: Value,
    shapes: Values,
    paddings: Values,
    drops_rest: Value | None = None,
) -> Dataset:
    if len(shapes) != len(paddings) or tuple(site.traits.types) != tuple(source.traits.types):
        raise invalid("padded_batch needs a shape, and a padding of the same dtype, for each component")

    def pad(scope: Scope, stores: Values) -> Values:
        return [scope.emit(kernel_ops.PADDED_STACK, *inputs) for inputs in zip(stores, shapes, paddings)]

    return _batched(site.scope, source, size, drops_rest, pad)


@maker("ParallelBatchDataset")
def _parallel_batch(
    site: Site, source: Dataset, size: Value, parallelism: Value, drops_rest: Value
) -> Dataset:
    return _batch(site, source, size, drops_rest)


def _count(scope: Scope, count: Value) -> Value:
    """A negative count stands for all."""
    return scope.emit("SelectV2", scope.emit("Less", count, 0), scope.integer(ENDLESS), count)


@maker("TakeDataset")
def _take(site: Site, source: Dataset, count: Value) -> Dataset:
    scope, count = site.scope, _count(site.scope, count)
    if isinstance(source, Indexed):
        return indexed.rearranged(source, scope.emit("Minimum", source.length, count), lambda _, i: i)
    return _paired(scope, source, count, lambda inner, position, element: element)


def _paired(
    scope: Scope, source: Dataset, count: Value, pair: Callable[[Scope, Value, Values], Values]
) -> Dataset:
    """Takes at most `count` elements, and makes something of each and its position."""

    def step(inner: Scope, position: Value, element: Values) -> Outcome:
        wants_more = inner.emit("Less", inner.emit("AddV2", position, 1), count)
        return Outcome([], pair(inner, position, element), None, wants_more)

    return streams.numbered(scope, source, step, scope.emit("Greater", count, 0))


@maker("SkipDataset")
def _skip(site: Site, source: Dataset, count: Value) -> Dataset:
    scope = site.scope
    # A negative count skips all, even of a dataset that never ends.
    wanted = scope.emit("SelectV2", scope.emit("Less", count, 0), scope.integer(0), scope.integer(ENDLESS))
    return _take(site, _every(scope, source, scope.emit("Maximum", count, 0), scope.integer(1)), wanted)


@maker("ShardDataset")
def _shard(site: Site, source: Dataset, count: Value, index: Value) -> Dataset:
    scope = site.scope
    if site.attrs["require_non_empty"]:
        raise unimplemented("ShardDataset does not support require_non_empty=True")
    is_valid = scope.emit(
        "LogicalAnd", scope.emit("GreaterEqual", index, 0), scope.emit("Less", index, count)
    )
    scope.require(is_valid, "the index of a shard must be at least 0, and below the number of shards")
    return _every(scope, source, index, count)


def _every(scope: Scope, source: Dataset, first: Value, stride: Value) -> Dataset:
    if isinstance(source, Indexed) and not source.traits.has_effects:
        return indexed.strided(scope, source, first, stride)

    def step(inner: Scope, position: Value, element: Values) -> Outcome:
        offset = inner.emit("Sub", position, first)
        is_aligned = inner.emit("Equal", inner.emit("FloorMod", offset, stride), 0)
        return Outcome(
            [], element, inner.emit("LogicalAnd", inner.emit("GreaterEqual", offset, 0), is_aligned)
        )

    return streams.numbered(scope, source, step)


@maker("RepeatDataset")
def _repeat(site: Site, source: Dataset, count: Value) -> Dataset:
    scope, count = site.scope, _count(site.scope, count)
    if isinstance(source, Reshuffled):
        return streams.reshuffled(lambda _: streams.repeated(source, count))
    if not isinstance(source, Indexed):
        return streams.repeated(source, count)
    period = scope.emit("Maximum", source.length, 1)
    overflows = scope.emit("Greater", count, scope.emit("FloorDiv", scope.integer(ENDLESS), period))
    length = scope.emit(
        "SelectV2", overflows, scope.integer(ENDLESS), scope.emit("Mul", source.length, count)
    )
    return indexed.rearranged(source, length, lambda inner, i: inner.emit("FloorMod", i, period))


@maker("ConcatenateDataset")
def _concatenate(site: Site, first: Dataset, second: Dataset) -> Dataset:
    return streams.chained(first, second)


@maker("ZipDataset")
def _zip(site: Site, parts: Sequence[Dataset]) -> Dataset:
    """One dataset of unknown length can lead the loop. The others must be found by position."""
    scope, unknown = site.scope, [at for at, part in enumerate(parts) if not isinstance(part, Indexed)]
    if not unknown:
        return indexed.zipped(scope, [part for part in parts if isinstance(part, Indexed)])
    lead = max(unknown, key=lambda at: parts[at].traits.is_unsteady or parts[at].traits.may_be_endless)
    others = [with_positions(scope, part) for at, part in enumerate(parts) if at != lead]

    def pair(inner: Scope, position: Value, element: Values) -> Values:
        found = [other.at(inner, position) for other in others]
        return [x for own in (*found[:lead], element, *found[lead:]) for x in own]

    count = indexed.zipped(scope, others).length if others else scope.integer(ENDLESS)
    return _paired(scope, parts[lead], count, pair)
