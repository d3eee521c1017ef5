"""Makes one op of a constant batch normalization that no convolution can take, as in a DenseNet.

ONNX Runtime computes that op and a rectifier after it in one pass, and in the layout of its convolutions.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fnmesh_protos.onnx import model_pb2 as pb
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx.editing.merging import names_used
from fnmesh_worker.onnx.editing.messages import add_vector, make_node
from fnmesh_worker.onnx.planes import channel_axis
from fnmesh_worker.onnx.values import FLOAT32, Value, is_convolved


def join_normalizations(graph: pb.Graph, values: Mapping[str, Value]) -> None:
    """Edits a graph, whose tensors are given by name."""
    products = {node.output[0]: node for node in graph.node if node.op_type == "Mul"}
    uses, joined = Counter(names_used(graph)), set()
    for position, node in reversed(list(enumerate(graph.node))):
        if node.output[0] in joined:
            del graph.node[position]
        elif node.op_type == "Add" and node.input[0] in products and uses[node.input[0]] == 1:
            source, factor, offset = map(values.get, (*products[node.input[0]].input, node.input[1]))
            if source is not None and (new := _normalization(graph, source, factor, offset, node.output[0])):
                joined.add(node.input[0])
                del graph.node[position]
                for own in reversed(new):
                    graph.node.insert(position, own)


def _normalization(
    graph: pb.Graph, x: Value, factor: Value | None, offset: Value | None, result: str
) -> list[pb.Node]:
    """Returns the nodes for `x * factor + offset`, or none if that is no normalization of planes."""
    if x.dtype != FLOAT32 or len(x.dims or ()) != 4 or is_convolved(x, through=("Add", "Mul")):
        return []
    if (axis := channel_axis(x)) is None:
        return []
    factors, offsets = (_by_channel(own, x, axis) for own in (factor, offset))
    if factors is None or offsets is None:
        return []
    vectors = {
        f"{result}/factors": factors,
        f"{result}/offsets": offsets,
        f"{result}/means": np.zeros_like(factors),
        f"{result}/variances": np.ones_like(factors),
    }
    for name, vector in vectors.items():
        add_vector(graph, name, vector)
    order = [0, axis, *(other for other in (1, 2, 3) if other != axis)]
    planes, normalized = f"{result}/planes", f"{result}/normalized"
    epsilon = pb.Attribute(name="epsilon", type=pb.Attribute.FLOAT, f=0)
    return [
        make_node("Transpose", x.name, planes, perm=order),
        pb.Node(
            op_type="BatchNormalization", input=[planes, *vectors], output=[normalized], attribute=[epsilon]
        ),
        make_node("Transpose", normalized, result, perm=np.argsort(order).tolist()),
    ]


def _by_channel(operand: Value | None, x: Value, axis: int) -> Tensor | None:
    """Returns a constant as a vector, if it has one finite number for each channel of `x`."""
    if operand is None or operand.known is None:
        return None
    wanted = tuple(size if other == axis else 1 for other, size in enumerate(x.shape))
    fits = (1,) * (x.ndim - operand.ndim) + operand.shape == wanted
    # An infinite factor would make a NaN of the mean of zero.
    return operand.known.ravel() if fits and np.isfinite(operand.known).all() else None
