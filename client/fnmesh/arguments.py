"""Whatever a user passes to a call, as a value in a request."""

from typing import Any

import numpy as np

from fnmesh_protos import literals
from fnmesh_protos.chunks import Packer
from fnmesh_protos.errors import invalid
from fnmesh_protos.v1.mesh_pb2 import Value


class Remote:
    """Something that lives on the mesh, and is passed by reference."""

    def as_value(self) -> Value:
        raise NotImplementedError


def to_value(arg: Any, packer: Packer) -> Value:
    """Arrays keep their dtypes. Python numbers and lists take those that the function wants."""
    if isinstance(arg, Remote):
        return arg.as_value()
    is_array = hasattr(arg, "__array__")
    if not is_array and hasattr(arg, "__dlpack__"):
        try:
            arg, is_array = np.from_dlpack(arg), True
        except (BufferError, RuntimeError) as error:
            raise invalid(
                f"cannot read a {type(arg).__name__} through DLPack: {error}; pass a NumPy array"
            ) from None
    return packer.value(literals.to_array(arg), convertible=not is_array)
