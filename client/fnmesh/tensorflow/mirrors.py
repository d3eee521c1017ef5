"""Moves values between the client's own variables and lookup tables and their copies on a mesh."""

import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from fnmesh.handles.variables import Variable
from fnmesh.tensorflow import naming
from fnmesh.tensorflow.variables import to_array


def pull(local: Any, remote: Variable) -> None:
    if isinstance(local, tf.Variable):
        local.assign(remote.read())
    elif is_mutable(local):
        keys, values = remote.mesh.run_op(
            "LookupTableExportV2",
            remote,
            Tkeys=np.dtype(local.key_dtype.as_numpy_dtype),
            Tvalues=np.dtype(local.value_dtype.as_numpy_dtype),
        )
        local.remove(local.export()[0])
        local.insert(tf.constant(keys, local.key_dtype), tf.constant(values, local.value_dtype))


def push(local: Any, remote: Variable) -> None:
    if isinstance(local, tf.Variable):
        remote.assign(to_array(local.read_value()))
    elif is_mutable(local):
        remote.mesh.run_op("LookupTableImportV2", remote, *local.export())


def is_mutable(table: Any) -> bool:
    return hasattr(table, "insert")


def digest(table: Any) -> str:
    """Returns a digest that is the same for equal tables, whatever order a process keeps their entries in."""
    keys, values = table.export()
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
