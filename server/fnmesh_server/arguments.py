"""A call's arguments: decoded from a request, and then fitted to the function's signature."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf import json_format

from fnmesh_graph.graph import Arg
from fnmesh_protos import dtypes, literals, tensors
from fnmesh_protos.dtypes import RESOURCE, STRING, DType
from fnmesh_protos.errors import Error, exhausted, invalid, not_found
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_protos.v1.mesh_pb2 import Value, VariableInfo, VariableRef
from fnmesh_server import limits
from fnmesh_server.catalog import is_shard_name, tensor_name


class Handle(NamedTuple):
    name: str
    id: int = 0  # 0 for whichever variable has the name
    is_tensor: bool = False  # a result that was left on a worker


class Literal(NamedTuple):
    """Numbers that have no dtype of their own."""

    array: Tensor


# None stands for any tensor, where a call is only explained.
Argument: TypeAlias = Tensor | Literal | Handle | None


def declared_bytes(values: Sequence[Value]) -> int:
    """The memory that the arguments will take, found and checked before any is allocated."""
    total = 0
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
            total += max(_expanded_bytes(value.tensor), value.ByteSize())
        elif kind == "json":
            total += value.ByteSize()
    check_repeats(value.tensor for value in values if value.HasField("tensor"))
    return total


def _expanded_bytes(tensor: TensorProto) -> int:
    dtype, shape = tensors.declared(tensor)
    size = math.prod(shape) * dtype.itemsize
    if listed := tensor.string_val:
        size += max(0, math.prod(shape) - len(listed)) * len(listed[-1])
    return size


def check_repeats(given: Iterable[TensorProto]) -> None:
    """Refuses tensors that would grow too much by repeating their last values."""
    sizes = [(_expanded_bytes(tensor), tensor) for tensor in given]
    if sum(size for size, _ in sizes) <= limits.MAX_REPEATED_BYTES:
        return
    repeated = sum(max(0, size - x.ByteSize() * dtypes.from_enum(x.dtype).itemsize) for size, x in sizes)
    if repeated > limits.MAX_REPEATED_BYTES:
        raise exhausted(
            f"the arguments lack {repeated:,} bytes of their values, and the limit for repeating is "
            f"{limits.MAX_REPEATED_BYTES:,}; send every value"
        )


def decode(
    values: Sequence[Value], chunked: Mapping[int, Tensor], explaining: bool = False
) -> list[Argument]:
    arguments: list[Argument] = []
    for position, value in enumerate(values):
        kind = value.WhichOneof("kind")
        if kind == "variable":
            arguments.append(handle_of(value.variable))
        elif kind == "remote":
            arguments.append(Handle(tensor_name(value.remote.id), is_tensor=True))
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
            arguments.append(Literal(array) if value.convertible else array)
    return arguments


def handle_of(ref: VariableRef) -> Handle:
    if is_shard_name(ref.name):
        raise not_found(f"the variable {ref.name!r} does not exist; create it first")
    return Handle(ref.name, ref.id)


def _from_json(value: Any) -> Any:
    """JSON has one kind of number, so whole ones count as integers."""

    def whole(item: Any) -> Any:
        if isinstance(item, list):
            return [whole(inner) for inner in item]
        return int(item) if isinstance(item, float) and item.is_integer() and abs(item) <= 1 << 53 else item

    try:
        return whole(json_format.MessageToDict(value))
    except ValueError as error:
        raise invalid(f"an argument is not JSON: {error}") from None


def fit(arguments: Sequence[Argument], signature: Sequence[Arg], *, explaining: bool = False) -> list[Tensor]:
    """The tensor arguments, checked and in the signature's dtypes."""
    if len(arguments) != len(signature):
        wanted = ", ".join(f"{arg.name}: {dtypes.name(arg.dtype)}" for arg in signature)
        raise invalid(
            f"the function takes {len(signature)} arguments ({wanted}), but the call gives {len(arguments)}"
        )
    fitted = []
    for position, (argument, arg) in enumerate(zip(arguments, signature)):
        try:
            if (arg.dtype == RESOURCE and arg.holds is None) != (
                isinstance(argument, Handle) and not argument.is_tensor
            ):
                raise invalid(
                    "must be a variable"
                    if arg.dtype == RESOURCE
                    else "must be a tensor, not a variable; read it first"
                )
            if not isinstance(argument, Handle) and not (explaining and argument is None):
                fitted.append(_fit_tensor(argument, arg))
        except Error as error:
            raise _named(error, position, arg) from None
    return fitted


def _fit_tensor(argument: Tensor | Literal | None, arg: Arg) -> Tensor:
    if argument is None:
        raise invalid("has no value")
    array = literals.convert(argument.array, arg.dtype) if isinstance(argument, Literal) else argument
    _check(array.dtype, array.shape, arg.dtype, arg.shape)
    return array


def check_remote(position: int, arg: Arg, info: VariableInfo) -> None:
    try:
        _check(
            dtypes.from_enum(info.dtype), info.shape, arg.dtype if arg.holds is None else arg.holds, arg.shape
        )
    except Error as error:
        raise _named(error, position, arg) from None


def _check(dtype: DType, shape: Sequence[int], wanted: DType, pattern: Shape) -> None:
    if dtype != wanted:
        raise invalid(f"must be {dtypes.name(wanted)}, but is {dtypes.name(dtype)}; cast it")
    if not tensors.fits(shape, pattern):
        raise invalid(f"must have shape {describe_shape(pattern)}, but has {describe_shape(shape)}")


def _named(error: Error, position: int, arg: Arg) -> Error:
    return invalid(f"argument {position} ({arg.name}) {error.message}")
