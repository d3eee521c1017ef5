"""Turns a derived graph into a function that is named by its content."""

from collections.abc import Sequence

from fnmesh_graph import attrs, limits, signatures
from fnmesh_graph.building.names import hash_suffix
from fnmesh_graph.building.writer import FunctionWriter
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos import dtypes
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, NodeDef, OpDef

# TensorFlow's note that a node's gradient is not that of its op.
OVERRIDE = "_gradient_op_type"
_SUFFIX_ROOM = 32


def encoded_attrs(node: Node) -> dict[str, AttrValue]:
    declared = signatures.signature(node.op).attr
    return {attr.name: attrs.encode(node.attrs[attr.name], attr.type) for attr in declared}


def write(graph: Graph, stem: str, role: str, output_names: Sequence[str] = ()) -> FunctionDef:
    writer, names = FunctionWriter(), {node.name for node in graph.nodes}
    for arg in graph.args:
        shapes = {} if arg.shape is None else {"_output_shapes": attrs.encode([arg.shape], "list(shape)")}
        writer.add_input(Ref(arg.name), OpDef.ArgDef(name=arg.name, type=dtypes.to_enum(arg.dtype)), shapes)
    for node in graph.nodes:
        op = signatures.signature(node.op)
        node_def = NodeDef(name=node.name, op=node.op, device=node.device, attr=encoded_attrs(node))
        if group := [attrs.as_bytes(f"loc:@{name}") for name in node.beside if name in names]:
            node_def.attr["_class"].list.s.extend(group)
        if OVERRIDE in node.attrs:
            node_def.attr[OVERRIDE].s = attrs.as_bytes(node.attrs[OVERRIDE])
        writer.add_node(node_def, node.inputs, node.after, op.is_stateful)
        ranges = signatures.arg_ranges(op.output_arg, node.attrs).items()
        writer.declare_outputs(
            node.name, node.name, [(arg, i) for arg, slots in ranges for i in range(len(slots))]
        )
    for index, (ref, dtype) in enumerate(zip(graph.results, graph.result_dtypes())):
        name = output_names[index] if output_names else f"output_{index}"
        writer.add_output(ref, OpDef.ArgDef(name=name, type=dtypes.to_enum(dtype)))
    for name in graph.effects:
        writer.add_control_output(name, name)
    definition = writer.definition
    definition.signature.name = (
        f"{stem[: limits.MAX_NAME_LENGTH - _SUFFIX_ROOM]}_{role}{hash_suffix(definition)}"
    )
    return definition
