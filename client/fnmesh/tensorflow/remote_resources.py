"""Which of a process's TensorFlow variables and tables are on a mesh, and how they get there."""

import collections
import contextlib
import gc
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from fnmesh.handles import placing
from fnmesh.handles.functions import Function
from fnmesh.handles.variables import Variable
from fnmesh.tensorflow import attaching, cleanup, copies, paths
from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.traces import device_requests, naming
from fnmesh.tensorflow.traces.replicas import Strategy
from fnmesh.tensorflow.variables import FEW_ELEMENTS, PREVIEW_BYTES, MeshVariable, to_array
from fnmesh_protos.errors import Error, failed_precondition, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary

_CREATION = threading.Lock()


@dataclass(frozen=True)
class Use:
    """A function that is about to use some resources. It lets the coordinator cut where few bytes cross."""

    function: Function
    args: Sequence[Any]  # arrays, and the resources themselves
    devices: Mapping[int, str] = field(default_factory=dict)  # what it asks for, by the id of a resource


def remote_resources_of(mesh: Any) -> "RemoteResources":
    with _CREATION:
        mesh.blocking.tensorflow_state = mesh.blocking.tensorflow_state or RemoteResources(mesh.blocking)
    state: RemoteResources = mesh.blocking.tensorflow_state
    return state


def owner_of(handle: Any) -> Any:
    """Returns the variable or table behind a handle that a trace has captured."""
    owner = tensorflow_internals.owner_of(handle)
    if not isinstance(owner, (tf.Variable, *paths.TABLES)):
        raise unimplemented(
            "the function captures a resource that is not a variable, a StaticHashTable or a "
            "MutableHashTable, such as an iterator; pass its values as arguments"
        )
    return owner


def is_built_on_mesh(resource: Any) -> bool:
    return isinstance(resource, MeshVariable) and not resource.is_ordinary


