"""What a function with `_XlaMustCompile`, which `jit_compile=True` sets, may hold."""

from fnmesh_graph import support
from fnmesh_graph.graph import Graph
from fnmesh_protos.dtypes import STRING, VARIANT
from fnmesh_worker.execution import analysis
from fnmesh_worker.kernels.registry import Backend

# TensorFlow compiles these, and here only NumPy has them. They run between the compiled pieces.
_ON_HOST = frozenset({
    "Where", "Unique", "UniqueV2", "DynamicPartition", "ListDiff", "NonMaxSuppressionV3",
    "NonMaxSuppressionV4", "ParameterizedTruncatedNormal", "StatelessParameterizedTruncatedNormal",
    "ResourceScatterDiv",
})  # fmt: skip


def require_compilable(graph: Graph) -> None:
    """Refuses a marked node that XLA cannot compute, even in a branch that is not taken.

    The host may still work out shapes, and hold the lists and optionals that carry values for a gradient.
    """
    if not any(node.must_compile for node in graph.walk()):
        return
    types, folded, deciders = graph.dtypes(), analysis.foldable(graph), analysis.shape_deciders(graph)
    for node in graph.nodes:
        for body in node.bodies:
            require_compilable(body)
        if not node.must_compile or analysis.is_control_flow(node) or node.op in support.MESSAGE_OPS:
            continue
        used = [*node.dtypes, *(types[ref] for ref in node.inputs)]
        computes_shape = node.name in folded or (node.name in deciders and all(t.kind == "i" for t in used))
        needs_host = analysis.backend(node) is Backend.HOST and node.op not in _ON_HOST
        if STRING in used or (needs_host and VARIANT not in used and not computes_shape):
            raise node.origin.blame(support.uncompilable(node.op, on_strings=STRING in used))
