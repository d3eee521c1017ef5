"""A handle on a variable."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fnmesh import tracing
from fnmesh.handles.base import Handle
from fnmesh.handles.requests import first_result, no_result
from fnmesh.steps import Steps, waits
from fnmesh.transport.arguments import Remote
from fnmesh.transport.base import Transport
from fnmesh.transport.session import Finish
from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.v1.mesh_pb2 import CallRequest, NewVariable, Value, VariableInfo, VariableRef


class Shard(NamedTuple):
    rows: int
    device: str


class VariableHandle(Handle, Remote):
    """A tensor that lives on a worker. The details are as of when the handle was made."""

    is_variable = True

    def __init__(self, mesh: Any, info: VariableInfo) -> None:
        super().__init__(mesh)
        self.mesh = mesh.blocking  # a traced function that is passed the variable runs there
        self.info = info
        self.name: str = info.name
        self.device: str = info.device
        self.dtype = dtypes.from_enum(info.dtype)
        self.shape: tuple[int, ...] = tuple(info.shape)
        self.shards = tuple(Shard(shard.rows, shard.device) for shard in info.shards)  # none if it is whole
        self._value = Value(variable=VariableRef(name=info.name, id=info.id))

    def __repr__(self) -> str:
        kind = dtypes.name(self.dtype) + describe_shape(self.shape)
        where = f"in {len(self.shards)} shards" if self.shards else f"on {self.device}"
        return f"<fnmesh.Variable {self.name!r} {kind} {where}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableHandle) and other.info.id == self.info.id

    def __hash__(self) -> int:
        return hash(self.info.id)

    @waits
    def read(self, *, timeout: float | None = None) -> Steps[Any]:
        request = CallRequest(read_variable=self._value.variable)
        return (yield self._transport.call(request, [], first_result, timeout))

    @waits
    def assign(self, value: Any, *, timeout: float | None = None) -> Steps[None]:
        """Replaces the value with one of the same dtype and shape."""
        yield self._transport.call(
            CallRequest(assign_variable=self._value.variable), [value], no_result, timeout
        )

    @waits
    def delete(self, *, timeout: float | None = None) -> Steps[None]:
        yield self._transport.call(CallRequest(delete_variable=self._value.variable), [], no_result, timeout)

    @waits
    def read_rows(self, rows: Any, *, timeout: float | None = None) -> Steps[Any]:
        """Returns the rows at some indices, or in a slice. No others leave their workers."""
        return (yield self._owner.run_op("ResourceGather", self, self._row_ids(rows), timeout=timeout))[0]

    @waits
    def assign_rows(self, rows: Any, values: Any, *, timeout: float | None = None) -> Steps[None]:
        yield self._owner.run_op("ResourceScatterUpdate", self, self._row_ids(rows), values, timeout=timeout)

    def _as_value(self) -> Value:
        return self._value

    def _row_ids(self, rows: Any) -> Tensor:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(self.shape[0] if self.shape else 0))
        ids = np.asarray(rows)
        if ids.size and ids.dtype.kind not in "iu":
            raise invalid(f"the rows of {self.name!r} must be integers or a slice, not {ids.dtype}")
        return ids.astype(np.int64)


class Variable(tracing.VariableOps, VariableHandle):
    """A tensor that lives on a worker. Pass it to a function as a resource, or use it in a trace."""

    def read(self, *, timeout: float | None = None) -> Any:
        return (
            super().read() if tracing.is_tracing() else super(tracing.VariableOps, self).read(timeout=timeout)
        )

    def assign(self, value: Any, *, timeout: float | None = None) -> None:
        """Replaces the value with one of the same dtype and shape."""
        if tracing.is_tracing():
            super().assign(value)
        else:
            super(tracing.VariableOps, self).assign(value, timeout=timeout)


def new_variable(name: str, device: str | Sequence[str] | None, shards: int, beside: Any) -> NewVariable:
    if shards < 1:
        raise invalid(f"{name!r} needs at least one shard, not {shards}")
    return NewVariable(
        name=name,
        device=device if device is None or isinstance(device, str) else ",".join(device),
        shards=shards,
        beside=getattr(beside, "name", beside),
    )


def create(transport: Transport, new: NewVariable, value: Any) -> Any:
    """Creates a variable, and gives its VariableInfo."""
    return transport.call(*creation(new, value), None)


def creation(new: NewVariable, value: Any) -> tuple[CallRequest, list[Any], Finish[VariableInfo]]:
    """Returns the request that creates a variable, its arguments, and what reads its answer."""
    args = [] if new.HasField("initializer") else [value]
    return CallRequest(create_variable=new), args, lambda response, _: response.created
