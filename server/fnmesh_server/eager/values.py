"""What a client's tensor handle can stand for.

A small tensor is a NumPy array here in the coordinator, which spares a trip to its worker when the client
fetches or drops it. All else lies on a worker, as a resource in its context's private scope.
"""

import asyncio
import itertools
import weakref
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.eager_pb2 import RemoteTensorHandle
from fnmesh_protos.tf.tensor_pb2 import ResourceHandleProto
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.resources import Reference, Resource, ResourceKey, ResourceKind, new_private_scope
from fnmesh_server.transactions.operations import DeleteVariable, Request

T = TypeVar("T")


@dataclass(eq=False)
class Stored:
    """A tensor on a worker."""

    key: ResourceKey
    dtype: DType
    shape: tuple[int, ...]


@dataclass(eq=False)
class Handle:
    """A handle to a variable or a table: on a task, or on the client. The resource need not exist."""

    proto: ResourceHandleProto


@dataclass(eq=False)
class OnClient:
    """A dataset, an iterator or a queue, which the client holds for the mesh."""

    handle: RemoteTensorHandle
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return dtypes.from_enum(self.handle.dtype)


class Packed(NamedTuple):
    """Handles on several devices that a function takes as one argument."""

    parts: tuple[Handle, ...]


Value: TypeAlias = Tensor | Stored | Handle | Packed | OnClient


def dtype_of(value: Value) -> DType:
    return value.dtype if isinstance(value, np.ndarray | Stored | OnClient) else dtypes.RESOURCE


def shape_of(value: Value) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray | Stored | OnClient) else ()


class Resources:
    """The resources of one context. Keys that lead outside its scope cannot be made."""

    def __init__(self, coordinator: Coordinator, catalog: Catalog) -> None:
        self.scope = new_private_scope()
        self._coordinator = coordinator
        self._catalog = catalog
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count()

    def new_key(self) -> ResourceKey:
        return ResourceKey(self.scope, str(next(self._serials)), kind=ResourceKind.TRANSIENT)

    def new_name(self) -> str:
        """Returns a name for an anonymous resource."""
        return f"_Anonymous{next(self._serials)}"

    def key_of(self, handle: Handle) -> ResourceKey:
        name = f"{handle.proto.device}/{handle.proto.container}/{handle.proto.name}"
        return ResourceKey(self.scope, name, kind=ResourceKind.TRANSIENT)

    def find(self, key: ResourceKey) -> Resource | None:
        return self._catalog.get(key)

    def owning(self, owner: T, key: ResourceKey) -> T:
        """Has a resource freed when nothing refers to `owner` any more, and returns the owner."""
        # The garbage collector may run on any thread.
        weakref.finalize(owner, self._loop.call_soon_threadsafe, self.free, key).atexit = False
        return owner

    def free(self, key: ResourceKey) -> None:
        if self._catalog.get(key) is not None:
            self._coordinator.start(Request(DeleteVariable(Reference(key))))

    def free_all(self, task: str = "") -> None:
        """Frees everything, or else the variables and tables of one task."""
        for resource in self._catalog.resources_in(self.scope):
            if not task or resource.key.name.startswith(f"{task}/"):
                self.free(resource.key)
