"""A `tf.function` whose calls run on a mesh."""

import functools
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from fnmesh.handles import requests
from fnmesh.handles.functions import Function
from fnmesh.steps import Steps, waits
from fnmesh.tensorflow import cleanup, copies
from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.remote_resources import Use, owner_of, remote_resources_of
from fnmesh.tensorflow.tracer import Traced, Tracer
from fnmesh.tensorflow.traces import (
    arguments,
    compiling,
    device_requests,
    naming,
    relaxing,
    seeds,
    summaries,
)
from fnmesh.tensorflow.traces.replicas import Batch, Strategy
from fnmesh.tensorflow.variables import to_array
from fnmesh_graph import ops
from fnmesh_graph.building import stacks
from fnmesh_protos import literals
from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary, GraphDebugInfo

# A captured tensor that is larger is kept on the mesh, and not sent with every call.
_SENT_BYTES = 1 << 16
_READING_OPS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "LookupTableFindV2")
_UNSEEDED = object()


@dataclass
class _Trace:
    shapes: Sequence[Any]  # of its data, as `relaxing` has them
    function: Function
    captures: Sequence[Any]  # arrays, and the client's variables and tables
    written: Sequence[Any]  # those of the captures that it may write
    outputs: Any  # the structure of the results, with symbolic tensors in it
    leaves: Sequence[tuple[Any, Any]]  # each of its leaves, and the dtype of those that are tensors
    seeding: object  # the `set_seed` that its random ops started from
    summaries: summaries.Summaries
    strategy: Strategy
    batch: Batch
    uncompiled_steps: float = 0  # the most calls that would not repay its compilation
    # The captures as they are sent, and the copies among them, as of a version of `RemoteResources`.
    captured: Sequence[Any] = ()
    followed: Sequence[copies.Copy] = ()
    version: int = -1

    def is_current(self) -> bool:
        """As in TensorFlow, `set_seed` starts its sequences again. That takes a new function on the mesh."""
        return self.seeding is _UNSEEDED or self.seeding is tensorflow_internals.seeding()

    def results(self, arrays: Sequence[Any]) -> Any:
        """Returns what the function does, given the results of its call, and writes its summaries."""
        remaining = iter(arrays)
        values = [
            leaf if dtype is None else tf.constant(next(remaining), dtype) for leaf, dtype in self.leaves
        ]
        self.summaries.write(remaining)
        if isinstance(self.outputs, tf.Tensor):
            return values[0]
        return tf.nest.pack_sequence_as(self.outputs, values, expand_composites=True)


