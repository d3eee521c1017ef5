"""A handle on a result that was left on a worker."""

import weakref
from typing import TYPE_CHECKING, Any

from fnmesh.arguments import Remote
from fnmesh.calls import CallFuture
from fnmesh_protos import dtypes
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.v1 import mesh_pb2 as pb

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


class RemoteTensor(Remote):
    """Pass it to a call for a tensor argument. It is freed when dropped, or when its client goes away."""

    def __init__(self, mesh: "Mesh", remote: pb.RemoteTensor) -> None:
        self.mesh = mesh
        self.dtype = dtypes.from_enum(remote.dtype)
        self.shape = tuple(remote.shape)
        self.device: str = remote.device
        self._id = remote.id
        mesh._caller.hold()
        self.free = weakref.finalize(self, mesh._caller.drop, remote.id)

    def __repr__(self) -> str:
        return f"<fnmesh.RemoteTensor {dtypes.name(self.dtype)}{describe_shape(self.shape)} on {self.device}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Tensor:
        return self.read()

    def _as_value(self) -> pb.Value:
        return pb.Value(remote=pb.RemoteTensor(id=self._id))

    def read(self, *, timeout: float | None = None) -> Tensor:
        return self._start_read(timeout).wait()

    def _start_read(self, timeout: float | None) -> CallFuture[Tensor]:
        return self.mesh._caller.start(
            pb.CallRequest(read_tensor=self._id), [], lambda _, results: results[0], timeout
        )