class RemoteResources:
    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        # Two functions that are traced at once must not both copy a variable that they share.
        self.lock = threading.RLock()
        self.scopes: list[paths.TrackedObjects] = []
        self.sharded: list[tuple[weakref.ref[Any], int]] = []
        self._copies: dict[int, copies.Copy] = {}  # of the client's own resources, by their ids
        self._displaced: set[int] = set()  # the ids of resources whose names others have taken
        self.version = 0  # changes whenever a resource loses its counterpart
        self._holders: dict[int, tuple[Any, Any]] = {}  # a variable for each large tensor, by its id

    def remote(self, resource: Any) -> Variable | None:
        if not is_built_on_mesh(resource):
            return copy.remote if (copy := self.copy_of(resource)) else None
        if resource._remote_resources is not self:
            raise invalid(
                f"the variable {resource.name!r} was built in a scope of another Mesh object; "
                "build the model again in a scope of this one"
            )
        remote: Variable | None = resource.remote
        return remote

    def copy_of(self, resource: Any) -> copies.Copy | None:
        return self._copies.get(id(resource))

    def take_over(self, variable: Any) -> None:
        """Turns an ordinary variable into one that is as if built in a scope, with its present value."""
        with self.lock:
            if (copy := self.copy_of(variable)) is not None:
                # A function may have trained the copy, and then the client's value is out of date.
                copy.follow()
                copy.pull()
                del self._copies[id(variable)]
            value = variable.read_value()
            with tensorflow_internals.reusing(variable, MeshVariable) as options:
                MeshVariable.__init__(variable, self, value, options)

    def holder_of(self, tensor: Any) -> Any:
        """Returns a variable that stands for a captured tensor."""
        if id(tensor) not in self._holders:
            self._holders[id(tensor)] = (
                tensor,
                tensorflow_internals.PlainVariable(tensor, trainable=False, name="captured"),
            )
        return self._holders[id(tensor)][1]

    @contextlib.contextmanager
    def building(self, scope: object = None) -> Iterator[list[MeshVariable]]:
        """Opens a block in which new variables have no value on the client, and yields the list of them."""
        made: list[MeshVariable] = []

        def create(next_creator: Callable[..., Any], **options: Any) -> Any:
            initial = options["initial_value"]
            may_resize = (
                options.get("shape") is not None and not tf.TensorShape(options["shape"]).is_fully_defined()
            )
            if tf.is_symbolic_tensor(initial) or may_resize:
                return next_creator(**options)
            try:
                with tf.init_scope():
                    made.append(MeshVariable(self, initial, options))
            except Error:
                raise
            except Exception:
                # Its value needs the trace around it. If the fault is another, TensorFlow says how.
                return next_creator(**options)
            made[-1].scope = scope
            return made[-1]

        with device_requests.noting(), tf.variable_creator_scope(create):
            yield made

    @contextlib.contextmanager
    def tracing(self) -> Iterator[Sequence[MeshVariable]]:
        """Opens a block in which whatever a tracked object gains, such as slots, is built as if in
        its scope. Yields the variables that are made in this way.
        """
        with self.lock:
            self.scopes = [tracked for tracked in self.scopes if tracked.is_alive()]
        if not self.scopes:
            with device_requests.noting():
                yield ()
            return
        with self.building() as made:
            try:
                yield made
            finally:
                named = self._walk() if made else {}
                for variable in made:
                    if id(variable) not in named and variable.remote is None:
                        variable.become_ordinary()

    def strategy_for(self, resources: Iterable[Any]) -> Strategy:
        """Returns the strategy of the newest scope that has one and tracks any of the resources."""
        ids = set(map(id, resources))
        with self.lock:
            wanted = (tracked for tracked in reversed(self.scopes) if tracked.strategy != Strategy())
            return next((tracked.strategy for tracked in wanted if ids & tracked.walk().keys()), Strategy())

    def create_with(self, variable: MeshVariable) -> None:
        """Makes a variable that eager code needs, with the rest of its scope, unless it has no name yet."""
        with self.lock:
            for tracked in () if id(variable) in self._displaced else self.scopes:
                if tracked.may_lead_to(variable) and id(variable) in (found := tracked.walk()):
                    # `fit` touches metrics and the learning rate before its first step can guide the cut.
                    is_minor = not variable.trainable and variable.shape.num_elements() <= FEW_ELEMENTS
                    wanted = [variable] if is_minor else [item.resource for item in found.values()]
                    self.create(list(filter(is_built_on_mesh, wanted)))
                    return

    def create(self, resources: Sequence[Any], use: Use | None = None) -> list[Variable]:
        """Returns the resources' counterparts on the mesh.

        Those that are missing are all made, or none is.
        """
        with self.lock:
            if missing := {id(item): item for item in resources if self.remote(item) is None}:
                self._create(missing, use)
            return [remote for item in resources if (remote := self.remote(item)) is not None]

    def run_once(self, body: Callable[[], None]) -> None:
        concrete = tf.function(body, autograph=False).get_concrete_function()
        args = [
            self.remote(owner_of(tensor)) if tensor.dtype == tf.resource else tensor
            for tensor in concrete.captured_inputs
        ]
        library, _ = naming.library_of(concrete)
        function = self.mesh.register(library)
        try:
            function(*args)
        finally:
            self.unregister(library)

    def unregister(self, library: FunctionDefLibrary) -> None:
        for definition in reversed(library.function):
            Function(self.mesh, definition.signature).remove()

    def _walk(self) -> dict[int, paths.Found]:
        named = {key: found for tracked in reversed(self.scopes) for key, found in tracked.walk().items()}
        return {key: found for key, found in named.items() if key not in self._displaced}

    def _create(self, missing: dict[int, Any], use: Use | None) -> None:
        named = self._walk()
        primaries = {key: found.primary for key, found in named.items() if found.primary is not None}
        if any(key not in named and not getattr(item, "trainable", True) for key, item in missing.items()):
            primaries |= paths.all_primaries()
        # A variable and its slots are placed together, so that there is room for all.
        missing |= {id(primaries[key]): primaries[key] for key in missing if key in primaries}
        missing |= {key: found.resource for key, found in named.items() if id(found.primary) in missing}
        # In the order of the model, which is the best guide to a cut if there is no function.
        order = dict.fromkeys([*(key for key in named if key in missing), *missing])
        missing = {key: missing[key] for key in order if self.remote(missing[key]) is None}
        names = self._names(missing, named)
        stale = self._resolve_names_in_use({key: named[key] for key in missing if key in named}, names)
        noted = {key: copies.copy_of(item) for key, item in missing.items() if not is_built_on_mesh(item)}
        requests, shards = use.devices if use else {}, self._shards()

        new = {}
        for key, item in missing.items():
            if key in primaries:
                primary = self.remote(primaries[key])
                beside = names[id(primaries[key])] if primary is None else primary.name
                new[key] = _new_variable(names[key], item, beside=beside)
            elif isinstance(item, tf.Variable):
                device = getattr(item, "requested_device", "") or requests.get(key, "")
                new[key] = _new_variable(names[key], item, device=device, shards=shards.get(key, 1))
        for key, remote in stale.items():
            placing.replace(remote, new.get(key))

        made = self._make(missing, names, new, use)
        for key, item in missing.items():
            if is_built_on_mesh(item):
                item.attach(made[key])
            else:
                noted[key].remote, self._copies[key] = made[key], noted[key]
                weakref.finalize(item, self._copies.pop, key, None).atexit = False
            if key in self._displaced:
                cleanup.when_dropped(item, made[key].delete)
            elif key in named:
                attaching.note_holder(made[key], named[key], self)

    def _names(self, missing: dict[int, Any], named: dict[int, paths.Found]) -> dict[int, str]:
        """Names new resources. Of two with one name that are not to share it, the later is displaced."""
        names: dict[int, str] = {}
        first: dict[str, int] = {}
        for key, item in missing.items():
            names[key] = _name(item, named.get(key), key in self._displaced)
            other = first.setdefault(names[key], key)
            if other != key and False in (named[key].attach, named[other].attach):
                self._mark_displaced(item)
                names[key] = _name(item, None, is_displaced=True)
                del named[key]
        return names

    def _resolve_names_in_use(
        self, named: dict[int, paths.Found], names: dict[int, str]
    ) -> dict[int, Variable]:
        """Returns the variables on the mesh that are to be replaced, and warns of unintended attaching."""
        existing = dict(self.mesh.variables.items()) if named else {}
        counts = collections.Counter(names.values())
        stale, unintended = {}, []
        for key, found in named.items():
            if not (isinstance(found.resource, tf.Variable) or copies.is_mutable(found.resource)):
                continue  # equal names mean equal entries
            remote = existing.get(names[key])
            if remote is not None and attaching.replaces(found, remote):
                stale[key] = remote
            elif (remote is not None and attaching.is_unintended(found, remote)) or (
                counts[names[key]] > 1 and found.attach is None
            ):
                unintended.append(names[key])
        if unintended:
            attaching.warn_of_attaching(list(dict.fromkeys(unintended)))
        if any(remote.info.size > PREVIEW_BYTES for remote in stale.values()):
            gc.collect()  # a dead model lingers in cycles, and its variables would be copied for nothing
        for remote in stale.values():
            for resource, on_mesh in list(attaching.live_holders(remote)):
                on_mesh.displace(resource, remote)
        return stale

    def displace(self, resource: Any, remote: Variable) -> None:
        """Lets a resource keep its value, although its counterpart on the mesh is about to be replaced."""
        if (copy := self.copy_of(resource)) is not None:
            copy.follow()
            copy.pull()
            del self._copies[id(resource)]
        elif remote.info.size <= PREVIEW_BYTES:
            resource.detach(remote.read())
        else:
            resource.attach(placing.duplicate(remote, _name(resource, None, is_displaced=True)))
            cleanup.when_dropped(resource, resource.remote.delete)
        self._mark_displaced(resource)
        self.version += 1

    def _mark_displaced(self, resource: Any) -> None:
        self._displaced.add(id(resource))
        weakref.finalize(resource, self._displaced.discard, id(resource)).atexit = False

    def _make(
        self,
        missing: dict[int, Any],
        names: dict[int, str],
        new: dict[int, placing.NewVariable],
        use: Use | None,
    ) -> dict[int, Variable]:
        """Makes the tables and then the variables, or attaches to those that exist."""
        made: dict[int, Variable] = {}
        with contextlib.ExitStack() as undo:
            for key, item in missing.items():
                if key not in new:
                    if (table := self.mesh.variables.get(names[key])) is None:
                        device = use.devices.get(key, "") if use else ""
                        table = copies.create_table(self.mesh, names[key], item, device)
                        undo.callback(table.delete)
                    made[key] = table
            if new:
                planned: dict[int, Any] = {**new, **made}
                args = [
                    arg if isinstance(arg, np.ndarray) else planned.get(id(arg), self.remote(arg))
                    for arg in (use.args if use else ())
                ]
                function = use.function if use else None
                made |= zip(new, placing.create(self.mesh, list(new.values()), function, args, attach=True))
            undo.pop_all()
        return made

    def _shards(self) -> dict[int, int]:
        self.sharded = [(table, shards) for table, shards in self.sharded if table() is not None]
        return {id(item): shards for table, shards in self.sharded for item in paths.to_shard(table())}


