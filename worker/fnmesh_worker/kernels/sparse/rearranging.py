"""Ops that rearrange sparse tensors, or make them dense."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.arrays.gathering import flat_positions
from fnmesh_worker.kernels.arrays.scattering import scattered
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.layout import as_axis, as_int, as_ints, as_shape, expect_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, host_kernel, kernel
from fnmesh_worker.kernels.sparse.coordinates import (
    require_ordered,
    require_rows_inside,
    row_major_order,
    sparse_shape,
    values_at,
)

Sparse: TypeAlias = tuple[Tensor, Tensor, Tensor]


@kernel("SparseToDense")
def sparse_to_dense(
    xp: Xp, indices: Array, shape: Static, values: Array, default: Array, *, validate_indices: bool
) -> Array:
    sizes = as_shape(shape, "output_shape")
    indices = indices.reshape(indices.size, 1) if indices.ndim < 2 else indices
    expect_shape(indices, (len(indices), len(sizes)), "sparse_indices")
    expect_shape(values, (len(indices),) if values.ndim else (), "sparse_values")
    expect_rank(default, 0, "default_value")
    dense = xp.full(math.prod(sizes), default, default.dtype)
    if xp is np:
        dense[_positions_on_host(indices, sizes, validate_indices)] = values
        return dense.reshape(sizes)
    positions = flat_positions(xp, indices, sizes)
    values = xp.broadcast_to(values, positions.shape)
    if validate_indices:
        require_ordered(xp, indices)
    # Without repeats, XLA need not sort the positions to find which value wins.
    dense = (
        dense.at[positions].set(values)
        if validate_indices
        else scattered(xp, dense, 1, positions, values, "set")
    )
    return dense.reshape(sizes)


def _positions_on_host(indices: Tensor, sizes: tuple[int, ...], must_ascend: bool) -> Array:
    """Returns row-major positions. The general checks, which are slower, run only to name a fault."""
    try:
        positions = (
            np.ravel_multi_index(tuple(indices.T), sizes) if sizes else np.zeros(len(indices), np.intp)
        )
    except ValueError:
        positions = flat_positions(np, indices, sizes)
    if must_ascend and (positions[1:] <= positions[:-1]).any():
        require_ordered(np, indices)
    return positions


@host_kernel("SparseReorder")
def reorder(indices: Tensor, values: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    sparse_shape(indices, values, shape)
    order = row_major_order(indices)
    return indices[order], values[order]


def _strides(shape: Sequence[int]) -> Tensor:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


@host_kernel("SparseReshape")
def reshape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> tuple[Tensor, list[int]]:
    old, new = as_shape(shape, "input_shape"), as_ints(new_shape, "new_shape")
    expect_rank(indices, 2, "input_indices")
    expect_shape(indices, (len(indices), len(old)), "input_indices")
    if new.count(-1) == 1 and 0 not in new:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    if min(new, default=0) < 0 or math.prod(new) != math.prod(old):
        raise invalid(f"cannot reshape {list(old)} to {new_shape.tolist()}; keep the number of elements")
    if tuple(new) == old:
        return indices, new
    if len(indices) and 0 in new:
        raise invalid(f"a sparse tensor of shape {list(old)} cannot have values")
    positions = indices @ _strides(old)
    return positions[:, None] // _strides(new) % np.array(new, np.int64), new


@host_kernel("SparseConcat")
def concat(indices: list[Tensor], values: list[Tensor], shapes: list[Tensor], *, concat_dim: int) -> Sparse:
    sizes = np.array([sparse_shape(*parts) for parts in zip(indices, values, shapes)])
    axis = as_axis(concat_dim, sizes.shape[1], "concat_dim")
    if np.delete(sizes != sizes[0], axis, 1).any():
        raise invalid(f"the shapes {sizes.tolist()} must differ only on axis {axis}")
    joined, shape = np.concatenate(indices), sizes[0].copy()
    joined[:, axis] += (sizes[:, axis].cumsum() - sizes[:, axis]).repeat([len(part) for part in values])
    shape[axis] = sizes[:, axis].sum()
    return *reorder(joined, np.concatenate(values), shape), shape


@host_kernel("SparseSlice")
def slice_(indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor) -> Sparse:
    sparse_shape(indices, values, shape)
    expect_shape(start, shape.shape, "start")
    expect_shape(size, shape.shape, "size")
    as_shape(size, "size")
    moved = indices - start
    inside = ((moved >= 0) & (moved < size)).all(1)
    return moved[inside], values[inside], np.minimum(size, shape - start).clip(min=0)


@host_kernel("SparseSliceGrad")
def slice_grad(grad: Tensor, indices: Tensor, start: Tensor, sliced_indices: Tensor) -> Tensor:
    expect_rank(grad, 1, "backprop_val_grad")
    expect_rank(start, 1, "input_start")
    expect_shape(sliced_indices, (len(grad), len(start)), "output_indices")
    return values_at(indices, sliced_indices + start, grad)


@host_kernel("SparseSplit")
def split(
    split_dim: Tensor, indices: Tensor, values: Tensor, shape: Tensor, *, num_split: int
) -> tuple[Sequence[Tensor], ...]:
    axis = as_axis(as_int(split_dim, "split_dim"), len(sparse_shape(indices, values, shape)), "split_dim")
    if num_split > shape[axis]:
        raise invalid(f"num_split must be at most {shape[axis]}, the size of axis {axis}, but is {num_split}")
    require_in_range(indices[:, axis], int(shape[axis]))
    least, larger = divmod(int(shape[axis]), num_split)
    bounds = [part * least + min(part, larger) for part in range(num_split + 1)]
    parts = []
    for low, high in itertools.pairwise(bounds):
        start, size = np.zeros_like(shape), shape.copy()
        start[axis], size[axis] = low, high - low
        parts.append(slice_(indices, values, shape, start, size))
    return tuple(zip(*parts))


@host_kernel("SparseFillEmptyRows")
def fill_empty_rows(indices: Tensor, values: Tensor, shape: Tensor, default: Tensor) -> tuple[Tensor, ...]:
    sizes = sparse_shape(indices, values, shape)
    expect_rank(default, 0, "default_value")
    if not sizes:
        raise invalid("a scalar has no rows to fill; dense_shape must have an element")
    rows = indices[:, 0]
    in_order = not np.count_nonzero(rows[1:] < rows[:-1])
    require_rows_inside(rows, sizes[0], in_order)
    is_empty = np.bincount(rows, minlength=sizes[0]) == 0
    (empty_rows,) = is_empty.nonzero()
    if in_order and not len(empty_rows):
        return indices, values, is_empty, np.arange(len(rows))
    added = np.zeros((len(empty_rows), len(sizes)), np.int64)
    added[:, 0] = empty_rows
    filled = np.concatenate([indices, added])
    order = filled[:, 0].argsort(kind="stable")
    filled_values = np.concatenate([values, default.repeat(len(added))])
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return filled.take(order, 0), filled_values[order], is_empty, places[: len(values)]


@host_kernel("RaggedFillEmptyRows")
def fill_empty_ragged_rows(
    rows: Tensor, values: Tensor, count: Tensor, default: Tensor
) -> tuple[Tensor, ...]:
    expect_rank(rows, 1, "value_rowids")
    indices, *rest = fill_empty_rows(rows[:, None], values, np.array([as_int(count, "nrows")]), default)
    return indices[:, 0], *rest


@host_kernel("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def fill_empty_rows_grad(places: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    expect_rank(places, 1, "reverse_index_map")
    expect_rank(grad, 1, "grad_values")
    require_in_range(places, len(grad), "reverse_index_map")
    return grad[places], np.delete(grad, places).sum()
