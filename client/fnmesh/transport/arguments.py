"""Encodes what a user passes to a call as the values of a request."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_graph import attrs, ops
from fnmesh_protos import dtypes, literals, tensors
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport.chunks import Packer
from fnmesh_protos.v1.mesh_pb2 import CallRequest, Outline, Value


class Remote:
    """An object that lives on the mesh, and is passed by reference."""

    dtype: dtypes.DType
    is_variable = False
    _lease: object = None  # for what is freed when its client is done with it: whoever holds this keeps it

    def _as_value(self) -> Value:
        raise NotImplementedError


class Packed:
    """A tensor or variable of a parallel device."""

    components: tuple[Any, ...]  # one for each of the device's `devices`
    is_variable = False


def spread(request: CallRequest, args: Sequence[Any]) -> Sequence[Any]:
    """Returns the arguments of an ordinary call, with the components of each packed variable in its place."""
    packed = {position: arg for position, arg in enumerate(args) if isinstance(arg, Packed)}
    if not packed:
        return args
    for position, arg in packed.items():
        if not arg.is_variable:
            raise Error(
                StatusCode.INTERNAL,
                f"argument {position} is a packed tensor, but the call is not on its parallel device; "
                "make the call there, or unpack the tensor",
            )
    homes = [",".join(part.device for part in arg.components) for arg in packed.values()]
    request.attrs[ops.PACKED_ARGS].CopyFrom(attrs.encode(list(packed), "list(int)"))
    request.attrs[ops.PACKED_HOMES].CopyFrom(attrs.encode(homes, "list(string)"))
    return [part for arg in args for part in (arg.components if isinstance(arg, Packed) else [arg])]


def to_value(arg: Any, packer: Packer) -> Value:
    """Arrays keep their dtypes. Python numbers and lists take those that the function wants."""
    if isinstance(arg, Remote):
        return arg._as_value()
    array, is_array = _to_array(arg)
    return packer.value(array, convertible=not is_array)


def leases_of(args: Sequence[Any]) -> list[object]:
    return [arg._lease for arg in args if isinstance(arg, Remote)]


def to_outline(arg: Any) -> Value:
    """Encodes an argument of a call that is only planned. A small tensor may decide a shape."""
    if arg is None or isinstance(arg, Remote):
        return Value() if arg is None else arg._as_value()
    array, is_array = _to_array(arg)
    if is_array and array.size > tensors.MAX_RANK:
        return Value(outline=Outline(dtype=dtypes.to_enum(array.dtype), shape=array.shape))
    return Value(tensor=tensors.to_proto(array), convertible=not is_array)


def _to_array(arg: Any) -> tuple[Tensor, bool]:
    """Returns the argument as an array, and whether it had a dtype of its own."""
    is_array = hasattr(arg, "__array__")
    if not is_array and hasattr(arg, "__dlpack__"):
        try:
            arg, is_array = np.from_dlpack(arg), True
        except (BufferError, RuntimeError) as error:
            raise invalid(
                f"cannot read a {type(arg).__name__} through DLPack: {error}; pass a NumPy array"
            ) from None
    return literals.to_array(arg), is_array
