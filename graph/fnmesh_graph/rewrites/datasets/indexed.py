"""Datasets whose length is known, and whose elements can each be computed from its position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_graph.rewrites.datasets import kernel_ops, streams
from fnmesh_graph.rewrites.datasets.scope import Scope, Values, only_tensors
from fnmesh_graph.rewrites.datasets.streams import Consumer, Dataset, Element, Stacker
from fnmesh_graph.rewrites.datasets.traits import ENDLESS
from fnmesh_protos.dtypes import VARIANT, DType

Lookup: TypeAlias = Callable[[Scope, Value], Element]


@dataclass(frozen=True)
class Indexed(Dataset):
    length: Value
    at: Lookup
    # Whether `at` also takes a vector of positions, and then gives a batch.
    takes_vectors: bool


def indexed(length: Value, at: Lookup, takes_vectors: bool = False) -> Indexed:
    def fold(scope: Scope, initial: Values, consume: Consumer) -> Values:
        def before(inner: Scope, position: Value, state: Values) -> Values:
            return [
                inner.emit("LogicalAnd", state[0], inner.emit("Less", position, length)),
                position,
                *state,
            ]

        def step(inner: Scope, carried: Values) -> Values:
            state = consume(inner, carried[2:], at(inner, carried[1]))
            return before(inner, inner.emit("AddV2", carried[1], 1), state)

        return scope.loop(before(scope, scope.integer(0), initial), step)[2:]

    return Indexed(fold, length, at, takes_vectors)


def rearranged(source: Indexed, length: Value, position: Callable[[Scope, Value], Value]) -> Indexed:
    """Returns the dataset whose elements are those of `source` at other positions."""
    return indexed(length, lambda scope, i: source.at(scope, position(scope, i)), source.takes_vectors)


def unless_endless(scope: Scope, length: Value, changed: Value) -> Value:
    return scope.emit("SelectV2", scope.emit("Equal", length, ENDLESS), length, changed)


def rounded_up(scope: Scope, dividend: Value, divisor: Value) -> Value:
    return scope.emit("Neg", scope.emit("FloorDiv", scope.emit("Neg", dividend), divisor))


def strided(scope: Scope, source: Indexed, first: Value, stride: Value) -> Indexed:
    """Returns every `stride`th element from `first` on."""
    left = scope.emit("Maximum", scope.emit("Sub", source.length, first), 0)
    length = unless_endless(scope, source.length, rounded_up(scope, left, stride))
    return rearranged(
        source, length, lambda inner, i: inner.emit("AddV2", inner.emit("Mul", i, stride), first)
    )


def stored(scope: Scope, stores: Values, types: Sequence[DType]) -> Indexed:
    def at(inner: Scope, position: Value) -> Values:
        return [inner.emit(kernel_ops.STORE_ITEM, x, position, T=dtype) for x, dtype in zip(stores, types)]

    return indexed(scope.emit(kernel_ops.STORE_LENGTH, stores[0]), at, True)


def slices(scope: Scope, components: Element) -> Indexed:
    parts = [_rows(scope, x) for x in only_tensors(components)]
    for part in parts:
        is_right = scope.emit("Equal", part.length, scope.emit("Maximum", parts[0].length, 0))
        scope.require(is_right, "the tensors to slice must all have a first dimension, and of the same size")
    return zipped(scope, parts)


def _rows(scope: Scope, x: Value) -> Indexed:
    if x.dtype == VARIANT:  # the rows of a ragged tensor
        return stored(scope, [x], [VARIANT])
    # A scalar gets a length of -1, which fails the check.
    sizes = scope.emit("ConcatV2", [scope.emit("Shape", x, out_type=INT64), [-1]], 0)
    length = scope.emit("StridedSlice", sizes, [0], [1], [1], shrink_axis_mask=1)
    return indexed(length, lambda inner, i: [inner.emit("GatherV2", x, i, 0)], True)


def numbers(scope: Scope, start: Value, stop: Value, step: Value, dtype: DType) -> Indexed:
    scope.require(scope.emit("NotEqual", step, 0), "the step of a range must not be zero")
    count = scope.emit("Maximum", rounded_up(scope, scope.emit("Sub", stop, start), step), 0)
    # This is how `enumerate` and `counter` are written.
    is_endless = scope.emit("LogicalAnd", scope.emit("Equal", stop, ENDLESS), scope.emit("Greater", step, 0))
    is_falling = scope.emit(
        "LogicalAnd", scope.emit("LessEqual", stop, -ENDLESS), scope.emit("Less", step, 0)
    )
    length = scope.emit(
        "SelectV2", scope.emit("LogicalOr", is_endless, is_falling), scope.integer(ENDLESS), count
    )
    return indexed(
        length, lambda inner, i: [inner.emit("AddV2", inner.emit("Mul", i, step), start).cast(dtype)], True
    )


def zipped(scope: Scope, parts: Sequence[Indexed]) -> Indexed:
    return indexed(
        scope.emit("Min", scope.emit("Pack", [part.length for part in parts]), 0),
        lambda inner, i: [x for part in parts for x in part.at(inner, i)],
        all(part.takes_vectors for part in parts),
    )


def batched(scope: Scope, source: Indexed, size: Value, drops_rest: Value, pad: Stacker | None) -> Indexed:
    types = source.traits.types

    def at(inner: Scope, position: Value) -> Element:
        start = inner.emit("Mul", position, size)
        count = inner.emit("Minimum", size, inner.emit("Sub", source.length, start))
        if pad is None and source.takes_vectors:
            return source.at(
                inner, inner.emit("AddV2", inner.emit("Range", inner.integer(0), count, 1), start)
            )
        rows = rearranged(source, count, lambda row, i: row.emit("AddV2", i, start))
        if pad is not None or VARIANT in types:
            stores = streams.collect(inner, rows, types)
            return pad(inner, stores) if pad else streams.stacked(inner, stores, types)
        # With tensor lists in place of stores, the loop over one batch can be compiled.
        empty = [inner.emit("EmptyTensorList", -1, -1, element_dtype=dtype) for dtype in types]
        lists = streams.extended(inner, empty, rows, "TensorListPushBack")
        return [inner.emit("TensorListStack", x, -1, element_dtype=dtype) for x, dtype in zip(lists, types)]

    whole, begun = scope.emit("FloorDiv", source.length, size), rounded_up(scope, source.length, size)
    length = unless_endless(scope, source.length, scope.emit("SelectV2", drops_rest, whole, begun))
    return indexed(length, at)
