"""TensorProto and TensorShapeProto to and from NumPy, by TensorFlow's rules."""

import functools
import io
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fnmesh_protos import dtypes, fields
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import exhausted, invalid, unimplemented
from fnmesh_protos.fields import Buffer
from fnmesh_protos.tf.tensor_pb2 import TensorProto, TensorShapeProto

Tensor: TypeAlias = np.ndarray[Any, Any]
# None stands for an unknown rank, and -1 for an unknown size.
Shape: TypeAlias = tuple[int, ...] | None

MAX_RANK = 32
# How far a TensorProto may grow by repeating its last value.
MAX_REPEATED_BYTES = 1 << 30

_LISTS = {
    "float32": ("float_val", np.float32),
    "float64": ("double_val", np.float64),
    "complex64": ("scomplex_val", np.float32),
    "complex128": ("dcomplex_val", np.float64),
    "float16": ("half_val", np.int32),
    "bfloat16": ("half_val", np.int32),
    "int64": ("int64_val", np.int64),
    "uint32": ("uint32_val", np.uint32),
    "uint64": ("uint64_val", np.uint64),
    "bool": ("bool_val", np.bool_),
}


@functools.cache
def _list_for(dtype: DType) -> tuple[str, type]:
    """Returns the field that lists a dtype's values, and their type there. NumPy is slow to name a dtype."""
    return _LISTS.get(dtype.name, ("int_val", np.int32))


def shape_from_proto(proto: TensorShapeProto) -> Shape:
    # Protobuf slices a repeated field several times as fast as it iterates over a short one.
    return None if proto.unknown_rank else tuple([dim.size for dim in proto.dim[:]])


def shape_to_proto(shape: Sequence[int] | None) -> TensorShapeProto:
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in shape])


def fits(shape: Sequence[int], pattern: Shape) -> bool:
    """Returns whether a full shape is one of those that a partly known shape allows."""
    return pattern is None or (
        len(shape) == len(pattern) and all(want < 0 or want == size for size, want in zip(shape, pattern))
    )


def is_open(shape: Shape) -> bool:
    """Returns whether a shape leaves its rank or a size unknown."""
    return shape is None or any(size < 0 for size in shape)


def describe_shape(shape: Sequence[int] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if size < 0 else str(size) for size in shape)}]"


