"""A `tf.Variable` with no value on the client. Traces capture it, and eager code reaches the mesh."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from fnmesh.handles.variables import Variable
from fnmesh.tensorflow.private_api.tensorflow_internals import UPDATES, PlainVariable, ValuelessVariable
from fnmesh.tensorflow.traces import device_requests, naming, seeds
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary

# Up to this many elements, computing a value here is quicker than tracing its initializer.
FEW_ELEMENTS = 1024
# An initializer that is larger holds its value as a constant.
_INITIALIZER_BYTES = 1 << 20
# The most that is computed here for a variable that is read before it has a name.
PREVIEW_BYTES = 16 << 20
_ON_CLIENT_HINT = (
    "it lives on a mesh: wrap the function in mesh.function, pass the model to scope.track, "
    "or give the dataset a layer of its own that is built outside the scope"
)

# While an export runs: the entries that TensorFlow's saver leaves for it to write.
left_to_export: ContextVar[list[tuple[Any, "MeshVariable"]] | None] = ContextVar("left", default=None)
# Whether the eager code that is running is meant to have whole values, even of sharded variables.
may_fetch_shards = ContextVar("may_fetch_shards", default=False)
# While it is set, `assign` leaves the variables of this mesh as they are, and notes their new values by name.
deferred_assignments: ContextVar[tuple[Any, dict[str, Any]] | None] = ContextVar("deferred", default=None)


def to_array(tensor: Any) -> Any:
    return np.asarray(tensor.numpy(), object) if tensor.dtype == tf.string else np.asarray(tensor)


def _on_mesh(name: str) -> Callable[..., Any]:
    """Returns a method that updates the variable. Called eagerly, it is traced and run on the mesh."""
    plain = getattr(ValuelessVariable, name)

    def method(self: "MeshVariable", *args: Any, **kwargs: Any) -> Any:
        if not self.is_remote_eager():
            return plain(self, *args, **kwargs)
        if self._locate() is None:
            copy = PlainVariable(self._preview())
            plain(copy, *args, **kwargs)
            self.first_value = copy.read_value()
        else:
            self._remote_resources.run_once(lambda: _discard(plain(self, *args, **kwargs)))
        return self

    return method


def _refusal(message: str) -> Any:
    """Returns TensorFlow's own kind of error, whose message Keras keeps when it passes one on."""
    return tf.errors.FailedPreconditionError(None, None, message)


def _rows_gradient(ids: Any, shape: Any, gradient: Any) -> Any:
    values = tf.reshape(gradient, [int(tf.size(ids)), *shape[1:]])
    return tf.IndexedSlices(values, tf.reshape(ids, [-1]), tf.constant(shape.as_list(), tf.int64))


def _part_gradient(take: Callable[[Any], Any], shape: Any, gradient: Any) -> Any:
    zeros = tf.zeros(shape, gradient.dtype)
    with tf.GradientTape() as tape:
        tape.watch(zeros)
        part = take(zeros)
    return tape.gradient(part, zeros, gradient)


def _discard(_: object) -> None:
    """Ignores a value. Returning an update's result would read the variable whole."""


