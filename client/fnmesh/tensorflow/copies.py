"""The copies on a mesh of the client's own variables and lookup tables.

Before each call, a copy follows what the client has written since the two last agreed. If the mesh has
written too, neither value is lost: both stay, and a warning says so.
"""

import abc
import functools
import hashlib
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fnmesh.handles.variables import Variable
from fnmesh.tensorflow.traces import naming
from fnmesh.tensorflow.variables import FEW_ELEMENTS, to_array


class Copy(abc.ABC):
    """Keeps a resource of the client and its copy in step. It does not keep the resource alive."""

    def __init__(self, local: Any) -> None:
        self.remote: Variable
        self._local = weakref.ref(local)
        self._lock = threading.RLock()

    def follow(self) -> None:
        """Sends the client's value if the client has written it, unless the mesh has written too."""
        with self._lock:
            if not self._client_wrote():
                return
            if self._can_overwrite():
                self.push()
                return
            warnings.warn(
                f"{self.remote.name!r} was written both on the mesh and on the client, and calls go on using "
                "the mesh's value; call pull() before the client writes it, or push() afterwards, "
                "or make it in a mesh.scope so that it has only one value",
                stacklevel=2,
            )
            self.remember()

    def push(self) -> None:
        with self._lock:
            self._push(self._local())

    def pull(self) -> None:
        with self._lock:
            self._pull(self._local())
            self.remember()

    @abc.abstractmethod
    def remember(self) -> None:
        """Notes the client's present value, so that later writes can be told from it."""

    @abc.abstractmethod
    def _client_wrote(self) -> bool: ...

    @abc.abstractmethod
    def _can_overwrite(self) -> bool:
        """Returns whether the mesh has the value that was last noted, or the client's present one."""

    @abc.abstractmethod
    def _push(self, local: Any) -> None: ...

    @abc.abstractmethod
    def _pull(self, local: Any) -> None: ...


class _WriteCounter:
    """Sees the writes to a variable without comparing its values.

    TensorFlow never writes into a buffer that a tensor shares. So while this holds the latest value, any
    write, eager or in a `tf.function`, moves the variable to another address.
    """

    def __init__(self, variable: Any) -> None:
        self._read = functools.partial(
            tf.raw_ops.ReadVariableOp, resource=variable.handle, dtype=variable.dtype
        )
        self._handle, self._is_numeric = variable.handle, variable.dtype.is_numeric
        self._lock = threading.Lock()
        self._count = 0
        self._hold(to_array(self._read()))

    def latest(self) -> tuple[int, Any]:
        """Returns a number that grows with each write, and the present value."""
        with self._lock:
            if not _same_buffer(value := to_array(self._read()), self._value):
                # If each read gives a copy, as after a gather, then a new address proves nothing.
                self._count += _same_buffer(value, to_array(self._read())) or not _equal(value, self._value)
                self._hold(value)
            return self._count, self._value

    def _hold(self, value: Any) -> None:
        if self._is_numeric and value.size <= FEW_ELEMENTS:
            # Small constants share buffers, which would hide `assign(0)` of a variable that began as 0.
            tf.raw_ops.AssignAddVariableOp(resource=self._handle, value=np.negative(np.zeros_like(value)))
        tf.raw_ops.DisableCopyOnRead(resource=self._handle)
        self._value = to_array(self._read())


# By the id of the variable's handle, which the counter keeps alive. Copies on several meshes share one.
_counters: weakref.WeakValueDictionary[int, _WriteCounter] = weakref.WeakValueDictionary()


class VariableCopy(Copy):
    def __init__(self, local: Any) -> None:
        super().__init__(local)
        self._writes = _counters.get(id(local.handle)) or _WriteCounter(local)
        _counters[id(local.handle)] = self._writes
        self.remember()

    def remember(self) -> None:
        self._count, self._noted = self._writes.latest()

    def _client_wrote(self) -> bool:
        return self._writes.latest()[0] != self._count

    def _can_overwrite(self) -> bool:
        on_mesh = self.remote.read()
        return _equal(on_mesh, self._noted) or _equal(on_mesh, self._writes.latest()[1])

    def _push(self, local: Any) -> None:
        count, value = self._writes.latest()
        if local.shape.is_fully_defined():
            self.remote.assign(value)
        else:
            self.remote.mesh.run_op("AssignVariableOp", self.remote, value)  # which may change the shape
        self._count, self._noted = count, value

    def _pull(self, local: Any) -> None:
        local.assign(self.remote.read())


