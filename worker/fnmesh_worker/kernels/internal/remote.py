"""Keeps results on the worker, and converts variants, for TensorFlow's own client."""

import io
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fnmesh_graph.passes.remote import DECODE_VARIANT, ENCODE_VARIANT, KEEP_IF_LARGE
from fnmesh_protos import dtypes, fields, tensors
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.tensor_pb2 import DT_VARIANT, TensorProto, TensorShapeProto, VariantTensorDataProto
from fnmesh_worker.kernels.arrays.lists import Optional
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import Array, State, host_kernel
from fnmesh_worker.values import opaque
from fnmesh_worker.values.tensor_lists import ListType, TensorList

_LIST, _OPTIONAL = "tensorflow::TensorList", "tensorflow::data::Optional"


@host_kernel(KEEP_IF_LARGE, writes=["resource"])
def keep_if_large(state: State, value: Array, *, limit: int) -> tuple[Array, State]:
    if value.nbytes <= limit and opaque.size_of(value) <= limit:
        return value, state
    return np.empty(0, value.dtype), value


@host_kernel(ENCODE_VARIANT)
def encode_variant(value: Any) -> Tensor:
    return np.frombuffer(_encode(value).SerializeToString(), np.uint8)


@host_kernel(DECODE_VARIANT)
def decode_variant(data: Tensor) -> Any:
    return _decode(data.tobytes())


def _encode(value: Any) -> VariantTensorDataProto:
    if isinstance(value, Optional):
        metadata = bytes([bool(value.values)])
        return VariantTensorDataProto(
            type_name=_OPTIONAL, metadata=metadata, tensors=map(_encode_item, value.values)
        )
    if not isinstance(value, TensorList):
        raise unimplemented("of variants, only a tensor list or an optional can go to the client")
    items, (dtype, element, limit) = value.items(), value.type
    unset = [index for index, item in enumerate(items) if item is None]
    numbers = fields.varints(np.array([len(unset), *unset, dtypes.to_enum(dtype), limit]))
    return VariantTensorDataProto(
        type_name=_LIST,
        metadata=numbers.tobytes() + tensors.shape_to_proto(element).SerializeToString(),
        tensors=[_encode_item(item) for item in items if item is not None],
    )


def _encode_item(item: Any) -> TensorProto:
    if isinstance(item, opaque.Opaque):
        return TensorProto(dtype=DT_VARIANT, tensor_shape={}, variant_val=[_encode(item)])
    return tensors.to_proto(np.asarray(item))


def _decode(encoded: bytes) -> Any:
    try:
        data = VariantTensorDataProto.FromString(encoded)
        items = list(map(_decode_item, data.tensors))
        if data.type_name == _LIST:
            return _decode_list(io.BytesIO(data.metadata), items)
    except DecodeError:
        raise invalid("the bytes of a variant are damaged") from None
    if data.type_name != _OPTIONAL:
        raise unimplemented(f"a variant of the type {data.type_name!r} cannot come from the client")
    return Optional(tuple(items))


def _decode_item(proto: TensorProto) -> Any:
    return _decode(tensors.only_message(proto)) if proto.dtype == DT_VARIANT else tensors.from_proto(proto)


def _decode_list(metadata: io.BytesIO, given: list[Any]) -> TensorList:
    unset = {_read_varint(metadata) for _ in range(_read_varint(metadata))}
    dtype, limit = dtypes.from_enum(_read_varint(metadata)), _read_varint(metadata)
    element = tensors.shape_from_proto(TensorShapeProto.FromString(metadata.read()))
    length, remaining = len(given) + len(unset), iter(given)
    require(all(0 <= index < length for index in unset), "a tensor list names an item past its end")
    require(
        all(getattr(item, "dtype", dtypes.VARIANT) == dtype for item in given),
        "a tensor list holds an item of another dtype",
    )
    items = [None if index in unset else next(remaining) for index in range(length)]
    return TensorList.from_items(ListType(dtype, element, limit), items)


def _read_varint(stream: io.BytesIO) -> int:
    """Reads a signed number of 64 bits."""
    value = 0
    for shift in range(0, 64, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value - (1 << 64) if value >> 63 else value
    raise DecodeError
