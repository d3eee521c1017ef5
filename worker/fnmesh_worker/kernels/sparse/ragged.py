"""Ops on ragged tensors, which travel as flat values and the row splits of each ragged axis."""

import numpy as np

from fnmesh_graph import ops
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, describe_shape, fits
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.layout import as_int, as_ints, expect_min_rank, expect_rank
from fnmesh_worker.kernels.registry import host_kernel, onnx_form
from fnmesh_worker.kernels.sparse.coordinates import ranks_in_runs
from fnmesh_worker.kernels.text.string_arrays import splits_of
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values as symbolic
from fnmesh_worker.onnx.scatters import scatter_rows
from fnmesh_worker.onnx.values import INT64, Value

# The row of each of a ragged tensor's values. A worker writes it for itself, so no plan holds it.
ROW_IDS = ops.internal(
    "_RowIds",
    'input_arg { name: "splits" type_attr: "Tsplits" } input_arg { name: "values" type_attr: "T" } '
    'output_arg { name: "ids" type_attr: "out_type" } attr { name: "Tsplits" type: "type" } '
    'attr { name: "T" type: "type" } attr { name: "out_type" type: "type" }',
)


def row_ids(splits: Tensor) -> Tensor:
    """Returns the row of each element."""
    expect_rank(splits, 1, "row splits")
    lengths = splits[1:] - splits[:-1]
    if not len(splits) or splits[0] != 0 or np.count_nonzero(lengths < 0):
        raise invalid(f"row splits must start at 0 and never decrease, but are {np.array2string(splits)}")
    return np.arange(len(lengths)).repeat(lengths)


@host_kernel(ROW_IDS)
def row_of_each_value(splits: Tensor, values: Tensor) -> Tensor:
    """As in `tf.ragged.row_splits_to_segment_ids`, splits may start anywhere, and a fall is an empty row."""
    expect_rank(splits, 1, "row splits")
    lengths = np.maximum(splits[1:] - splits[:-1], 0)
    if not len(splits) or values.shape[:1] != (lengths.sum(dtype=np.float64),):
        raise invalid(
            f"the row splits {np.array2string(splits)} do not fit values of shape {list(values.shape)}"
        )
    return np.arange(len(lengths)).repeat(lengths)


@onnx_form(ROW_IDS)
def row_of_each_value_form(splits: Value, values: Value) -> Value:
    symbolic.require(splits.ndim == 1)
    count, size = values.shape[0], splits.shape[0]
    splits = ox.cast(splits, INT64)
    # Taking an element fails the run if there is none.
    first_and_last = ox.take(splits, symbolic.constant([0, -1], INT64))
    symbolic.require(ox.equal(first_and_last, ox.from_elements([0, count])))
    starts, ends = ox.sliced(splits, 0, 0, size - 1), ox.sliced(splits, 0, 1, size)
    symbolic.require(starts <= ends)
    # A value's row is the number of rows that end at or before it.
    ending = scatter_rows(ox.full([count + 1], 0, INT64), ends, ox.full(ends.shape, 1, INT64), "add")
    ended = symbolic.emit("CumSum", [ending, symbolic.constant(0, INT64)], ending.shape)
    return ox.sliced(ended, 0, 0, count)


def check_nesting(nested_splits: list[Tensor], values: Tensor) -> None:
    """Fails unless each level's splits cut up exactly the rows of the next."""
    expect_min_rank(values, 1, "the flat values")
    for splits, count in zip(nested_splits, [*(inner.size - 1 for inner in nested_splits[1:]), len(values)]):
        expect_rank(splits, 1, "row splits")
        if not len(splits) or splits[0] != 0 or splits[-1] != count or (splits[1:] < splits[:-1]).any():
            raise invalid(f"row splits must ascend from 0 to {count}, but are {np.array2string(splits)}")


