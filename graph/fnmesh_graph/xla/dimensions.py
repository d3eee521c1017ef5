"""XLA's dimension numbers, which an op holds as a serialized message in the attribute `dimension_numbers`."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, unknown_fields
from google.protobuf.message import DecodeError

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.errors import invalid, unimplemented

# The fields of each message, with XLA's numbers. Each is a list of axes, unless its name ends in "axis".
_MESSAGES = {
    "Dot": {"lhs_contracting": 1, "rhs_contracting": 2, "lhs_batch": 3, "rhs_batch": 4},
    "Gather": {
        "offsets": 1, "collapsed": 2, "indexed": 3, "vector_axis": 4, "operand_batch": 5, "indices_batch": 6,
    },
    "Scatter": {
        "windows": 1, "inserted": 2, "indexed": 3, "vector_axis": 4, "operand_batch": 5, "indices_batch": 6,
    },
    "Conv": {
        "filter_input_axis": 3, "filter_output_axis": 4, "filter_spatial": 6,
        "input_batch_axis": 7, "input_feature_axis": 8, "input_spatial": 11,
        "output_batch_axis": 9, "output_feature_axis": 10, "output_spatial": 12,
    },
}  # fmt: skip
KINDS = {
    "XlaDot": "Dot",
    "XlaDotV2": "Dot",
    "XlaGather": "Gather",
    "XlaScatter": "Scatter",
    "XlaConv": "Conv",
    "XlaConvV2": "Conv",
}


@functools.cache
def _message_class(kind: str) -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="dimensions.proto", syntax="proto3")
    message = file.message_type.add(name=kind)
    for name, number in _MESSAGES[kind].items():
        label = field.LABEL_OPTIONAL if name.endswith("axis") else field.LABEL_REPEATED
        message.field.add(name=name, number=number, label=label, type=field.TYPE_INT64)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(kind))


@functools.lru_cache(256)
def parse(kind: str, attribute: str) -> Any:
    """Returns the message that an attribute holds. Callers share it, and must not change it."""
    try:
        message = _message_class(kind).FromString(as_bytes(attribute))
    except DecodeError:
        raise invalid(
            f"dimension_numbers is no message of XLA for a {kind}; export the model again"
        ) from None
    if len(unknown := unknown_fields.UnknownFieldSet(message)):
        number = unknown[0].field_number
        raise unimplemented(f"field {number} of the dimension_numbers of a {kind} is not supported")
    return message
