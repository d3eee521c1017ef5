"""What the mesh holds: functions, models, the outcomes of calls, and the name and place of each resource."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fnmesh_graph import devices
from fnmesh_graph.library import Library
from fnmesh_protos.errors import not_found
from fnmesh_protos.v1.journal_pb2 import Watch
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.state import changes
from fnmesh_server.state.model import Model, Replica
from fnmesh_server.state.outcomes import Outcomes
from fnmesh_server.state.resources import Resource, ResourceKey, ResourceKind, Scope

# Stands for the worker of a resource that has been lost.
_NOWHERE = ""


@dataclass
class Namespace:
    library: Library = field(default_factory=Library)
    models: dict[str, dict[int, Model]] = field(default_factory=dict)  # by name, and then by version
    watches: dict[str, Watch] = field(default_factory=dict)


class Catalog:
    """The state that commits change. Anyone may read it, and it changes only through `apply`."""

    def __init__(self) -> None:
        self.outcomes = Outcomes()
        self.bytes_held: Counter[str] = Counter()  # by worker
        self.bytes_in: Counter[Scope] = Counter()
        self.leased: dict[str, set[ResourceKey]] = {}  # the remote tensors of each client
        self.stamps: dict[
            int, int
        ] = {}  # by a resource's number, the write that made its value in the journal
        self.roster = changes.SetRoster((), {})
        self.version = 0  # changes whenever any resource comes, goes, moves or changes its shape
        self.model_changes = 0  # counts the changes to models and watches
        self._places: dict[
            Scope, Counter[str]
        ] = {}  # how many resources each worker holds, of a private scope
        self._namespaces: dict[str, Namespace] = {}
        self._scopes: dict[Scope, dict[ResourceKey, Resource]] = {}
        self._keys: dict[int, ResourceKey] = {}  # by number

    def apply(self, change: changes.Change) -> None:
        match change:
            case changes.KeepOutcome():
                self.outcomes.keep(*change)
            case changes.DropOutcome():
                self.outcomes.drop(change.key)
            case changes.SetValue() | changes.SetStamp():  # the workers hold the values
                self.stamps[change.number] = change.stamp
            case changes.SetRoster():
                self.roster = change
            case changes.SetResource(resource):
                self._set(resource)
            case changes.DropResource(resource):
                self._drop(resource.key)
                self.stamps.pop(resource.number, None)
            case changes.SetFunction(namespace, name, entry):
                with self._editing(namespace) as held:
                    held.library.apply({name: entry})
            case changes.SetModel() | changes.DropModel() | changes.SetWatch():
                self._change_models(change)

    def namespace(self, name: str) -> Namespace:
        """Returns a namespace's functions and models. An unknown namespace is empty."""
        return self._namespaces.get(name) or Namespace()

    def namespaces(self) -> list[str]:
        return list({*self._namespaces, *(scope.name for scope in self._scopes if not scope.is_private)})

    def model(self, namespace: str, name: str) -> Model:
        """Returns the highest version of a model."""
        if not (versions := self.versions(namespace, name)):
            names = sorted(self.namespace(namespace).models)
            others = f"use one of {', '.join(map(repr, names[:20]))}, or " if names else ""
            raise not_found(f"no model is named {name!r}; {others}load it first")
        return versions[max(versions)]

    def versions(self, namespace: str, name: str) -> Mapping[int, Model]:
        return self.namespace(namespace).models.get(name, {})

    def current(self, namespace: str, name: str, version: int, id: str) -> Model | None:
        """Returns one load of a model with the replicas that it has now, or None if it has been unloaded."""
        model = self.versions(namespace, name).get(version)
        return model if model is not None and model.id == id else None

    def models(self) -> list[Model]:
        """Returns every version of every model."""
        by_name = (versions for held in self._namespaces.values() for versions in held.models.values())
        return [model for versions in by_name for model in versions.values()]

    def watches(self) -> list[Watch]:
        return [watch for held in self._namespaces.values() for watch in held.watches.values()]

    def workers_of(self, replica: Replica) -> Collection[str]:
        """Returns the workers that hold a replica's resources, or else the one that it was given."""
        return self._places.get(replica.scope) or ([replica.worker] if replica.worker else [])

    def is_lost(self, replica: Replica) -> bool:
        return _NOWHERE in self._places.get(replica.scope, ())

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
        if first is not None and first.copies:
            info = first.with_info().info
            info.copies.extend(first.copies)
            return info
        return None if first is None else joined([shard.info for shard in self.shards(first)])

    @contextlib.contextmanager
    def _editing(self, namespace: str) -> Iterator[Namespace]:
        held = self._namespaces.setdefault(namespace, Namespace())
        yield held
        if not (held.library.entries or held.models or held.watches):
            del self._namespaces[namespace]

    def _change_models(self, change: changes.SetModel | changes.DropModel | changes.SetWatch) -> None:
        self.model_changes += 1
        subject = change if isinstance(change, changes.SetWatch) else change.model
        with self._editing(subject.namespace) as held:
            match change:
                case changes.SetModel(model):
                    held.models.setdefault(model.name, {})[model.version] = model
                case changes.DropModel(model):
                    del held.models[model.name][model.version]
                    if not held.models[model.name]:
                        del held.models[model.name]
                case changes.SetWatch(watch=Watch() as watch):
                    held.watches[change.name] = watch
                case changes.SetWatch():
                    held.watches.pop(change.name, None)

    def _set(self, resource: Resource) -> None:
        key, old = resource.key, self.get(resource.key)
        is_same = old is not None and (old.number, old.copies) == (resource.number, resource.copies)
        if old is None or old.info is not resource.info or not is_same:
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
            for device in (resource.info.device, *resource.copies):
                self.bytes_held[devices.worker_of(device)] += sign * resource.info.size
        self.bytes_in[scope := resource.key.scope] += sign * resource.footprint
        if not self.bytes_in[scope]:
            del self.bytes_in[scope]
        if scope.is_private:
            places = self._places.setdefault(scope, Counter())
            places += Counter({_NOWHERE if resource.info.lost else resource.worker: sign})
            if not places:
                del self._places[scope]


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
