"""Steps that change the order of elements: `shuffle` and `interleave`."""

from collections.abc import Sequence
from typing import Any

from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_graph.rewrites.datasets import indexed, kernel_ops, streams
from fnmesh_graph.rewrites.datasets.indexed import Indexed
from fnmesh_graph.rewrites.datasets.scope import Scope, Values
from fnmesh_graph.rewrites.datasets.streams import Dataset, Element, Reshuffled
from fnmesh_graph.rewrites.datasets.traits import ENDLESS, SHUFFLE, known_integer
from fnmesh_graph.rewrites.datasets.transformations import Site, expansion, maker, require_storable
from fnmesh_graph.rewrites.datasets.windows import buffered
from fnmesh_protos.errors import unimplemented

_AUTOTUNE, _UNKNOWN_CARDINALITY = -1, -2


def _in_order(source: Indexed, length: Value, order: Value) -> Indexed:
    return indexed.rearranged(source, length, lambda scope, i: scope.emit("GatherV2", order, i, 0))


@maker(SHUFFLE)
def _shuffle(site: Site, source: Dataset, size: Value, seed: Value, seed2: Value, handle: object) -> Dataset:
    scope = site.scope
    if source.traits.uses_changing_state:
        raise unimplemented(
            "a dataset that uses variables in a call that writes any cannot be shuffled; shuffle it before "
            "the step that uses them"
        )
    # The unknown cardinality asks for a buffer of all elements. Twice the size must not overflow.
    size = scope.emit(
        "SelectV2", scope.emit("Equal", size, _UNKNOWN_CARDINALITY), scope.integer(ENDLESS // 2), size
    )
    scope.require(scope.emit("Greater", size, 0), "the buffer_size of a shuffle must be greater than zero")
    given = scope.emit("Pack", [seed, seed2])
    is_seeded = scope.emit("Any", scope.emit("NotEqual", given, 0), 0)
    seeds = scope.emit("SelectV2", is_seeded, given, scope.emit("NonDeterministicInts", [2], dtype=INT64))
    passes = scope.counter() if site.attrs["reshuffle_each_iteration"] else None

    def begin(inner: Scope) -> Dataset:
        own = seeds if passes is None else inner.emit(kernel_ops.PASS_SEEDS, seeds, inner.advance(passes))
        return _shuffled(inner, streams.begun(inner, source), size, own)

    return streams.reshuffled(begin) if passes or isinstance(source, Reshuffled) else begin(scope)


def _shuffled(scope: Scope, source: Dataset, size: Value, seeds: Value) -> Dataset:
    if isinstance(source, Indexed) and not (source.traits.has_effects or source.traits.may_be_endless):
        length = source.length
        return _in_order(
            source, length, scope.emit(kernel_ops.SHUFFLED_ORDER, seeds, 0, length, size, length)
        )

    # The elements that are kept are copied at each turn. Holding twice the buffer lets one copy serve for a
    # whole buffer of draws.
    def turn(inner: Scope, rows: Indexed, earlier: Value) -> tuple[Dataset, Value]:
        count, draws = inner.emit("Minimum", rows.length, size), inner.emit("Mul", earlier, size)
        order = inner.emit(kernel_ops.SHUFFLED_ORDER, seeds, draws, rows.length, size, count)
        kept = inner.emit("GatherV2", order, inner.emit("Range", count, rows.length, 1), 0)
        return _in_order(rows, count, order), kept

    return buffered(source, scope.emit("Mul", size, 2), scope.integer(1), turn)


@maker("InterleaveDataset", "ParallelInterleaveDatasetV4")
def _interleave(
    site: Site, source: Dataset, captured: Sequence[Any], cycle: Value, block: Value, *tuning: Value
) -> Dataset:
    """Unless the cycle holds one dataset, all elements are computed first and then put in order."""
    scope, expand, types = site.scope, expansion(site, captured), site.traits.types
    if known_integer(cycle) == _AUTOTUNE:
        raise unimplemented(
            "without a cycle_length, the order of interleave depends on the machine's cores; give one"
        )
    for name, value in {"cycle_length": cycle, "block_length": block}.items():
        scope.require(scope.emit("Greater", value, 0), f"the {name} of interleave must be greater than zero")
    if known_integer(cycle) == 1:
        return streams.flattened(source, expand)
    use = "interleaved with a cycle_length above 1; use flat_map"
    require_storable(use, site.traits.is_unsteady, source.traits.may_be_endless)

    def append(inner: Scope, state: Values, element: Element) -> Values:
        part = expand(inner, element)
        require_storable(use, part.traits.is_unsteady, part.traits.may_be_endless)
        stores = streams.extended(inner, state[2:], part)
        end = indexed.stored(inner, stores, types).length
        return [state[0], *streams.pushed(inner, state[1:2], [end]), *stores]

    ends = streams.pushed(scope, streams.empty_stores(scope, [INT64]), [scope.integer(0)])
    initial = [scope.flag(True), *ends, *streams.empty_stores(scope, types)]
    last = source.fold(scope, initial, append)
    order = scope.emit(kernel_ops.INTERLEAVED_ORDER, last[1], cycle, block)
    rows = indexed.stored(scope, last[2:], types)
    # TensorFlow does not know the cardinality, so it must not be told here either.
    return Dataset(_in_order(rows, rows.length, order).fold)
