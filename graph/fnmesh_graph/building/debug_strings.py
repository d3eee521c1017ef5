"""Functions and graphs as text for people, one line a node. A malformed definition prints too."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error
from fnmesh_protos.tf import tensor_pb2
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef, OpDef
from fnmesh_protos.tf.tensor_pb2 import TensorProto

_SHOWN_ITEMS = 8
_SHOWN_BYTES = 60


def function_debug_string(definition: FunctionDef) -> str:
    signature = definition.signature
    declared = _bracket(f"{attr.name}: {attr.type}" for attr in signature.attr)
    inputs = ", ".join(_argument(arg) + _shape(definition, i) for i, arg in enumerate(signature.input_arg))
    outputs = ", ".join(map(_argument, signature.output_arg))
    return _join(
        [
            *(f"@{name}={_value(value)}" for name, value in sorted(definition.attr.items())),
            f"{signature.name}{declared}({inputs}) -> ({outputs}) {{",
            *(f"  {_node(node)}" for node in definition.node_def),
            *(f"  run {node}" for _, node in sorted(definition.control_ret.items())),
            *(f"  return {arg.name} = {definition.ret.get(arg.name, '?')}" for arg in signature.output_arg),
            "}",
        ]
    )


def graph_debug_string(graph: GraphDef) -> str:
    """Returns the graph's library, and then its nodes."""
    links = [f"gradient of {link.function_name} = {link.gradient_func}" for link in graph.library.gradient]
    parts = [*map(function_debug_string, graph.library.function), _join(links), _join(map(_node, graph.node))]
    return "\n".join(filter(None, parts))


def _join(lines: Iterable[str]) -> str:
    """Escapes what could break a line or command a terminal."""
    return "".join(_printable(line) + "\n" for line in lines)


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _bracket(items: Iterable[str]) -> str:
    return f"[{text}]" if (text := ", ".join(items)) else ""


def _abbreviate(shown: Iterable[str], count: int) -> str:
    rest = [f"... {count - _SHOWN_ITEMS} more"] if count > _SHOWN_ITEMS else []
    return f"[{', '.join([*shown, *rest])}]"


def _argument(arg: OpDef.ArgDef) -> str:
    count = f"{arg.number_attr} * " if arg.number_attr else ""
    return f"{arg.name}: {count}{arg.type_list_attr or arg.type_attr or _dtype(arg.type)}"


def _shape(definition: FunctionDef, position: int) -> str:
    attrs = definition.arg_attr[position].attr if position in definition.arg_attr else {}
    shapes = attrs["_output_shapes"].list.shape[:1] if "_output_shapes" in attrs else []
    return "".join(_item("shape", shape) for shape in shapes if not shape.unknown_rank)


def _node(node: NodeDef) -> str:
    data = ", ".join(text for text in node.input if not text.startswith("^"))
    controls = ", ".join(text[1:] for text in node.input if text.startswith("^"))
    device = f" on {node.device}" if node.device else ""
    return f"{node.name} = {node.op}{_attrs(node.attr)}({data}){device}{controls and ' after ' + controls}"


def _attrs(attrs: Mapping[str, AttrValue]) -> str:
    return _bracket(f"{name}={_value(value)}" for name, value in sorted(attrs.items()))


def _value(value: AttrValue) -> str:
    field = value.WhichOneof("value")
    if field is not None and field != "list":
        return _item(field, getattr(value, field))
    lists = value.list.ListFields()
    return (
        "".join(
            _abbreviate((_item(kind.name, item) for item in items[:_SHOWN_ITEMS]), len(items))
            for kind, items in lists
        )
        or "[]"
    )


def _item(field: str, item: Any) -> str:
    match field:
        case "s":
            return _bytes(item)
        case "f":
            return f"{item:.7g}"
        case "type":
            return _dtype(item)
        case "shape":
            return tensors.describe_shape(tensors.shape_from_proto(item))
        case "tensor":
            return f"{_dtype(item.dtype)}{_item('shape', item.tensor_shape)} {_elements(item)}"
        case "func":
            return f"{item.name}{_attrs(item.attr)}"
        case "placeholder":
            return f"${item}"
    return str(item)


def _bytes(text: bytes) -> str:
    rest = f"... {len(text) - _SHOWN_BYTES} more bytes" if len(text) > _SHOWN_BYTES else ""
    return repr(text[:_SHOWN_BYTES])[1:] + rest


def _dtype(number: int) -> str:
    if number not in tensor_pb2.DataType.values():
        return f"dtype {number}"
    name = tensor_pb2.DataType.Name(number)
    if name.startswith("DT_Q"):  # `from_enum` gives the plain integers that hold it
        return name.removeprefix("DT_").lower()
    try:
        return dtypes.name(dtypes.from_enum(number)) + ("_ref" if name.endswith("_REF") else "")
    except Error:
        return name.removeprefix("DT_").lower()


def _elements(proto: TensorProto) -> str:
    try:
        _, shape = tensors.declared(proto)
        count = math.prod(shape)
        if not proto.tensor_content:
            # A few listed values can stand for a huge tensor, so only its head is made.
            proto = TensorProto.FromString(proto.SerializeToString())
            proto.tensor_shape.CopyFrom(tensors.shape_to_proto([min(count, _SHOWN_ITEMS)]))
        head = tensors.from_proto(proto).flat[:_SHOWN_ITEMS]
    except Error:
        return "(unreadable)"
    shown = [_bytes(item) if isinstance(item, bytes) else str(item) for item in head]
    return _abbreviate(shown, count) if shape else shown[0]
