"""Looks through a graph's Identity nodes, for the passes that match patterns."""

import math
from collections.abc import Collection, Mapping, Sequence

from fnmesh_graph.graph import Node, Ref
from fnmesh_protos import tensors
from fnmesh_protos.tensors import Tensor


def producer(ref: Ref, nodes: Mapping[str, Node]) -> Node | None:
    """Returns the node that really makes a value, or None for an argument."""
    node = nodes.get(ref.name)
    while node is not None and node.op == "Identity" and not node.after:
        node = nodes.get(node.inputs[0].name)
    return node


def small_constant(ref: Ref, nodes: Mapping[str, Node]) -> Tensor | None:
    """Returns the value, if it is a constant no larger than a shape."""
    node = producer(ref, nodes)
    if node is None or node.op != "Const":
        return None
    is_small = math.prod(tensors.declared(node.attrs["value"])[1]) <= tensors.MAX_RANK
    return tensors.from_proto(node.attrs["value"]) if is_small else None


def is_row_gather(node: Node, nodes: Mapping[str, Node]) -> bool:
    """Returns whether a node takes whole rows of its first input, at the indices in its second."""
    if node.op == "GatherV2":
        axis = small_constant(node.inputs[2], nodes)
        return axis is not None and axis.tolist() == 0 and not node.attrs["batch_dims"]
    return node.op == "Gather" or (node.op == "ResourceGather" and not node.attrs["batch_dims"])


def without_unused(
    nodes: Sequence[Node], results: Sequence[Ref], optional: Collection[str]
) -> tuple[Node, ...]:
    """Drops those of the `optional` nodes that nothing needs."""
    needed = {ref.name for ref in results}
    kept = []
    for node in reversed(nodes):
        if node.name in needed or node.name not in optional:
            needed.update(node.sources)
            kept.append(node)
    return tuple(reversed(kept))
