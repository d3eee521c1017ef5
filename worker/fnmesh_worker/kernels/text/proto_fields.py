"""Reads fields of serialized protocol buffers by their descriptors, as TF Ranking reads its lists."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from fnmesh_graph.attrs import as_bytes
from fnmesh_graph.support import INLINE_DESCRIPTORS
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import data_loss, invalid, unimplemented
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.registry import host_kernel

_F = FieldDescriptor
# For each type of field, the dtypes that it may be read as. The first holds its values unchanged.
_DTYPES = {
    _F.TYPE_BOOL: ("bool",),
    _F.TYPE_DOUBLE: ("float64",),
    _F.TYPE_FLOAT: ("float32", "float64"),
    _F.TYPE_ENUM: ("int32",),
    **dict.fromkeys((_F.TYPE_INT32, _F.TYPE_SINT32, _F.TYPE_SFIXED32), ("int32", "int64")),
    **dict.fromkeys((_F.TYPE_INT64, _F.TYPE_SINT64, _F.TYPE_SFIXED64), ("int64",)),
    **dict.fromkeys((_F.TYPE_UINT32, _F.TYPE_FIXED32), ("uint32", "uint64")),
    **dict.fromkeys((_F.TYPE_UINT64, _F.TYPE_FIXED64), ("uint64",)),
    **dict.fromkeys((_F.TYPE_BYTES, _F.TYPE_STRING, _F.TYPE_MESSAGE), ("string",)),
}
# These have the same encoding, and are parsed without any check of their contents.
_UNCHECKED = {_F.TYPE_ENUM: _F.TYPE_INT32, _F.TYPE_STRING: _F.TYPE_BYTES, _F.TYPE_MESSAGE: _F.TYPE_BYTES}


class _Field(NamedTuple):
    name: str  # in the class that parses the messages
    is_repeated: bool
    default: Any
    dtype: DType


@host_kernel("DecodeProtoV2", ignores=["message_format", "sanitize"])
def decode_proto(
    messages: Tensor,
    *,
    message_type: str,
    field_names: Sequence[str],
    output_types: Sequence[DType],
    descriptor_source: str,
) -> tuple[Tensor, list[Tensor]]:
    """Returns how many values each message has in each field, and the values, padded with the default."""
    parser, fields = _schema(descriptor_source, message_type, tuple(field_names), tuple(output_types))
    if not messages.size:
        raise invalid("there is no message to decode; give at least one")
    parsed = [_parse(parser, message, at, message_type) for at, message in enumerate(messages.flat)]
    sizes, columns = zip(*(_column(parsed, field) for field in fields))
    return (
        np.stack(sizes, axis=1).reshape(*messages.shape, len(fields)),
        [column.reshape(*messages.shape, -1) for column in columns],
    )


def _parse(parser: type[Message], message: bytes, position: int, name: str) -> Message:
    try:
        return parser.FromString(message)
    except DecodeError:
        raise data_loss(f"message {position} is not a serialized {name}") from None


def _column(parsed: Sequence[Message], field: _Field) -> tuple[Tensor, Tensor]:
    # Of several values for a field that is not repeated, the last counts.
    rows = [getattr(message, field.name)[0 if field.is_repeated else -1 :] for message in parsed]
    sizes = np.array([len(row) for row in rows], np.int32)
    column = np.empty((len(rows), sizes.max(initial=1)), field.dtype)
    column.fill(field.default)
    for target, row in zip(column, rows):
        target[: len(row)] = strings(row) if field.dtype == STRING else row
    return sizes, column


@functools.lru_cache(maxsize=32)
def _schema(
    source: str, message_type: str, names: tuple[str, ...], wanted: tuple[DType, ...]
) -> tuple[type[Message], list[_Field]]:
    """Returns a class in which each field that is asked for is repeated, and so keeps all its values."""
    if len(names) != len(wanted) or len(set(names)) != len(names) or not names:
        raise invalid("field_names must name at least one field, each once and with one of the output_types")
    declared = _declared_fields(source, message_type)
    file, fields = FileDescriptorProto(name="fields.proto"), []
    flat = file.message_type.add(name="Fields")
    for name, dtype in zip(names, wanted):
        if (field := declared.get(name)) is None:
            raise invalid(f"{message_type} has no field {name!r}; it has {', '.join(declared) or 'none'}")
        if field.type not in _DTYPES:
            raise unimplemented(f"the field {name!r} is a group, which cannot be read; make it a message")
        if dtypes.name(dtype) not in _DTYPES[field.type]:
            allowed = " or ".join(_DTYPES[field.type])
            raise invalid(f"the field {name!r} cannot be read as {dtypes.name(dtype)}; ask for {allowed}")
        kind, own_name = _UNCHECKED.get(field.type, field.type), f"field_{field.number}"
        flat.field.add(name=own_name, number=field.number, type=kind, label="LABEL_REPEATED")
        fields.append(_Field(own_name, field.is_repeated, _default(field, dtype), dtype))
    pool = DescriptorPool()
    pool.Add(file)
    return GetMessageClass(pool.FindMessageTypeByName("Fields")), fields


def _declared_fields(source: str, message_type: str) -> dict[str, FieldDescriptor]:
    """Returns a message's fields by name, and its extensions by full name."""
    pool = DescriptorPool()
    try:
        for file in FileDescriptorSet.FromString(as_bytes(source.removeprefix(INLINE_DESCRIPTORS))).file:
            pool.Add(file)
        descriptor = pool.FindMessageTypeByName(message_type)
    except (DecodeError, TypeError) as error:
        raise invalid(f"descriptor_source does not hold a whole FileDescriptorSet: {error}") from None
    except KeyError:
        raise invalid(f"descriptor_source has no message {message_type!r}; give its full name") from None
    extensions = {field.full_name: field for field in pool.FindAllExtensions(descriptor)}
    return {**extensions, **descriptor.fields_by_name}


def _default(field: FieldDescriptor, dtype: DType) -> Any:
    if field.is_repeated or field.message_type:
        return field.enum_type.values[0].number if field.enum_type else b"" if dtype == STRING else 0
    return field.default_value.encode() if isinstance(field.default_value, str) else field.default_value
