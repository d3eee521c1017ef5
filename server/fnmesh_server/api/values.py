"""Decodes the values in a request, and finds how much memory they will take."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import json_format

from fnmesh_protos import dtypes, literals, tensors
from fnmesh_protos.dtypes import STRING
from fnmesh_protos.errors import exhausted, invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.mesh_pb2 import Value, VariableRef
from fnmesh_server import limits
from fnmesh_server.state.resources import Reference, ResourceKey, Scope, tensor_key
from fnmesh_server.transactions.arguments import Argument, Literal


def declared_bytes(values: Sequence[Value]) -> int:
    """Returns the memory that the arguments will take, before any of it is allocated."""
    total, protos = 0, []
    for value in values:
        kind = value.WhichOneof("kind")
        if kind == "chunked":
            chunked = value.chunked
            dtype, count = dtypes.from_enum(chunked.dtype), tensors.count_elements(chunked.shape)
            if chunked.size < count * 8 if dtype == STRING else chunked.size != count * dtype.itemsize:
                raise invalid(
                    f"{chunked.size} bytes are not a {dtypes.name(dtype)} tensor "
                    f"of shape {describe_shape(chunked.shape)}"
                )
            total += chunked.size
        elif kind == "tensor":
            protos.append(value.tensor)
        elif kind == "json":
            total += value.ByteSize()
    return total + sum(max(size, proto.ByteSize()) for size, proto in zip(check_repeats(protos), protos))


def check_repeats(given: Collection[TensorProto]) -> list[int]:
    """Returns the bytes that each tensor expands to, unless repeating their last values takes too many."""
    sizes = []
    for proto in given:
        dtype, shape = tensors.declared(proto)
        sizes.append(tensors.expanded_bytes(proto, dtype, math.prod(shape)))
    if sum(sizes) <= limits.MAX_REPEATED_BYTES:
        return sizes
    repeated = sum(
        max(0, size - x.ByteSize() * dtypes.from_enum(x.dtype).itemsize) for size, x in zip(sizes, given)
    )
    if repeated > limits.MAX_REPEATED_BYTES:
        raise exhausted(
            f"the arguments lack {repeated:,} bytes of their values, and the limit for repeating is "
            f"{limits.MAX_REPEATED_BYTES:,}; send every value"
        )
    return sizes


def decode(
    values: Sequence[Value], scope: Scope, chunked: Mapping[int, Tensor | Staged], explaining: bool = False
) -> list[Argument]:
    """Returns the arguments. `chunked` has, by position, those whose bytes came after the message."""
    arguments: list[Argument] = []
    for position, value in enumerate(values):
        kind = value.WhichOneof("kind")
        if kind == "variable":
            arguments.append(reference_to(value.variable, scope))
        elif kind == "remote":
            arguments.append(Reference(tensor_key(scope, value.remote.id)))
        elif kind == "json":
            arguments.append(Literal(literals.to_array(_from_json(value.json))))
        elif kind == "outline" and explaining:
            dtype, shape = dtypes.from_enum(value.outline.dtype), tuple(value.outline.shape)
            tensors.count_elements(shape)
            arguments.append(np.broadcast_to(np.zeros((), dtype), shape))
        elif kind in (None, "outline"):
            arguments.append(None)
        elif kind == "chunked" and position not in chunked:
            raise invalid("a chunked tensor needs the CallStream RPC")
        else:
            array = chunked[position] if kind == "chunked" else tensors.from_proto(value.tensor)
            arguments.append(Literal(array) if value.convertible and not isinstance(array, Staged) else array)
    return arguments


def reference_to(ref: VariableRef, scope: Scope) -> Reference:
    return Reference(ResourceKey(scope, ref.name), ref.id)


def _from_json(value: Any) -> Any:
    """Converts a JSON value to Python's. JSON has one kind of number, so whole ones count as integers."""

    def whole(item: Any) -> Any:
        if isinstance(item, list):
            return [whole(inner) for inner in item]
        return int(item) if isinstance(item, float) and item.is_integer() and abs(item) <= 1 << 53 else item

    try:
        return whole(json_format.MessageToDict(value))
    except ValueError as error:
        raise invalid(f"an argument is not JSON: {error}") from None
