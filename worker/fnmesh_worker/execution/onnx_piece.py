"""A run of nodes that ONNX Runtime computes. One session serves every size of its inputs."""

import functools
import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Arg, Graph, Node
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import exhausted
from fnmesh_worker import haste
from fnmesh_worker.counters import TOTALS
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.compiled import Variants
from fnmesh_worker.execution.lowering import boundary
from fnmesh_worker.execution.lowering.boundary import Outline, TensorOutline
from fnmesh_worker.execution.lowering.graphs import lower
from fnmesh_worker.execution.routine import CONTROL, Step, prepare
from fnmesh_worker.kernels.registry import Backend
from fnmesh_worker.kernels.rows import Rows
from fnmesh_worker.onnx import arrays, model, runtime
from fnmesh_worker.onnx.builder import NoFormError, building
from fnmesh_worker.onnx.values import Value, constant
from fnmesh_worker.opaque import Opaque
from fnmesh_worker.profile import summary
from fnmesh_worker.tensor_lists import TensorList

log = logging.getLogger(__name__)

# NumPy runs this many simple nodes in the time that it takes to enter a session.
_FEW_NODES = 3
# Constant weights of up to this size are copied into the session, where they can be folded.
_SMALL_WEIGHT = 1 << 13
# An input of this fixed size makes threads worth having.
_LARGE_INPUT = 1 << 17
# ONNX Runtime rearranges the weights of these for speed, if they are constants.
_WEIGHTED = frozenset({"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2", "Einsum"})
_REARRANGING = (ops.FREE - ops.SHAPE_READERS) | {"Cast", "Transpose", "Split", "StridedSlice"}


def is_trivial(graph: Graph) -> bool:
    """Whether NumPy runs a piece as fast, whatever the sizes."""
    work = [node for node in graph.nodes if node.op not in ops.FREE]
    return len(work) <= _FEW_NODES and not any(node.bodies or _is_heavy(node) for node in work)


def _is_heavy(node: Node) -> bool:
    return node.op in ops.CONTRACTIONS or analysis.backend(node) is Backend.XLA


class Lowered:
    """A piece as an ONNX graph, for inputs of given outlines. Nodes that ONNX refused leave it incomplete."""

    def __init__(self, graph: Graph, outlines: Sequence[Outline], built_in: Mapping[int, Any]) -> None:
        """`built_in` has the values of the inputs that become constants, by position."""
        self.refusals: dict[str, str] = {}
        self.fed: dict[int, list[Value]] = {}  # the graph's inputs that carry each of the piece's
        self.readers: list[int | boundary.Reader] = []  # a position stands for an input that passes through
        self._outputs: list[Value] = []
        with building() as builder:
            self._root = builder.root
            args: list[Any] = []
            for position, outline in enumerate(outlines):
                value: Any = object()  # which can only pass through
                if position in built_in:
                    value = constant(built_in[position])
                elif outline is not None:
                    value, self.fed[position] = boundary.enter(outline)
                args.append(value)
            results = lower(graph, args, self.refusals)
            if not self.refusals:
                self._leave(args, results)

    def _leave(self, args: list[Any], results: list[Any]) -> None:
        positions = {id(value): position for position, value in enumerate(args)}
        for value in results:
            self.readers.append(
                positions[id(value)] if id(value) in positions else boundary.leave(value, self._outputs)
            )
        if (passed := arrays.all_passed()).known is None:
            self._outputs.append(passed)

    def model(self) -> runtime.Model:
        return model.write(self._root, [value for fed in self.fed.values() for value in fed], self._outputs)


class BoundSession:
    """Runs a lowered piece. Its constant inputs are bound once."""

    def __init__(self, lowered: Lowered, constants: Mapping[int, Any], is_parallel: bool) -> None:
        written = lowered.model()
        taken = {value.name for value in written.message.graph.input}
        self._has_loop = written.has_loop
        self._session = runtime.Session(written, is_parallel) if written.message.graph.output else None
        self._readers = lowered.readers
        self._constants = constants  # kept, since their ids are part of the key
        # The names under which each input is fed. An empty one is not needed.
        names = {i: [v.name * (v.name in taken) for v in fed] for i, fed in lowered.fed.items()}
        needed = {i: own for i, own in names.items() if any(own)}
        self._bound = _feeds([(i, own) for i, own in needed.items() if i in constants], constants)
        self._varying = [(i, own) for i, own in needed.items() if i not in constants]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self._has_loop:
            haste.need()
        outputs = iter(())
        if self._session is not None:
            control, options = CONTROL.get(), runtime.RunOptions()
            interrupt = functools.partial(setattr, options, "terminate", True)
            control.on_stop.append(interrupt)
            try:
                control.check()
                outputs = iter(self._session.run(self._bound | _feeds(self._varying, inputs), options))
            finally:
                control.on_stop.remove(interrupt)
        return [inputs[read] if isinstance(read, int) else read(outputs) for read in self._readers]


def _feeds(names: Sequence[tuple[int, list[str]]], inputs: Any) -> dict[str, tensors.Tensor]:
    return {name: array for i, own in names for name, array in zip(own, boundary.to_feeds(inputs[i])) if name}


