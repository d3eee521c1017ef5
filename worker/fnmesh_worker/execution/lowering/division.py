"""Decides whether a piece's batch is run in halves, from the work that one of its rows takes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fnmesh_graph.graph import Graph
from fnmesh_protos import dtypes
from fnmesh_worker.execution.lowering.batch_axes import batched_results
from fnmesh_worker.execution.lowering.boundary import Outline, TensorOutline
from fnmesh_worker.onnx import model
from fnmesh_worker.onnx.axes import PRODUCTS
from fnmesh_worker.onnx.builder import OnnxNode
from fnmesh_worker.onnx.values import Dims, Size, Value, factors_of

# Work is counted in multiplications. Reading or writing an element takes as long as this many.
_ELEMENT_WORK = 8
# With less work in a row, few batches are worth halving. A row with more gains from threads by itself.
_LEAST_ROW_WORK, _MOST_ROW_WORK = 1 << 16, 1 << 22
# A half with less work ends about as soon as another thread could start it.
_LEAST_HALF_WORK = 1 << 23
# Each half reads all the weights. With more, even one row gains from all the cores.
_MOST_WEIGHTS = 1 << 21
# A session keeps its memory, so one run makes at most this many elements. They also fit the cache.
_MOST_RUN_ELEMENTS = 1 << 21


class Division(NamedTuple):
    batched: Sequence[str]  # the inputs that have a row for each row of the batch
    least_rows: int  # of a half
    most_rows: int  # of one run


def find_division(
    graph: Graph, outlines: Sequence[Outline], fed: Mapping[int, list[Value]], outputs: Sequence[Value]
) -> Division | None:
    """Returns how to divide a piece's batch, if a row is little work and provably apart from the others.

    `fed` and `outputs` are those of the piece's ONNX graph.
    """
    tensors = [outline for outline in outlines if isinstance(outline, TensorOutline)]
    batched = [position for position, outline in enumerate(tensors) if -1 in outline.shape]
    if not batched or len(tensors) < len(outlines):
        return None
    if any(-1 in tensors[i].shape[1:] or graph.args[i].dtype == dtypes.RESOURCE for i in batched):
        return None
    if not all(x.dims == () or (x.dims and isinstance(x.dims[0], Size)) for x in outputs):
        return None
    needed = model.needed_for(outputs)
    if (cost := _estimate(needed)) is None:
        return None
    row_work = cost.row_products + _ELEMENT_WORK * cost.row_elements
    if not _LEAST_ROW_WORK <= row_work <= _MOST_ROW_WORK or cost.shared_elements > _MOST_WEIGHTS:
        return None
    least_rows = math.ceil(max(_ELEMENT_WORK * cost.shared_elements, _LEAST_HALF_WORK) / row_work)
    most_rows = _MOST_RUN_ELEMENTS // cost.row_elements
    if most_rows < 2 * least_rows:
        return None
    if not all(batched_results(graph, tensors, batched, only_copies=False) or [False]):
        return None
    names = [value.name for position in batched for value in fed[position] if value in needed]
    return Division(names, least_rows, most_rows)


class _Cost(NamedTuple):
    row_products: int
    row_elements: int
    shared_elements: int  # which every run reads or makes, whatever its rows


def _estimate(values: Iterable[Value]) -> _Cost | None:
    """Returns None if the work does not follow from the number of rows."""
    row_products = row_elements = shared_elements = 0
    for value in values:
        if (node := value.node) is None:
            continue
        if value.dims is None or node.op in ("Loop", "LSTM", "GRU"):
            return None
        if any(isinstance(dim, Size) for dim in value.dims):
            row_elements += _elements(value.dims)
            row_products += _multiplications(node)
        else:
            shared_elements += _elements(value.dims) + _multiplications(node) // _ELEMENT_WORK
        if _multiplications(node):
            shared_elements += _elements(node.inputs[1].shape)
    return _Cost(row_products, row_elements, shared_elements)


def _multiplications(node: OnnxNode) -> int:
    if node.op in PRODUCTS:
        return _elements(node.inputs[0].shape) * _elements(node.outputs[0].shape[-1:])
    if node.op in ("Conv", "ConvTranspose"):
        places = node.outputs[0] if node.op == "Conv" else node.inputs[0]
        return _elements(places.shape) * _elements(node.inputs[1].shape[1:])
    return 0


def _elements(shape: Dims) -> int:
    """Returns the size of a tensor for a batch of one row."""
    return math.prod(factors_of(dim)[0] for dim in shape)
