"""What a function with `_XlaMustCompile`, which `jit_compile=True` sets, may hold."""

from fnmesh_graph.graph import Graph
from fnmesh_protos.dtypes import STRING, VARIANT
from fnmesh_protos.errors import invalid
from fnmesh_worker.execution import analysis
from fnmesh_worker.kernels.registry import Backend

# They only carry the text of an assertion.
_MESSAGE_OPS = frozenset({"Const", "Identity", "Assert"})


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
        if not node.must_compile or analysis.is_control_flow(node) or node.op in _MESSAGE_OPS:
            continue
        used = [*node.dtypes, *(types[ref] for ref in node.inputs)]
        computes_shape = node.name in folded or (node.name in deciders and all(t.kind == "i" for t in used))
        if STRING in used or (
            analysis.backend(node) is Backend.HOST and VARIANT not in used and not computes_shape
        ):
            message = (
                f"the function must be compiled (_XlaMustCompile), but XLA cannot run {node.op}"
                f"{' on strings' if STRING in used else ''}; move that op out of it, or drop jit_compile"
            )
            raise node.origin.blame(invalid(message))
