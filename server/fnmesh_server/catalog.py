"""What the mesh holds, by namespace: functions, models, and the names and whereabouts of variables."""

import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fnmesh_graph import devices
from fnmesh_graph.library import Library, check_name
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.v1.link_pb2 import Done
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.models.model import Model

DEFAULT_NAMESPACE = "default"
# No name that a user gives can start so. What has such a name is not listed, and not durable.
TRANSIENT = "\0"
# Nor can a namespace that a user gives start so. Such a one holds a model's state, or a restore's new values.
PRIVATE = "\1"
# A variable's first shard bears its name and its lock. Each other has this and its number after that name.
_SHARD = "\2"


def namespace_of(given: str) -> str:
    """The namespace that a request means."""
    if given.startswith(PRIVATE):
        raise invalid(f"the namespace name {given!r} holds U+0001; leave out control characters")
    return given or DEFAULT_NAMESPACE


def new_scope() -> str:
    return PRIVATE + secrets.token_hex(16)


def tensor_name(id: int) -> str:
    """The name of a result that was left on a worker."""
    return f"{TRANSIENT}tensor/{id}"


def shard_name(name: str, index: int) -> str:
    return f"{name}{_SHARD}{index}" if index else name


def is_shard_name(name: str) -> bool:
    return _SHARD in name


def new_id() -> int:
    """Random, so that a handle from before a restart cannot match; and small enough for JSON's numbers."""
    return secrets.randbits(52) + 1


@dataclass(eq=False)
class Variable:
    """A name for a resource: a variable, a shard or a table. Calls lock a name even if it has no value."""

    namespace: str
    name: str
    resource: int = field(default_factory=new_id)  # what workers and the journal call it
    info: VariableInfo | None = None  # None while it has no value
    edit_bytes: int = 0  # in the journal, since its last whole value
    users: int = 0

    @property
    def is_transient(self) -> bool:
        return self.name.startswith(TRANSIENT)

    @property
    def locked_name(self) -> str:
        return self.name.partition(_SHARD)[0]

    @property
    def shard(self) -> int:
        return int(self.name.partition(_SHARD)[2] or 0)

    @property
    def device(self) -> str:
        return "" if self.info is None else self.info.device

    def after(self, write: Done.Write, device: str) -> VariableInfo | None:
        """What a write will make of it."""
        if not write.dtype:
            return None
        old = self.info
        if old is not None and (old.size, old.shape, old.dtype) == (write.size, write.shape, write.dtype):
            return old
        return VariableInfo(
            name=self.name,
            id=new_id() if old is None else old.id,
            device=device,
            dtype=write.dtype,
            shape=write.shape,
            size=write.size,
            shards=None if old is None else old.shards,
        )


@dataclass
class Namespace:
    library: Library = field(default_factory=Library)
    variables: dict[str, Variable] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)


class Catalog:
    def __init__(self) -> None:
        self._namespaces: dict[str, Namespace] = {}
        self.bytes_held: Counter[str] = Counter()  # by worker
        self.staging: set[str] = set()  # the private namespaces that are still being filled
        self.version = 0  # changes whenever any variable comes, goes, moves or changes its shape

    def view(self, namespace: str) -> Namespace:
        """For looking: an unknown namespace is empty, and stays unknown."""
        return self._namespaces.get(namespace) or Namespace()

    def namespaces(self) -> list[str]:
        """Private ones too."""
        return list(self._namespaces)

    def describe(self, namespace: str, name: str) -> VariableInfo | None:
        """A variable as its users know it."""
        variable = self.view(namespace).variables.get(name)
        if variable is None or variable.info is None or variable.is_transient or variable.shard:
            return None
        return self.joined([part.info for part in self.parts(variable) if part.info is not None])

    def listed(self, namespace: str) -> list[VariableInfo]:
        described = (self.describe(namespace, name) for name in sorted(self.view(namespace).variables))
        return [info for info in described if info is not None]

    def parts(self, variable: Variable) -> list[Variable]:
        """Its shards, or else itself."""
        count = len(variable.info.shards) if variable.info else 0
        variables = self.view(variable.namespace).variables
        return [variable, *(variables[shard_name(variable.name, index)] for index in range(1, count))]

    @staticmethod
    def joined(parts: Sequence[VariableInfo]) -> VariableInfo:
        if len(parts) == 1:
            return parts[0]
        whole = VariableInfo()
        whole.CopyFrom(parts[0])
        whole.shape[0] = sum(part.shape[0] for part in parts)
        whole.size, whole.lost = sum(part.size for part in parts), any(part.lost for part in parts)
        for shard, part in zip(whole.shards, parts):
            shard.device = part.device
        return whole

    def open(self, namespace: str) -> Namespace:
        if namespace not in self._namespaces:
            if not namespace.startswith(PRIVATE):
                check_name("namespace", namespace)
            self._namespaces[namespace] = Namespace()
        return self._namespaces[namespace]

    def model(self, namespace: str, name: str) -> Model:
        models = self.view(namespace).models
        if name not in models:
            others = f"use one of {', '.join(map(repr, sorted(models)[:20]))}, or " if models else ""
            raise not_found(f"no model is named {name!r}; {others}load it first")
        return models[name]

    def hold(self, namespace: str, name: str) -> Variable:
        """The entry for a name, which stays in the catalog until it is let go and has no value."""
        variables = self.open(namespace).variables
        if (variable := variables.get(name)) is None:
            variable = variables[name] = Variable(namespace, name)
        variable.users += 1
        return variable

    def let_go(self, variable: Variable) -> None:
        variable.users -= 1
        if not variable.users and variable.info is None:
            del self._namespaces[variable.namespace].variables[variable.name]
            self.drop_if_empty(variable.namespace)

    def drop_if_empty(self, namespace: str) -> None:
        if self._namespaces.get(namespace) == Namespace():
            del self._namespaces[namespace]

    def update(self, variable: Variable, info: VariableInfo | None) -> None:
        if info is variable.info:
            return
        for sign, held in ((-1, variable.info), (1, info)):
            if held is not None and not held.lost:
                self.bytes_held[devices.worker_of(held.device)] += sign * held.size
        variable.info = info
        self.version += 1

    def trade(self, variable: Variable, other: Variable, id: int) -> None:
        """Swaps the values of two variables of one name, with nothing moving. Both get the same `id`."""
        self.version += 1
        variable.resource, other.resource = other.resource, variable.resource
        variable.edit_bytes, other.edit_bytes = other.edit_bytes, variable.edit_bytes
        variable.info, other.info = other.info, variable.info
        for info in filter(None, (variable.info, other.info)):
            info.id = id

    def variables(self) -> Iterator[Variable]:
        """Those that have a value, in every namespace."""
        for namespace in self._namespaces.values():
            yield from (variable for variable in namespace.variables.values() if variable.info is not None)

    def variables_on(self, worker: str) -> list[Variable]:
        return [variable for variable in self.variables() if devices.worker_of(variable.device) == worker]

    def lose(self, variable: Variable) -> None:
        lost = VariableInfo(lost=True)
        lost.MergeFrom(variable.info or lost)
        self.update(variable, lost)
