"""Whatever a user passes to a call, as a value in a request."""

from typing import Any

import numpy as np

from fnmesh_protos import dtypes, literals, tensors
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport.chunks import Packer
from fnmesh_protos.v1.mesh_pb2 import Outline, Value


class Remote:
    """Something that lives on the mesh, and is passed by reference."""

    def _as_value(self) -> Value:
        raise NotImplementedError


def to_value(arg: Any, packer: Packer) -> Value:
    """Arrays keep their dtypes. Python numbers and lists take those that the function wants."""
    if isinstance(arg, Remote):
        return arg._as_value()
    array, is_array = _to_array(arg)
    return packer.value(array, convertible=not is_array)


def to_outline(arg: Any) -> Value:
    """For a call that is only planned. None stands for any tensor, and a small one may decide a shape."""
    if arg is None or isinstance(arg, Remote):
        return Value() if arg is None else arg._as_value()
    array, is_array = _to_array(arg)
    if is_array and array.size > tensors.MAX_RANK:
        return Value(outline=Outline(dtype=dtypes.to_enum(array.dtype), shape=array.shape))
    return Value(tensor=tensors.to_proto(array), convertible=not is_array)


def _to_array(arg: Any) -> tuple[Tensor, bool]:
    """And whether it has a dtype of its own."""
    is_array = hasattr(arg, "__array__")
    if not is_array and hasattr(arg, "__dlpack__"):
        try:
            arg, is_array = np.from_dlpack(arg), True
        except (BufferError, RuntimeError) as error:
            raise invalid(
                f"cannot read a {type(arg).__name__} through DLPack: {error}; pass a NumPy array"
            ) from None
    return literals.to_array(arg), is_array
