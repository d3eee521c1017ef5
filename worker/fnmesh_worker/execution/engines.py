"""Chooses the engine for each node of a stage, from the graph and the device alone."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref, Variation
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import RESOURCE, STRING, VARIANT
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.large_updates import FUSED
from fnmesh_worker.execution.xla import gpu_nodes
from fnmesh_worker.kernels.registry import FORMS, SEQUENCE, Backend
from fnmesh_worker.onnx import runtime


class Engine(enum.Enum):
    HOST = "NumPy"
    XLA = "XLA"
    ONNX = "ONNX Runtime"


class Choice(NamedTuple):
    engine: Engine
    reason: str


_VARIATIONS = {
    Variation.ARGUMENTS: "an argument's size is open",
    Variation.MODEL: "a model takes any shape",
    Variation.DATA: "its shapes depend on data",
}
_ROWS = Choice(Engine.HOST, "it uses only some rows of a variable")
_ON_GPU = Choice(Engine.XLA, "it is on a GPU")
_ITEM_OPS = frozenset({
    "TensorListGetItem", "TensorListSetItem", "TensorListPushBack", "TensorListPopBack", "TensorListLength",
    "TensorListElementShape", "TensorListReserve", "AddN",
})  # fmt: skip
_SEEDED = Choice(Engine.HOST, "it draws from a seeded sequence")


def suits_onnx(node: Node) -> bool:
    """Returns whether the node should not be compiled for each shape, and need not be."""
    if not node.varying or DEVICE.get().is_gpu:
        return False
    return node.varying is Variation.DATA or not _must_compile(node)


def _must_compile(node: Node) -> bool:
    return node.must_compile or any(inner.must_compile for body in node.bodies for inner in body.walk())


def with_similar(graph: Graph, refusals: Mapping[str, str]) -> dict[str, str]:
    """Refuses also the nodes that have the op and the dtypes of a refused one.

    Lowering stops at a refused node, so finding a long chain of them one by one would take quadratic time.
    """
    refused = (node for node in graph.nodes if refusals.get(node.name) not in (None, FUSED))
    kinds = {(node.op, node.dtypes): refusals[node.name] for node in refused}
    similar = (node for node in graph.nodes if (node.op, node.dtypes) in kinds and not node.bodies)
    return {**{node.name: kinds[node.op, node.dtypes] for node in similar}, **refusals}


class Chooser:
    def __init__(self, graph: Graph, refusals: Mapping[str, str]) -> None:
        """`refusals` says why some nodes could not be written in ONNX, or compiled in a GPU's piece."""
        self._refusals = refusals
        self._types = graph.dtypes()
        self._constants = {arg.name for arg in graph.args if arg.is_constant}
        # A gather from these is no reason to leave a piece, since it sees them whole anyway.
        self._rewritten = _rewritten_states(graph)
        self._whole = {Ref(name) for name in self._constants} | self._rewritten
        self._list_uses = _uses_of_given_lists(graph, self._types)
        self._deciders = analysis.shape_deciders(graph)
        self._folded = analysis.foldable(graph, refusals, with_branches=DEVICE.get().is_gpu)
        # The nodes that belong to no piece, since each piece computes those of them that it needs.
        self.shared = self._folded | self._weights(graph)
        self._on_gpu: set[str] = set()
        if DEVICE.get().is_gpu:
            self._on_gpu = (
                gpu_nodes.lookups(graph)
                | gpu_nodes.loops_and_lists(graph, self._folded, refusals)
                | gpu_nodes.branches(graph, self._folded)
            )

    def choose(self, node: Node) -> Choice:
        if not suits_onnx(node):
            return self._for_xla(node)
        if (obstacle := self._obstacle_to_onnx(node)) is None:
            return Choice(Engine.ONNX, _VARIATIONS[node.varying])
        needs_xla = obstacle == FUSED or analysis.backend(node) is Backend.XLA
        return Choice(Engine.XLA if needs_xla else Engine.HOST, obstacle)

    def reads_constant(self, node: Node) -> bool:
        """Returns whether a node reads a model's variable that nothing writes, which never fails."""
        return node.op == "ReadVariableOp" and node.inputs[0].name in self._constants

    def is_shape_arithmetic(self, node: Node) -> bool:
        return node.name in self._deciders and all(dtype.kind in "iub" for dtype in self._used(node))

    def _used(self, node: Node) -> list[dtypes.DType]:
        return [*node.dtypes, *(self._types[ref] for ref in node.inputs if ref.name not in self._folded)]

    def _obstacle_to_onnx(self, node: Node) -> str | None:
        if node.name in self._refusals:
            return self._refusals[node.name]
        if node.op == ops.RECURSE:
            return "ONNX has no recursion"
        if node.bodies:
            return None
        if SEQUENCE in node.attrs:
            return _SEEDED.reason
        if node.op not in FORMS and node.op not in ("Identity", "IdentityN", "Const", "DynamicStitch"):
            return f"{node.op} has no ONNX form"
        if node.op == "Where":
            # Its form is for loops and branches. Elsewhere it would hide how much memory a run needs.
            return "its size depends on data"
        if node.op == "ResourceGather" and node.inputs[0] not in self._whole:
            return _ROWS.reason
        if node.name in self._list_uses:
            # In a loop that the host drives, the time would grow with the square of the steps.
            return "a session would copy the whole list for one item"
        for dtype in self._used(node):
            if dtype not in (RESOURCE, VARIANT) and not runtime.has_type(dtype):
                return f"ONNX Runtime has no {dtypes.name(dtype)} tensors"
        return None

    def _for_xla(self, node: Node) -> Choice:
        used, backend = self._used(node), analysis.backend(node)
        if DEVICE.get().is_gpu and node.name in self._refusals:
            return Choice(Engine.HOST, self._refusals[node.name])
        if node.name in self._on_gpu and not self.is_shape_arithmetic(node):
            return _ON_GPU
        if analysis.is_control_flow(node):
            return Choice(Engine.HOST, "the host starts each loop, branch and call")
        if SEQUENCE in node.attrs:
            return _SEEDED
        if backend is Backend.HOST or STRING in used or VARIANT in used:
            return Choice(Engine.HOST, "XLA has no kernel for it")
        is_plain_read = node.op == "ResourceGather" and node.inputs[0] in self._rewritten
        if backend is Backend.HOST_OUTSIDE_LOOPS and not is_plain_read and not _gathers_from_gpu(node):
            # A stitch at known indices costs no further compilation, and must not cut a piece in two.
            static = analysis.static_inputs(node)
            if not static or any(ref.name not in self._folded for ref in static):
                return _ROWS
        if self.is_shape_arithmetic(node):
            return Choice(Engine.HOST, "it works out a shape")
        if analysis.is_moving_slice(node, self._folded) and analysis.DYNAMIC_POSITION not in node.attrs:
            return Choice(Engine.HOST, "XLA would compile again for each position of the slice")
        if node.must_compile:
            return Choice(Engine.XLA, "the function asks to be compiled")
        return _ON_GPU if DEVICE.get().is_gpu else Choice(Engine.XLA, "its shapes are fixed")

    def _weights(self, graph: Graph) -> set[str]:
        """Returns the reads of variables.

        ONNX Runtime must see a weight's origin, to know its shape and fold it.
        """
        constants = self._constants | {node.name for node in graph.nodes if node.op == "Const"}
        states = {arg.name for arg in graph.args if arg.dtype == RESOURCE}
        found: set[str] = set()
        for node in graph.nodes:
            if not node.inputs or not suits_onnx(node) or self._obstacle_to_onnx(node):
                continue
            if node.op == "ReadVariableOp":
                is_weight = node.inputs[0].name in states
            else:
                is_view = node.op in ops.FREE and node.op != "AssignVariableOp"
                first, *others = (ref.name for ref in node.inputs)
                is_weight = (
                    is_view
                    and (first in found or first in constants)
                    and all(name in self._folded for name in others)
                )
            if is_weight and node.name not in self._folded and not node.after:
                found.add(node.name)
        return found


