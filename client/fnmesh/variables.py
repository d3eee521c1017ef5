"""A handle on a variable."""

from typing import TYPE_CHECKING, Any

from fnmesh import tracing
from fnmesh.arguments import Remote
from fnmesh.calls import CallFuture
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.v1.mesh_pb2 import CallRequest, Value, VariableInfo, VariableRef

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


class VariableHandle(Remote):
    """What the blocking and the asyncio variables share. The details are as of when the handle was made."""

    def __init__(self, mesh: "Mesh", info: VariableInfo) -> None:
        self.mesh = mesh
        self.info = info
        self.name: str = info.name
        self.device: str = info.device
        self.dtype: DType = dtypes.from_enum(info.dtype)
        self.shape: tuple[int, ...] = tuple(info.shape)
        self._ref = VariableRef(name=info.name, id=info.id)
        self._value = Value(variable=self._ref)

    def __repr__(self) -> str:
        kind = dtypes.name(self.dtype) + describe_shape(self.shape)
        return f"<fnmesh.Variable {self.name!r} {kind} on {self.device}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableHandle) and other.info.id == self.info.id

    def __hash__(self) -> int:
        return hash(self.info.id)

    def as_value(self) -> Value:
        return self._value

    def _read(self, timeout: float | None) -> CallFuture[Tensor]:
        return self.mesh.caller.start(
            CallRequest(read_variable=self._ref), [], lambda _, results: results[0], timeout
        )

    def _assign(self, value: Any, timeout: float | None) -> CallFuture[None]:
        return self.mesh.caller.start(
            CallRequest(assign_variable=self._ref), [value], lambda *_: None, timeout
        )

    def _delete(self, timeout: float | None) -> CallFuture[None]:
        return self.mesh.caller.start(CallRequest(delete_variable=self._ref), [], lambda *_: None, timeout)


class Variable(tracing.VariableOps, VariableHandle):
    """A tensor that lives on a worker. Pass it to a function as a resource, or use it in a trace."""

    def read(self, *, timeout: float | None = None) -> Any:
        return super().read() if tracing.is_tracing() else self._read(timeout).wait()

    def assign(self, value: Any, *, timeout: float | None = None) -> None:
        """Replaces the value with one of the same dtype and shape."""
        if tracing.is_tracing():
            super().assign(value)
        else:
            self._assign(value, timeout).wait()

    def delete(self, *, timeout: float | None = None) -> None:
        self._delete(timeout).wait()
