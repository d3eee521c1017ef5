"""Decides how a model's signatures share its weights, so that memory does not grow with their number."""

import functools
import hashlib
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fnmesh_graph import definitions, ops, signatures
from fnmesh_graph.attrs import functions_in
from fnmesh_graph.graph_defs.catalog import resource_name
from fnmesh_graph.library import Library
from fnmesh_graph.passes.resources import Identity
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, NodeDef
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE

# A packed copy makes a product with a few rows twice as fast. Past this, the memory matters more.
MAX_PACKED_BYTES = 512 << 20


@dataclass(eq=False)
class Writers:
    """The functions of a model that may write. The planner looks through them once, and notes the result."""

    functions: Sequence[str] = ()
    written: Container[Identity] | None = None


def only_reads(functions: Iterable[FunctionDef]) -> bool:
    """Returns whether no function can write to a variable or a table."""
    return not any(map(_may_write, {node.op for function in functions for node in function.node_def}))


def _may_write(op: str) -> bool:
    if not signatures.is_op(op) or op in signatures.RESOURCE_READERS or op == "DisableCopyOnRead":
        return False
    return any(arg.type == DT_RESOURCE for arg in signatures.signature(op).input_arg)


def packed_variables(functions: Iterable[FunctionDef]) -> dict[str, frozenset[str]]:
    """Returns the variables that each function may keep a packed copy of: those that it uses first."""
    seen: set[str] = set()
    room, found = MAX_PACKED_BYTES, {}
    for function in functions:
        own = []
        for name, size in _variables(function):
            if name not in seen and size <= room:
                own.append(name)
                room -= size
            seen.add(name)
        found[function.signature.name] = frozenset(own)
    return found


def _variables(function: FunctionDef) -> Iterator[tuple[str, int]]:
    for node in function.node_def:
        if node.op == ops.VARIABLE_HANDLE and "shape" in node.attr:
            shape = tensors.shape_from_proto(node.attr["shape"].shape)
            if shape is not None and not tensors.is_open(shape):
                yield (
                    resource_name(node.attr),
                    math.prod(shape) * dtypes.from_enum(node.attr["dtype"].type).itemsize,
                )


def first_equals(library: Library, names: Iterable[str]) -> Mapping[str, str]:
    """Maps each function to the first of them that computes the same.

    Keras exports every signature twice.
    """

    @functools.cache
    def digest(name: str) -> bytes:
        if name not in library.entries or name in entered:  # an op, or a recursive call
            return name.encode()
        entered.add(name)
        function = library.find(name)
        local = [
            *(arg.name for arg in function.signature.input_arg),
            *(node.name for node in function.node_def),
        ]
        positions = {own: str(position) for position, own in enumerate(local)}

        def anonymous(text: str) -> str:
            source = definitions.source_name(text)
            return text.replace(source, positions.get(source, source), 1)

        parts = [
            [
                (arg.type, definitions.declared_shape(function, i))
                for i, arg in enumerate(function.signature.input_arg)
            ],
            [(digest(node.op), [*map(anonymous, node.input)], attrs(node)) for node in function.node_def],
            [anonymous(function.ret[arg.name]) for arg in function.signature.output_arg],
            sorted(map(anonymous, function.control_ret.values())),
            [definitions.flag(function, flag) for flag in ("_XlaMustCompile", "_noinline")],
        ]
        return hashlib.sha256(repr(parts).encode()).digest()

    def attrs(node: NodeDef) -> list[tuple[str, object]]:
        return sorted((key, summary(node.attr[key])) for key in node.attr if not key.startswith("_"))

    def summary(value: AttrValue) -> object:
        if callees := functions_in(value):
            return [
                (digest(callee.name), sorted((key, summary(callee.attr[key])) for key in callee.attr))
                for callee in callees
            ]
        return hashlib.sha256(value.SerializeToString(deterministic=True)).digest()

    entered: set[str] = set()
    listed = list(names)
    firsts: dict[bytes, str] = {}
    if len(listed) < 2:
        return dict(zip(listed, listed))
    return {name: firsts.setdefault(digest(name), name) for name in listed}
