"""Ops that find elements: the true ones, the distinct ones, and those missing from another list."""

import math

import numpy as np

from fnmesh_graph import ops
from fnmesh_protos.dtypes import BFLOAT16, STRING
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.layout import as_axis, as_ints, expect_min_rank, expect_rank
from fnmesh_worker.kernels.registry import Array, Xp, host_kernel, kernel, onnx_form
from fnmesh_worker.kernels.sparse.coordinates import distinct
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import BOOL, INT64, Value, emit
from fnmesh_worker.onnx.values import require as require_form

# Up to this many integers, such as the ids of an embedding lookup, a dict takes less time than a sort.
_FEW = 200

# A GPU's worker writes it for itself, so no plan holds it.
EXTREME_INDICES = ops.internal(
    "_ExtremeIndices",
    'input_arg { name: "condition" type_attr: "T" } output_arg { name: "indices" type: DT_INT64 } '
    'attr { name: "T" type: "type" } attr { name: "largest" type: "bool" }',
)


@host_kernel("Where")
def where(x: Tensor) -> Tensor:
    expect_min_rank(x, 1, "the condition")
    return np.array(x.nonzero()).T


@onnx_form("Where")
def where_form(x: Value) -> Value:
    require_form(x.ndim >= 1)
    mask = x if x.dtype == BOOL else ~ox.equal(x, 0)
    return ox.transpose(emit("NonZero", [mask], [x.ndim, None], INT64), [1, 0])


@kernel(EXTREME_INDICES)
def extreme_indices(xp: Xp, x: Array, *, largest: bool) -> Array:
    """Returns a row with the largest or the smallest value of each column that Where would give."""
    expect_min_rank(x, 1, "the condition")
    pick, empty = (xp.max, np.iinfo(INT64).min) if largest else (xp.min, np.iinfo(INT64).max)
    mask, extremes = x != 0, []
    for axis, size in enumerate(x.shape):
        is_found = mask.any(tuple(other for other in range(x.ndim) if other != axis))
        extremes.append(pick(xp.arange(size, dtype=INT64), where=is_found, initial=empty))
    return xp.stack(extremes)[None]


def labels(values: Tensor) -> Tensor:
    """Returns a small integer for each element of a vector, the same for those that are equal.

    No NaN is equal.
    """
    if values.dtype == STRING:
        seen: dict[bytes, int] = {}
        return np.array([seen.setdefault(value, len(seen)) for value in values.tolist()], np.int64)
    sortable = values.astype(np.float32) if values.dtype == BFLOAT16 else values
    return np.unique(sortable, return_inverse=True, equal_nan=False)[1]


@host_kernel("UniqueWithCounts", "UniqueWithCountsV2")
def unique_with_counts(x: Tensor, axes: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    named = [] if axes is None else as_ints(axes, "axis")
    if len(named) > 1:
        raise invalid(f"axis must name at most one axis, but is {named}")
    if not named:
        expect_rank(x, 1, "x")
    axis = as_axis(named[0], x.ndim) if named else 0
    slices = np.moveaxis(x, axis, 0)
    groups = labels(slices.ravel())
    if x.ndim > 1:
        groups = distinct(groups.reshape(len(slices), math.prod(slices.shape[1:])))[1]
    counts = np.bincount(groups)
    firsts = np.empty_like(counts)
    firsts[groups[::-1]] = np.arange(len(groups))[::-1]
    by_appearance = firsts.argsort()
    return x.take(firsts[by_appearance], axis), by_appearance.argsort()[groups], counts[by_appearance]


@host_kernel("Unique", "UniqueV2")
def unique(x: Tensor, axes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if axes is None and x.ndim == 1 and (x.dtype == STRING or (x.dtype.kind in "iu" and len(x) <= _FEW)):
        places: dict[int | bytes, int] = {}
        labelled = [places.setdefault(value, len(places)) for value in x.tolist()]
        return np.fromiter(places, x.dtype, len(places)), np.array(labelled, np.int64)
    return unique_with_counts(x, axes)[:2]


@host_kernel("ListDiff")
def list_diff(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    expect_rank(x, 1, "x")
    expect_rank(y, 1, "y")
    both = labels(np.concatenate([x, y]))
    kept = np.flatnonzero(~np.isin(both[: len(x)], both[len(x) :]))
    return x[kept], kept


@kernel("UnravelIndex")
def unravel_index(xp: Xp, indices: Array, dims: Array) -> Array:
    expect_rank(dims, 1, "dims")
    if indices.ndim > 1 or not indices.size:
        raise invalid(f"indices must be a scalar or a vector with elements, not shape {list(indices.shape)}")
    require(dims > 0, lambda: f"dims must be positive, but is {dims.tolist()}")
    spans = xp.cumprod(dims[::-1].astype(np.int64))[::-1]
    require(
        (indices >= 0) & (indices < xp.prod(dims.astype(np.int64))),
        lambda: f"an index is out of bounds for dims {dims.tolist()}",
    )
    column = (len(dims), *[1] * indices.ndim)
    return indices % spans.reshape(column) // (spans // dims).reshape(column)
