"""Names traced functions by their content, since TensorFlow's own names collide between processes."""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fnmesh.tensorflow.traces import seeds
from fnmesh.tensorflow.traces.summaries import Summaries
from fnmesh_graph import definitions
from fnmesh_graph.rewrites import fused_ops
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary, NameAttrList, NodeDef
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE

_SERIAL = re.compile(r"^__(?:inference|forward|backward)_+|_\d+(?=_|$)")
# They name functions that only TensorFlow's own gradients use.
_LINKS = ("backward_function_name", "forward_function_name")
_IMPLEMENTING = "fnmesh_implementing"


def implementing(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function, so that a mesh runs one of `fused_ops` in place of its traces.

    The mark is in its name, since TensorFlow's `experimental_implements` refuses one that writes variables.
    """
    function.__name__ = _IMPLEMENTING + op
    return function


def library_of(
    concrete: Any,
    read_from_variables: Sequence[int] = (),
    is_private: bool = False,
    summaries: Summaries | None = None,
    with_shapes: bool = False,
    renews_seeds: bool = False,
) -> tuple[FunctionDefLibrary, dict[str, str]]:
    """Returns the functions that a concrete function needs, itself last, and the new name of each.

    The tensor arguments at the positions `read_from_variables` become resources. A private function gets a
    name that no equal one has, and so shares no state with them.
    `with_shapes` declares the shape of every output, and `renews_seeds` starts new random sequences.
    """
    traced = (*concrete.graph.as_graph_def(add_shapes=with_shapes).library.function, concrete.function_def)
    known = {item.signature.name: FunctionDef.FromString(item.SerializeToString()) for item in traced}
    for position in read_from_variables:
        _read_from_variable(known[concrete.function_def.signature.name], position)
    if summaries is not None:
        summaries.rewrite(known[concrete.function_def.signature.name], known.values())
    if renews_seeds:
        seeds.renew(known.values())
    if is_private:
        known[concrete.function_def.signature.name].attr["_instance"].s = uuid.uuid4().bytes
    names: dict[str, str] = {}
    renamed: dict[str, FunctionDef] = {}

    def visit(name: str) -> str:
        if name not in known:
            return name
        if name not in names:
            definition = known[name]
            for node in definition.node_def:
                if node.op in definitions.callees(node):
                    node.op = visit(node.op)
                for callee in _callee_attrs(node):
                    callee.name = visit(callee.name)
            for link in _LINKS:
                definition.attr.pop(link, None)
            if (own_name := _SERIAL.sub("", name)).startswith(_IMPLEMENTING):
                definition.attr[fused_ops.IMPLEMENTS].s = own_name.removeprefix(_IMPLEMENTING).encode()
            definition.signature.name = ""
            digest = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()[:16]
            names[name] = definition.signature.name = f"{own_name[:100]}_{digest}"
            renamed[names[name]] = definition
        return names[name]

    visit(concrete.function_def.signature.name)
    return FunctionDefLibrary(function=renamed.values()), names


def _read_from_variable(definition: FunctionDef, position: int) -> None:
    arg = definition.signature.input_arg[position]
    name = f"{arg.name}/captured"
    for node in definition.node_def:
        node.input[:] = [f"{name}:value:0" if text == arg.name else text for text in node.input]
    read = NodeDef(name=name, op="ReadVariableOp", input=[arg.name], attr={"dtype": AttrValue(type=arg.type)})
    definition.node_def.insert(0, read)
    arg.type = DT_RESOURCE
    definition.arg_attr.pop(position, None)


def _callee_attrs(node: Any) -> Iterator[NameAttrList]:
    for value in node.attr.values():
        yield from [value.func] if value.HasField("func") else value.list.func