class MeshFunction:
    """Takes and returns what the function does. From its first call, its variables live on the mesh."""

    def __init__(
        self,
        mesh: Any,
        function: Callable[..., Any],
        relaxes: bool = False,
        batch_axis: int = 0,
        is_eager: bool = False,
    ) -> None:
        """`relaxes` says that the function is written to be traced with open sizes, as Keras's steps are.

        `is_eager` says that it stands for one run of eager code. Its Python code then runs once, sees the
        true sizes, and draws random numbers that no other run repeats.
        """
        self._traces: dict[Hashable, list[_Trace]] = {}
        functools.update_wrapper(self, function, updated=())
        self._mesh, self.is_async = mesh, mesh.is_async
        self._remote_resources = remote_resources_of(mesh)
        self.tracer = Tracer(self._remote_resources, function, relaxes, batch_axis, is_eager)
        self.planned_steps = 0  # how many steps its next calls will run, or 0 if nobody knows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return self._add_to_trace(args, kwargs)
        return self._call(args, kwargs)

    @waits
    def explain(self, *args: Any, **kwargs: Any) -> Steps[Any]:
        """Returns the plan for a call. As a call does, it puts the variables on the mesh."""
        trace, tensors = yield self._mesh.transport.compute(lambda: self._prepare(args, kwargs))
        function = Function(self._mesh, trace.function.signature)
        return (yield function.explain(*tensors, *trace.captured, attrs=self._attrs(trace, tensors)))

    def start(self, args: Sequence[Any], after: Any = None) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
        """Sends a call, which runs only if the future `after` succeeds. It is for the blocking client.

        Returns the call's future, and a function that makes the function's results from the future's.
        """
        trace, tensors = self._prepare(tuple(args), {})
        attrs = self._attrs(trace, tensors)
        request = requests.call_request(self._mesh.transport, trace.function, attrs=attrs)
        given = [*tensors, *trace.captured]
        return self._mesh.transport.submit(request, given, requests.all_results, None, after), trace.results

    @waits
    def pull(self) -> Steps[None]:
        """Copies the values of its variables and tables from the mesh to the client's own."""
        for copy in self._copies():
            yield self._mesh.transport.compute(copy.pull)

    @waits
    def push(self) -> Steps[None]:
        """Copies the client's values to the mesh."""
        for copy in self._copies():
            yield self._mesh.transport.compute(copy.push)

    @property
    def writes_copies(self) -> bool:
        """Whether its calls may write any of the client's own variables or tables."""
        return any(trace.written for trace in self._all_traces())

    @property
    def is_seeded(self) -> bool:
        """Whether it has random ops with seeds, whose sequences another trace would start again."""
        return any(trace.seeding is not _UNSEEDED for trace in self._all_traces())

    def trace(self, args: Sequence[Any]) -> None:
        """Makes the trace that a call would need, and runs nothing."""
        self._prepare(tuple(args), {})

    def written_copies(self) -> list[copies.Copy]:
        """Returns the copies of the client's variables and tables that its calls may write."""
        return self._copies(only_written=True)

    def recapture(self, moved: Collection[int]) -> None:
        """Makes its traces leave the copies of the variables with these ids, which now live on the mesh."""
        for trace in self._all_traces():
            if any(id(item) in moved for item in trace.captures):
                trace.written = [item for item in trace.written if id(item) not in moved]
                trace.version = -1

    def _attrs(self, trace: _Trace, tensors: Sequence[Any]) -> dict[str, Any]:
        if 0 < self.planned_steps <= trace.uncompiled_steps:
            return {ops.OPEN_SIZES: True}
        # Replicas compile for the batch that was traced. Any other takes the engine for sizes that vary.
        return trace.strategy.attrs(trace.batch.axes, trace.batch.sizes(tensors) == {trace.batch.rows})

    def _all_traces(self) -> list[_Trace]:
        return [trace for traces in list(self._traces.values()) for trace in traces]

    def _copies(self, only_written: bool = False) -> list[copies.Copy]:
        traces = self._all_traces()
        resources = (item for trace in traces for item in (trace.written if only_written else trace.captures))
        return list(filter(None, dict.fromkeys(map(self._remote_resources.copy_of, resources))))

    @waits
    def _call(self, args: Any, kwargs: Any) -> Steps[Any]:
        trace, tensors = yield self._mesh.transport.compute(lambda: self._prepare(args, kwargs))
        attrs = self._attrs(trace, tensors)
        results = trace.results(
            (yield self._mesh.call(trace.function, *tensors, *trace.captured, attrs=attrs))
        )
        if tensorflow_internals.is_taping():
            _warn_of_gradients(
                getattr(self, "__name__", "a function"), [args, kwargs, trace.captures], results
            )
        return results

    def _add_to_trace(self, args: Any, kwargs: Any) -> Any:
        if not device_requests.is_noting():
            raise failed_precondition(
                "a mesh.function cannot be called inside a tf.function that runs on the client; "
                "wrap the outer function in mesh.function too, or track the Keras model in a scope"
            )
        return self.tracer.function(*args, **kwargs)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[_Trace, list[Any]]:
        signature = self.tracer.signature
        structure = (arguments.conform(args, signature) if signature else args, kwargs)
        tensors: list[Any] = []
        shapes: list[Any] = []
        key = arguments.split(structure, tensors, shapes)
        if (trace := self._find(key, tensors, shapes)) is None:
            with self._remote_resources.lock:
                if (trace := self._find(key, tensors, shapes)) is None:
                    earlier = [trace for trace in self._traces.get(key, ()) if trace.is_current()]
                    latest = earlier[-1].shapes if earlier else None
                    trace = self._install(self.tracer.trace(structure, tensors, shapes, latest), tensors)
                    self._traces[key] = [*earlier, trace]
        if trace.version != self._remote_resources.version:
            self._bind(trace)
        for copy in trace.followed:
            copy.follow()
        return trace, tensors

    def _bind(self, trace: _Trace) -> None:
        """Finds the counterparts of a trace's captures, and makes any that have been replaced since."""
        on_mesh = self._remote_resources
        with on_mesh.lock:
            resources = [item for item in trace.captures if not isinstance(item, np.ndarray)]
            remotes = dict(zip(map(id, resources), on_mesh.create(resources)))
            trace.captured = [remotes.get(id(item), item) for item in trace.captures]
            trace.followed = list(filter(None, map(on_mesh.copy_of, resources)))
            trace.version = on_mesh.version

    def _find(self, key: Hashable, tensors: list[Any], shapes: list[Any]) -> _Trace | None:
        """Returns the oldest trace that fits, so that equal calls always run the same function."""
        for trace in self._traces.get(key, ()):
            if (
                relaxing.covers(trace.shapes, shapes)
                and trace.is_current()
                and len(trace.batch.sizes(tensors)) < 2
            ):
                return trace
        return None

    def _install(self, traced: Traced, tensors: list[Any]) -> _Trace:
        """Registers a trace and puts what it captures on the mesh, or does neither."""
        concrete, outputs, shapes, strategy, batch = traced
        on_mesh = self._remote_resources
        captures = [self._capture(tensor) for tensor in concrete.captured_inputs]
        kept = [
            len(tensors) + position
            for position, (tensor, capture) in enumerate(zip(concrete.captured_inputs, captures))
            if tensor.dtype != tf.resource and not isinstance(capture, np.ndarray)
        ]
        has_seeds = seeds.has_seeds(concrete)
        own_summaries = summaries.Summaries(concrete)
        library, names = naming.library_of(
            concrete,
            kept,
            is_private=has_seeds,
            summaries=own_summaries,
            with_shapes=strategy.replicas > 1,
            renews_seeds=self.tracer.is_eager,
        )
        main = library.function[-1].signature
        resources = [capture for capture in captures if not isinstance(capture, np.ndarray)]
        asked = device_requests.first_uses(library)
        requests = {
            id(capture): asked.get(arg.name, "")
            for arg, capture in zip(main.input_arg[len(tensors) :], captures)
            if not isinstance(capture, np.ndarray) and on_mesh.remote(capture) is None
        }
        function = on_mesh.mesh.register(library, debug_info=_debug_info(library, names))
        try:
            use = Use(function, [*map(literals.to_array, tensors), *captures], requests)
            on_mesh.create(resources, use)
        except BaseException:
            on_mesh.unregister(library)
            raise
        flat = tf.nest.flatten(outputs, expand_composites=True)
        typed = [(leaf, leaf.dtype if tf.is_tensor(leaf) else None) for leaf in flat]
        writable = _writable(library.function[-1])
        written = [
            capture
            for arg, capture in zip(main.input_arg[len(tensors) :], captures)
            if on_mesh.copy_of(capture) is not None and arg.name in writable
        ]
        seeding = tensorflow_internals.seeding() if has_seeds else _UNSEEDED
        trace = _Trace(
            shapes, function, captures, written, outputs, typed, seeding, own_summaries, strategy, batch
        )
        # Each plan has its own seeded sequences, so a function that draws from them must keep to one.
        if not has_seeds and strategy == Strategy():
            trace.uncompiled_steps = compiling.uncompiled_steps(library, tensors, captures)
        cleanup.when_dropped(trace, functools.partial(on_mesh.unregister, library))
        return trace

    def _capture(self, tensor: Any) -> Any:
        """Returns a variable or a table to put on the mesh, or an array to send with each call."""
        if summaries.is_writer(tensor):
            return summaries.PLACEHOLDER
        if tensor.dtype == tf.resource:
            return owner_of(tensor)
        value = to_array(tensor)
        return value if value.nbytes <= _SENT_BYTES else self._remote_resources.holder_of(tensor)


