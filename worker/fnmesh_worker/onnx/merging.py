"""Merges the constant bias and batch normalization that follow a convolution into its weights.

ONNX Runtime would do the same, but with a further copy of the weights, which doubles the time to make a
session and is not freed.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from fnmesh_protos.onnx import model_pb2 as pb
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx import runtime
from fnmesh_worker.onnx.values import FLOAT32


def merge_into_convolutions(graph: pb.Graph, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Edits a graph, and returns the factors by which some of its `weights` must now be multiplied."""
    convolutions = [
        node
        for node in graph.node
        if node.op_type == "Conv" and len(node.input) == 2 and node.input[1] in weights
    ]
    if not convolutions:
        return {}
    uses = Counter(names_used(graph))
    followers = {node.input[0]: node for node in graph.node if node.op_type in ("Add", "Mul")}
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.raw_data}
    factors, merged = {}, set()
    for node in convolutions:
        filters, result = weights[node.input[1]], node.output[0]
        if filters.dtype != FLOAT32 or uses[node.input[1]] > 1:
            continue
        column = [len(filters), *[1] * (filters.ndim - 2)]
        factor, bias = np.ones(len(filters), FLOAT32), np.zeros(len(filters), FLOAT32)
        while uses[result] == 1 and (follower := followers.get(result)) is not None:
            operand = constants.get(follower.input[1])
            if operand is None or operand.dims != column:
                break
            vector = np.frombuffer(operand.raw_data, FLOAT32)
            if not np.isfinite(vector).all():
                break
            factor, bias = (
                (factor * vector, bias * vector) if follower.op_type == "Mul" else (factor, bias + vector)
            )
            merged.add(result := follower.output[0])
        if result != node.output[0]:
            factors[node.input[1]] = factor.reshape(*column, 1)
            node.output[0] = result
            node.input.append(f"{result}/bias")
            graph.initializer.add(
                name=node.input[2],
                dims=bias.shape,
                data_type=runtime.type_number(FLOAT32),
                raw_data=bias.tobytes(),
            )
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "Conv" and not merged.isdisjoint(node.output):
            del graph.node[position]
    return factors


def names_used(graph: pb.Graph) -> Iterator[str]:
    """Yields the name of a tensor once for each use, within loops and branches too."""
    yield from (output.name for output in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.type == pb.Attribute.GRAPH:
                yield from names_used(attribute.g)
