"""Checks that a graph is well formed. Plugins' output goes through this, and in tests every pass's."""

from fnmesh_graph import ops, signatures
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos.dtypes import DType


def verify(graph: Graph, *, typed: bool = True) -> None:
    """Raises ValueError. With `typed`, each node must also fit its op's signature."""
    types = {Ref(arg.name): arg.dtype for arg in graph.args}
    names = {arg.name for arg in graph.args}
    for node in graph.nodes:
        if node.name in names:
            raise ValueError(f"the name {node.name!r} is used twice")
        for source in (
            *(ref for ref in node.inputs if ref not in types),
            *(set(node.after) - names if typed else ()),
        ):
            raise ValueError(f"node {node.name!r} needs {source!r}, which does not come before it")
        if typed and node.op not in ops.INTERNAL:
            _check_signature(node, tuple(types[ref] for ref in node.inputs))
        for body in node.bodies:
            verify(body, typed=typed)
        names.add(node.name)
        types.update(zip(node.outputs, node.dtypes))
    for result in graph.results:
        if result not in types:
            raise ValueError(f"the result {result!r} is made by no node")


def _check_signature(node: Node, inputs: tuple[DType, ...]) -> None:
    if not signatures.is_op(node.op):
        raise ValueError(f"node {node.name!r} has the unknown op {node.op!r}")
    signature = signatures.signature(node.op)
    if absent := [attr.name for attr in signature.attr if attr.name not in node.attrs]:
        raise ValueError(f"node {node.name!r} lacks the attributes {absent}")
    wanted = tuple(
        signatures.flat_dtypes(args, node.attrs) for args in (signature.input_arg, signature.output_arg)
    )
    if (inputs, node.dtypes) != wanted:
        raise ValueError(f"the dtypes of node {node.name!r} do not fit {node.op}")
