"""The functions of scalars that some Xla ops take, such as the comparator of a sort.

Such a function is part of its op and not control flow, so it travels to the worker inside the attribute
that names it.
"""

from fnmesh_graph import ops, portable, signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.graph import Graph
from fnmesh_protos import dtypes
from fnmesh_protos.errors import unimplemented
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.v1 import link_pb2

# The attributes of each op that name such a function.
ATTRS = {
    "XlaReduce": ("reducer",),
    "XlaVariadicReduce": ("reducer",),
    "XlaVariadicReduceV2": ("reducer",),
    "XlaReduceWindow": ("computation",),
    "XlaScatter": ("update_computation",),
    "XlaSelectAndScatter": ("select", "scatter"),
    "XlaVariadicSort": ("comparator",),
}
_GRAPH = "_graph"


def with_graph(callee: Callee, graph: Graph) -> Callee:
    """Returns the value of an attribute that holds its function's inlined graph."""
    for node in graph.nodes:
        is_pure = not (node.bodies or node.op == ops.RECURSE or signatures.signature(node.op).is_stateful)
        if not is_pure or not all(map(dtypes.is_numeric, node.dtypes)):
            raise unimplemented(
                f"{callee.name!r} is part of an Xla op, and cannot hold the node {node.origin.node!r}; "
                "use only stateless ops on numbers there, and no loop or branch"
            )
    encoded = [message.SerializeToString(deterministic=True) for message in portable.encode(graph)]
    return Callee(callee.name, {_GRAPH: AttrValue(list=AttrValue.ListValue(s=encoded))})


def graph_of(callee: Callee) -> Graph:
    if _GRAPH not in callee.attrs:
        # A derivative is written before the functions are inlined.
        raise unimplemented(
            f"an Xla op that applies {callee.name!r} has no gradient; put StopGradient before it"
        )
    return portable.decode([link_pb2.Graph.FromString(item) for item in callee.attrs[_GRAPH].list.s])
