"""Matches the inputs of one op to its signature, and works out the attributes that they imply."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fnmesh_graph import signatures
from fnmesh_graph.building import constants
from fnmesh_graph.building.attributes import Placeholder, to_attr_value
from fnmesh_graph.building.slots import EdgeType, same_type, slots, type_name
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tf.graph_pb2 import AttrValue, OpDef


@dataclass(frozen=True, eq=False)
class Output:
    """A tensor of a graph under construction."""

    node: str
    index: int
    dtype: EdgeType
    graph: object = field(repr=False)

    @property
    def name(self) -> str:
        return f"{self.node}:{self.index}" if self.index else self.node


@dataclass(frozen=True, eq=False)
class Operation:
    """A node of a graph under construction."""

    node: str
    # One item for each output of the signature: a tensor, or a list of them.
    results: tuple[Output | list[Output], ...]
    graph: object = field(repr=False)

    @property
    def outputs(self) -> list[Output]:
        return list(outputs_in(self.results))


def outputs_in(value: Any) -> Iterator[Output]:
    if isinstance(value, Output):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from outputs_in(item)


def match(
    signature: OpDef, inputs: Sequence[Any], given: Mapping[str, Any]
) -> tuple[list[tuple[Any, EdgeType]], dict[str, AttrValue]]:
    """Returns each input tensor with the dtype that it must have, and every attribute of the node,
    checked.
    """
    args = signature.input_arg
    if len(inputs) != len(args):
        names = ", ".join(arg.name for arg in args)
        raise invalid(
            f"{signature.name} takes {len(args)} inputs ({names}), but {len(inputs)} are given; "
            "pass attributes by keyword"
        )
    groups = [(arg, _items(signature, arg, value)) for arg, value in zip(args, inputs)]
    attrs = _encode(signature, given)
    _infer(signature, groups, attrs)
    _complete(signature, attrs)
    matched = []
    for arg, items in groups:
        wanted = slots(signature, [arg], attrs)
        place = f"input {arg.name!r} of {signature.name}"
        if len(items) != len(wanted):
            raise invalid(f"{place} must be a list of {len(wanted)} tensors, but has {len(items)}")
        for item, slot in zip(items, wanted):
            if (own := _own_type(item)) is not None and not same_type(own, slot.dtype):
                raise invalid(f"{place} must be {type_name(slot.dtype)}, but is {type_name(own)}; add a Cast")
            matched.append((item, slot.dtype))
    return matched, attrs


def _items(signature: OpDef, arg: OpDef.ArgDef, value: Any) -> list[Any]:
    if not signatures.is_list(arg):
        return [value]
    if not isinstance(value, list | tuple):
        raise invalid(f"input {arg.name!r} of {signature.name} is a list of tensors; put it in brackets")
    return list(value)


def _own_type(value: Any) -> EdgeType | None:
    """Returns the dtype of a value that cannot adapt to the op. A list that holds tensors has theirs."""
    first = next(outputs_in(value), None)
    return constants.own_dtype(value) if first is None else first.dtype


def _encode(signature: OpDef, given: Mapping[str, Any]) -> dict[str, AttrValue]:
    kinds = {attr.name: attr.type for attr in signature.attr}
    encoded = {}
    for name, value in given.items():
        if name not in kinds and not name.startswith("_"):
            raise invalid(f"{signature.name} has no attribute {name!r}; it has {', '.join(kinds) or 'none'}")
        try:
            encoded[name] = to_attr_value(value, kinds.get(name))
        except Error as error:
            raise invalid(f"attribute {name!r} of {signature.name}: {error.message}") from None
    return encoded


def _infer(
    signature: OpDef, groups: list[tuple[OpDef.ArgDef, list[Any]]], attrs: dict[str, AttrValue]
) -> None:
    adaptable: dict[str, list[Any]] = {}
    for arg, items in groups:
        types = [_own_type(item) for item in items]
        if arg.number_attr:
            attrs.setdefault(arg.number_attr, AttrValue(i=len(items)))
        if arg.type_list_attr and arg.type_list_attr not in attrs:
            if any(isinstance(dtype, Placeholder) for dtype in types):
                raise invalid(
                    f"input {arg.name!r} of {signature.name} lists its dtypes, and a list cannot hold a "
                    "placeholder; call a function by using it as the op"
                )
            listed = [constants.as_array(item).dtype if t is None else t for item, t in zip(items, types)]
            attrs[arg.type_list_attr] = to_attr_value(listed, "list(type)")
        for item, dtype in zip(items, types) if arg.type_attr else ():
            if dtype is None:
                adaptable.setdefault(arg.type_attr, []).append(item)
            else:
                attrs.setdefault(arg.type_attr, to_attr_value(dtype, "type"))
    for attr in signature.attr:
        if attr.name in adaptable and attr.name not in attrs:
            attrs[attr.name] = AttrValue(type=dtypes.to_enum(_choose(signature, attr, adaptable[attr.name])))


def _choose(signature: OpDef, attr: OpDef.AttrDef, values: list[Any]) -> dtypes.DType:
    """Returns the dtype for an attribute that only Python values bear on."""
    allowed = attr.allowed_values.list.type
    numbers = [attr.default_value.type, *map(dtypes.to_enum, constants.PREFERRED), *allowed]
    candidates = (dtype for n in numbers if n in allowed or not allowed for dtype in _supported(n))
    if (dtype := constants.fitting_dtype(values, candidates)) is None:
        shown = " and ".join(map(reprlib.repr, values[:4]))
        raise invalid(f"no dtype that {signature.name} allows for {attr.name!r} fits {shown}; give tensors")
    return dtype


def _supported(number: int) -> list[dtypes.DType]:
    try:
        return [dtypes.from_enum(number)]
    except Error:
        return []


def _complete(signature: OpDef, attrs: dict[str, AttrValue]) -> None:
    for attr in signature.attr:
        if attr.name not in attrs and not attr.HasField("default_value"):
            raise invalid(f"{signature.name} needs the attribute {attr.name!r}, a {attr.type}; pass it")
        attrs.setdefault(attr.name, attr.default_value)
    # A placeholder's value is checked when a call supplies it.
    known = [attr for attr in signature.attr if not attrs[attr.name].placeholder]
    signatures.resolve_attrs(OpDef(name=signature.name, attr=known), attrs)
