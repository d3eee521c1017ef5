"""Attributes written and read as plain Python values, on nodes and on functions."""

import numbers
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from fnmesh_graph import attrs
from fnmesh_graph.attrs import Callee
from fnmesh_graph.building import constants
from fnmesh_protos import tensors
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef
from fnmesh_protos.tf.tensor_pb2 import TensorProto

_KINDS = {field: kind for kind, field in attrs.FIELDS.items()}
# In this order, since a bool is an integer and an integer is a real number.
_CLASSES: dict[str, tuple[type, ...]] = {
    "bool": (bool, np.bool_),
    "int": (numbers.Integral,),
    "float": (numbers.Real,),
    "string": (str, bytes),
    "type": (np.dtype, type),
    "tensor": (np.ndarray, TensorProto),
    "func": (Callee, FunctionDef),
}


@dataclass(frozen=True)
class Placeholder:
    """Stands for the enclosing function's attribute of this name, which each call supplies."""

    name: str

    def __str__(self) -> str:
        return f"${self.name}"


def get_attr(definition: FunctionDef, name: str) -> Any:
    """Returns a function's attribute. A list is a list, a shape a tuple, and a tensor an array."""
    if name not in definition.attr:
        raise invalid(f"the function has no attribute {name!r}; set it first").at(
            function=definition.signature.name
        )
    return from_attr_value(definition.attr[name])


def set_attr(definition: FunctionDef, name: str, value: Any, kind: str | None = None) -> None:
    """Sets a function's attribute. `kind`, such as "shape", overrides the type that the value suggests."""
    try:
        encoded = to_attr_value(value, kind)
    except Error as error:
        raise invalid(f"attribute {name!r}: {error.message}").at(function=definition.signature.name) from None
    # By way of bytes, so that the definition may be TensorFlow's own message.
    definition.attr[name].ParseFromString(encoded.SerializeToString())


def from_attr_value(value: AttrValue) -> Any:
    def plain(item: Any, field: str) -> Any:
        return tensors.from_proto(item) if field == "tensor" else item

    match value.WhichOneof("value"):
        case "placeholder":
            return Placeholder(value.placeholder)
        case "list" | None:
            fields = [field.name for field, _ in value.list.ListFields()]
            return [plain(item, f) for f in fields for item in attrs.decode(value, f"list({_KINDS[f]})")]
        case field:
            return plain(attrs.decode(value, _KINDS[field]), field)


def to_attr_value(value: Any, kind: str | None = None) -> AttrValue:
    """Encodes a value as a declared type, such as "list(int)", or else as the type that it suggests."""
    if isinstance(value, AttrValue):
        return value
    if isinstance(value, Placeholder):
        return AttrValue(placeholder=value.name)
    kind = kind or _suggested_kind(value)
    is_list = kind.startswith("list(")
    item_kind = kind[5:-1] if is_list else kind
    if item_kind not in attrs.FIELDS:
        raise invalid(f"{kind!r} is not an attribute type; use one of {', '.join(attrs.FIELDS)}")
    if is_list:
        return attrs.encode([_item(item, item_kind) for item in _sequence(value, kind)], kind)
    return attrs.encode(_item(value, kind), kind)


def _suggested_kind(value: Any) -> str:
    if isinstance(value, list | tuple):
        kinds = {_suggested_kind(item) for item in value} or {"int"}
        kinds = {"float"} if kinds == {"int", "float"} else kinds
        if len(kinds) == 1 and kinds <= _CLASSES.keys():
            return f"list({kinds.pop()})"
    for kind, classes in _CLASSES.items():
        if isinstance(value, classes):
            return kind
    raise invalid(
        f"{reprlib.repr(value)} is no attribute value; give a bool, number, string, dtype, array or "
        "function, or a flat list of one of those"
    )


def _sequence(value: Any, kind: str) -> list[Any]:
    if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    raise invalid(f"expected a {kind}, not {reprlib.repr(value)}; give a list")


def _item(value: Any, kind: str) -> Any:
    match kind:
        case "type":
            return constants.as_dtype(value)
        case "shape" if value is None:
            return None
        case "shape":
            return [-1 if size is None else _item(size, "int") for size in _sequence(value, kind)]
        case "tensor":
            return value if isinstance(value, TensorProto) else tensors.to_proto(constants.as_array(value))
        case "func" if isinstance(value, str | FunctionDef):
            return Callee(value if isinstance(value, str) else value.signature.name)
    if not isinstance(value, _CLASSES[kind]) or (kind != "bool" and isinstance(value, bool)):
        raise invalid(f"expected a value of type {kind}, not {reprlib.repr(value)}")
    item: Any = value
    if kind == "int" and not -(2**63) <= int(item) < 2**63:
        raise invalid(f"{value} does not fit the 64 bits of an int attribute")
    return {"bool": bool, "int": int, "float": float}.get(kind, lambda same: same)(item)
