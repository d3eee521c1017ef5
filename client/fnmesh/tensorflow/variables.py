"""A `tf.Variable` with no value on the client. Traces capture it, and eager code reaches the mesh."""

import contextlib
import uuid
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import handle_data_util, resource_variable_ops
from tensorflow.python.training.saving.saveable_object import SaveSpec

from fnmesh.tensorflow import device_requests, naming
from fnmesh.variables import Variable
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary

if TYPE_CHECKING:
    from fnmesh.tensorflow.residents import Residents

# Up to this many elements, computing a value here is quicker than tracing its initializer.
FEW_ELEMENTS = 1024
# An initializer that is larger holds its value as a constant.
_INITIALIZER_BYTES = 1 << 20
# The most that is computed here for a variable that is read before it has a name.
_PREVIEW_BYTES = 16 << 20

# While an export runs: the entries that TensorFlow's saver leaves for it to write.
left_to_export: ContextVar[list[tuple[Any, "MeshVariable"]] | None] = ContextVar("left", default=None)


def to_array(tensor: Any) -> Any:
    return np.asarray(tensor.numpy(), object) if tensor.dtype == tf.string else np.asarray(tensor)


def _empty_handle(name: str, spec: Any) -> Any:
    """A handle of a variable that TensorFlow cannot find. An anonymous one would read as an empty tensor."""
    unique = f"{name}_{uuid.uuid4().hex}"
    # A function that runs on the client fails with this name in its error.
    hint = f"{unique} (it lives on a mesh: wrap the function in mesh.function)"
    handle = tf.raw_ops.VarHandleOp(dtype=spec.dtype, shape=spec.shape, shared_name=hint)
    data = handle_data_util.create_handle_data(spec.shape, spec.dtype)
    resource_variable_ops._set_handle_shapes_and_types(handle, data, graph_mode=False)
    handle._name, handle._unique_id = f"{name}:0", unique
    return handle


def _on_mesh(name: str) -> Callable[..., Any]:
    """A method that updates the variable. Called eagerly, it is traced and run on the mesh."""
    plain = getattr(resource_variable_ops.BaseResourceVariable, name)

    def method(self: "MeshVariable", *args: Any, **kwargs: Any) -> Any:
        if not self._is_away():
            return plain(self, *args, **kwargs)
        if self._locate() is None:
            copy = resource_variable_ops.ResourceVariable(self._preview())
            plain(copy, *args, **kwargs)
            self.first_value = copy.read_value()
        else:
            self._residents.run_once(lambda: _discard(plain(self, *args, **kwargs)))
        return self

    return method


def _refusal(message: str) -> Any:
    """TensorFlow's own kind of error, whose message Keras keeps when it passes one on from a layer."""
    return tf.errors.FailedPreconditionError(None, None, message)


def _discard(_: object) -> None:
    """Returning an update's result would read the variable whole."""


