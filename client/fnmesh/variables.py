"""A handle on a variable."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc
import numpy as np

from fnmesh import tracing
from fnmesh.arguments import Remote
from fnmesh.calls import Order
from fnmesh.connection import MESH
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid, unavailable
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.mesh_pb2 import (
    CallRequest,
    NewVariable,
    SnapshotRequest,
    Value,
    VariableInfo,
    VariableRef,
)

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


class Shard(NamedTuple):
    rows: int
    device: str


class VariableHandle(Remote):
    """What the blocking and the asyncio variables share. The details are as of when the handle was made."""

    def __init__(self, mesh: "Mesh", info: VariableInfo) -> None:
        self.mesh = mesh
        self.info = info
        self.name: str = info.name
        self.device: str = info.device
        self.dtype: DType = dtypes.from_enum(info.dtype)
        self.shape: tuple[int, ...] = tuple(info.shape)
        self.shards = tuple(Shard(shard.rows, shard.device) for shard in info.shards)  # none if it is whole
        self._ref = VariableRef(name=info.name, id=info.id)
        self._value = Value(variable=self._ref)

    def __repr__(self) -> str:
        kind = dtypes.name(self.dtype) + describe_shape(self.shape)
        where = f"in {len(self.shards)} shards" if self.shards else f"on {self.device}"
        return f"<fnmesh.Variable {self.name!r} {kind} {where}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableHandle) and other.info.id == self.info.id

    def __hash__(self) -> int:
        return hash(self.info.id)

    def _as_value(self) -> Value:
        return self._value

    def _read(self) -> Order[Tensor]:
        return CallRequest(read_variable=self._ref), [], lambda _, results: results[0]

    def _assign(self, value: Any) -> Order[None]:
        return CallRequest(assign_variable=self._ref), [value], lambda *_: None

    def _delete(self) -> Order[None]:
        return CallRequest(delete_variable=self._ref), [], lambda *_: None

    def _read_rows(self, rows: Any) -> Order[Tensor]:
        request, args, _ = self.mesh._op_call("ResourceGather", [self, self._row_ids(rows)], {})
        return request, args, lambda _, results: results[0]

    def _assign_rows(self, rows: Any, values: Any) -> Order[None]:
        request, args, _ = self.mesh._op_call(
            "ResourceScatterUpdate", [self, self._row_ids(rows), values], {}
        )
        return request, args, lambda *_: None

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
        return super().read() if tracing.is_tracing() else self.mesh._caller.run(*self._read(), timeout)

    def assign(self, value: Any, *, timeout: float | None = None) -> None:
        """Replaces the value with one of the same dtype and shape."""
        if tracing.is_tracing():
            super().assign(value)
        else:
            self.mesh._caller.run(*self._assign(value), timeout)

    def delete(self, *, timeout: float | None = None) -> None:
        self.mesh._caller.run(*self._delete(), timeout)

    def read_rows(self, rows: Any, *, timeout: float | None = None) -> Tensor:
        """The rows at some indices, or in a slice. No others leave their workers."""
        return self.mesh._caller.run(*self._read_rows(rows), timeout)

    def assign_rows(self, rows: Any, values: Any, *, timeout: float | None = None) -> None:
        self.mesh._caller.run(*self._assign_rows(rows, values), timeout)


def new_variable(name: str, device: str | Sequence[str] | None, shards: int, beside: Any) -> NewVariable:
    if shards < 1:
        raise invalid(f"{name!r} needs at least one shard, not {shards}")
    return NewVariable(
        name=name,
        device=device if device is None or isinstance(device, str) else ",".join(device),
        shards=shards,
        beside=getattr(beside, "name", beside),
    )


def creation(new: NewVariable, value: Any) -> Order[VariableInfo]:
    args = [] if new.HasField("initializer") else [value]
    return CallRequest(create_variable=new), args, lambda response, _: response.created


def snapshot(mesh: "Mesh", variables: Sequence[VariableHandle]) -> Iterator[tuple[str, int, Tensor]]:
    connection = mesh._connection
    connection.check_open()
    request = SnapshotRequest(namespace=mesh.namespace, variables=[variable._ref for variable in variables])
    blocks = rpc.bind_method(connection.bulk_channel, MESH["Snapshot"])(request, metadata=connection.metadata)
    try:
        for block in blocks:
            yield block.variable, block.start, tensors.from_proto(block.rows)
    except grpc.RpcError as failure:
        raise connection.final_error(failure, True) or unavailable("the snapshot was cut short") from None
    finally:
        blocks.cancel()
