"""Combines the embeddings of the ids in each row of a sparse tensor, as feature columns do."""

import math

import numpy as np

from fnmesh_graph import ops
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.layout import as_shape, expect_rank, expect_shape
from fnmesh_worker.kernels.math.segments import normalized, reduce_segments
from fnmesh_worker.kernels.registry import State, host_kernel
from fnmesh_worker.kernels.sparse import rearranging
from fnmesh_worker.kernels.sparse.coordinates import require_rows_inside
from fnmesh_worker.kernels.state import variables
from fnmesh_worker.values.rows import is_increasing, shape_of

# All of `tf.nn.safe_embedding_lookup_sparse`. A worker writes it for itself, so no plan holds it.
SPARSE_LOOKUP = ops.internal(
    "_SparseEmbeddingLookup",
    'input_arg { name: "table" type_attr: "Ttable" number_attr: "shards" } '
    'input_arg { name: "indices" type: DT_INT64 } input_arg { name: "ids" type_attr: "Tids" } '
    'input_arg { name: "shape" type: DT_INT64 } '
    'input_arg { name: "weights" type_attr: "dtype" number_attr: "weighted" } '
    'output_arg { name: "combined" type_attr: "dtype" } attr { name: "Ttable" type: "type" } '
    'attr { name: "Tids" type: "type" } attr { name: "dtype" type: "type" } '
    'attr { name: "shards" type: "int" } attr { name: "weighted" type: "int" } '
    'attr { name: "table_rows" type: "int" } attr { name: "max_norm" type: "float" } '
    'attr { name: "rank" type: "int" } attr { name: "combiner" type: "string" } '
    'attr { name: "flattens" type: "bool" }',
)


@host_kernel(SPARSE_LOOKUP)
def sparse_lookup(
    table: list[State], indices: Tensor, ids: Tensor, shape: Tensor, weights: list[Tensor], *,
    dtype: DType, table_rows: int, max_norm: float, rank: int, combiner: str, flattens: bool,
) -> Tensor:  # fmt: skip
    """Negative ids are left out, and a row without ids is zero. A table's shards are variables or tensors.

    `weights` holds one vector or none. If it `flattens`, all the axes of the ids after the first become one
    beforehand, as in a linear model.
    """
    sizes = as_shape(shape, "the dense shape")
    expect_rank(ids, 1, "the ids")
    expect_rank(indices, 2, "indices")
    expect_shape(indices, (len(indices), len(sizes)), "indices")
    if flattens and (len(sizes) != 2 or not sizes[0]):
        indices, flat = rearranging.reshape(indices, shape, np.array([*sizes[:1], -1]))
        shape, sizes = np.array(flat), tuple(flat)
    if len(sizes) != rank:
        raise invalid(f"the sparse ids have the shape {list(sizes)}; give them {rank} dimensions")
    count = math.prod(sizes[:-1])
    if rank != 2:
        indices, _ = rearranging.reshape(indices, shape, np.array([count, sizes[-1]]))
    rows, ids, *weights = _valid_entries(indices[:, 0], ids, weights, combiner)
    are_single = is_increasing(rows)
    require_rows_inside(rows, count, are_sorted=are_single)
    vectors = _gather(table, table_rows, ids, dtype)
    if max_norm != math.inf:
        norms = np.sqrt(np.square(vectors).sum(1, keepdims=True))
        vectors = vectors * max_norm / np.maximum(norms, max_norm)
    combined = (
        _weighted(vectors, weights[0], rows, count, combiner)
        if weights
        else _combined(vectors, rows, count, combiner, are_single)
    )
    return combined.reshape(sizes[:-1] + vectors.shape[1:])


def _valid_entries(rows: Tensor, ids: Tensor, weights: list[Tensor], combiner: str) -> list[Tensor]:
    """Returns the rows, the ids and any weights of the entries that count.

    As in TensorFlow, only an id that is kept needs an index, spare indices are ignored, and a single id is
    dropped if there are no weights.
    """
    parts, is_valid = [rows, ids, *weights], ids >= 0
    if weights and weights[0].shape != ids.shape:
        expect_rank(weights[0], 1, "the weights")
        if 1 not in (len(ids), len(weights[0])):
            raise invalid(f"there are {len(ids)} ids and {len(weights[0])} weights; give each id a weight")
        is_valid = is_valid & np.ones(len(weights[0]), bool)
    (kept,) = is_valid.nonzero()
    if any(len(part) != len(kept) for part in parts):
        require_in_range(kept, min(map(len, parts)), "the positions of the ids")
        parts = [part[kept] for part in parts]
    if weights and combiner != "Sum" and not (is_positive := parts[2] > 0).all():
        parts = [part[is_positive] for part in parts]
    return parts


def _gather(shards: list[State], table_rows: int, ids: Tensor, dtype: DType) -> Tensor:
    """Each shard has a range of the rows, and the first shards have one more row than the others."""
    if len(shards) == 1:
        return np.asarray(variables.gather(np, shards[0], ids, batch_dims=0, dtype=dtype))
    require_in_range(ids, table_rows, "ids")
    size, extras = divmod(table_rows, len(shards))
    owners = np.maximum(ids // (size + 1), (ids - extras) // size)
    vectors = np.empty((len(ids), *shape_of(shards[0])[1:]), dtype)
    for owner in np.bincount(owners).nonzero()[0].tolist():
        (own,) = (owners == owner).nonzero()
        first = owner * size + min(owner, extras)
        vectors[own] = variables.gather(np, shards[owner], ids[own] - first, batch_dims=0, dtype=dtype)
    return vectors


def _weighted(vectors: Tensor, weights: Tensor, rows: Tensor, count: int, combiner: str) -> Tensor:
    sums: Tensor = reduce_segments(np, "Sum", vectors * weights[:, np.newaxis], rows, count)
    if combiner == "Sum":
        return sums
    totals = reduce_segments(np, "Sum", weights if combiner == "Mean" else np.square(weights), rows, count)
    divisors = (totals if combiner == "Mean" else np.sqrt(totals))[:, np.newaxis]
    return np.where(divisors == 0, 0, sums / divisors)


def _combined(vectors: Tensor, rows: Tensor, count: int, combiner: str, are_single: bool) -> Tensor:
    """Most features have at most one id in a row, and so need no sum."""
    if not are_single:
        return np.asarray(normalized(np, combiner, reduce_segments(np, "Sum", vectors, rows, count), rows))
    if len(rows) == count:
        return vectors
    combined = np.zeros((count, *vectors.shape[1:]), vectors.dtype)
    combined[rows] = vectors
    return combined