def count_elements(shape: Sequence[int] | None) -> int:
    """Returns the size of a shape that came from outside, which must be full and one that NumPy can hold."""
    if shape is None or min(shape, default=0) < 0:
        raise invalid(f"a tensor has the shape {describe_shape(shape)}; give the size of every dimension")
    if len(shape) > MAX_RANK:
        raise invalid(f"a tensor has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if math.prod(filter(None, shape)) >= 1 << 58:
        raise invalid(f"a tensor has the shape {describe_shape(shape)}, which no machine can hold")
    return math.prod(shape)


def strings(items: Sequence[bytes], shape: Sequence[int] | None = None) -> Tensor:
    """Returns a string tensor. NumPy's own string dtypes would drop trailing NULs."""
    array = np.fromiter(items, STRING, len(items))
    return array if shape is None else array.reshape(shape)


def cut_strings(text: bytes, lengths: Sequence[int]) -> Tensor:
    """Returns the vector of the strings that lie one after another in `text`."""
    return np.fromiter(map(io.BytesIO(text).read, lengths), STRING, len(lengths))


def declared(proto: TensorProto) -> tuple[DType, tuple[int, ...]]:
    """Returns the dtype and shape of a tensor, checked without making it."""
    shape = shape_from_proto(proto.tensor_shape)
    dtype, count = _checked(proto.dtype, shape)
    size = expanded_bytes(proto, dtype, count)
    # No listed value takes less than a byte of the message.
    if size > MAX_REPEATED_BYTES and size > proto.ByteSize() * dtype.itemsize:
        raise exhausted(
            f"a tensor of shape {describe_shape(shape)} lacks most of its values, and repeating the last "
            f"would pass the limit of {MAX_REPEATED_BYTES} bytes; send every value, or use a Fill op"
        )
    assert shape is not None
    return dtype, shape


def expanded_bytes(proto: TensorProto, dtype: DType, count: int) -> int:
    """Returns the bytes of a tensor's elements, and of the strings that repeat the last one that it lists."""
    size = count * dtype.itemsize
    if dtype is STRING and 0 < (listed := len(proto.string_val)) < count:
        size += (count - listed) * len(proto.string_val[-1])
    return size


@functools.lru_cache(1024)
def _checked(number: int, shape: Shape) -> tuple[DType, int]:
    dtype = dtypes.from_enum(number)
    if dtype in (dtypes.RESOURCE, dtypes.VARIANT):
        raise unimplemented(f"a constant of dtype {dtypes.name(dtype)} is not supported; make it with an op")
    return dtype, count_elements(shape)


def from_proto(proto: TensorProto) -> Tensor:
    """Decodes a tensor, perhaps as a read-only array. One repeated value takes no memory."""
    dtype, shape = declared(proto)
    count = math.prod(shape)
    if content := proto.tensor_content:
        if dtype == STRING:
            return _split_strings(content, count).reshape(shape)
        return from_bytes(content, dtype, shape)
    listed = _listed_values(proto, dtype)[:count]
    if len(listed) == count:
        return listed.reshape(shape)
    if not len(listed):
        listed = strings([b""]) if dtype == STRING else np.zeros(1, dtype)
    if len(listed) == 1:
        return np.broadcast_to(listed.reshape(()), shape)
    return np.pad(listed, (0, count - len(listed)), mode="edge").reshape(shape)


def to_proto(array: Tensor, *, listed: bool = False) -> TensorProto:
    """Encodes a tensor as raw bytes or, for readers of JSON, as a list of values."""
    return fill_proto(TensorProto(), array, listed)


def fill_proto(proto: TensorProto, array: Tensor, listed: bool = False) -> TensorProto:
    """Encodes a tensor as `to_proto` does, but into a part of a larger message, which saves a copy."""
    proto.MergeFromString(_header(array.dtype, array.shape))
    if array.dtype == STRING:
        proto.string_val.extend(array.flat)
    elif listed:
        proto.MergeFromString(b"".join(_packed_values(array)))
    else:
        proto.tensor_content = array.tobytes()
    return proto


def serialize_listed(array: Tensor) -> list[Buffer]:
    """Returns the bytes of `to_proto(array, listed=True)`, in parts.

    Numbers are not copied into a message first.
    """
    if array.dtype == STRING:
        return [to_proto(array).SerializeToString()]
    return [_header(array.dtype, array.shape), *_packed_values(array)]


def _packed_values(array: Tensor) -> list[Buffer]:
    """Returns a tensor's numbers as the packed field that lists them."""
    field, _ = _list_for(array.dtype)
    flat = np.ascontiguousarray(array).reshape(-1)
    if field == "half_val":
        flat = flat.view(np.uint16)
    content = fields.varints(flat) if flat.dtype.kind in "iu" else flat.view(np.uint8)
    return (
        fields.delimited(TensorProto.DESCRIPTOR.fields_by_name[field].number, [content.data])
        if flat.size
        else []
    )


@functools.lru_cache(1024)
def _header(dtype: DType, shape: tuple[int, ...]) -> bytes:
    return TensorProto(dtype=dtypes.to_enum(dtype), tensor_shape=shape_to_proto(shape)).SerializeToString()


def from_bytes(content: Buffer | Tensor, dtype: DType, shape: Sequence[int]) -> Tensor:
    """Views bytes, or a vector of them, as numbers."""
    if len(content) != (count := math.prod(shape)) * dtype.itemsize:
        raise invalid(
            f"a tensor of {count} {dtype} values needs {count * dtype.itemsize} bytes, but has {len(content)}"
        )
    array = np.ndarray(shape, dtype, content)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise invalid("a bool tensor holds a byte that is neither 0 nor 1")
    return array


def only_message(proto: TensorProto) -> bytes:
    """Returns the serialized message that a scalar of dtype resource or variant holds."""
    listed = [*proto.resource_handle_val, *proto.variant_val]
    if proto.tensor_shape.dim or not (proto.tensor_content or len(listed) == 1):
        raise unimplemented("a tensor of resource handles or of variants must be a scalar that has a value")
    # The content is packed as that of a string tensor is.
    content = proto.tensor_content
    return bytes(_split_strings(content, 1)[0]) if content else listed[0].SerializeToString()


def _listed_values(proto: TensorProto, dtype: DType) -> Tensor:
    if dtype == STRING:
        return strings(proto.string_val[:])
    field, carrier = _list_for(dtype)
    values: Tensor = np.array(getattr(proto, field), carrier)
    if field == "half_val":
        return values.astype(np.uint16).view(dtype)
    if dtype.kind == "c":
        return values[: len(values) // 2 * 2].view(dtype)
    return values.astype(dtype, copy=False)


def _split_strings(content: bytes, count: int) -> Tensor:
    """Reads TensorFlow's packed strings: every length as a varint, then all the bytes."""
    lengths: list[int] = []
    length = shift = position = 0
    while len(lengths) < count and position < len(content) and shift < 64:
        byte = content[position]
        position += 1
        length |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            lengths.append(length)
            length = shift = 0
    if len(lengths) < count or position + sum(lengths) != len(content):
        raise invalid(f"the {len(content)} bytes of a string tensor do not hold {count} strings")
    return cut_strings(content[position:], lengths)
