"""Makes the dataset that each of TensorFlow's dataset ops stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from fnmesh_graph.attrs import Attrs
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.rewrites.datasets import indexed, streams
from fnmesh_graph.rewrites.datasets.indexed import ENDLESS, Indexed
from fnmesh_graph.rewrites.datasets.scope import Scope, Values
from fnmesh_graph.rewrites.datasets.streams import Dataset, Outcome
from fnmesh_protos.dtypes import VARIANT, DType
from fnmesh_protos.errors import invalid, unimplemented

_UNSTEADY = "draws random numbers, or uses variables in a call that writes any,"

Maker = TypeVar("Maker", bound=Callable[..., Any])


class Function(Protocol):
    """The function that an op names, with the values that it captures."""

    @property
    def has_effects(self) -> bool: ...

    def __call__(self, scope: Scope, args: Values) -> Sequence[Any]: ...


@dataclass(frozen=True)
class Site:
    """A dataset op. Its inputs come apart from this, grouped as its signature has them."""

    scope: Scope
    attrs: Attrs
    function: Callable[[Sequence[Any]], Function]  # takes the captured inputs

    @property
    def types(self) -> Sequence[DType]:
        found: Sequence[DType] = self.attrs.get("output_types") or self.attrs["Toutput_types"]
        return found

    def require_dense(self) -> None:
        if VARIANT in self.types:
            raise unimplemented(
                "this step of a dataset takes only dense tensors; pass the parts of ragged ones"
            )


MAKERS: dict[str, Callable[..., Any]] = {}


def maker(*ops: str) -> Callable[[Maker], Maker]:
    def declare(function: Maker) -> Maker:
        MAKERS.update(dict.fromkeys(ops, function))
        return function

    return declare


def with_positions(site: Site, source: Dataset) -> Indexed:
    if isinstance(source, Indexed):
        return source
    if source.is_unsteady or source.may_be_endless:
        raise unimplemented(
            f"a dataset of unknown length that {_UNSTEADY if source.is_unsteady else 'may never end'} cannot "
            "be given to an iterator, nor zipped with another such; loop over the dataset itself"
        )
    return indexed.stored(site.scope, source, source.types)


@maker("TensorSliceDataset")
def _slices(site: Site, components: Values) -> Dataset:
    site.require_dense()
    return indexed.slices(site.scope, components)


@maker("TensorDataset")
def _single(site: Site, components: Values) -> Dataset:
    return indexed.indexed(site.scope.integer(1), lambda scope, position: components)


@maker("RangeDataset")
def _range(site: Site, start: Value, stop: Value, step: Value) -> Dataset:
    return indexed.numbers(site.scope, start, stop, step, site.types[0])


@maker("PrefetchDataset", "OptionsDataset", "RewriteDataset", "FinalizeDataset", "ModelDataset")
def _unchanged(site: Site, source: Dataset, *tuning: Value) -> Dataset:
    return source


@maker("CacheDataset", "CacheDatasetV2")
def _cache(site: Site, source: Dataset, filename: Value, cache: object = None) -> Dataset:
    """Nothing is kept: the elements are computed again in each pass."""
    name = filename.known()
    if name is None or name.size != 1 or name.item():
        raise unimplemented("a dataset cannot be cached in a file; call cache() without a name")
    if source.is_unsteady:
        raise unimplemented(f"a dataset that {_UNSTEADY} cannot be cached; leave out cache()")
    return source


@maker("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2")
def _map(site: Site, source: Dataset, captured: Sequence[Any], parallelism: object = None) -> Dataset:
    f = site.function(captured)
    if isinstance(source, Indexed):
        at = source.at
        has_effects = source.has_effects or f.has_effects
        return indexed.indexed(
            source.length, lambda scope, i: f(scope, at(scope, i)), has_effects=has_effects
        )
    return streams.transformed(source, [], lambda scope, _, x: Outcome([], f(scope, x)), None, f.has_effects)


@maker("FilterDataset")
def _filter(site: Site, source: Dataset, captured: Sequence[Any]) -> Dataset:
    f = site.function(captured)
    return streams.transformed(
        source, [], lambda scope, _, x: Outcome([], x, *f(scope, x)), None, f.has_effects
    )


@maker("TakeWhileDataset")
def _take_while(site: Site, source: Dataset, captured: Sequence[Any]) -> Dataset:
    f = site.function(captured)

    def step(scope: Scope, state: Values, element: Values) -> Outcome:
        (holds,) = f(scope, element)
        return Outcome([], element, holds, holds)

    return streams.transformed(source, [], step, has_effects=f.has_effects)


@maker("ScanDataset")
def _scan(site: Site, source: Dataset, initial: Values, captured: Sequence[Any]) -> Dataset:
    f = site.function(captured)

    def step(scope: Scope, state: Values, element: Values) -> Outcome:
        results = f(scope, [*state, *element])
        return Outcome(results[: len(state)], results[len(state) :])

    return streams.transformed(source, initial, step, has_effects=f.has_effects)


@maker("FlatMapDataset")
def _flat_map(site: Site, source: Dataset, captured: Sequence[Any]) -> Dataset:
    f = site.function(captured)

    def expand(scope: Scope, element: Values) -> Dataset:
        (found,) = f(scope, element)
        if not isinstance(found, Dataset):
            raise invalid("the function of flat_map must return a dataset")
        return found

    return streams.flattened(source, expand, f.has_effects)


@maker("UnbatchDataset")
def _unbatch(site: Site, source: Dataset) -> Dataset:
    site.require_dense()
    return streams.flattened(source, indexed.slices)


@maker("BatchDataset", "BatchDatasetV2")
def _batch(site: Site, source: Dataset, size: Value, drops_rest: Value | None = None) -> Dataset:
    scope = site.scope
    site.require_dense()
    scope.require(scope.emit("Greater", size, 0), "Batch size must be greater than zero")
    drops_rest = drops_rest or scope.flag(False)
    # TensorFlow computes the elements that it drops, and their effects must not be lost.
    if isinstance(source, Indexed) and not source.has_effects:
        return indexed.batched(scope, source, size, drops_rest, site.types)
    return streams.batched(source, size, drops_rest, site.types)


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
    return _every(site.scope, source, _count(site.scope, count), site.scope.integer(1))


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
    if isinstance(source, Indexed) and not source.has_effects:
        left = scope.emit("Maximum", scope.emit("Sub", source.length, first), 0)
        length = indexed.unless_endless(scope, source.length, indexed.rounded_up(scope, left, stride))
        return indexed.rearranged(
            source, length, lambda inner, i: inner.emit("AddV2", inner.emit("Mul", i, stride), first)
        )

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
    lead = max(unknown, key=lambda at: parts[at].is_unsteady or parts[at].may_be_endless)
    others = [with_positions(site, part) for at, part in enumerate(parts) if at != lead]

    def pair(inner: Scope, position: Value, element: Values) -> Values:
        found = [other.at(inner, position) for other in others]
        return [x for own in (*found[:lead], element, *found[lead:]) for x in own]

    count = indexed.zipped(scope, others).length if others else scope.integer(ENDLESS)
    has_effects = any(part.has_effects for part in parts)
    return replace(_paired(scope, parts[lead], count, pair), has_effects=has_effects)
