"""Creates the variables of a model together, on the workers that the coordinator chooses for them."""

import contextlib
import dataclasses
import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh import tracing
from fnmesh.handles import variables
from fnmesh.handles.functions import Function
from fnmesh.handles.variables import Variable
from fnmesh.transport.arguments import Remote, to_outline
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import describe_shape
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary
from fnmesh_protos.v1 import mesh_pb2 as pb

# The most that is made at once. An initializer needs several times the memory of its variable.
_GROUP_CALLS, _GROUP_BYTES = 32, 32 << 20


@dataclass(eq=False)
class NewVariable(Remote):
    """A variable to create, with its value or with a library whose last function computes one."""

    name: str
    dtype: DType
    shape: Sequence[int]
    device: str = ""
    shards: int = 1
    beside: str = ""
    value: Any = None
    initializer: FunctionDefLibrary | None = None

    def _as_value(self) -> pb.Value:
        return pb.Value(variable=pb.VariableRef(name=self.name))

    def to_proto(self) -> pb.NewVariable:
        outline = pb.Outline(dtype=dtypes.to_enum(np.dtype(self.dtype)), shape=self.shape)
        return pb.NewVariable(
            name=self.name, device=self.device, shards=self.shards, beside=self.beside, outline=outline
        )

    def to_request(self, home: str) -> pb.NewVariable:
        request = self.to_proto()
        request.device = home
        if self.initializer is not None:
            request.initializer.CopyFrom(self.initializer)
        return request

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def create(
    mesh: Any,
    new_variables: Sequence[NewVariable],
    function: Function | None = None,
    args: Sequence[Any] = (),
    attach: bool = False,
) -> list[Variable]:
    """Makes all the variables on a blocking mesh, or none. `function(*args)` is a call that will use them.

    With `attach`, a variable that exists is used as it is.
    """
    existing = dict(mesh.variables.items()) if attach and new_variables else {}
    found = {new.name: _matching(new, existing[new.name]) for new in new_variables if new.name in existing}
    absent = {new.name: new for new in new_variables if new.name not in found}
    if absent:
        request = pb.PlaceRequest(
            namespace=mesh.namespace, variables=[new.to_proto() for new in absent.values()]
        )
        if function is not None:
            request.function = function.name
            request.args.extend(map(to_outline, args))
        homes = dict(zip(absent, mesh.transport.request("Place", request).devices))
        with contextlib.ExitStack() as undoing:
            for group in _groups(absent):
                found |= _try_together(mesh, group, homes, undoing) if len(group) > 1 else {}
                # One that failed among others may only have lacked room, or have met a quota on calls.
                for new in group:
                    if new.name not in found:
                        found[new.name] = _create_one(mesh, new, homes[new.name], attach, undoing)
            undoing.pop_all()
    return [found[new.name] for new in new_variables]


def replace(existing: Variable, new: NewVariable | None) -> None:
    """Gives a variable the initial value of a new one, or deletes it if it is not of that kind.

    Other processes may hold the variable, so it is written in place where it can be.
    """
    if new is None or not _fits(new, existing):
        existing.delete()
    elif new.initializer is None:
        existing.assign(new.value)
    else:
        name = f"{new.name}#{uuid.uuid4().hex[:8]}"
        (initial,) = create(existing.mesh, [dataclasses.replace(new, name=name, **_beside(existing))])
        try:
            _copy(existing, initial)
        finally:
            _delete(initial)


def duplicate(variable: Variable, name: str) -> Variable:
    """Copies a variable on its own workers."""
    shape = np.array(variable.shape, np.int64)
    zeros = tracing.trace(lambda: tracing.op.Fill(shape, np.zeros((), variable.dtype)))
    new = NewVariable(
        name, variable.dtype, variable.shape, initializer=zeros.build().library, **_beside(variable)
    )
    (made,) = create(variable.mesh, [new])
    _copy(made, variable)
    return made


def _beside(variable: Variable) -> dict[str, Any]:
    return {"beside": variable.name, "device": "", "shards": 1}


def _copy(target: Variable, source: Variable) -> None:
    traced = tracing.trace(lambda to, origin: to.assign(origin.read())).build(target, source)
    function = target.mesh.register(traced.library)
    try:
        function(target, source)
    finally:
        function.remove()


def _fits(new: NewVariable, variable: Variable) -> bool:
    """Returns whether a variable has the dtype, shape and place that a new one asks for."""
    if new.beside:
        neighbour = variable.mesh.variables.get(new.beside)
        has_place = neighbour is not None and _homes(neighbour) == _homes(variable)
    else:
        has_place = new.shards == max(len(variable.shards), 1) and not new.device
    return has_place and (variable.dtype, variable.shape) == (np.dtype(new.dtype), tuple(new.shape))


def _homes(variable: Variable) -> list[str]:
    return [shard.device for shard in variable.shards] or [variable.device]


def _groups(absent: Mapping[str, NewVariable]) -> Iterator[list[NewVariable]]:
    """Yields the variables in groups that may be made at once. Those that others are beside come first."""
    while absent:
        group: list[NewVariable] = []
        for new in (new for new in absent.values() if new.beside not in absent):
            is_full = len(group) == _GROUP_CALLS or sum(own.nbytes for own in (*group, new)) > _GROUP_BYTES
            if group and is_full:
                yield group
                group = []
            group.append(new)
        yield group
        absent = {name: new for name, new in absent.items() if new.beside in absent}


def _try_together(
    mesh: Any, group: Sequence[NewVariable], homes: Mapping[str, str], undoing: contextlib.ExitStack
) -> dict[str, Variable]:
    """Returns those of the variables that could be made at once, which spares a round trip for each."""

    def undo(future: Any) -> None:
        if not future.cancel() and future.has_succeeded():
            _delete(Variable(mesh, future.result()))

    futures = {}
    for new in group:
        call = variables.creation(new.to_request(homes[new.name]), new.value)
        futures[new.name] = mesh.transport.submit(*call, None)
        undoing.callback(undo, futures[new.name])
    return {name: Variable(mesh, own.result()) for name, own in futures.items() if own.exception() is None}


def _create_one(
    mesh: Any, new: NewVariable, home: str, attach: bool, undoing: contextlib.ExitStack
) -> Variable:
    try:
        variable = Variable(mesh, variables.create(mesh.transport, new.to_request(home), new.value))
    except Error as error:
        if not attach or error.code is not StatusCode.ALREADY_EXISTS:
            raise
        return _matching(new, mesh.variables[new.name])
    undoing.callback(_delete, variable)
    return variable


def _delete(variable: Variable) -> None:
    with contextlib.suppress(Error):  # the error that led here is the one to tell
        variable.delete()


def _matching(new: NewVariable, variable: Variable) -> Variable:
    if (variable.dtype, variable.shape) != (np.dtype(new.dtype), tuple(new.shape)):
        raise invalid(
            f"the variable {new.name!r} is {dtypes.name(variable.dtype)}{describe_shape(variable.shape)} "
            f"on the mesh, but {dtypes.name(np.dtype(new.dtype))}{describe_shape(new.shape)} in this model; "
            "build the same model, or use another name or namespace"
        )
    return variable