def _warn_of_gradients(name: str, inputs: Any, results: Any) -> None:
    """Warns if a tape on the client follows a gradient back to a call's results, where it ends."""

    def among(structure: Any) -> list[Any]:
        leaves = map(keras_internals.unwrap, tf.nest.flatten(structure))
        parts = (
            [leaf] if isinstance(leaf, tf.Variable) else tf.nest.flatten(leaf, expand_composites=True)
            for leaf in leaves
        )
        return [part for own in parts for part in own if isinstance(part, tf.Tensor | tf.Variable)]

    message = (
        f"no gradient flows through {name} to its arguments and variables, because it ran on a mesh; put the "
        "tf.GradientTape inside the mesh.function, or pass its results through tf.stop_gradient"
    )
    tensorflow_internals.record_without_gradient(
        among(inputs), among(results), functools.partial(warnings.warn, message, stacklevel=1)
    )


def _writable(definition: FunctionDef) -> set[str]:
    """Returns the names of all inputs that a node may write, if they are resources."""
    found: set[str] = set()
    for node in definition.node_def:
        if node.op not in _READING_OPS:
            # TensorFlow lists these for calls, loops and branches.
            listed = node.attr.get("_read_only_resource_inputs")
            read_only = set() if listed is None else set(listed.list.i)
            found.update(text for position, text in enumerate(node.input) if position not in read_only)
    return found


def _debug_info(library: FunctionDefLibrary, names: dict[str, str]) -> GraphDebugInfo:
    nodes = {function.signature.name: function.node_def for function in library.function}
    found, own = {}, __package__.replace(".", "/")
    for old, new in names.items():
        info = GraphDebugInfo.FromString(tensorflow_internals.debug_info_of(old))
        recorded = stacks.stacks_by_node(info, old)
        for node in nodes[new]:
            frames = recorded.get(node.name, ())
            found[stacks.key(new, node.name)] = tuple(
                [frame for frame in frames if "-packages/" not in frame.file and own not in frame.file]
            )
    return stacks.to_debug_info(found)
