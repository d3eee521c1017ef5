"""The ops that parse Examples and SequenceExamples. Their versions differ in how they pass the keys."""

import json
from collections.abc import Sequence

from google.protobuf import json_format

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Shape, Tensor
from fnmesh_protos.tf.example_pb2 import BytesList, Example, Features
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays
from fnmesh_worker.kernels.text.example_features import Batch, FlatFeatures, Parts, SequenceFeatures


def _keys(keys: Tensor | list[Tensor]) -> list[str]:
    """Reads a vector of keys, or a list of scalars."""
    items = [string_arrays.scalar(key, "a key") for key in keys] if isinstance(keys, list) else keys.flat
    return [key.decode(errors="surrogateescape") for key in items]


def _examples(serialized: Tensor, names: Tensor | None = None) -> FlatFeatures:
    return FlatFeatures(Batch(serialized, names))


def _sequences(serialized: Tensor, names: Tensor) -> tuple[FlatFeatures, SequenceFeatures]:
    batch = Batch(serialized, names)
    return FlatFeatures(batch, is_context=True), SequenceFeatures(batch)


@host_kernel("ParseExampleV2")
def parse_example(
    serialized: Tensor,
    names: Tensor,
    sparse_keys: Tensor,
    dense_keys: Tensor,
    ragged_keys: Tensor,
    defaults: list[Tensor],
    *,
    sparse_types: Sequence[DType],
    ragged_value_types: Sequence[DType],
    dense_shapes: Sequence[Shape],
) -> Parts:
    features = _examples(serialized, names)
    return (
        *features.sparse(_keys(sparse_keys), sparse_types),
        features.dense(_keys(dense_keys), defaults, dense_shapes),
        *features.ragged(_keys(ragged_keys), ragged_value_types),
    )


@host_kernel("ParseExample")
def parse_example_v1(
    serialized: Tensor,
    names: Tensor,
    sparse_keys: list[Tensor],
    dense_keys: list[Tensor],
    defaults: list[Tensor],
    *,
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[Shape],
) -> Parts:
    features = _examples(string_arrays.with_rank(serialized, 1, "serialized"), names)
    sparse = features.sparse(_keys(sparse_keys), sparse_types)
    return *sparse, features.dense(_keys(dense_keys), defaults, dense_shapes)


@host_kernel("ParseSingleExample")
def parse_single_example(
    serialized: Tensor,
    defaults: list[Tensor],
    *,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[Shape],
) -> Parts:
    features = _examples(string_arrays.with_rank(serialized, 0, "serialized"))
    return *features.sparse(sparse_keys, sparse_types), features.dense(dense_keys, defaults, dense_shapes)


@host_kernel("ParseSequenceExampleV2")
def parse_sequence_example(
    serialized: Tensor,
    names: Tensor,
    context_sparse_keys: Tensor,
    context_dense_keys: Tensor,
    context_ragged_keys: Tensor,
    list_sparse_keys: Tensor,
    list_dense_keys: Tensor,
    list_ragged_keys: Tensor,
    may_be_missing: Tensor,
    context_defaults: list[Tensor],
    *,
    context_sparse_types: Sequence[DType],
    context_ragged_value_types: Sequence[DType],
    context_dense_shapes: Sequence[Shape],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_types: Sequence[DType],
    feature_list_ragged_value_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[Shape],
) -> Parts:
    context, lists = _sequences(serialized, names)
    dense_keys = _keys(list_dense_keys)
    require(
        may_be_missing.size == len(dense_keys), "say of each dense feature list whether it may be missing"
    )
    optional = {key for key, allowed in zip(dense_keys, may_be_missing.flat) if allowed}
    return (
        *context.sparse(_keys(context_sparse_keys), context_sparse_types),
        context.dense(_keys(context_dense_keys), context_defaults, context_dense_shapes),
        *context.ragged(_keys(context_ragged_keys), context_ragged_value_types),
        *lists.sparse(_keys(list_sparse_keys), feature_list_sparse_types),
        *lists.dense(dense_keys, feature_list_dense_types, feature_list_dense_shapes, optional),
        *lists.ragged(_keys(list_ragged_keys), feature_list_ragged_value_types),
    )


@host_kernel("ParseSequenceExample", ignores=("Ncontext_dense",))
def parse_sequence_example_v1(
    serialized: Tensor,
    names: Tensor,
    context_defaults: list[Tensor],
    *,
    feature_list_dense_missing_assumed_empty: Sequence[str],
    context_sparse_keys: Sequence[str],
    context_dense_keys: Sequence[str],
    feature_list_sparse_keys: Sequence[str],
    feature_list_dense_keys: Sequence[str],
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[Shape],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[Shape],
) -> Parts:
    context, lists = _sequences(serialized, names)
    optional = feature_list_dense_missing_assumed_empty
    return (
        *context.sparse(context_sparse_keys, context_sparse_types),
        context.dense(context_dense_keys, context_defaults, context_dense_shapes),
        *lists.sparse(feature_list_sparse_keys, feature_list_sparse_types),
        *lists.dense(feature_list_dense_keys, feature_list_dense_types, feature_list_dense_shapes, optional),
    )


@host_kernel("ParseSingleSequenceExample")
def parse_single_sequence_example(
    serialized: Tensor,
    optional: Tensor,
    context_sparse_keys: list[Tensor],
    context_dense_keys: list[Tensor],
    list_sparse_keys: list[Tensor],
    list_dense_keys: list[Tensor],
    context_defaults: list[Tensor],
    name: Tensor,
    *,
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[Shape],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[Shape],
) -> Parts:
    context, lists = _sequences(string_arrays.with_rank(serialized, 0, "serialized"), name)
    string_arrays.with_rank(optional, 1, "feature_list_dense_missing_assumed_empty")
    dense, _ = lists.dense(
        _keys(list_dense_keys), feature_list_dense_types, feature_list_dense_shapes, _keys(optional)
    )
    return (
        *context.sparse(_keys(context_sparse_keys), context_sparse_types),
        context.dense(_keys(context_dense_keys), context_defaults, context_dense_shapes),
        *lists.sparse(_keys(list_sparse_keys), feature_list_sparse_types),
        dense,
    )


@host_kernel("DecodeJSONExample")
def decode_json_example(x: Tensor) -> Tensor:
    return string_arrays.each(_example_from_json, x)


def _example_from_json(item: bytes) -> bytes:
    try:
        document = json.loads(item)
        if not isinstance(document, dict):
            raise ValueError("it must be an object")
        example = json_format.ParseDict(document, Example())
    except (ValueError, RecursionError, json_format.ParseError) as error:
        raise invalid(f"{string_arrays.show(item)} is not an Example in JSON: {error}") from None
    if not (features := example.features.feature):
        return example.SerializeToString()
    # TensorFlow's bytes keep the JSON's order, which a map forgets. So the entries are written one by one,
    # and wrapped as field 1, where a BytesList has its value and an Example its features.
    entries = [Features(feature={key: features[key]}) for key in document["features"]["feature"]]
    return BytesList(value=[b"".join(entry.SerializeToString() for entry in entries)]).SerializeToString()
