"""The only module that touches private members of TensorFlow."""

import contextlib
import functools
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from fnmesh.tensorflow.private_api import versions

TESTED_VERSION = "2.22"

with versions.importing("TensorFlow", tf.__version__, TESTED_VERSION):
    from tensorflow.core.function.polymorphism.function_cache import FunctionCache
    from tensorflow.python.eager.context import Context, context
    from tensorflow.python.eager.polymorphic_function import concrete_function
    from tensorflow.python.framework import random_seed
    from tensorflow.python.ops import handle_data_util, resource_variable_ops
    from tensorflow.python.saved_model import fingerprinting_utils
    from tensorflow.python.training.saving.saveable_object import SaveSpec

    ConcreteFunction = concrete_function.ConcreteFunction
    Trackable = tf.__internal__.tracking.Trackable
    map_structure_up_to = tf.__internal__.nest.map_structure_up_to
    write_fingerprint = fingerprinting_utils.write_fingerprint
    PlainVariable = resource_variable_ops.ResourceVariable  # unlike tf.Variable, no scope takes it over

# A variable's methods that update it, other than `assign`. The last is behind `variable[...].assign`.
UPDATES = (
    "assign_add",
    "assign_sub",
    *(f"scatter_{kind}" for kind in ("add", "sub", "mul", "div", "min", "max", "update")),
    *(f"scatter_nd_{kind}" for kind in ("add", "sub", "min", "max", "update")),
    "batch_scatter_update",
    "_strided_slice_assign",
)
TRACKING_PREFIX = "_self_"  # of the attributes in which a Trackable keeps its own records


def owner_of(handle: Any) -> Any:
    return getattr(handle, "_parent_trackable", lambda: None)()


@contextlib.contextmanager
def reusing(variable: Any, kind: type) -> Iterator[dict[str, Any]]:
    """Opens a block that is to initialize a variable again as another kind, and yields its options."""
    kept = ("trainable", "constraint", "synchronization", "aggregation")
    options = {key: getattr(variable, key) for key in kept} | {"name": variable.name.removesuffix(":0")}
    unique_id = variable._unique_id  # by which an optimizer that is built finds its slots
    variable.__class__ = kind
    yield options
    variable._unique_id = unique_id


def recapture(concrete: Any, moved: Collection[int]) -> None:
    """Makes a concrete function use the new handles of the variables that have these ids."""
    # A function that is still being made has no captures yet.
    captures = getattr(concrete, "_captured_inputs", ())
    owners = list(map(owner_of, captures))
    if any(id(owner) in moved for owner in owners):
        concrete.set_external_captures(
            [owner.handle if id(owner) in moved else capture for capture, owner in zip(captures, owners)]
        )


def reduces_retracing(function: Any) -> bool:
    return getattr(function, "_reduce_retracing", False)


def debug_info_of(function_name: str) -> bytes:
    return bytes(context().get_graph_debug_info(function_name).SerializeToString())


def seeding() -> object:
    """Returns an object that each `tf.random.set_seed` replaces."""
    return getattr(context(), "_rng", None)


def next_eager_op_seed() -> int | None:
    """Returns the seed of the next eager random op that has none, or None if there is no global seed."""
    return None if seeding() is None else context()._internal_operation_seed()


def use_eager_op_seed() -> None:
    """Gives the next random op of the trace in progress the seed that the next eager one would get."""
    if (seed := next_eager_op_seed()) is not None:
        random_seed._graph_to_seed_dict[tf.compat.v1.get_default_graph()] = seed


def is_taping() -> bool:
    return bool(resource_variable_ops.record.could_possibly_record())


def record_without_gradient(inputs: Sequence[Any], outputs: Sequence[Any], hook: Callable[[], None]) -> None:
    """Has the open tapes call `hook` if a gradient reaches the outputs. Inputs are tensors or variables."""
    for item in inputs:
        if isinstance(item, tf.Variable):
            resource_variable_ops.variable_accessed(item)

    def backward(*gradients: Any) -> list[None]:
        hook()
        return [None] * len(inputs)

    tensors = [item.handle if isinstance(item, tf.Variable) else item for item in inputs]
    resource_variable_ops.record.record_operation_backprop_only("MeshCall", outputs, tensors, backward)


