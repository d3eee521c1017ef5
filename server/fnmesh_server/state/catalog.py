"""What the mesh holds: functions, models, the outcomes of calls, and the name and place of each resource."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fnmesh_graph.library import Library
from fnmesh_protos.errors import not_found
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.state import changes
from fnmesh_server.state.model import Model
from fnmesh_server.state.outcomes import Outcomes
from fnmesh_server.state.resources import Resource, ResourceKey, ResourceKind, Scope


@dataclass
class Namespace:
    library: Library = field(default_factory=Library)
    models: dict[str, Model] = field(default_factory=dict)


class Catalog:
    """The state that commits change. Anyone may read it, and it changes only through `apply`."""

    def __init__(self) -> None:
        self.outcomes = Outcomes()
        self.bytes_held: Counter[str] = Counter()  # by worker
        self.leased: dict[str, set[ResourceKey]] = {}  # the remote tensors of each client
        self.version = 0  # changes whenever any resource comes, goes, moves or changes its shape
        self._namespaces: dict[str, Namespace] = {}
        self._scopes: dict[Scope, dict[ResourceKey, Resource]] = {}
        self._keys: dict[int, ResourceKey] = {}  # by number

    def apply(self, change: changes.Change) -> None:
        match change:
            case changes.KeepOutcome():
                self.outcomes.keep(*change)
            case changes.DropOutcome():
                self.outcomes.drop(change.key)
            case changes.SetValue():
                pass  # the workers hold the values
            case changes.SetResource(resource):
                self._set(resource)
            case changes.DropResource(resource):
                self._drop(resource.key)
            case changes.SetFunction() | changes.SetModel():
                self._change_namespace(change)

    def namespace(self, name: str) -> Namespace:
        """Returns a namespace's functions and models. An unknown namespace is empty."""
        return self._namespaces.get(name) or Namespace()

    def namespaces(self) -> list[str]:
        return list({*self._namespaces, *(scope.name for scope in self._scopes if not scope.is_private)})

    def model(self, namespace: str, name: str) -> Model:
        models = self.namespace(namespace).models
        if name not in models:
            others = f"use one of {', '.join(map(repr, sorted(models)[:20]))}, or " if models else ""
            raise not_found(f"no model is named {name!r}; {others}load it first")
        return models[name]

    def get(self, key: ResourceKey) -> Resource | None:
        held = self._scopes.get(key.scope)
        return None if held is None else held.get(key)

    def resources(self) -> Iterator[Resource]:
        return (resource for held in self._scopes.values() for resource in held.values())

    def resources_in(self, scope: Scope) -> list[Resource]:
        return list(self._scopes.get(scope, {}).values())

    def resources_on(self, worker: str) -> list[Resource]:
        return [resource for resource in self.resources() if resource.worker == worker]

    def shards(self, first: Resource) -> list[Resource]:
        """Returns the shards of a variable in order. A variable that is whole is its own only shard."""
        others = (self.get(first.key._replace(shard=index)) for index in range(1, len(first.info.shards)))
        return [first, *filter(None, others)]

    def variable_keys(self, scope: Scope) -> list[ResourceKey]:
        """Returns a key for each variable and table that users can list."""
        keys = self._scopes.get(scope, ())
        return [key for key in keys if key.kind is ResourceKind.VARIABLE and not key.shard]

    def describe(self, key: ResourceKey) -> VariableInfo | None:
        """Describes a variable as its users know it, with its shards joined."""
        first = self.get(key)
        return None if first is None else joined([shard.info for shard in self.shards(first)])

    def _change_namespace(self, change: changes.SetFunction | changes.SetModel) -> None:
        namespace = self._namespaces.setdefault(change.namespace, Namespace())
        if isinstance(change, changes.SetFunction):
            namespace.library.apply({change.name: change.entry})
        elif change.model is None:
            del namespace.models[change.name]
        else:
            namespace.models[change.name] = change.model
        if not namespace.library.entries and not namespace.models:
            del self._namespaces[change.namespace]

    def _set(self, resource: Resource) -> None:
        key, old = resource.key, self.get(resource.key)
        if old is None or old.info is not resource.info or old.number != resource.number:
            self._drop(key)
            self._drop(self._keys.get(resource.number, key))
            self._keys[resource.number] = key
            self._account(resource, +1)
            if key.kind is ResourceKind.REMOTE_TENSOR:
                self.leased.setdefault(resource.client_id, set()).add(key)
        self._scopes.setdefault(key.scope, {})[key] = resource

    def _drop(self, key: ResourceKey) -> None:
        if (resource := self.get(key)) is None:
            return
        del self._scopes[key.scope][key], self._keys[resource.number]
        if not self._scopes[key.scope]:
            del self._scopes[key.scope]
        self._account(resource, -1)
        if key.kind is ResourceKind.REMOTE_TENSOR:
            self.leased[resource.client_id].remove(key)
            if not self.leased[resource.client_id]:
                del self.leased[resource.client_id]

    def _account(self, resource: Resource, sign: int) -> None:
        self.version += 1
        if not resource.info.lost:
            self.bytes_held[resource.worker] += sign * resource.info.size


def joined(shards: Sequence[VariableInfo]) -> VariableInfo:
    """Returns the info of a whole variable, given that of each of its shards."""
    if len(shards) == 1:
        return shards[0]
    whole = VariableInfo()
    whole.CopyFrom(shards[0])
    whole.shape[0] = sum(shard.shape[0] for shard in shards)
    whole.size, whole.lost = sum(shard.size for shard in shards), any(shard.lost for shard in shards)
    for listed, shard in zip(whole.shards, shards):
        listed.device = shard.device
    return whole
