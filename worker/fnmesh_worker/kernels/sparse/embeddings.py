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
from fnmesh_worker.values.rows import is_increasing

# All of `tf.nn.safe_embedding_lookup_sparse`. A worker writes it for itself, so no plan holds it.
SPARSE_LOOKUP = ops.internal(
    "_SparseEmbeddingLookup",
    'input_arg { name: "table" type_attr: "Ttable" } input_arg { name: "indices" type: DT_INT64 } '
    'input_arg { name: "ids" type_attr: "Tids" } input_arg { name: "shape" type: DT_INT64 } '
    'output_arg { name: "combined" type_attr: "dtype" } attr { name: "Ttable" type: "type" } '
    'attr { name: "Tids" type: "type" } attr { name: "dtype" type: "type" } '
    'attr { name: "rank" type: "int" } attr { name: "combiner" type: "string" } '
    'attr { name: "flattens" type: "bool" }',
)


@host_kernel(SPARSE_LOOKUP)
def sparse_lookup(
    table: State, indices: Tensor, ids: Tensor, shape: Tensor, *,
    dtype: DType, rank: int, combiner: str, flattens: bool,
) -> Tensor:  # fmt: skip
    """Negative ids are left out, and a row without ids is zero. The table is a variable or a tensor.

    If it `flattens`, all the axes of the ids after the first become one beforehand, as in a linear model.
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
    rows = indices[:, 0]
    # As in TensorFlow, only an id that is kept needs an index, and spare indices are ignored.
    (kept,) = (ids >= 0).nonzero()
    if not len(kept) == len(ids) == len(rows):
        require_in_range(kept, len(rows), "the positions of the ids")
        rows, ids = rows[kept], ids[kept]
    vectors = variables.gather(np, table, ids, batch_dims=0, dtype=dtype)
    return _combined(vectors, rows, count, combiner).reshape(sizes[:-1] + vectors.shape[1:])


def _combined(vectors: Tensor, rows: Tensor, count: int, combiner: str) -> Tensor:
    # Most features have at most one id in a row, and so need no sum.
    are_single = is_increasing(rows)
    require_rows_inside(rows, count, are_sorted=are_single)
    if not are_single:
        return np.asarray(normalized(np, combiner, reduce_segments(np, "Sum", vectors, rows, count), rows))
    if len(rows) == count:
        return vectors
    combined = np.zeros((count, *vectors.shape[1:]), vectors.dtype)
    combined[rows] = vectors
    return combined
