"""Rewrites the uses of `tf.where` that would send a mask from a GPU to the host, and that need not."""

from dataclasses import replace

import numpy as np

from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos import dtypes, tensors
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.simplifying.patterns import Matcher
from fnmesh_worker.execution.simplifying.rewriting import rewrite
from fnmesh_worker.kernels.arrays.finding import EXTREME_INDICES

_FILLS = {"OnesLike": 1, "ZerosLike": 0}
_INT64 = np.dtype(np.int64)


def with_masks_on_gpu(graph: Graph) -> Graph:
    """Rewrites a graph and its loops and branches, if they are for a GPU."""
    if not DEVICE.get().is_gpu:
        return graph
    matcher, needed = Matcher(graph), analysis.needed_in_advance(graph)
    wheres = {Ref(node.name): node for node in graph.nodes if node.op == "Where"}

    def replacement(node: Node) -> list[Node] | None:
        if node.bodies:
            return [replace(node, bodies=tuple(map(with_masks_on_gpu, node.bodies)))]
        if node.op in _FILLS and node.name in needed and dtypes.is_numeric(node.dtypes[0]):
            return _as_fill(node)
        if node.op in ("Max", "Min") and node.inputs[0] in wheres:
            is_over_rows = matcher.constant(node.inputs[1]) in (0, [0], [0, 1])
            return _of_extreme_indices(node, wheres[node.inputs[0]]) if is_over_rows else None
        return None

    return rewrite(graph, replacement)


def _of_extreme_indices(reduction: Node, where: Node) -> list[Node]:
    """Reduces a single row in place of one for each true element, whose number changes with the data."""
    extremes = replace(
        where, name=f"{reduction.name}:extremes", op=EXTREME_INDICES, shapes=(),
        attrs={"T": where.attrs["T"], "largest": reduction.op == "Max"},
    )  # fmt: skip
    return [extremes, replace(reduction, inputs=(Ref(extremes.name), reduction.inputs[1]))]


def _as_fill(node: Node) -> list[Node]:
    """Writes OnesLike or ZerosLike so that a mask made from it, such as a triangle, follows from shapes."""
    (dtype,) = node.dtypes
    shape = replace(
        node, name=f"{node.name}:shape", op="Shape", dtypes=(_INT64,), shapes=(),
        attrs={"T": dtype, "out_type": _INT64},
    )  # fmt: skip
    value = replace(
        node, name=f"{node.name}:value", op="Const", inputs=(), shapes=(),
        attrs={"dtype": dtype, "value": tensors.to_proto(np.array(_FILLS[node.op], dtype))},
    )  # fmt: skip
    inputs = Ref(shape.name), Ref(value.name)
    return [shape, value, replace(node, op="Fill", inputs=inputs, attrs={"T": dtype, "index_type": _INT64})]
