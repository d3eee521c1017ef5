"""Replaces SymbolicGradient nodes with calls of derived functions."""

from collections.abc import Callable

from fnmesh_graph import signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.definitions import Lookup
from fnmesh_graph.gradients.body import Body
from fnmesh_graph.gradients.derivatives import vjp
from fnmesh_graph.gradients.functions import CALL, Functions
from fnmesh_graph.graph import Node
from fnmesh_protos.errors import Error, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, NodeDef

_OP = "SymbolicGradient"


class Expander:
    """Expands SymbolicGradient nodes.

    Its `functions` see every definition expanded, and hold those that expanding made.
    """

    def __init__(self, lookup: Lookup, gradient_of: Callable[[str], str]) -> None:
        self.functions = Functions(lambda name: self.expand(lookup(name)), gradient_of)
        self._expanded: dict[str, FunctionDef] = {}
        self._under_way: set[str] = set()

    def expand(self, definition: FunctionDef) -> FunctionDef:
        name = definition.signature.name
        if all(node.op != _OP for node in definition.node_def):
            return definition
        if name not in self._expanded:
            if name in self._under_way:
                raise invalid(f"{name!r} needs its own gradient; a {_OP} in it must name another function")
            self._under_way.add(name)
            copy = FunctionDef.FromString(definition.SerializeToString())
            for node in copy.node_def:
                try:
                    if node.op == _OP:
                        self._replace(node)
                except Error as error:
                    raise error.at(function=name, node=node.name) from None
            self._expanded[name] = copy
        return self._expanded[name]

    def _replace(self, node: NodeDef) -> None:
        """Turns a SymbolicGradient node into a call.

        A call has the same attributes and the same name for its outputs.
        """
        callee = Callee(node.attr["f"].func.name, dict(node.attr["f"].func.attr))
        if any(value.HasField("placeholder") for value in callee.attrs.values()):
            raise unimplemented(f"the `f` of a {_OP} cannot have placeholder attributes; give their values")
        derived = vjp(self.functions, self._function_of(callee) if signatures.is_op(callee.name) else callee)
        node.op = CALL
        node.attr["f"].CopyFrom(AttrValue(func={"name": derived.name}))

    def _function_of(self, op: Callee) -> Callee:
        signature, body = signatures.signature(op.name), Body()
        attrs = signatures.resolve_attrs(signature, op.attrs)
        args = [body.arg(dtype) for dtype in signatures.flat_dtypes(signature.input_arg, attrs)]
        types = signatures.flat_dtypes(signature.output_arg, attrs)
        node = body.add(Node(op.name, op.name, tuple(arg.ref for arg in args), types, attrs))
        return self.functions.define(
            body.graph(args, [body.value(ref) for ref in node.outputs]), op.name, "op"
        )
