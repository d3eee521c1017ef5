"""A `tf.function` whose calls run on a mesh."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import context

from fnmesh.functions import Function
from fnmesh.plans import Plan
from fnmesh.tensorflow import naming
from fnmesh.tensorflow.mirrors import Mirror, TableMirror, VariableMirror, find_table
from fnmesh_graph import definitions, devices
from fnmesh_graph.building import node_frames, stacks
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary, GraphDebugInfo

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh

# Two functions that are traced at once must not both copy a variable that they share.
_TRACING = threading.RLock()


@dataclass(frozen=True)
class _Trace:
    function: Function
    captured: Sequence[Any]
    outputs: Any  # the structure of the results, with symbolic tensors in it


class MeshFunction:
    """Takes and returns what the function does. From its first call, its variables live on the mesh."""

    def __init__(self, mesh: "Mesh", function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._mesh = mesh
        self._function = function if hasattr(function, "get_concrete_function") else tf.function(function)
        self._traces: dict[Hashable, _Trace] = {}
        self._mirrors: dict[Mirror, None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace, tensors = self._prepare(args, kwargs)
        results = iter(trace.function(*tensors, *trace.captured))
        flat = tf.nest.flatten(trace.outputs, expand_composites=True)
        values = [tf.constant(next(results), item.dtype) if tf.is_tensor(item) else item for item in flat]
        return tf.nest.pack_sequence_as(trace.outputs, values, expand_composites=True)

    def explain(self, *args: Any, **kwargs: Any) -> Plan:
        trace, tensors = self._prepare(args, kwargs)
        return trace.function.explain(*tensors, *trace.captured)

    def pull(self) -> None:
        """Copies the values of its variables and tables from the mesh to the client's own."""
        for mirror in list(self._mirrors):
            mirror.pull()

    def push(self) -> None:
        """Copies the client's values to the mesh."""
        for mirror in list(self._mirrors):
            mirror.push()

    def _prepare(self, args: Any, kwargs: Any) -> tuple[_Trace, list[Any]]:
        structure = (args, kwargs)
        leaves = tf.nest.flatten(structure)
        key = (_outline(structure), *map(_leaf_key, leaves))
        if key not in self._traces:
            with _TRACING:
                self._traces[key] = self._traces.get(key) or self._trace(structure, leaves)
        return self._traces[key], [
            part
            for leaf in leaves
            if _is_data(leaf)
            for part in tf.nest.flatten(leaf, expand_composites=True)
        ]

    def _trace(self, structure: Any, leaves: list[Any]) -> _Trace:
        outputs: list[Any] = []

        def call(*symbols: Any) -> Any:
            remaining = iter(symbols)
            args, kwargs = tf.nest.pack_sequence_as(
                structure, [next(remaining) if _is_data(leaf) else leaf for leaf in leaves]
            )
            outputs[:] = [self._function(*args, **kwargs)]
            return [
                item for item in tf.nest.flatten(outputs[0], expand_composites=True) if tf.is_tensor(item)
            ]

        call.__name__ = getattr(self, "__name__", "function")
        concrete = tf.function(call, autograph=False).get_concrete_function(
            *(_spec(leaf) for leaf in leaves if _is_data(leaf))
        )
        library, names = naming.library_of(concrete)
        function = self._mesh.register(library, debug_info=_debug_info(library, names))
        return _Trace(function, self._capture(concrete, library), outputs[0])

    def _capture(self, concrete: Any, library: FunctionDefLibrary) -> list[Any]:
        """Copies resources that are new to the mesh: each to where it is used, or else beside the others."""
        mirrors, variables = (
            self._mesh.mirrors,
            {id(variable.handle): variable for variable in concrete.variables},
        )
        shared = next(
            (
                mirrors[id(tensor)].remote.device
                for tensor in concrete.captured_inputs
                if id(tensor) in mirrors
            ),
            None,
        )
        main = library.function[-1]
        names = [arg.name for arg in main.signature.input_arg][-len(concrete.captured_inputs) :]
        captured = []
        for name, tensor in zip(names, concrete.captured_inputs):
            if tensor.dtype != tf.resource:
                captured.append(tensor)
                continue
            if id(tensor) not in mirrors:
                requested = _requested_device(library, main.signature.name, name)
                device = requested or shared
                variable = variables.get(id(tensor))
                mirrors[id(tensor)] = (
                    TableMirror(self._mesh, find_table(tensor), device)
                    if variable is None
                    else VariableMirror(self._mesh, variable, device)
                )
                shared = shared or (None if requested else mirrors[id(tensor)].remote.device)
            self._mirrors[mirrors[id(tensor)]] = None
            captured.append(mirrors[id(tensor)].remote)
        return captured


def _is_data(leaf: Any) -> bool:
    """Whether an argument is passed at each call. Any other is part of the trace, as in TensorFlow."""
    return isinstance(leaf, np.ndarray | np.generic) or (
        tf.is_tensor(leaf) and not isinstance(leaf, tf.Variable)
    )


def _spec(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return tf.TensorSpec(leaf.shape, tf.string if leaf.dtype.kind in "OSU" else leaf.dtype)
    return tf.type_spec_from_value(leaf)


def _leaf_key(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, "string" if leaf.dtype.kind in "OSU" else leaf.dtype
    if _is_data(leaf):
        return (
            (tuple(leaf.shape), np.dtype(leaf.dtype.as_numpy_dtype))
            if isinstance(leaf, tf.Tensor)
            else _spec(leaf)
        )
    return (
        (type(leaf).__name__, leaf)
        if isinstance(leaf, bool | int | float | str | bytes | None)
        else _Identity(leaf)
    )


class _Identity:
    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def _outline(structure: Any) -> str:
    return repr(tf.nest.map_structure(lambda _: 0, structure))


def _requested_device(library: FunctionDefLibrary, function: str, arg: str, outer: str = "") -> str:
    """The first worker that is named for a node that uses a resource, in a function or in its callees."""
    definition = next(item for item in library.function if item.signature.name == function)
    for node in definition.node_def:
        if arg not in node.input:
            continue
        device = devices.merge(outer, node.device)
        callees = [item for item in library.function if item.signature.name in definitions.callees(node)]
        for callee in callees:
            # A branch takes all of its node's inputs but the first.
            data = [text for text in node.input if not text.startswith("^")]
            inner = callee.signature.input_arg[data.index(arg) - len(data)].name
            if found := _requested_device(library, callee.signature.name, inner, device):
                return found
        if not callees and devices.parse(device).task is not None:
            return device
    return ""


def _debug_info(library: FunctionDefLibrary, names: dict[str, str]) -> GraphDebugInfo:
    nodes = {function.signature.name: function.node_def for function in library.function}
    found = {}
    for old, new in names.items():
        info = GraphDebugInfo.FromString(context().get_graph_debug_info(old).SerializeToString())
        for node in nodes[new]:
            frames = [
                frame
                for frame in node_frames(info, old, node.name)
                if "-packages/" not in frame.file and __package__.replace(".", "/") not in frame.file
            ]
            found[stacks.key(new, node.name)] = tuple(frames)
    return stacks.to_debug_info(found)
