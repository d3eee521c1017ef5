"""The copies on a mesh of the client's TensorFlow variables and lookup tables."""

import gc
import uuid
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from fnmesh.variables import Variable
from fnmesh_graph.building import GraphBuilder
from fnmesh_protos.errors import unimplemented

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


def _unique_name(name: str) -> str:
    """TensorFlow's names repeat, within a model and between clients."""
    return f"{name.removesuffix(':0')}#{uuid.uuid4().hex[:8]}"


class VariableMirror:
    def __init__(self, mesh: "Mesh", local: Any, device: str | None) -> None:
        self.local = local
        self.remote = mesh.variable(_unique_name(local.name), self._value(), device)

    def pull(self) -> None:
        self.local.assign(self.remote.read())

    def push(self) -> None:
        self.remote.assign(self._value())

    def _value(self) -> Any:
        return np.asarray(self.local.numpy(), object if self.local.dtype == tf.string else None)


class TableMirror:
    def __init__(self, mesh: "Mesh", local: Any, device: str | None) -> None:
        self.local = local
        self._mesh = mesh
        keys, values = self.local.export()
        name, graph = _unique_name(local.name or "table"), GraphBuilder()
        args = [graph.input("keys", _numpy_dtype(keys)), graph.input("values", _numpy_dtype(values))]
        rows: dict[str, Any] = {"value_shape": tuple(values.shape[1:])} if values.shape.rank > 1 else {}
        table = graph.op(
            "MutableHashTableOfTensorsV2" if rows else "MutableHashTableV2",
            shared_name=name,
            key_dtype=args[0].dtype,
            value_dtype=args[1].dtype,
            device=device or "",
            **rows,
        )
        filled = graph.add("LookupTableImportV2", [table, *args], {})
        request = mesh.call_request("")
        request.definition.CopyFrom(graph.function("fill_table", [], control_outputs=[filled]).definition)
        mesh.caller.start(request, [keys, values], lambda *_: None).wait()
        self.remote: Variable = mesh.variables[name]

    def pull(self) -> None:
        if not hasattr(self.local, "insert"):
            return  # a static table
        types = self.local.key_dtype, self.local.value_dtype
        keys, values = self._mesh.run_op(
            "LookupTableExportV2",
            self.remote,
            Tkeys=np.dtype(types[0].as_numpy_dtype),
            Tvalues=np.dtype(types[1].as_numpy_dtype),
        )
        self.local.remove(self.local.export()[0])
        self.local.insert(tf.constant(keys, types[0]), tf.constant(values, types[1]))

    def push(self) -> None:
        self._mesh.run_op("LookupTableImportV2", self.remote, *self.local.export())


Mirror = VariableMirror | TableMirror


def find_table(handle: Any) -> Any:
    """A trace holds only a table's handle, which does not even say what dtypes the table has."""
    kinds = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), kinds) and candidate.resource_handle is handle:
            return candidate
    raise unimplemented(
        "the function captures a resource that is not a variable, a StaticHashTable or a MutableHashTable, "
        "such as an iterator; pass its values as arguments"
    )


def _numpy_dtype(tensor: Any) -> Any:
    return np.dtype(tensor.dtype.as_numpy_dtype)
