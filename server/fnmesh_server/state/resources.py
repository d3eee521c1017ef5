"""Resources, which are the variables, shards, tables and remote tensors on the workers, and their keys."""

import enum
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from fnmesh_graph import devices
from fnmesh_protos.v1.mesh_pb2 import RemoteTensor, Value, VariableInfo

DEFAULT_NAMESPACE = "default"


def new_id() -> int:
    """Returns an id that no handle from before a restart can have, and that fits a JSON number."""
    return secrets.randbits(52) + 1


class Scope(NamedTuple):
    """A set of resource names: a user's namespace, or a private one for a model or a restore's new values."""

    name: str
    is_private: bool = False


def new_private_scope() -> Scope:
    return Scope(secrets.token_hex(16), is_private=True)


class ResourceKind(enum.IntEnum):
    VARIABLE = 0  # or a table; only these are listed and journalled
    REMOTE_TENSOR = 1  # a result that was left on a worker, named by its id
    DESTINATION = 2  # the copy that a move makes on another worker
    SNAPSHOT = 3  # a value as it was at one moment, on the device of its variable
    TRANSIENT = 4  # a tensor, a variable or a table of a TensorFlow client, which ends with its context


class ResourceKey(NamedTuple):
    scope: Scope
    name: str
    shard: int = 0
    kind: ResourceKind = ResourceKind.VARIABLE

    @property
    def first_shard(self) -> "ResourceKey":
        """The key that stands for the whole variable: calls lock it, and its info lists the shards."""
        return self._replace(shard=0) if self.shard else self


def tensor_key(scope: Scope, id: int) -> ResourceKey:
    return ResourceKey(scope, str(id), kind=ResourceKind.REMOTE_TENSOR)


class Resource(NamedTuple):
    """The catalog's entry for a value that a worker holds."""

    key: ResourceKey
    number: int  # what workers and the journal call it
    info: VariableInfo
    edit_bytes: int = 0  # the size of the edits in the journal since its last whole value
    client_id: str = ""  # the client that holds the lease, for a remote tensor
    # The other devices that hold the same value under the same number. The journal does not list them.
    copies: tuple[str, ...] = ()

    @property
    def worker(self) -> str:
        return devices.worker_of(self.info.device)

    @property
    def footprint(self) -> int:
        """The bytes that it takes on all its workers."""
        return 0 if self.info.lost else self.info.size * (1 + len(self.copies))

    def held_on(self, holders: Sequence[str]) -> "Resource":
        """Returns the entry of the same value on these devices, of which the first is its home."""
        moved = self if holders[0] == self.info.device else self.with_info(device=holders[0])
        return moved._replace(copies=tuple(holders[1:]))

    def with_info(self, **fields: object) -> "Resource":
        info = VariableInfo()
        info.CopyFrom(self.info)
        for name, value in fields.items():
            setattr(info, name, value)
        return self._replace(info=info)


class Reference(NamedTuple):
    """Stands for a value that stays on its worker: as an argument or as a result."""

    key: ResourceKey
    id: int = 0  # that of the variable, or 0 for whichever has the name
    info: VariableInfo | None = None  # known for a result

    def to_proto(self) -> Value:
        assert self.info is not None
        info, id = self.info, int(self.key.name)
        return Value(remote=RemoteTensor(id=id, dtype=info.dtype, shape=info.shape, device=info.device))
