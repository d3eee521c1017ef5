"""A run of nodes that ONNX Runtime computes. One session serves every size of its inputs."""

import array
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Arg, Graph, Node
from fnmesh_protos import buffers, dtypes, machine, tensors
from fnmesh_protos.errors import exhausted
from fnmesh_worker import inline_budget
from fnmesh_worker.counters import TOTALS
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.compiled import CompileCache
from fnmesh_worker.execution.large_updates import large_updates
from fnmesh_worker.execution.lowering import boundary
from fnmesh_worker.execution.lowering.boundary import Outline, TensorOutline
from fnmesh_worker.execution.lowering.division import find_division
from fnmesh_worker.execution.lowering.sessions import BoundSession, Lowered
from fnmesh_worker.execution.routine import CONTROL, Step, prepare
from fnmesh_worker.kernels.registry import Backend
from fnmesh_worker.onnx import runtime
from fnmesh_worker.onnx.builder import NoFormError
from fnmesh_worker.profile import summary
from fnmesh_worker.values.opaque import Opaque
from fnmesh_worker.values.rows import EditedRows
from fnmesh_worker.values.tensor_lists import TensorList

log = logging.getLogger(__name__)

FAILED = "ONNX Runtime failed"
# NumPy runs this many simple nodes in the time that it takes to enter a session.
_FEW_NODES = 3
# Constant weights of up to this size are copied into the session, where they can be folded.
_SMALL_WEIGHT = 1 << 13
# An input of this fixed size makes threads worth having.
_LARGE_INPUT = 1 << 17
# ONNX Runtime rearranges the weights of these for speed, if they are constants.
_WEIGHTED = ops.FUSED_RECURRENT | {
    "Conv2D",
    "Conv2DBackpropInput",
    "Conv3D",
    "DepthwiseConv2dNative",
    "MatMul",
    "BatchMatMulV2",
    "BatchMatMulV3",
    "Einsum",
    "XlaConvV2",
    "XlaDotV2",
    "XlaEinsum",
}
_REARRANGING = (ops.FREE - ops.SHAPE_READERS) | {
    "Cast",
    "Dequantize",
    "FakeQuantWithMinMaxVars",
    "FakeQuantWithMinMaxVarsPerChannel",
    "Transpose",
    "Split",
    "StridedSlice",
}


def is_trivial(graph: Graph) -> bool:
    """Returns whether NumPy runs a piece as fast, whatever the sizes."""
    work = [node for node in graph.nodes if node.op not in ops.FREE]
    return len(work) <= _FEW_NODES and not any(node.bodies or _is_heavy(node) for node in work)


def _is_heavy(node: Node) -> bool:
    return analysis.is_costly(node) or analysis.backend(node) is Backend.XLA


class OnnxPiece:
    def __init__(self, graph: Graph, without: Callable[[Mapping[str, str]], Step]) -> None:
        """`without` gives a step that runs the graph with the named nodes kept out of ONNX Runtime."""
        self._graph = graph
        self._without = without
        self.static = analysis.static_args(graph)
        self._constants = [i for i, arg in enumerate(graph.args) if arg.is_constant]
        self._others = [(i, arg, i in self.static) for i, arg in enumerate(graph.args) if not arg.is_constant]
        self._filter_sizes = _filter_sizes(graph)
        self._compiled_for = CompileCache()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        step = self._variant(inputs)
        try:
            return step(inputs)
        except runtime.RunError as error:
            CONTROL.get().check()
            if error.is_out_of_memory:
                buffers.release_freed_memory()  # other runs would otherwise spread over new pages beside it
                raise exhausted("out of memory: a tensor is too large; use smaller batches") from None
            log.debug("ONNX Runtime failed, so the kernels run: %s", error)
        inline_budget.require()
        return self._node_by_node(inputs)

    def prepare(self, inputs: Sequence[Any]) -> None:
        if _are_outlined(self._graph, inputs):
            prepare(self._variant(inputs), inputs)

    @functools.cached_property
    def _node_by_node(self) -> Step:
        """The kernels say precisely what is wrong, or else compute a case that a form does not cover."""
        return self._without({node.name: FAILED for node in self._graph.nodes})

    def _variant(self, inputs: Sequence[Any]) -> Step:
        outlines = [_outline(inputs[i], arg, is_static) for i, arg, is_static in self._others]
        # As bytes, since a tuple with an item for each weight of a model is slow to hash and to compare.
        weights = array.array("Q", map(id, map(inputs.__getitem__, self._constants))).tobytes()
        sizes = [np.asarray(inputs[i]).tobytes() for i in self._filter_sizes]
        return self._compiled_for.get((*outlines, weights, *sizes), lambda: self._build(inputs))

    def _build(self, inputs: Sequence[Any]) -> Step:
        graph, began = self._graph, time.perf_counter()
        outlines = _outlines(graph, inputs)
        if updates := large_updates(graph, outlines):
            return self._without(updates)
        constants = {i: inputs[i] for i in self._constants}
        # A call that departs from the declared shapes gets a second session, which shares the weights.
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
        built_in |= {i: np.array(inputs[i]) for i in self._filter_sizes}
        is_parallel = any(map(_is_heavy, graph.walk())) or any(
            isinstance(outline, TensorOutline) and np.prod(outline.shape) >= _LARGE_INPUT
            for outline in outlines
        )
        threads = machine.cores() if is_parallel else 1
        try:
            lowered = Lowered(graph, outlines, built_in)
            if lowered.refusals:
                return self._without(lowered.refusals)
            may_halve = threads > 1 and lowered.reserves_all
            division = find_division(graph, outlines, lowered.fed, lowered.outputs) if may_halve else None
            session = BoundSession(lowered, constants, threads, division)
        except (NoFormError, runtime.RunError) as error:
            log.warning("ONNX Runtime refused %s, which will run node by node: %s", summary(graph), error)
            return self._node_by_node
        TOTALS.count_session()
        if profile := CONTROL.get().profile:
            profile.add("compile", f"build a session for {summary(graph)}", began, DEVICE.get().name)
        return session