def _rewritten_states(graph: Graph) -> set[Ref]:
    """Returns the variables of which every element is updated, as a dense optimizer does."""
    return {
        node.inputs[0] for node in graph.nodes if node.op in ("AssignAddVariableOp", "AssignSubVariableOp")
    }


def _uses_of_given_lists(graph: Graph, types: Mapping[Ref, dtypes.DType]) -> set[str]:
    """Returns the nodes that read or write single items of the tensor lists that are arguments.

    The gradient of a read counts too. It writes one item to a new list, and adds that to the given one.
    """
    found = {arg.name for arg in graph.args if arg.dtype == VARIANT}
    nodes = [node for node in graph.nodes if node.op in _ITEM_OPS] if found else []
    for node in nodes:
        if any(ref.name in found and types[ref] == VARIANT for ref in node.inputs):
            found.add(node.name)
    sources: set[str] = set()
    for node in reversed(nodes):
        if node.name in found or node.name in sources:
            found.add(node.name)
            sources.update(ref.name for ref in node.inputs if types[ref] == VARIANT)
    return found


def _gathers_from_gpu(node: Node) -> bool:
    """Returns whether it picks something other than rows, for which the host would need the whole
    variable.
    """
    return DEVICE.get().is_gpu and (
        node.op == "ResourceGatherNd" or (node.op == "ResourceGather" and node.attrs["batch_dims"] != 0)
    )
