"""A handle on a result that was left on a worker."""

import weakref
from typing import Any

from fnmesh.handles.base import Handle
from fnmesh.transport.arguments import Remote
from fnmesh_protos import dtypes
from fnmesh_protos.errors import not_found
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.v1 import mesh_pb2 as pb


class _Lease:
    """Keeps a tensor on its worker for as long as its handle or a call refers to this."""

    def __init__(self, transport: Any, tensor: int) -> None:
        transport.hold(tensor)
        weakref.finalize(self, transport.drop, tensor)


class RemoteTensor(Handle, Remote):
    """Pass it to a call for a tensor argument. It is freed when dropped, or when its client goes away."""

    def __init__(self, mesh: Any, remote: pb.RemoteTensor) -> None:
        # The blocking client holds the lease, which must not end with an event loop.
        super().__init__(mesh.blocking)
        self.dtype = dtypes.from_enum(remote.dtype)
        self.shape = tuple(remote.shape)
        self.device: str = remote.device
        self.id: int = remote.id
        self._lease = _Lease(self.mesh.transport, self.id)

    def __repr__(self) -> str:
        return f"<fnmesh.RemoteTensor {dtypes.name(self.dtype)}{describe_shape(self.shape)} on {self.device}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Tensor:
        return self.read()

    def _as_value(self) -> pb.Value:
        if self._lease is None:  # the coordinator may not have heard of it yet
            raise not_found("this remote tensor was freed; compute it again")
        return pb.Value(remote=pb.RemoteTensor(id=self.id))

    def free(self) -> None:
        """Frees it, as soon as the calls that have already been given it are answered."""
        self._lease = None

    def read(self, *, timeout: float | None = None) -> Tensor:
        """Fetches the value. It blocks, so asyncio code should use `await mesh.read(tensor)`."""
        value: Tensor = self.mesh.read(self, timeout=timeout)
        return value
