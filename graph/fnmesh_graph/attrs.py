"""Attribute values as plain Python values.

A string is a `str` (see `as_bytes`), a type is a NumPy dtype, a shape is a tuple with -1 for an unknown
size or None for an unknown rank, and a list is a tuple. A tensor stays a TensorProto, since only a
worker needs its elements.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import invalid
from fnmesh_protos.tf.graph_pb2 import AttrValue, NameAttrList

Attrs: TypeAlias = Mapping[str, Any]

# The AttrValue field for each attribute type that a signature can declare.
FIELDS = {
    "string": "s",
    "int": "i",
    "float": "f",
    "bool": "b",
    "type": "type",
    "shape": "shape",
    "tensor": "tensor",
    "func": "func",
}


@dataclass(frozen=True)
class Callee:
    """A function named by an attribute, with values for its own attributes."""

    name: str
    attrs: Mapping[str, AttrValue] = field(default_factory=dict)

    @property
    def key(self) -> Hashable:
        """Equal for equal callees. Messages cannot be hashed, and a map has no order."""
        values = [(name, self.attrs[name].SerializeToString(deterministic=True)) for name in self.attrs]
        return self.name, *sorted(values)


def functions_in(value: AttrValue) -> Sequence[NameAttrList]:
    """Returns the functions that a value names: one, a list of them, or none."""
    return [value.func] if value.HasField("func") else value.list.func


def as_bytes(text: str) -> bytes:
    """Returns the exact bytes of a string attribute, which need not be UTF-8."""
    return text.encode(errors="surrogateescape")


def decode(value: AttrValue, kind: str) -> Any:
    """Reads a value of a declared type, such as "int" or "list(type)"."""
    is_list = kind.startswith("list(")
    name = FIELDS.get(kind[5:-1] if is_list else kind)
    held = value.WhichOneof("value")
    if name is None:
        raise invalid(f"{kind!r} is not an attribute type")
    if not is_list:
        if held != name:
            raise invalid(f"expected a value of type {kind}, in field {name!r}, but field {held!r} is set")
        return _decode_item(name, getattr(value, name))
    if held not in ("list", None) or any(other.name != name for other, _ in value.list.ListFields()):
        raise invalid(f"expected a value of type {kind}")
    return tuple(_decode_item(name, item) for item in getattr(value.list, name))


def encode(value: Any, kind: str) -> AttrValue:
    if kind.startswith("list("):
        name = FIELDS[kind[5:-1]]
        return AttrValue(list=AttrValue.ListValue(**{name: [_encode_item(name, item) for item in value]}))
    return AttrValue(**{FIELDS[kind]: _encode_item(FIELDS[kind], value)})


def _decode_item(name: str, item: Any) -> Any:
    match name:
        case "s":
            return item.decode(errors="surrogateescape")
        case "type":
            return dtypes.from_enum(item)
        case "shape":
            return tensors.shape_from_proto(item)
        case "tensor":
            tensors.declared(item)
            return item
        case "func":
            return Callee(item.name, item.attr)
    return item


def _encode_item(name: str, item: Any) -> Any:
    match name:
        case "s":
            return item if isinstance(item, bytes) else as_bytes(item)
        case "type":
            return dtypes.to_enum(item)
        case "shape":
            return tensors.shape_to_proto(item)
        case "func":
            return {"name": item.name, "attr": item.attrs}
    return item
