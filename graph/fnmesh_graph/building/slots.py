"""The tensors that a node takes and gives, where a dtype may still be a placeholder."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from fnmesh_graph import attrs, ops, signatures
from fnmesh_graph.building.attributes import Placeholder
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, OpDef
from fnmesh_protos.tf.tensor_pb2 import DataType

EdgeType: TypeAlias = DType | Placeholder


class Slot(NamedTuple):
    """One tensor of an argument, which is a list of them or a single one."""

    arg: str
    position: int
    dtype: EdgeType
    is_ref: bool


def type_name(dtype: EdgeType) -> str:
    return str(dtype) if isinstance(dtype, Placeholder) else dtypes.name(dtype)


def same_type(a: EdgeType, b: EdgeType) -> bool:
    # NumPy would try to read a placeholder as a dtype.
    return type_name(a) == type_name(b)


def find_signature(op: str, functions: Mapping[str, FunctionDef]) -> OpDef:
    if op in functions:
        return functions[op].signature
    if not signatures.is_op(op) or op in ops.INTERNAL:
        raise not_found(f"no op or function is named {op!r}; op names are TensorFlow's, such as MatMul")
    return signatures.signature(op)


def slots(signature: OpDef, args: Iterable[OpDef.ArgDef], given: Mapping[str, AttrValue]) -> list[Slot]:
    """Returns the tensors of some arguments of a signature, in order."""

    def lookup(name: str) -> AttrValue:
        if name in given:
            return given[name]
        for attr in signature.attr:
            if attr.name == name and attr.HasField("default_value"):
                return attr.default_value
        raise invalid(f"{signature.name} needs the attribute {name!r}; set it on the node")

    def size(name: str, kind: str) -> Any:
        if lookup(name).placeholder:
            raise invalid(f"the attribute {name!r} sets the length of a list of tensors; give it a value")
        return attrs.decode(lookup(name), kind)

    def of(arg: OpDef.ArgDef) -> list[Slot]:
        if arg.type_list_attr:
            listed = size(arg.type_list_attr, "list(type)")
            return [Slot(arg.name, position, dtype, arg.is_ref) for position, dtype in enumerate(listed)]
        count = size(arg.number_attr, "int") if arg.number_attr else 1
        if not 0 <= count <= signatures.MAX_LIST_LENGTH:
            raise invalid(f"{arg.name!r} is a list of {count} tensors; keep to {signatures.MAX_LIST_LENGTH}")
        value = lookup(arg.type_attr) if arg.type_attr else AttrValue(type=arg.type)
        dtype = Placeholder(value.placeholder) if value.placeholder else attrs.decode(value, "type")
        is_ref = arg.is_ref or DataType.Name(value.type).endswith("_REF")
        return [Slot(arg.name, position, dtype, is_ref) for position in range(count)]

    return [slot for arg in args for slot in of(arg)]