class MeshVariable(resource_variable_ops.BaseResourceVariable):  # type: ignore[misc]
    """It starts with a `first_value` or an `initializer`, and trades that for a `remote` when it is made."""

    def __init__(self, residents: "Residents", initial: Any, options: dict[str, Any]) -> None:
        self._residents = residents
        self.requested_device = device_requests.current()
        self.remote: Variable | None = None
        self.is_ordinary = False
        self.first_value: Any = None
        self.initializer_library: FunctionDefLibrary | None = None
        self._compute: Any = None
        spec = self._take_initial(initial, options.get("shape"), options.get("dtype"))
        name = options.get("name") or "Variable"
        handle = _empty_handle(name, spec)
        handle._parent_trackable = weakref.ref(self)
        super().__init__(
            shape=spec.shape,
            dtype=spec.dtype,
            handle=handle,
            handle_name=name,
            unique_id=handle._unique_id,
            **{
                key: options.get(key) for key in ("trainable", "constraint", "synchronization", "aggregation")
            },
        )

    def __repr__(self) -> str:
        place = "not yet on the mesh" if self.remote is None else repr(self.remote)
        return (
            super().__repr__() if self.is_ordinary else f"<tf.Variable {self.name!r} {self.shape}, {place}>"
        )

    def attach(self, remote: Variable) -> None:
        self.remote = remote
        self.first_value = self.initializer_library = self._compute = None

    def become_ordinary(self) -> None:
        """Gives it its value on the client, after which it is like any tf.Variable."""
        self.is_ordinary = True
        self._deleter = resource_variable_ops.EagerResourceDeleter(self.handle, self.device)
        self.assign(self._compute() if self.first_value is None else self.first_value)
        self.first_value = self.initializer_library = self._compute = None

    def numpy(self) -> Any:
        remote = self._locate() if self._is_away() else None
        return super().numpy() if remote is None else remote.read()[()]

    def is_initialized(self, name: str | None = None) -> Any:
        return tf.constant(True)

    def sparse_read(self, indices: Any, name: str | None = None) -> Any:
        if not self._is_away():
            return super().sparse_read(indices, name)
        remote = self._locate()
        if remote is None:
            return tf.gather(self._preview(), indices)
        return tf.constant(remote.read_rows(indices), self.dtype)

    def assign(self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True) -> Any:
        if not self._is_away():
            return super().assign(value, use_locking, name, read_value)
        tensor = tf.convert_to_tensor(value, self.dtype)
        self.shape.assert_is_compatible_with(tensor.shape)
        if (remote := self._locate()) is not None:
            remote.assign(to_array(tensor))
        else:
            self.first_value, self.initializer_library = tensor, None
        return self

    assign_add = _on_mesh("assign_add")
    assign_sub = _on_mesh("assign_sub")
    scatter_add = _on_mesh("scatter_add")
    scatter_sub = _on_mesh("scatter_sub")
    scatter_mul = _on_mesh("scatter_mul")
    scatter_div = _on_mesh("scatter_div")
    scatter_min = _on_mesh("scatter_min")
    scatter_max = _on_mesh("scatter_max")
    scatter_update = _on_mesh("scatter_update")
    scatter_nd_add = _on_mesh("scatter_nd_add")
    scatter_nd_sub = _on_mesh("scatter_nd_sub")
    scatter_nd_min = _on_mesh("scatter_nd_min")
    scatter_nd_max = _on_mesh("scatter_nd_max")
    scatter_nd_update = _on_mesh("scatter_nd_update")
    _strided_slice_assign = _on_mesh("_strided_slice_assign")

    def _read_variable_op(self, no_copy: bool = False) -> Any:
        if not self._is_away():
            return super()._read_variable_op(no_copy)
        remote = self._locate()
        if remote is not None and remote.shards:
            raise _refusal(
                f"eager code would fetch all of the sharded variable {remote.name!r}; run it through "
                "mesh.function, save with fnmesh.tensorflow's exports, or call .numpy() to fetch it anyway"
            )
        value = tf.identity(self._preview()) if remote is None else tf.constant(remote.read(), self.dtype)
        resource_variable_ops.variable_accessed(self)
        resource_variable_ops.record.record_operation(
            "ReadVariableOp", [value], [self.handle], backward_function=lambda gradient: [gradient]
        )
        return value

    def _serialize_to_tensors(self) -> Any:
        left = left_to_export.get()
        if left is None or not self._is_away():
            return super()._serialize_to_tensors()
        # The saver puts the checkpoint's key in the name, and skips a value of None.
        entry = SaveSpec(lambda: None, "", "", self.dtype, self.device)
        left.append((entry, self))
        return {"VARIABLE_VALUE": entry}

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        if not self._is_away():
            return super()._restore_from_tensors(restored_tensors)
        self.assign(restored_tensors["VARIABLE_VALUE"])
        return None

    def _is_away(self) -> bool:
        """Whether an op on it would run now, on the client, where it has no value."""
        return not self.is_ordinary and bool(tf.executing_eagerly())

    def _locate(self) -> Variable | None:
        """None while it has no name."""
        if self.remote is None:
            self._residents.create_with(self)
        return self.remote

    def _preview(self) -> Any:
        if self.first_value is None:
            if self.shape.num_elements() * self.dtype.size > _PREVIEW_BYTES:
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
                concrete = tf.function(compute, autograph=False).get_concrete_function()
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
