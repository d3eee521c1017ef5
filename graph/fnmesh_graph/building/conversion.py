"""Turns part of a GraphDef into a FunctionDef, by the rules of TensorFlow's TF_GraphToFunction."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from grpc import StatusCode

from fnmesh_graph import library
from fnmesh_graph.attrs import functions_in
from fnmesh_graph.building.attributes import Placeholder
from fnmesh_graph.building.names import UniqueNames, argument_name, hash_suffix
from fnmesh_graph.building.slots import Slot, find_signature, slots
from fnmesh_graph.building.writer import FunctionWriter
from fnmesh_graph.graph import Ref
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef, OpDef


class Conversion(NamedTuple):
    definition: FunctionDef
    # The name in the function of each input node and body node of the graph.
    renamed: dict[str, str]


def graph_to_function(
    graph: GraphDef,
    name: str,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    body: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    control_outputs: Sequence[str] = (),
    control_output_names: Sequence[str] | None = None,
    append_hash: bool = False,
    description: str = "",
) -> Conversion:
    """Returns the function, and the new name of each node. Tensors are named `node` or `node:index`.

    `inputs` and `outputs` are any tensors that are not references. With no `body`, it is every node that is
    not an input, unpruned, and each input node must have one output. `control_outputs` are nodes that run
    although no output needs them.

    By default an output is named after its node. Outputs are named first, then inputs, then nodes, and a
    clash gets `_0`, `_1`. `append_hash` adds `_` and 11 characters that depend on the definition, less its
    name and its control outputs. They differ from TensorFlow's.

    A repeated input or name, or a use of something outside the body and the inputs, is INVALID_ARGUMENT. An
    output index past the end is OUT_OF_RANGE.
    """
    library.check_name("function", name)
    try:
        converter = _Converter(graph, description)
        converter.convert(inputs, outputs, body, output_names)
        definition = converter.definition
        definition.signature.name = name + (hash_suffix(definition) if append_hash else "")
        converter.add_control_outputs(control_outputs, control_output_names)
    except Error as error:
        raise error.at(function=name) from None
    return Conversion(definition, converter.renamed)


class _Converter:
    def __init__(self, graph: GraphDef, description: str) -> None:
        _check_distinct("node name", [node.name for node in graph.node])
        self._writer = FunctionWriter(description=description)
        self.definition = self._writer.definition
        self.renamed: dict[str, str] = {}
        self._nodes = {node.name: node for node in graph.node}
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._names = UniqueNames()

    def convert(
        self,
        input_texts: Sequence[str],
        output_texts: Sequence[str],
        body: Sequence[str] | None,
        output_names: Sequence[str] | None,
    ) -> None:
        inputs, outputs = list(map(Ref.parse, input_texts)), list(map(Ref.parse, output_texts))
        _check_distinct("input", list(map(_label, inputs)))
        output_args = self._output_args(outputs, output_names)  # they get their names first
        for tensor in inputs:
            self._add_input(tensor)
        body = self._default_body(inputs) if body is None else body
        _check_distinct("body node", body)
        nodes = [self._node(name) for name in body]
        for node in nodes:
            name = self.renamed[node.name] = self._names.claim(node.name)
            self._writer.declare_outputs(
                node.name, name, [(slot.arg, slot.position) for slot in self._outputs(node)]
            )
        for node in nodes:
            try:
                self._add_node(node)
            except Error as error:
                raise error.at(node=node.name) from None
        for arg, tensor in zip(output_args, outputs):
            self._writer.add_output(self._inside(tensor, "the output"), arg)

    def add_control_outputs(self, nodes: Sequence[str], names: Sequence[str] | None) -> None:
        names = names or nodes
        _check_names("control output", names, len(nodes))
        for name, node in sorted(zip(names, nodes)):
            self._writer.add_control_output(name, self._new_name(node, "the control output"))

    def _output_args(self, outputs: list[Ref], names: Sequence[str] | None) -> list[OpDef.ArgDef]:
        if names:
            _check_names("output", names, len(outputs))
        names = names or [argument_name(tensor.name) for tensor in outputs]
        return [self._argument("output", tensor, name) for tensor, name in zip(outputs, names)]

    def _add_input(self, tensor: Ref) -> None:
        position = len(self.definition.signature.input_arg)
        arg = self._argument("input", tensor, argument_name(tensor.name))
        self.renamed[tensor.name] = arg.name
        node = self._nodes[tensor.name]
        kept = {name: value for name, value in node.attr.items() if name.startswith("_")}
        # A resource's `shape` is that of its contents, not that of the handle.
        if "shape" in node.attr and node.attr["shape"].HasField("shape") and not _is_resource(arg):
            kept.setdefault("_output_shapes", AttrValue(list={"shape": [node.attr["shape"].shape]}))
        elif node.op == "Const" and "value" in node.attr:
            shape = node.attr["value"].tensor.tensor_shape
            kept.setdefault("_output_shapes", AttrValue(list={"shape": [shape]}))
        self._writer.add_input(tensor, arg, kept)
        if "_resource_arg_unique_id" in kept and 0 <= kept["_resource_arg_unique_id"].i < 2**32:
            self.definition.resource_arg_unique_id[position] = kept["_resource_arg_unique_id"].i

    def _argument(self, role: str, tensor: Ref, name: str) -> OpDef.ArgDef:
        outputs = self._outputs(self._node(tensor.name))
        if tensor.output >= len(outputs):
            message = f"the {role} {_label(tensor)!r} is past the end: the node has {len(outputs)} outputs"
            raise Error(StatusCode.OUT_OF_RANGE, message)
        slot = outputs[tensor.output]
        if slot.is_ref:
            raise invalid(f"the {role} {_label(tensor)!r} is a reference; pass it through an Identity")
        if isinstance(slot.dtype, Placeholder):
            self._declare(slot.dtype.name, "type")
            return OpDef.ArgDef(name=self._names.claim(name), type_attr=slot.dtype.name)
        return OpDef.ArgDef(name=self._names.claim(name), type=dtypes.to_enum(slot.dtype))

    def _default_body(self, inputs: list[Ref]) -> list[str]:
        for tensor in inputs:
            if (count := len(self._outputs(self._nodes[tensor.name]))) != 1:
                raise invalid(f"the input node {tensor.name!r} has {count} outputs, not one; list the body")
        return [name for name in self._nodes if name not in self.renamed]

    def _add_node(self, node: NodeDef) -> None:
        data = [self._inside(Ref.parse(text), "the input") for text in node.input if not text.startswith("^")]
        sources = sorted({text[1:] for text in node.input if text.startswith("^")})
        controls = [self._new_name(source, "the control input") for source in sources]
        is_stateful = find_signature(node.op, self._functions).is_stateful
        self._writer.add_node(node, data, controls, is_stateful).name = self.renamed[node.name]
        for name, kind in self._placeholders(node.op, node.attr):
            self._declare(name, kind)

    def _placeholders(self, op: str, attrs: Mapping[str, AttrValue]) -> Iterator[tuple[str, str]]:
        """Yields each placeholder with its type, also among the attributes that are passed on to a callee."""
        for name, value in sorted(attrs.items()):
            if value.placeholder:
                kinds = {attr.name: attr.type for attr in find_signature(op, self._functions).attr}
                if name not in kinds:
                    raise unimplemented(
                        f"{op} declares no attribute {name!r}, so ${value.placeholder} has no type; "
                        "give the attribute a value"
                    )
                yield value.placeholder, kinds[name]
            for callee in functions_in(value):
                yield from self._placeholders(callee.name, callee.attr)

    def _declare(self, name: str, kind: str) -> None:
        declared = {attr.name: attr.type for attr in self.definition.signature.attr}
        if name not in declared:
            self.definition.signature.attr.add(name=name, type=kind)
        elif declared[name] != kind:
            raise invalid(f"${name} is used as {declared[name]} and as {kind}; use two placeholders")

    def _node(self, name: str) -> NodeDef:
        if name not in self._nodes:
            raise invalid(f"the graph has no node named {name!r}")
        return self._nodes[name]

    def _outputs(self, node: NodeDef) -> list[Slot]:
        try:
            signature = find_signature(node.op, self._functions)
            return slots(signature, signature.output_arg, node.attr)
        except Error as error:
            raise error.at(node=node.name) from None

    def _inside(self, tensor: Ref, role: str) -> Ref:
        if tensor not in self._writer:
            raise invalid(
                f"{role} {_label(tensor)!r} is outside the function; add it to the body or the inputs"
            )
        return tensor

    def _new_name(self, node: str, role: str) -> str:
        if node not in self.renamed:
            raise invalid(f"{role} {node!r} is outside the function; add it to the body")
        return self.renamed[node]


def _label(tensor: Ref) -> str:
    return f"{tensor.name}:{tensor.output}"


def _is_resource(arg: OpDef.ArgDef) -> bool:
    return arg.type == dtypes.to_enum(dtypes.RESOURCE)


def _check_names(role: str, names: Sequence[str], count: int) -> None:
    if len(names) != count or not all(names):
        raise invalid(f"the {count} {role}s have the names {list(names)}; give each a name, or give none")
    _check_distinct(f"{role} name", names)


def _check_distinct(role: str, names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise invalid(f"the {role} {name!r} is repeated; give each once")
        seen.add(name)
