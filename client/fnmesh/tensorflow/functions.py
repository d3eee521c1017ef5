"""A `tf.function` whose calls run on a mesh."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from fnmesh.handles.functions import Function
from fnmesh.handles.variables import Variable
from fnmesh.steps import Steps, waits
from fnmesh.tensorflow import arguments, cleanup, device_requests, mirrors, naming, relaxing
from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.remote_resources import Use, is_built_on_mesh, owner_of, remote_resources_of
from fnmesh.tensorflow.variables import to_array
from fnmesh_graph.building import node_frames, stacks
from fnmesh_protos import literals
from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary, GraphDebugInfo

# A captured tensor that is larger is kept on the mesh, and not sent with every call.
_SENT_BYTES = 1 << 16


@dataclass(frozen=True)
class _Trace:
    shapes: Sequence[Any]  # of its data, as `relaxing` has them
    function: Function
    captured: Sequence[Any]
    outputs: Any  # the structure of the results, with symbolic tensors in it
    leaves: Sequence[tuple[Any, Any]]  # each of its leaves, and the dtype of those that are tensors


class MeshFunction:
    """Takes and returns what the function does. From its first call, its variables live on the mesh."""

    def __init__(self, mesh: Any, function: Callable[..., Any], relaxes: bool = False) -> None:
        """`relaxes` says that the function is written to be traced with open sizes, as Keras's steps are."""
        functools.update_wrapper(self, function, updated=())
        self._mesh, self.is_async = mesh, mesh.is_async
        self._remote_resources = remote_resources_of(mesh)
        self._function: Any = (
            function
            if hasattr(function, "get_concrete_function") or hasattr(function, "captured_inputs")
            else tf.function(function)
        )
        self._signature = getattr(self._function, "input_signature", None)
        self._traces: dict[Hashable, list[_Trace]] = {}
        self._needs_sizes = False
        # The specs of the first arguments, whose open sizes are open from the first trace.
        self.declared: Any = self._signature
        # TensorFlow would itself trace these with open sizes, so its results are those of such a trace.
        self._relaxes_freely = bool(
            relaxes or self._signature or tensorflow_internals.reduces_retracing(function)
        )
        self._copies: dict[Variable, Any] = {}  # the client's own resources, by their copies

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return self._add_to_trace(args, kwargs)
        return self._call(args, kwargs)

    @waits
    def explain(self, *args: Any, **kwargs: Any) -> Steps[Any]:
        """Returns the plan for a call. As a call does, it puts the variables on the mesh."""
        trace, tensors = yield self._mesh.transport.compute(lambda: self._prepare(args, kwargs))
        return (yield Function(self._mesh, trace.function.signature).explain(*tensors, *trace.captured))

    @waits
    def pull(self) -> Steps[None]:
        """Copies the values of its variables and tables from the mesh to the client's own."""
        for remote, local in list(self._copies.items()):
            yield self._mesh.transport.compute(functools.partial(mirrors.pull, local, remote))

    @waits
    def push(self) -> Steps[None]:
        """Copies the client's values to the mesh."""
        for remote, local in list(self._copies.items()):
            yield self._mesh.transport.compute(functools.partial(mirrors.push, local, remote))

    @waits
    def _call(self, args: Any, kwargs: Any) -> Steps[Any]:
        trace, tensors = yield self._mesh.transport.compute(lambda: self._prepare(args, kwargs))
        results = iter((yield self._mesh.call(trace.function, *tensors, *trace.captured)))
        values = [
            leaf if dtype is None else tf.constant(next(results), dtype) for leaf, dtype in trace.leaves
        ]
        if isinstance(trace.outputs, tf.Tensor):
            return values[0]
        return tf.nest.pack_sequence_as(trace.outputs, values, expand_composites=True)

    def _add_to_trace(self, args: Any, kwargs: Any) -> Any:
        if not device_requests.is_noting():
            raise failed_precondition(
                "a mesh.function cannot be called inside a tf.function that runs on the client; "
                "wrap the outer function in mesh.function too, or track the Keras model in a scope"
            )
        return self._function(*args, **kwargs)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[_Trace, list[Any]]:
        structure = (arguments.conform(args, self._signature) if self._signature else args, kwargs)
        tensors: list[Any] = []
        shapes: list[Any] = []
        key = arguments.split(structure, tensors, shapes)
        if (trace := self._find(key, shapes)) is None:
            with self._remote_resources.lock:
                if (trace := self._find(key, shapes)) is None:
                    earlier = self._traces.get(key, [])
                    trace = self._trace_openly(structure, tensors, shapes, earlier)
                    self._traces[key] = [*earlier, trace]
        return trace, tensors

    def _find(self, key: Hashable, shapes: list[Any]) -> _Trace | None:
        """Returns the oldest trace that fits, so that equal calls always run the same function."""
        return next(
            (trace for trace in self._traces.get(key, ()) if relaxing.covers(trace.shapes, shapes)), None
        )

    def _trace_openly(
        self, structure: Any, tensors: list[Any], shapes: list[Any], earlier: list[_Trace]
    ) -> _Trace:
        """Leaves open the sizes that have varied or are declared open, unless the function needs them."""
        wide = relaxing.as_declared(self.declared, shapes)
        wide = relaxing.relaxed(earlier[-1].shapes, wide) if earlier else wide
        obstacle = None
        if wide != shapes and not self._needs_sizes:
            try:
                with contextlib.nullcontext() if self._relaxes_freely else relaxing.refusing_open_sizes():
                    traced = self._trace(structure, wide)
            except Exception as error:  # whatever the user's code makes of a size that is None
                obstacle = str(error).strip().rpartition("\n")[2].strip() or type(error).__name__
            else:
                return self._install(*traced, tensors, wide)
        trace = self._install(*self._trace(structure, shapes), tensors, shapes)
        if obstacle is not None:
            self._needs_sizes = True
            warnings.warn(
                f"{getattr(self, '__name__', 'the function')} will be traced and compiled for each shape, "
                f"because it cannot be traced with a size left open ({obstacle}); "
                "use tf.shape(x) in place of x.shape",
                stacklevel=9,
            )
        return trace

    def _trace(self, structure: Any, shapes: list[Any]) -> tuple[Any, Any]:
        """Returns the concrete function, and the structure of its results."""
        # TensorFlow would take a Keras variable for an array.
        leaves = [keras_internals.unwrap(leaf) for leaf in tf.nest.flatten(structure)]
        outputs: list[Any] = []

        def call(*symbols: Any) -> Any:
            remaining = iter(symbols)
            args, kwargs = tf.nest.pack_sequence_as(
                structure, [next(remaining) if arguments.is_data(leaf) else leaf for leaf in leaves]
            )
            outputs[:] = [self._function(*args, **kwargs)]
            return [
                item for item in tf.nest.flatten(outputs[0], expand_composites=True) if tf.is_tensor(item)
            ]

        call.__name__ = getattr(self, "__name__", "function")
        with self._remote_resources.tracing():
            concrete = tf.function(call, autograph=False).get_concrete_function(
                *map(arguments.spec, filter(arguments.is_data, leaves), shapes)
            )
        return concrete, outputs[0]

    def _install(self, concrete: Any, outputs: Any, tensors: list[Any], shapes: list[Any]) -> _Trace:
        """Registers a trace and puts what it captures on the mesh, or does neither."""
        on_mesh = self._remote_resources
        captures = [self._capture(tensor) for tensor in concrete.captured_inputs]
        kept = [
            len(tensors) + position
            for position, (tensor, capture) in enumerate(zip(concrete.captured_inputs, captures))
            if tensor.dtype != tf.resource and not isinstance(capture, np.ndarray)
        ]
        library, names = naming.library_of(concrete, read_from_variables=kept)
        main = library.function[-1].signature
        resources = [capture for capture in captures if not isinstance(capture, np.ndarray)]
        requests = {
            id(capture): device_requests.first_use(library, main.name, arg.name)
            for arg, capture in zip(main.input_arg[len(tensors) :], captures)
            if not isinstance(capture, np.ndarray) and on_mesh.remote(capture) is None
        }
        function = on_mesh.mesh.register(library, debug_info=_debug_info(library, names))
        try:
            use = Use(function, [*map(literals.to_array, tensors), *captures], requests)
            remotes = dict(zip(map(id, resources), on_mesh.create(resources, use)))
        except BaseException:
            on_mesh.unregister(library)
            raise
        cleanup.when_dropped(self, functools.partial(on_mesh.unregister, library))
        self._copies |= {remotes[id(item)]: item for item in resources if not is_built_on_mesh(item)}
        flat = tf.nest.flatten(outputs, expand_composites=True)
        typed = [(leaf, leaf.dtype if tf.is_tensor(leaf) else None) for leaf in flat]
        return _Trace(
            shapes, function, [remotes.get(id(capture), capture) for capture in captures], outputs, typed
        )

    def _capture(self, tensor: Any) -> Any:
        """Returns a variable or a table to put on the mesh, or an array to send with each call."""
        if tensor.dtype == tf.resource:
            return owner_of(tensor)
        value = to_array(tensor)
        return value if value.nbytes <= _SENT_BYTES else self._remote_resources.holder_of(tensor)


def _debug_info(library: FunctionDefLibrary, names: dict[str, str]) -> GraphDebugInfo:
    nodes = {function.signature.name: function.node_def for function in library.function}
    found = {}
    for old, new in names.items():
        info = GraphDebugInfo.FromString(tensorflow_internals.debug_info_of(old))
        for node in nodes[new]:
            frames = [
                frame
                for frame in node_frames(info, old, node.name)
                if "-packages/" not in frame.file and __package__.replace(".", "/") not in frame.file
            ]
            found[stacks.key(new, node.name)] = tuple(frames)
    return stacks.to_debug_info(found)
