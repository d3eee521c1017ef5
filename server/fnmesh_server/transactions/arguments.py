"""Checks a call's arguments against the signature of what it calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from fnmesh_graph.graph import Arg
from fnmesh_protos import dtypes, literals, tensors
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.state.resources import Reference, ResourceKind


class Literal(NamedTuple):
    """Numbers that have no dtype of their own."""

    array: Tensor


# None stands for any tensor, in a call that is only planned.
Argument: TypeAlias = Tensor | Staged | Literal | Reference | None


def fit(arguments: Sequence[Argument], signature: Sequence[Arg], *, explaining: bool = False) -> list[Any]:
    """Checks the arguments, and returns those that are tensors, staged or not, in the signature's dtypes."""
    if len(arguments) != len(signature):
        wanted = ", ".join(f"{arg.name}: {dtypes.name(arg.dtype)}" for arg in signature)
        raise invalid(
            f"the function takes {len(signature)} arguments ({wanted}), but the call gives {len(arguments)}"
        )
    fitted = []
    for position, (argument, arg) in enumerate(zip(arguments, signature)):
        try:
            takes_variable = arg.dtype == RESOURCE and arg.holds is None
            if takes_variable != (
                isinstance(argument, Reference) and argument.key.kind is not ResourceKind.REMOTE_TENSOR
            ):
                raise invalid(
                    "must be a variable"
                    if takes_variable
                    else "must be a tensor, not a variable; read it first"
                )
            if not isinstance(argument, Reference) and not (explaining and argument is None):
                fitted.append(_fit_tensor(argument, arg))
        except Error as error:
            raise _named(error, position, arg) from None
    return fitted


def _fit_tensor(argument: Tensor | Staged | Literal | None, arg: Arg) -> Tensor | Staged:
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
