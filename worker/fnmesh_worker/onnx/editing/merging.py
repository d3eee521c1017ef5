"""Merges a constant batch normalization into the weights of the layer beside it.

Each function edits a graph, and returns the factors by which some of its `weights` must now be multiplied.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Set

import numpy as np

from fnmesh_protos.onnx import model_pb2 as pb
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx.editing.messages import add_vector
from fnmesh_worker.onnx.values import FLOAT32, Value

# Past this, the terms of a product would cancel, and so lose more digits than the normalization does.
_LARGEST_OFFSET = 8
# Beyond this or its inverse, a factor might make weights overflow or vanish.
_LARGEST_FACTOR = 1e9


class _Index:
    """Finds the neighbours of a graph's tensors, by their names."""

    def __init__(self, graph: pb.Graph) -> None:
        self.uses = Counter(names_used(graph))
        self.makers = {node.output[0]: node for node in graph.node}
        self.followers = {node.input[0]: node for node in graph.node if node.op_type in ("Add", "Mul")}
        self._constants = {tensor.name: tensor for tensor in graph.initializer if tensor.raw_data}

    def operand(self, node: pb.Node | None, op: str, shape: list[int]) -> Tensor | None:
        """Returns the constant that a node adds or multiplies by, as a vector, if it has this shape."""
        found = self._constants.get(node.input[1]) if node is not None and node.op_type == op else None
        return np.frombuffer(found.raw_data, FLOAT32) if found and found.dims == shape else None


def merge_into_convolutions(graph: pb.Graph, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Merges the bias and the normalization that follow a convolution.

    ONNX Runtime would do the same, but with a further copy of the weights, which doubles the time to make a
    session and is not freed.
    """
    convolutions = [
        node
        for node in graph.node
        if node.op_type == "Conv" and len(node.input) == 2 and node.input[1] in weights
    ]
    if not convolutions:
        return {}
    index, factors, merged = _Index(graph), {}, set()
    for node in convolutions:
        filters, result = weights[node.input[1]], node.output[0]
        if filters.dtype != FLOAT32 or index.uses[node.input[1]] > 1:
            continue
        column = [len(filters), *[1] * (filters.ndim - 2)]
        factor, bias = np.ones(len(filters), FLOAT32), np.zeros(len(filters), FLOAT32)
        while index.uses[result] == 1 and (follower := index.followers.get(result)) is not None:
            vector = index.operand(follower, follower.op_type, column)
            if vector is None or not np.isfinite(vector).all():
                break
            factor, bias = (
                (factor * vector, bias * vector) if follower.op_type == "Mul" else (factor, bias + vector)
            )
            merged.add(result := follower.output[0])
        if result != node.output[0]:
            factors[node.input[1]] = factor.reshape(*column, 1)
            node.output[0] = result
            node.input.append(f"{result}/bias")
            add_vector(graph, node.input[2], bias)
    _remove(graph, merged)
    return factors


@np.errstate(all="ignore")
def merge_into_dense_layers(
    graph: pb.Graph, weights: Mapping[str, Tensor], values: Mapping[str, Value]
) -> dict[str, Tensor]:
    """Merges the normalization that precedes a product with a bias, as it does after an activation."""
    products = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    if not products:
        return {}
    index, factors, merged = _Index(graph), {}, set[str]()
    for node in products:
        matrix, shifting, biasing = (
            weights[node.input[1]],
            index.makers.get(node.input[0]),
            index.followers.get(node.output[0]),
        )
        if matrix.dtype != FLOAT32 or matrix.ndim != 2 or shifting is None or biasing is None:
            continue
        rows, columns = matrix.shape
        offset, bias = index.operand(shifting, "Add", [rows]), index.operand(biasing, "Add", [columns])
        if offset is None or bias is None or not np.abs(offset).max() <= _LARGEST_OFFSET:
            continue
        factor = index.operand(scaling := index.makers.get(shifting.input[0]), "Mul", [rows])
        if (
            scaling is None
            or factor is None
            or not (abs(np.log(abs(factor[factor != 0]))) < np.log(_LARGEST_FACTOR)).all()
        ):
            continue
        if values[scaling.input[0]].shape[-1:] != (rows,):
            continue
        is_only_use = all(index.uses[name] == 1 for name in (*node.input, *node.output, *scaling.output))
        if is_only_use and np.isfinite(bias := bias + offset @ matrix).all():
            factors[node.input[1]] = factor[:, None]
            merged.update(scaling.output, shifting.output)
            node.input[0], biasing.input[1] = scaling.input[0], f"{node.output[0]}/bias"
            add_vector(graph, biasing.input[1], bias)
    _remove(graph, merged)
    return factors


def _remove(graph: pb.Graph, merged: Set[str]) -> None:
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type in ("Add", "Mul") and node.output[0] in merged:
            del graph.node[position]


def names_used(graph: pb.Graph) -> Iterator[str]:
    """Yields the name of a tensor once for each use, within loops and branches too."""
    yield from (output.name for output in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.type == pb.Attribute.GRAPH:
                yield from names_used(attribute.g)