def foreseen_refusals(graph: Graph, examples: Sequence[Any]) -> Mapping[str, str]:
    """Returns the nodes of a piece that ONNX will refuse for inputs like these, as far as that can
    be told.
    """
    if not _are_outlined(graph, examples):
        return {}
    outlines = _outlines(graph, examples)
    sizes = {i: np.asarray(examples[i]) for i in _filter_sizes(graph)}
    try:
        return large_updates(graph, outlines) or Lowered(graph, outlines, sizes).refusals
    except NoFormError as error:
        return dict.fromkeys((node.name for node in graph.nodes), str(error))


def _are_outlined(graph: Graph, inputs: Sequence[Any]) -> bool:
    """Returns whether each input is given, or else declared well enough to build a session."""
    return all(inputs[i] is not None for i in _filter_sizes(graph)) and all(
        value is not None or (arg.shape is not None and runtime.has_type(arg.dtype))
        for value, arg in zip(inputs, graph.args)
    )


def _filter_sizes(graph: Graph) -> list[int]:
    """Returns the arguments that give the shape of a filter's gradient, which a session must know.

    They arise where the forward pass ran in an earlier stage, and are the same in every call of a model.
    """
    names = {node.inputs[1].name for node in graph.nodes if node.op in ops.FILTER_GRADIENTS}
    return [position for position, arg in enumerate(graph.args) if arg.name in names]


def _outlines(graph: Graph, inputs: Sequence[Any]) -> list[Outline]:
    static = analysis.static_args(graph)
    return [_outline(value, arg, i in static) for i, (value, arg) in enumerate(zip(inputs, graph.args))]


def _outline(value: Any, arg: Arg, decides_shape: bool) -> Outline:
    """Returns what a session may assume of an input. None stands for any value of the declared shape."""
    if value is None:
        return None if arg.shape is None else TensorOutline(arg.dtype, arg.shape)
    if type(value) is not np.ndarray and isinstance(value, Opaque) and not isinstance(value, EditedRows):
        return boundary.outline_list(value) if isinstance(value, TensorList) else None
    dtype, shape = value.dtype, value.shape
    if not runtime.has_type(dtype):
        return None
    if arg.dtype is dtypes.RESOURCE:
        return TensorOutline(dtype, (-1,) * len(shape) if arg.resizes else shape)
    if arg.has_fixed_shape or (
        decides_shape and boundary.could_be_shape(dtype, shape) and arg.shape != (-1,)
    ):
        return TensorOutline(dtype, shape)
    if arg.shape is not None and tensors.fits(shape, arg.shape):
        return TensorOutline(dtype, arg.shape)
    return TensorOutline(dtype, (-1,) * len(shape))


def _derived_floats(graph: Graph) -> set[str]:
    """Returns the floats that follow from constants alone, as normalized weights do."""
    found = {arg.name for arg in graph.args if arg.is_constant}
    for node in graph.nodes:
        is_plain = node.op == "ReadVariableOp" or analysis.is_pure(node)
        if (
            is_plain
            and found.issuperset(node.sources)
            and (node.op == "Const" or all(map(dtypes.is_float, node.dtypes)))
        ):
            found.add(node.name)
    return found


def _weight_sources(graph: Graph) -> set[str]:
    """Returns the nodes and arguments from which the weights of a product are read or worked out."""
    derived = _derived_floats(graph)
    # A later piece may use them as its weights.
    names = {ref.name for ref in graph.results if ref.name in derived}
    vectors: set[str] = set()
    for node in reversed(graph.nodes):
        # The weights of cuDNN's layers are joined into one vector.
        joins = node.op == "ConcatV2" and node.name in vectors
        vectors.update(ref.name for ref in node.inputs[3:4] if node.op in ops.CUDNN_LAYERS)
        vectors.update(ref.name for ref in node.inputs if node.name in vectors)
        if (
            node.op in _WEIGHTED
            or joins
            or (node.name in names and (node.op in _REARRANGING or node.name in derived))
        ):
            names.update(ref.name for ref in node.inputs)
        for body in node.bodies:
            inner = _weight_sources(body)
            names.update(
                ref.name
                for arg, ref in zip(body.args, node.inputs[node.op == ops.CASE :])
                if arg.name in inner
            )
    return names
