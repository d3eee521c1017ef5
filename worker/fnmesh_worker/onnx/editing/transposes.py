"""Transposes many small matrices in two steps, as a channel shuffle or a median filter needs.

ONNX Runtime shares each matrix among its threads, which takes about a microsecond however small it is.
Moving one axis to the front, and from there to its place, is up to a hundred times as fast.
"""

import math
from collections.abc import Mapping

import numpy as np

from fnmesh_protos.onnx import model_pb2 as pb
from fnmesh_worker.onnx.editing.messages import add_vector, ints, make_node
from fnmesh_worker.onnx.values import INT64, Value

_MOST_ELEMENTS, _FEWEST_MATRICES = 256, 16
# ONNX Runtime copies elements of other sizes on one thread.
_SHARED_ITEM_BYTES = (1, 4)


def split_small_transposes(graph: pb.Graph, values: Mapping[str, Value]) -> None:
    """Edits a graph and its subgraphs, whose tensors are given by name."""
    # A product reads its operands transposed at no cost.
    operands = {name for node in graph.node if node.op_type.endswith("MatMul") for name in node.input}
    for position, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            if attribute.type == pb.Attribute.GRAPH:
                split_small_transposes(attribute.g, values)
        if node.op_type != "Transpose" or node.output[0] in operands or node.input[0] not in values:
            continue
        order = list(ints(node, "perm"))
        if (axis := _axis_to_move(values[node.input[0]], order)) is None:
            continue
        first = [axis, *(other for other in range(len(order)) if other != axis)]
        moved, shape, kept = (f"{node.output[0]}/{part}" for part in ("moved", "shape", "kept"))
        # Sizes of zero copy those of the input. This reshape only keeps the two steps from being merged.
        add_vector(graph, shape, np.zeros(len(order), INT64))
        graph.node.insert(position, pb.Node(op_type="Reshape", input=[moved, shape], output=[kept]))
        graph.node.insert(position, make_node("Transpose", node.input[0], moved, perm=first))
        node.input[0], ints(node, "perm")[:] = kept, [*map(first.index, order)]


def _axis_to_move(x: Value, order: list[int]) -> int | None:
    """Returns the axis that changes places with the rest of each matrix, if those are many and small."""
    start, last = next((axis for axis, source in enumerate(order) if axis != source), 0), len(order) - 1
    if order[start:] == [last, *range(start, last)]:
        axis = last
    elif order[start:] == [*range(start + 1, last + 1), start]:
        axis = start
    else:
        return None
    # ONNX Runtime cancels the moves of an image's channels between convolutions, if it can see them.
    is_image = start == 1 and last > 2
    if is_image or x.dims is None or x.dtype.itemsize not in _SHARED_ITEM_BYTES:
        return None
    batch, matrix = (
        [size for size in part if isinstance(size, int)] for part in (x.dims[:start], x.dims[start:])
    )
    are_many = len(batch) < start or math.prod(batch) >= _FEWEST_MATRICES
    is_small = (
        start + len(matrix) == len(order) and 1 < matrix[axis - start] < math.prod(matrix) <= _MOST_ELEMENTS
    )
    return axis if are_many and is_small else None