def _name(resource: Any, found: paths.Found | None, is_displaced: bool) -> str:
    if found is None:
        if is_built_on_mesh(resource) and not is_displaced and not keras_internals.is_global_seed(resource):
            raise failed_precondition(
                f"the variable {resource.name!r} was built in a scope, but has no name because no tracked "
                "object leads to it; pass what holds it to the scope, as in scope.track(model=model)"
            )
        # TensorFlow's names repeat, within a model and between clients.
        return f"{(resource.name or 'table').removesuffix(':0')}#{uuid.uuid4().hex[:8]}"
    if isinstance(resource, tf.Variable) or copies.is_mutable(resource):
        return found.path
    return (
        f"{found.path}#{copies.digest(*resource.export())}"  # a new vocabulary must not attach to the old one
    )


def _new_variable(name: str, variable: Any, **place: Any) -> placing.NewVariable:
    dtype = np.dtype(variable.dtype.as_numpy_dtype)
    if is_built_on_mesh(variable) and variable.first_value is None:
        return placing.NewVariable(
            name, dtype, tuple(variable.shape), initializer=variable.initializer_library, **place
        )
    value = to_array(variable.first_value if is_built_on_mesh(variable) else variable.read_value())
    return placing.NewVariable(name, dtype, value.shape, value=value, **place)