class MeshVariable(ValuelessVariable):
    """A variable of a scope. It has a first value or an initializer until it is made, and then a `remote`."""

    def __init__(self, on_mesh: Any, initial: Any, options: dict[str, Any]) -> None:
        self._remote_resources = on_mesh
        self.requested_device = device_requests.current()
        self.remote: Variable | None = None
        self.is_ordinary = False
        self.scope: object = None  # the one that it was made in, which must live as long as it does
        self.first_value: Any = None
        self.initializer_library: FunctionDefLibrary | None = None
        self._compute: Any = None
        spec = self._take_initial(initial, options.get("shape"), options.get("dtype"))
        super().__init__(spec, _ON_CLIENT_HINT, options)

    def __repr__(self) -> str:
        place = "not yet on the mesh" if self.remote is None else repr(self.remote)
        return (
            super().__repr__() if self.is_ordinary else f"<tf.Variable {self.name!r} {self.shape}, {place}>"
        )

    @property
    def mesh(self) -> Any:
        return self._remote_resources.mesh

    def attach(self, remote: Variable) -> None:
        self.remote = remote
        self.first_value = self.initializer_library = self._compute = None

    def detach(self, value: Any) -> None:
        """Takes its value back from the mesh, where it is made again if a function uses it."""
        self.remote, self.first_value = None, tf.constant(value, self.dtype)

    def become_ordinary(self) -> None:
        """Gives it its value on the client, after which it is like any tf.Variable."""
        self.is_ordinary = True
        self.own_value()
        self.assign(self._compute() if self.first_value is None else self.first_value)
        self.first_value = self.initializer_library = self._compute = None

    def numpy(self) -> Any:
        remote = self._locate() if self.is_remote_eager() else None
        return super().numpy() if remote is None else remote.read()[()]

    def is_initialized(self, name: str | None = None) -> Any:
        return tf.constant(True)

    def sparse_read(self, indices: Any, name: str | None = None) -> Any:
        if not self.is_remote_eager():
            return super().sparse_read(indices, name)
        remote, ids = self._locate(), tf.convert_to_tensor(indices)
        rows = (
            tf.gather(self._preview(), ids)
            if remote is None
            else tf.constant(remote.read_rows(ids), self.dtype)
        )
        return self.record_read(rows, functools.partial(_rows_gradient, ids, self.shape))

    def gather_nd(self, indices: Any, name: str | None = None) -> Any:
        if not self.is_remote_eager():
            return super().gather_nd(indices, name)
        if self._has_shards():
            ids = tf.convert_to_tensor(indices)
            return self._read_part(lambda variable: tf.gather_nd(variable, ids))
        return tf.gather_nd(self.read_value(), indices, name=name)

    def __getitem__(self, key: Any) -> Any:
        if not (self.is_remote_eager() and self._has_shards()):
            return super().__getitem__(key)

        def assign(value: Any, name: str | None = None) -> Any:
            self._remote_resources.run_once(lambda: _discard(self[key].assign(value)))
            return self

        part = self._read_part(lambda variable: variable[key])
        part.assign = assign
        return part

    def assign(self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True) -> Any:
        if not self.is_remote_eager():
            return super().assign(value, use_locking, name, read_value)
        tensor = tf.convert_to_tensor(value, self.dtype)
        self.shape.assert_is_compatible_with(tensor.shape)
        remote = self._locate()  # AutoGraph converts this method, and warns of an assignment expression
        deferred = deferred_assignments.get()
        if remote is None:
            self.first_value, self.initializer_library = tensor, None
        elif deferred is not None and deferred[0] is self.mesh:
            deferred[1][remote.name] = remote, to_array(tensor)
        else:
            remote.assign(to_array(tensor))
        return self

    def fetch(self) -> Any:
        remote = self._locate()
        if remote is not None and remote.shards and not may_fetch_shards.get():
            raise _refusal(
                f"eager code would fetch all of the sharded variable {remote.name!r}; run it through "
                "mesh.function, save with fnmesh.tensorflow's exports, or call .numpy() to fetch it anyway"
            )
        return tf.identity(self._preview()) if remote is None else tf.constant(remote.read(), self.dtype)

    def unsaved_entries(self) -> list[tuple[Any, Any]] | None:
        return left_to_export.get()

    def is_remote_eager(self) -> bool:
        """Returns whether an op on it would run now, on the client, where it has no value."""
        return not self.is_ordinary and bool(tf.executing_eagerly())

    def _locate(self) -> Variable | None:
        """Returns its counterpart on the mesh, which is made now unless the variable has no name yet."""
        if self.remote is None:
            self._remote_resources.create_with(self)
        return self.remote

    def _has_shards(self) -> bool:
        remote = self._locate()
        return remote is not None and bool(remote.shards)

    def _read_part(self, take: Callable[[Any], Any]) -> Any:
        """Returns the elements that `take` picks from the variable. No others leave the mesh."""
        part = self.mesh.function(tf.function(lambda: take(self), autograph=False))()
        # A copy has no record on the open tapes, which says that no gradient flows through the mesh.
        copy = tf.constant(to_array(part), self.dtype)
        return self.record_read(copy, functools.partial(_part_gradient, take, self.shape))

    def _preview(self) -> Any:
        if self.first_value is None:
            if self.shape.num_elements() * self.dtype.size > PREVIEW_BYTES:
                raise _refusal(
                    f"the variable {self.name!r} is read before a scope tracks it, and is too large to "
                    "compute on the client; build the model with keras.Input or build(), and call track()"
                )
            self.first_value, self.initializer_library = self._compute(), None
        return self.first_value

    def _take_initial(self, initial: Any, shape: Any, dtype: Any) -> Any:
        def compute() -> Any:
            return tf.convert_to_tensor(initial() if callable(initial) else initial, dtype)

        count = tf.TensorShape(shape).num_elements()
        if callable(initial) and (count is None or count > FEW_ELEMENTS):
            # Traced now, since a closure's values may change. One that cannot be is simply run.
            with contextlib.suppress(Exception):
                concrete = seeds.trace_initializer(compute)
                library, _ = naming.library_of(concrete)
                (result,) = concrete.outputs
                spec = tf.TensorSpec(result.shape.merge_with(shape), result.dtype)
                is_closed = not concrete.captured_inputs and library.ByteSize() <= _INITIALIZER_BYTES
                if is_closed and spec.shape.is_fully_defined():
                    self.initializer_library, self._compute = library, concrete
                    return spec
        self.first_value = compute()
        self.first_value.shape.assert_is_compatible_with(shape)
        return self.first_value


for _name in UPDATES:
    setattr(MeshVariable, _name, _on_mesh(_name))