class TableCopy(Copy):
    """Sees each eager `insert` and `remove` of a mutable table, and any other write that changes its size."""

    def __init__(self, local: Any) -> None:
        super().__init__(local)
        for name in ("insert", "remove"):
            setattr(local, name, _before(self._note_write, getattr(local, name)))
        self.remember()

    def remember(self) -> None:
        table: Any = self._local()
        keys, values = table.export()
        self._noted, self._size, self._was_written = digest(keys, values), len(keys), False

    def _note_write(self) -> None:
        self._was_written = True

    def _client_wrote(self) -> bool:
        table: Any = self._local()
        return self._was_written or int(table.size()) != self._size

    def _can_overwrite(self) -> bool:
        table: Any = self._local()
        return digest(*self._export(table)) in (self._noted, digest(*table.export()))

    def _push(self, local: Any) -> None:
        self.remote.mesh.run_op("LookupTableImportV2", self.remote, *local.export())
        self.remember()

    def _pull(self, local: Any) -> None:
        entries = self._export(local)
        local.remove(local.export()[0])
        local.insert(*entries)

    def _export(self, local: Any) -> tuple[Any, Any]:
        keys, values = self.remote.mesh.run_op(
            "LookupTableExportV2",
            self.remote,
            Tkeys=np.dtype(local.key_dtype.as_numpy_dtype),
            Tvalues=np.dtype(local.value_dtype.as_numpy_dtype),
        )
        return tf.constant(keys, local.key_dtype), tf.constant(values, local.value_dtype)


class StaticTableCopy(Copy):
    """The copy of a table that nobody writes."""

    def remember(self) -> None:
        return None

    def _client_wrote(self) -> bool:
        return False

    def _can_overwrite(self) -> bool:
        return True

    def _push(self, local: Any) -> None:
        return None

    _pull = _push


def copy_of(local: Any) -> Copy:
    """Notes the value of a resource that is about to be copied. The caller then sets `remote`."""
    if isinstance(local, tf.Variable):
        return VariableCopy(local)
    return TableCopy(local) if is_mutable(local) else StaticTableCopy(local)


def _same_buffer(first: Any, second: Any) -> bool:
    return bool(first.__array_interface__["data"] == second.__array_interface__["data"])


def _equal(first: Any, second: Any) -> bool:
    """Compares the bits of numbers, so that NaN equals itself."""
    if first.dtype == object:
        return np.array_equal(first, second)
    return bool(first.shape == second.shape and first.tobytes() == second.tobytes())


def _before(hook: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        hook()
        return method(*args, **kwargs)

    return hooked


def is_mutable(table: Any) -> bool:
    return hasattr(table, "insert")


def digest(keys: Any, values: Any) -> str:
    """Returns a digest that is the same for equal tables, whatever order a process keeps their entries in."""
    order = np.argsort(to_array(keys))
    parts = (tf.io.serialize_tensor(tf.gather(part, order)).numpy() for part in (keys, values))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def create_table(mesh: Any, name: str, local: Any, device: str) -> Variable:
    """Copies a table to the mesh.

    If another process has filled a table of this name meanwhile, its entries stay.
    """
    keys, values = local.export()
    options = {"shared_name": name, "key_dtype": keys.dtype, "value_dtype": values.dtype}

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def fill_table(keys: Any, values: Any) -> None:
        with tf.device(device):
            table = (
                tf.raw_ops.MutableHashTableOfTensorsV2(value_shape=values.shape[1:], **options)
                if values.shape.rank > 1
                else tf.raw_ops.MutableHashTableV2(**options)
            )
            is_empty = tf.equal(tf.raw_ops.LookupTableSizeV2(table_handle=table), 0)
            count = tf.where(is_empty, tf.size(keys), 0)
            tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys[:count], values=values[:count])

    specs = map(tf.TensorSpec.from_tensor, (keys, values))
    function = mesh.register(naming.library_of(fill_table.get_concrete_function(*specs))[0])
    try:
        function(keys, values)
    finally:
        function.remove()
    table: Variable = mesh.variables[name]
    return table
