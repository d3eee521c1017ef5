"""Checking, sorting and matching the coordinates of sparse tensors.

Coordinates are compared as rows and never flattened, since a dense shape may hold more than 2**63 elements.
"""

import numpy as np

from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.layout import as_shape, expect_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Xp


def sparse_shape(indices: Array, values: Array, shape: Tensor) -> tuple[int, ...]:
    """Returns the dense shape of a sparse tensor whose three parts fit each other."""
    sizes = as_shape(shape, "the dense shape")
    expect_rank(values, 1, "values")
    expect_shape(indices, (len(values), len(sizes)), "indices")
    return sizes


def require_inside(indices: Array, shape: tuple[int, ...]) -> None:
    inside = ((indices >= 0) & (indices < np.array(shape, np.int64))).all(-1)

    def message() -> str:
        at = np.argwhere(~inside)[0].tolist()
        return f"indices{at or ''} = {indices[tuple(at)].tolist()} is out of bounds for shape {list(shape)}"

    require(inside, message)


def require_rows_inside(rows: Tensor, count: int, are_sorted: bool) -> None:
    """Fails unless every row number is in [0, count). Of sorted ones, the first and the last tell."""
    if len(rows) and not (are_sorted and rows[0] >= 0 and rows[-1] < count):
        require_in_range(rows, count, "rows")


def require_ordered(xp: Xp, indices: Array) -> None:
    """Fails unless the coordinates, which must be in bounds, ascend in row-major order without repeats."""
    if not indices.size:
        return
    steps = indices[1:] - indices[:-1]
    ascends = xp.take_along_axis(steps, (steps != 0).argmax(1)[:, None], 1)[:, 0] > 0

    def message() -> str:
        at = int(ascends.argmin()) + 1
        problem = "out of order; sort them with tf.sparse.reorder" if steps[at - 1].any() else "repeated"
        return f"indices[{at}] = {indices[at].tolist()} is {problem}"

    require(ascends, message)


def row_major_order(indices: Tensor) -> Tensor:
    return np.lexsort(indices.T[::-1]) if indices.shape[1] else np.arange(len(indices))


def distinct(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distinct coordinates in row-major order, and the place among them of each one given."""
    order = row_major_order(indices)
    ordered = indices[order]
    is_new = np.ones(len(indices), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(1)
    places = np.empty_like(order)
    places[order] = is_new.cumsum() - 1
    return ordered[is_new], places


def union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the coordinates that either has, and the places among them of the first's and of the
    second's.
    """
    merged, places = distinct(np.concatenate([first, second]))
    return merged, places[: len(first)], places[len(first) :]


def values_at(wanted: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Returns the values of a sparse tensor at some coordinates, with zero where it has none."""
    merged, wanted_places, places = union(wanted, indices)
    spread = np.zeros(len(merged), values.dtype)
    spread[places] = values
    return spread[wanted_places]


def ranks_in_runs(ids: Tensor) -> Tensor:
    """Returns the number of equal elements straight before each element."""
    positions = np.arange(len(ids))
    is_new = np.ones(len(ids), bool)
    is_new[1:] = ids[1:] != ids[:-1]
    ranks: Tensor = positions - np.maximum.accumulate(positions * is_new)
    return ranks