def intercept_device_blocks(intercept: Callable[[Any], Any]) -> None:
    """Makes `tf.device(name)` be `intercept(name)`, unless that is None. TensorFlow has no hook for this."""
    context().device = lambda name: intercept(name) or Context.device(context(), name)


# A list for each open `noting_traces` block, of the entries that were added to TensorFlow's caches in it.
_noted_traces: ContextVar[tuple[list[Any], ...]] = ContextVar("noted_traces", default=())


@functools.cache
def _watch_caches() -> None:
    """The hook stays, since threads that trace at once would undo each other's patches."""
    add = FunctionCache.add

    def noting(cache: Any, function: Any, context: Any = None) -> None:
        add(cache, function, context)
        for added in _noted_traces.get():
            added.append((cache, function.function_type, context))

    FunctionCache.add = noting


@contextlib.contextmanager
def noting_traces() -> Iterator[Callable[[], None]]:
    """Yields a function that makes each `tf.function` forget what it has traced in the block."""
    added: list[Any] = []

    def forget() -> None:
        for cache, *key in added:
            cache.delete(*key)

    _watch_caches()
    token = _noted_traces.set((*_noted_traces.get(), added))
    try:
        yield forget
    finally:
        _noted_traces.reset(token)


@contextlib.contextmanager
def forgetting_traces_on_error() -> Iterator[None]:
    """Drops the block's traces if it fails, or a `tf.function` would answer every later shape with them."""
    with noting_traces() as forget:
        try:
            yield
        except BaseException:
            forget()
            raise


class ValuelessVariable(resource_variable_ops.BaseResourceVariable):  # type: ignore[misc]
    """A variable whose handle leads to no value. While it `is_remote_eager`, its subclass supplies one."""

    def __init__(self, spec: Any, hint: str, options: dict[str, Any]) -> None:
        """A function that runs on the client fails with `hint` in its error."""
        name = options.get("name") or "Variable"
        unique = f"{name}_{uuid.uuid4().hex}"
        # An anonymous handle would read as an empty tensor.
        handle = tf.raw_ops.VarHandleOp(dtype=spec.dtype, shape=spec.shape, shared_name=f"{unique} ({hint})")
        data = handle_data_util.create_handle_data(spec.shape, spec.dtype)
        resource_variable_ops._set_handle_shapes_and_types(handle, data, graph_mode=False)
        handle._name, handle._unique_id, handle._parent_trackable = f"{name}:0", unique, weakref.ref(self)
        kept = {
            key: options.get(key) for key in ("trainable", "constraint", "synchronization", "aggregation")
        }
        super().__init__(
            shape=spec.shape, dtype=spec.dtype, handle=handle, handle_name=name, unique_id=unique, **kept
        )

    def is_remote_eager(self) -> bool:
        raise NotImplementedError

    def fetch(self) -> Any:
        raise NotImplementedError

    def unsaved_entries(self) -> list[tuple[Any, Any]] | None:
        """Returns the list, if any, to which a save adds the variable's entry in place of writing it."""
        raise NotImplementedError

    def own_value(self) -> None:
        """Has TensorFlow free the value that the handle will lead to, when the variable dies."""
        self._deleter = resource_variable_ops.EagerResourceDeleter(self.handle, self.device)

    def _read_variable_op(self, no_copy: bool = False) -> Any:
        if not self.is_remote_eager():
            return super()._read_variable_op(no_copy)
        return self.record_read(self.fetch(), lambda gradient: gradient)

    def record_read(self, value: Any, backward: Callable[[Any], Any]) -> Any:
        """Tells the open gradient tapes of a value that was fetched, and returns it.

        `backward` makes the variable's gradient from the value's.
        """
        resource_variable_ops.variable_accessed(self)
        resource_variable_ops.record.record_operation(
            "ReadVariableOp", [value], [self.handle], backward_function=lambda gradient: [backward(gradient)]
        )
        return value

    def _serialize_to_tensors(self) -> Any:
        if (unsaved := self.unsaved_entries()) is None or not self.is_remote_eager():
            return super()._serialize_to_tensors()
        # The saver puts the checkpoint's key in the name, and skips a value of None.
        entry = SaveSpec(lambda: None, "", "", self.dtype, self.device)
        unsaved.append((entry, self))
        return {"VARIABLE_VALUE": entry}

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        if not self.is_remote_eager():
            return super()._restore_from_tensors(restored_tensors)
        self.assign(restored_tensors["VARIABLE_VALUE"])
        return None
