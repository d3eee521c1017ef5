"""Lets a call take tensors that are on the workers, and leave its results there.

Such a tensor is a resource that is written once, so the other passes need not know of it.
"""

from collections.abc import Collection
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.passes.grouping import rewire
from fnmesh_graph.passes.resources import KeptResult
from fnmesh_protos.dtypes import RESOURCE
from fnmesh_protos.tensors import is_open

# Gives back a value of at most `limit` bytes. It stores a larger one, and gives an empty tensor.
KEEP_IF_LARGE = ops.internal(
    "_KeepIfLarge",
    'input_arg { name: "resource" type: DT_RESOURCE } input_arg { name: "value" type_attr: "T" } '
    'output_arg { name: "small" type_attr: "T" } attr { name: "T" type: "type" } '
    'attr { name: "limit" type: "int" } is_stateful: true',
)
# A tensor list or an optional, to and from the bytes of TensorFlow's VariantTensorDataProto.
ENCODE_VARIANT = ops.internal(
    "_EncodeVariant",
    'input_arg { name: "value" type: DT_VARIANT } output_arg { name: "data" type: DT_UINT8 }',
)
DECODE_VARIANT = ops.internal(
    "_DecodeVariant",
    'input_arg { name: "data" type: DT_UINT8 } output_arg { name: "value" type: DT_VARIANT }',
)


def read_args(graph: Graph, positions: Collection[int]) -> Graph:
    """Turns the arguments at those positions into resources that hold them."""
    args, reads, moved = list(graph.args), [], {}
    for position, arg in enumerate(graph.args):
        if position in positions and arg.dtype != RESOURCE:
            args[position] = Arg(arg.name, RESOURCE, arg.shape, holds=arg.dtype, resizes=is_open(arg.shape))
            reads.append(
                Node(
                    f"{arg.name}:read", "ReadVariableOp", (Ref(arg.name),), (arg.dtype,), {"dtype": arg.dtype}
                )
            )
            moved[Ref(arg.name)] = reads[-1].outputs[0]
    nodes = (*reads, *(rewire(node, moved) for node in graph.nodes))
    return Graph(tuple(args), nodes, tuple(moved.get(ref, ref) for ref in graph.results), graph.effects)


def keep_results(graph: Graph) -> Graph:
    """Assigns the results to new resources in place of returning them."""
    types, nodes, effects = graph.dtypes(), list(graph.nodes), list(graph.effects)
    for position, result in enumerate(graph.results):
        attrs = {"dtype": types[result], "validate_shape": False}
        name = f"result:{position}"
        handle = Node(
            f"{name}:handle", ops.VARIABLE_HANDLE, (), (RESOURCE,), {"shared_name": KeptResult(position)}
        )
        nodes += [handle, Node(name, "AssignVariableOp", (*handle.outputs, result), (), attrs)]
        effects.append(name)
    return replace(graph, nodes=tuple(nodes), results=(), effects=tuple(effects))