class OnnxPiece:
    def __init__(self, graph: Graph, without: Callable[[Mapping[str, str]], Step]) -> None:
        """`without` gives a step that runs the graph with the named nodes kept out of ONNX Runtime."""
        self._graph = graph
        self._without = without
        self.static = analysis.static_args(graph)
        self._constants = [i for i, arg in enumerate(graph.args) if arg.is_constant]
        self._others = [(i, arg, i in self.static) for i, arg in enumerate(graph.args) if not arg.is_constant]
        self._variants = Variants()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        step = self._variant(inputs)
        try:
            return step(inputs)
        except runtime.RunError as error:
            CONTROL.get().check()
            if error.is_out_of_memory:
                raise exhausted("out of memory: a tensor is too large; use smaller batches") from None
            log.debug("ONNX Runtime failed, so the kernels run: %s", error)
        haste.need()
        return self._node_by_node(inputs)

    def prepare(self, inputs: Sequence[Any]) -> None:
        is_declared = [arg.shape is not None and runtime.has_type(arg.dtype) for arg in self._graph.args]
        if all(value is not None or declared for value, declared in zip(inputs, is_declared)):
            prepare(self._variant(inputs), inputs)

    @functools.cached_property
    def _node_by_node(self) -> Step:
        """The kernels say precisely what is wrong, or else compute a case that a form does not cover."""
        return self._without({node.name: "ONNX Runtime failed" for node in self._graph.nodes})

    def _variant(self, inputs: Sequence[Any]) -> Step:
        outlines = [outline_of(inputs[i], arg, is_static) for i, arg, is_static in self._others]
        key: Hashable = (*outlines, *[id(inputs[i]) for i in self._constants])
        return self._variants.get(key, lambda: self._build(inputs))

    def _build(self, inputs: Sequence[Any]) -> Step:
        graph, began = self._graph, time.perf_counter()
        outlines = [
            outline_of(value, arg, i in self.static) for i, (value, arg) in enumerate(zip(inputs, graph.args))
        ]
        constants = {i: inputs[i] for i in self._constants}
        # A call that departs from the declared shapes gets a second session, but no second copy of the weights.
        is_as_declared = all(
            arg.shape is None
            or not isinstance(outline, TensorOutline)
            or tensors.fits(outline.shape, arg.shape)
            for arg, outline in zip(graph.args, outlines)
        )
        packed = {arg.name for arg in graph.args if arg.may_pack and is_as_declared} & _weight_sources(graph)
        built_in = {
            i: np.asarray(value)
            for i, value in constants.items()
            if isinstance(outlines[i], TensorOutline)
            and (graph.args[i].name in packed or np.prod(value.shape) <= _SMALL_WEIGHT)
        }
        is_parallel = any(map(_is_heavy, graph.walk())) or any(
            isinstance(outline, TensorOutline) and np.prod(outline.shape) >= _LARGE_INPUT
            for outline in outlines
        )
        try:
            lowered = Lowered(graph, outlines, built_in)
            if lowered.refusals:
                return self._without(lowered.refusals)
            session = BoundSession(lowered, constants, is_parallel)
        except (NoFormError, runtime.RunError) as error:
            log.warning("ONNX Runtime refused %s, which will run node by node: %s", summary(graph), error)
            return self._node_by_node
        TOTALS.count_session()
        if profile := CONTROL.get().profile:
            profile.add("compile", f"build a session for {summary(graph)}", began, DEVICE.get().name)
        return session


def outline_of(value: Any, arg: Arg, decides_shape: bool) -> Outline:
    """What a session may assume of an input. None stands for any value of the declared shape."""
    if value is None:
        return None if arg.shape is None else TensorOutline(arg.dtype, arg.shape)
    if isinstance(value, Opaque) and not isinstance(value, Rows):
        return boundary.outline_list(value) if isinstance(value, TensorList) else None
    dtype, shape = value.dtype, value.shape
    if not runtime.has_type(dtype):
        return None
    if arg.dtype is dtypes.RESOURCE:
        return TensorOutline(dtype, (-1,) * len(shape) if arg.resizes else shape)
    if decides_shape and boundary.could_be_shape(dtype, shape) and arg.shape != (-1,):
        return TensorOutline(dtype, shape)
    if arg.shape is not None and tensors.fits(shape, arg.shape):
        return TensorOutline(dtype, arg.shape)
    return TensorOutline(dtype, (-1,) * len(shape))


def _weight_sources(graph: Graph) -> set[str]:
    """The nodes and arguments that only have to be read and reshaped to give the weights of a product."""
    names: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op in _WEIGHTED:
            names.update(ref.name for ref in node.inputs)
        elif node.name in names and node.op in _REARRANGING:
            names.update(ref.name for ref in node.inputs)
        for body in node.bodies:
            inner = _weight_sources(body)
            names.update(
                ref.name
                for arg, ref in zip(body.args, node.inputs[node.op == ops.CASE :])
                if arg.name in inner
            )
    return names
