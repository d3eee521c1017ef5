"""Marks the recurrent layers whose gates Keras has ordered for AMD's MIOpen.

TensorFlow's ROCm build runs the ops of cuDNN through MIOpen, which lists the gates in another order. No
attribute says so. Keras arranges the weights for the build that traces the layer, and the graph shows how.
"""

from collections.abc import Mapping
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref

# The end of the `rnn_mode` of a marked node.
MIOPEN = "_miopen"
# Which of Keras's gates stands at each place.
_ORDERS = {"lstm": [0, 1, 3, 2], "gru": [0, 1, 2]}


def mark_gate_order(graph: Graph) -> Graph:
    if not any(node.op in ops.CUDNN_LAYERS for node in graph.walk()):
        return graph
    producers = {node.name: node for node in graph.nodes}

    def marked(node: Node) -> Node:
        if node.op in ops.CUDNN_LAYERS and _is_for_miopen(node, producers):
            return replace(node, attrs={**node.attrs, "rnn_mode": node.attrs["rnn_mode"] + MIOPEN})
        return replace(node, bodies=tuple(map(mark_gate_order, node.bodies)))

    return replace(graph, nodes=tuple(map(marked, graph.nodes)))


def _is_for_miopen(layer: Node, producers: Mapping[str, Node]) -> bool:
    def behind(ref: Ref, *chain: str) -> Ref | None:
        """Follows first inputs through all but the last of these ops, to an output of the last."""
        for position, op in enumerate(chain):
            while ref.name in producers and producers[ref.name].op == "Identity":
                ref = producers[ref.name].inputs[0]
            if ref.name not in producers or producers[ref.name].op != op:
                return None
            if position < len(chain) - 1:
                ref = producers[ref.name].inputs[0]
        return ref

    order, joined = _ORDERS.get(layer.attrs["rnn_mode"]), behind(layer.inputs[3], "ConcatV2")
    if order is None or joined is None or len(parts := producers[joined.name].inputs[:-1]) != 4 * len(order):
        return False
    matrices = [behind(part, "Reshape", "Transpose", "Split") for part in parts[: 2 * len(order)]]
    has_split_biases = all(behind(part, "Reshape", "Split") for part in parts[2 * len(order) :])
    return has_split_biases and [ref and ref.output for ref in matrices] == order * 2
