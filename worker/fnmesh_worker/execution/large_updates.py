"""Finds the elementwise updates of large variables, which XLA takes even where other shapes vary.

ONNX Runtime passes over a variable's memory once for each op of an optimizer, and XLA fuses them. An update
has its variable's shape, so it compiles once.
"""

import math
from collections.abc import Sequence

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node
from fnmesh_protos.dtypes import RESOURCE
from fnmesh_protos.tensors import is_open
from fnmesh_worker.execution.lowering.boundary import Outline, TensorOutline

FUSED = "it updates a large variable, in fewer passes than ONNX Runtime would"

# With smaller variables or fewer ops, a hundred steps would not repay the compilation.
_SMALL_ELEMENTS, _FEW_OPS = 1 << 20, 3
_FUSABLE = ops.BASIC_ELEMENTWISE | ops.ASSIGNMENTS | ops.WHOLE_READS


def large_updates(graph: Graph, outlines: Sequence[Outline]) -> dict[str, str]:
    """Returns the nodes that lead from large variables to their new values, each with the reason `FUSED`."""
    # The variables and their old values. These stay where they are, since the forward pass needs them too.
    old = {
        arg.name
        for arg, outline in zip(graph.args, outlines)
        if arg.dtype == RESOURCE and not arg.is_constant and _is_large(outline)
    }
    derived: dict[str, Node] = {}
    for node in graph.nodes if old else ():
        operands = node.inputs[:1] if node.op in ops.ASSIGNMENTS else node.inputs
        if node.op in ops.WHOLE_READS and operands[0].name in old:
            old.add(node.name)
        elif node.op in _FUSABLE and any(ref.name in old or ref.name in derived for ref in operands):
            derived[node.name] = node
    updates, needed = [], set[str]()
    for node in reversed(derived.values()):
        if node.op in ops.ASSIGNMENTS or node.name in needed:
            updates.append(node)
            needed.update(ref.name for ref in node.inputs)
    is_worthwhile = sum(node.op not in ops.FREE for node in updates) > _FEW_OPS
    return {node.name: FUSED for node in updates} if is_worthwhile else {}


def _is_large(outline: Outline) -> bool:
    return (
        isinstance(outline, TensorOutline)
        and not is_open(outline.shape)
        and math.prod(outline.shape) > _SMALL_ELEMENTS
    )
