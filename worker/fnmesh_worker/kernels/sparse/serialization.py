"""Sparse tensors as strings: a serialized TensorProto each for the indices, the values and the shape."""

import numpy as np
from google.protobuf.message import DecodeError

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_worker.kernels.layout import expect_rank
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.sparse.coordinates import require_inside, require_ordered, sparse_shape


@host_kernel("SerializeSparse")
def serialize(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    for part, rank, name in ((indices, 2, "indices"), (values, 1, "values"), (shape, 1, "the dense shape")):
        expect_rank(part, rank, name)
    return tensors.strings([tensors.to_proto(part).SerializeToString() for part in (indices, values, shape)])


@host_kernel("SerializeManySparse")
def serialize_rows(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    sizes = sparse_shape(indices, values, shape)
    if len(sizes) < 2:
        raise invalid(f"a batch of sparse tensors must have rank 2 or more, but has shape {list(sizes)}")
    require_inside(indices, sizes)
    require_ordered(np, indices)
    bounds = np.searchsorted(indices[:, 0], np.arange(sizes[0] + 1))
    serialized = np.empty((sizes[0], 3), dtypes.STRING)
    for row, span in enumerate(map(slice, bounds, bounds[1:])):
        serialized[row] = serialize(indices[span, 1:], values[span], shape[1:])
    return serialized


def _parsed(data: bytes, dtype: DType) -> Tensor:
    try:
        tensor = tensors.from_proto(TensorProto.FromString(data))
    except DecodeError:
        raise invalid("a string is not a serialized tensor; make it with tf.io.serialize_sparse") from None
    if tensor.dtype != dtype:
        raise invalid(f"a serialized tensor holds {dtypes.name(tensor.dtype)}, not {dtypes.name(dtype)}")
    return tensor


@host_kernel("DeserializeSparse", "DeserializeManySparse")
def deserialize(serialized: Tensor, *, dtype: DType) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    if serialized.shape[-1:] != (3,) or not serialized.size:
        raise invalid(
            f"serialized_sparse must hold triples of strings, but has shape {list(serialized.shape)}"
        )
    batch, int64 = serialized.shape[:-1], np.dtype(np.int64)
    all_indices, all_values, shapes = [], [], []
    for position in np.ndindex(batch):
        indices, values, shape = map(_parsed, serialized[position], (int64, dtype, int64))
        shapes.append(sparse_shape(indices, values, shape))
        all_indices.append(np.hstack([np.full((len(values), len(batch)), position, int64), indices]))
        all_values.append(values)
    if len({*map(len, shapes)}) > 1:
        raise invalid(f"the serialized tensors must have one rank, but have the shapes {sorted({*shapes})}")
    return np.concatenate(all_indices), np.concatenate(all_values), (*batch, *np.max(shapes, 0))