@host_kernel("RaggedRange")
def ragged_range(
    starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: np.dtype[np.integer]
) -> tuple[Tensor, Tensor]:
    shapes = {bound.shape for bound in (starts, limits, deltas)} - {()}
    if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
        raise invalid(
            f"starts, limits and deltas must be scalars or vectors of one size, not {sorted(shapes)}"
        )
    has_rows = (0,) not in shapes
    if has_rows and np.count_nonzero(deltas) < deltas.size:
        raise invalid("deltas must not be zero")
    starts = starts.reshape(-1)
    if starts.dtype.kind == "i":
        lengths = np.maximum(-((starts.astype(np.int64) - limits) // deltas), 0)
    else:
        lengths = np.maximum(np.ceil((limits - starts) / deltas).astype(np.float64), 0)
    if not lengths.sum(dtype=np.float64) <= np.iinfo(Tsplits).max:
        raise invalid(f"the ranges hold more elements than {Tsplits} can count; use larger deltas")
    lengths = lengths.astype(np.int64, copy=False)
    splits = splits_of(lengths)
    steps = deltas.repeat(lengths) if deltas.ndim else deltas
    if starts.dtype.kind == "i":
        # Each row's range is extended back to the first position of all. Any overflow on the way cancels.
        return splits, (starts - splits[:-1] * deltas).repeat(lengths) + np.arange(splits[-1]) * steps
    # TensorFlow adds the delta again and again, and the rounding of that shows in long rows.
    values = np.full(splits[-1], steps)
    for start, low, high in zip(np.broadcast_to(starts, lengths.shape), splits, splits[1:]):
        values[low:high][:1] = start
        values[low:high].cumsum(out=values[low:high])
    return splits, values


@host_kernel("RaggedGather")
def ragged_gather(
    nested_splits: list[Tensor], values: Tensor, indices: Tensor
) -> tuple[list[Tensor], Tensor]:
    check_nesting(nested_splits, values)
    require_in_range(indices, len(nested_splits[0]) - 1)
    gathered = [
        np.arange(np.prod(indices.shape[:axis]) + 1) * indices.shape[axis] for axis in range(1, indices.ndim)
    ]
    picked = indices.ravel().astype(np.int64)
    for splits in nested_splits:
        starts = splits[picked]
        lengths = splits[picked + 1] - starts
        gathered.append(new_splits := splits_of(lengths))
        picked = np.arange(new_splits[-1]) + (starts - new_splits[:-1]).repeat(lengths)
    return gathered if indices.ndim else gathered[1:], values[picked]


def _coordinates(count: int, nested_rows: list[Tensor]) -> tuple[list[Tensor], list[int]]:
    """Returns the position of every value on each axis down to the last ragged one, and the bounding size."""
    coordinates, sizes = [np.arange(count)], [count]
    for rows in nested_rows:
        require_in_range(rows, len(coordinates[0]), "row ids")
        ranks = ranks_in_runs(rows)
        coordinates = [*(outer[rows] for outer in coordinates), ranks]
        sizes.append(int(ranks.max(initial=-1)) + 1)
    return coordinates, sizes


@host_kernel("RaggedTensorToSparse")
def ragged_to_sparse(nested_splits: list[Tensor], values: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    check_nesting(nested_splits, values)
    coordinates, sizes = _coordinates(len(nested_splits[0]) - 1, [*map(row_ids, nested_splits)])
    owners, *inner = np.indices(values.shape).reshape(values.ndim, values.size)
    indices = np.column_stack([*(axis[owners] for axis in coordinates), *inner])
    return indices, values.ravel(), [*sizes, *values.shape[1:]]


@host_kernel("RaggedTensorToTensor")
def ragged_to_dense(
    shape: Tensor,
    values: Tensor,
    default: Tensor,
    partitions: list[Tensor],
    *,
    row_partition_types: tuple[str, ...],
) -> Tensor:
    expect_min_rank(values, 1, "values")
    levels = list(zip(row_partition_types, partitions, strict=True))
    counted = row_partition_types[0] == "FIRST_DIM_SIZE"
    count = as_int(partitions[0], "the number of rows") if counted else partitions[0].size - 1
    kinds = row_partition_types[counted:]
    if not kinds or row_partition_types[0] == "VALUE_ROWIDS" or {*kinds} - {"ROW_SPLITS", "VALUE_ROWIDS"}:
        raise invalid(
            "row_partition_types must hold ROW_SPLITS or VALUE_ROWIDS for each level, after FIRST_DIM_SIZE "
            f"if the first is VALUE_ROWIDS, but is {list(row_partition_types)}"
        )
    nested_rows = [row_ids(part) if kind == "ROW_SPLITS" else part.ravel() for kind, part in levels[counted:]]
    coordinates, bounds = _coordinates(count, nested_rows)
    inner = values.shape[1:]
    rank = len(bounds) + len(inner)
    wanted = tuple(as_ints(shape, "shape")) if shape.ndim or int(shape) != -1 else (-1,) * rank
    if not fits(inner, wanted[len(bounds) :]) or len(wanted) != rank:
        raise invalid(f"shape {describe_shape(wanted)} must have rank {rank} and end in {list(inner)}")
    sizes = [bound if size < 0 else size for size, bound in zip(wanted, bounds)]
    if len(values) < len(coordinates[0]):
        raise invalid(f"the rows hold {len(coordinates[0])} values, but only {len(values)} are given")
    dense = np.empty((*sizes, *inner), values.dtype)
    dense[...] = np.broadcast_to(default, inner) if default.ndim else default
    values = values[: len(coordinates[0])]
    if any(size < bound for size, bound in zip(sizes, bounds)):
        kept = np.logical_and.reduce([axis < size for axis, size in zip(coordinates, sizes)])
        coordinates, values = [axis[kept] for axis in coordinates], values[kept]
    dense[tuple(coordinates)] = values
    return dense
