"""What uses each value of a finished ONNX graph, and which values follow from a dense layer."""

import functools
from collections import Counter
from collections.abc import Sequence

from fnmesh_worker.onnx import arrays, model
from fnmesh_worker.onnx.axes import BROADCASTING, PRODUCTS
from fnmesh_worker.onnx.builder import OnnxNode, Subgraph
from fnmesh_worker.onnx.values import FLOAT32, Value

ELEMENTWISE = BROADCASTING - {"Expand"}
# The ops that can treat each token apart from the others.
PER_TOKEN = ELEMENTWISE | PRODUCTS | {"Reshape", "Transpose", "Softmax", "LayerNormalization"}


class Dataflow:
    def __init__(self, outputs: Sequence[Value]) -> None:
        self.outputs = outputs
        nodes = {value.node for value in model.needed_for(outputs) if value.node is not None}
        self.nodes = sorted(nodes, key=lambda node: node.serial)
        self.uses = Counter(outputs)  # of a tensor's elements, and not just of its shape
        # Names the batch of sequences that each value after a dense layer belongs to. Another batch begins
        # where two meet, and at an op that may change the number of tokens.
        self.batches: dict[Value, Value] = {}
        self._after_dense: set[Value] = set()  # what needs a dense layer's result, if only its shape
        for node in self.nodes:
            sources, is_dense = sources_of(node), self.is_dense(node)
            if is_dense or not self._after_dense.isdisjoint(sources):
                self._after_dense.update(node.outputs)
            if node.op == "Shape":
                continue
            self.uses.update(sources)
            batches = {self.batches[x] for x in sources if x in self.batches}
            if len(batches) == 1 and node.op in PER_TOKEN:
                self.batches[node.outputs[0]] = batches.pop()
            elif batches or is_dense:
                self.batches.update(dict.fromkeys(node.outputs, node.outputs[0] if batches else sources[0]))

    def is_dense(self, node: OnnxNode) -> bool:
        """Returns whether a node multiplies rows by a matrix of weights."""
        if node.op not in PRODUCTS or node.attrs.get("transA"):
            return False
        weights = node.inputs[1]
        is_matrix = weights.ndim == 2 and all(isinstance(dim, int) for dim in weights.shape)
        return is_matrix and weights.dtype == FLOAT32 and weights not in self._after_dense

    def as_mask(self, x: Value) -> Value | None:
        """Returns a tensor as it was before any broadcast, or None if it needs a dense layer's result."""
        casts = []
        while x.node is not None and x.node.op in ("Expand", "Cast"):
            casts.append(x.dtype)
            x = x.node.inputs[0]
        if x in self._after_dense or x.dims is None:
            return None
        return functools.reduce(arrays.cast, reversed(casts), x)


def sources_of(node: OnnxNode) -> list[Value]:
    """Returns a node's inputs, and the results of its branches or its body."""
    bodies = (attr for attr in node.attrs.values() if isinstance(attr, Subgraph))
    return [x for x in node.inputs if x is not None] + [x for body in bodies for x in body.outputs]


def with_rank(x: Value, rank: int) -> Value:
    """Returns a tensor with the leading axes that a broadcast would give it."""
    return arrays.with_new_axes(x, range(rank - x.ndim))
