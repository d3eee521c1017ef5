"""Maps each op to its rules. A plugin adds to it as the modules in `rules` do:

    @gradient("Cube")
    def cube(op: Site, g: Value) -> Gradients:
        (x,) = op.inputs
        return [g * x * x * 3]

A rule gets the gradient of each output, or None where there is none, and returns one for each input.
It may leave out the last inputs, and what it computes for an input that is not wanted is pruned.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from fnmesh_graph import signatures
from fnmesh_graph.attrs import Attrs
from fnmesh_graph.gradients.body import Body, Value
from fnmesh_graph.gradients.functions import Functions
from fnmesh_graph.gradients.rows import Gradient
from fnmesh_graph.gradients.writing import OVERRIDE
from fnmesh_graph.graph import Node

Gradients: TypeAlias = Sequence[Gradient | None]
Tangents: TypeAlias = Sequence[Value | None]
Rule = TypeVar("Rule", bound=Callable[..., Any])


@dataclass(frozen=True)
class Site:
    """A forward node, as its rule sees it."""

    functions: Functions
    body: Body
    node: Node
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    wanted: Sequence[int]  # the inputs on a differentiated path
    needed: Sequence[int]  # the outputs on one

    @property
    def attrs(self) -> Attrs:
        return self.node.attrs

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def again(self, inputs: Sequence[Value], op: str = "") -> list[Value]:
        """Emits the same op, or one with the same arguments and attributes, on a flat list of other
        inputs.
        """
        args = signatures.signature(self.node.op).input_arg
        ranges = signatures.arg_ranges(args, self.attrs).values()
        grouped = [
            inputs[slots.start : slots.stop] if signatures.is_list(arg) else inputs[slots.start]
            for arg, slots in zip(args, ranges)
        ]
        return self.body.emit_all(op or self.node.op, *grouped, **self.attrs)


GRADIENTS: dict[str, Callable[..., Gradients]] = {}
TANGENTS: dict[str, Callable[..., Tangents]] = {}
TAKES_ROWS: set[str] = set()
CONSTANT: set[str] = set()


def gradient(*ops: str, takes_rows: bool = False) -> Callable[[Rule], Rule]:
    """Declares the reverse rule of ops, or of a name that `_gradient_op_type` gives."""
    if takes_rows:
        TAKES_ROWS.update(ops)
    return _declarer(GRADIENTS, ops, "gradient")


def tangent(*ops: str) -> Callable[[Rule], Rule]:
    """Declares a forward rule, from a tangent or None for each input to one for each output.

    This only saves work: an op without one gets the transpose of its reverse rule.
    """
    return _declarer(TANGENTS, ops, "tangent")


def constant(*ops: str) -> None:
    """Declares that no gradient flows through ops, as through Floor or StopGradient."""
    CONSTANT.update(ops)


def _declarer(table: dict[str, Any], ops: Sequence[str], kind: str) -> Callable[[Rule], Rule]:
    def declare(rule: Rule) -> Rule:
        for op in ops:
            if table.setdefault(op, rule) is not rule:
                raise ValueError(f"{op} already has a {kind} rule")
        return rule

    return declare


def rule_name(node: Node) -> str:
    name: str = node.attrs.get(OVERRIDE, node.op)
    return name


def filled(derivatives: Tangents, values: Sequence[Value]) -> list[Value]:
    """Returns the derivatives with zeros in place of None."""
    return [derivative or value.zeros() for derivative, value in zip(derivatives, values)]


def linear(*ops: str, inputs: slice = slice(1)) -> None:
    """Declares the forward rule of ops that are linear in some of their inputs, taken together."""

    @tangent(*ops)
    def rule(op: Site, *tangents: Value | None) -> Tangents:
        given = list(op.inputs)
        given[inputs] = filled(tangents[inputs], op.inputs[inputs])
        return op.again(given)


def multilinear(*ops: str) -> None:
    """Declares the forward rule of products: ops that are linear in each input by itself."""

    @tangent(*ops)
    def rule(op: Site, *tangents: Value | None) -> Tangents:
        terms = [op.again([*op.inputs[:i], t, *op.inputs[i + 1 :]])[0] for i, t in enumerate(tangents) if t]
        return [op.body.emit("AddN", terms) if len(terms) > 1 else terms[0]]
