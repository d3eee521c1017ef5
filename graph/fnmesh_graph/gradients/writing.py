"""Writes a graph as a FunctionDef that is named by its content."""

from collections.abc import Sequence

from fnmesh_graph import attrs, limits, signatures
from fnmesh_graph.building.names import hash_suffix
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef

# TensorFlow's note that a node's gradient is not that of its op.
OVERRIDE = "_gradient_op_type"
_SUFFIX_ROOM = 32


def encoded_attrs(node: Node) -> dict[str, AttrValue]:
    declared = signatures.signature(node.op).attr
    return {attr.name: attrs.encode(node.attrs[attr.name], attr.type) for attr in declared}


def write(graph: Graph, stem: str, role: str, output_names: Sequence[str] = ()) -> FunctionDef:
    definition = FunctionDef()
    signature = definition.signature
    texts = {Ref(arg.name): arg.name for arg in graph.args}
    for index, arg in enumerate(graph.args):
        signature.input_arg.add(name=arg.name, type=dtypes.to_enum(arg.dtype))
        if arg.shape is not None:
            definition.arg_attr[index].attr["_output_shapes"].list.shape.append(
                tensors.shape_to_proto(arg.shape)
            )
    names = {node.name for node in graph.nodes}
    for node in graph.nodes:
        op = signatures.signature(node.op)
        signature.is_stateful |= op.is_stateful
        written = definition.node_def.add(
            name=node.name,
            op=node.op,
            input=[*(texts[ref] for ref in node.inputs), *(f"^{name}" for name in node.after)],
            device=node.device,
            attr=encoded_attrs(node),
        )
        if group := [attrs.as_bytes(f"loc:@{name}") for name in node.beside if name in names]:
            written.attr["_class"].list.s.extend(group)
        if OVERRIDE in node.attrs:
            written.attr[OVERRIDE].s = attrs.as_bytes(node.attrs[OVERRIDE])
        for output, slots in signatures.arg_ranges(op.output_arg, node.attrs).items():
            texts.update((Ref(node.name, slot), f"{node.name}:{output}:{i}") for i, slot in enumerate(slots))
    for index, (ref, dtype) in enumerate(zip(graph.results, graph.result_dtypes())):
        name = output_names[index] if output_names else f"output_{index}"
        signature.output_arg.add(name=name, type=dtypes.to_enum(dtype))
        definition.ret[name] = texts[ref]
    signature.control_output.extend(graph.effects)
    definition.control_ret.update({name: name for name in graph.effects})
    signature.name = f"{stem[: limits.MAX_NAME_LENGTH - _SUFFIX_ROOM]}_{role}{hash_suffix(definition)}"
    return definition
