"""Arguments that have a component on each of several devices, and how a request carries them."""

from collections.abc import Sequence
from typing import Any

from grpc import StatusCode

from fnmesh_graph import attrs, ops
from fnmesh_protos.errors import Error
from fnmesh_protos.v1.mesh_pb2 import CallRequest


class Packed:
    """A tensor or variable of a parallel device."""

    components: tuple[Any, ...]  # one for each of the device's `devices`
    is_variable = False


def spread(request: CallRequest, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments of an ordinary call, with the components of each packed variable in its place."""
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
