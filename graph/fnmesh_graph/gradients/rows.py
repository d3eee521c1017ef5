"""Gradients that are zero outside some rows, and sums of gradients of either kind."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_protos.dtypes import DType


class Rows(NamedTuple):
    """Rows to be added into zeros. An id may repeat."""

    ids: Value  # int64[n]
    values: Value  # [n, ...]

    @property
    def dtype(self) -> DType:
        return self.values.dtype


Gradient: TypeAlias = Value | Rows


def gathered(ids: Value, gradient: Value) -> Rows:
    """Returns the gradient of a table, given that of the rows gathered at ids of any shape."""
    body = ids.body
    rank, count = (body.emit("Pack", [ids.apply(op)]) for op in ("Rank", "Size"))
    row = gradient.shape().apply("StridedSlice", rank, [0], [1], end_mask=1)
    values = gradient.apply("Reshape", body.emit("ConcatV2", [count, row], 0))
    return Rows(ids.apply("Reshape", [-1]).cast(INT64), values)


def shape_of_rows(count: int, table: Value) -> Value:
    return table.body.emit("ConcatV2", [[count], table.row_shape()], 0)


def no_rows(table: Value, dtype: DType) -> Rows:
    body = table.body
    return Rows(body.constant([], INT64), shape_of_rows(0, table).apply("Fill", body.constant(0, dtype)))


def dense(gradient: Gradient, of: Value) -> Value:
    if isinstance(gradient, Rows):
        return gradient.values.apply("UnsortedSegmentSum", gradient.ids, of.length())
    return gradient


def total(parts: Sequence[Gradient], of: Value) -> Gradient:
    """Rows stay rows unless a part is dense."""
    if len(parts) == 1:
        return parts[0]
    sparse = [part for part in parts if isinstance(part, Rows)]
    whole = [part for part in parts if not isinstance(part, Rows)]
    if sparse:
        rows = Rows(*(of.body.emit("ConcatV2", columns, 0) for columns in zip(*sparse)))
        if not whole:
            return rows
        whole.append(dense(rows, of))
    return of.body.emit("AddN", whole)


def flattened(gradient: Gradient) -> list[Value]:
    return list(gradient) if isinstance(gradient, Rows) else [gradient]
