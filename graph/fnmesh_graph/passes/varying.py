"""Marks the nodes whose shapes can differ from one call to the next.

A worker gives those to an engine that does not compile for each shape. Only the graph and its declared
shapes decide, so equal calls to one function always take the same engines.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fnmesh_graph import ops, shard_ops, signatures
from fnmesh_graph.graph import Arg, Graph, Node, Ref, Variation
from fnmesh_protos.dtypes import RESOURCE, VARIANT
from fnmesh_protos.tensors import is_open


class ShapeRule(NamedTuple):
    """The way in which the shapes of an op's outputs depend on the values of its inputs."""

    static_inputs: Sequence[str] = ()  # the inputs whose values decide a shape
    follows_data: bool = False  # whether any value may


_SHAPE_READERS = ops.SHAPE_READERS | {"VariableShape"}
# The outputs whose shapes stay fixed as long as that of the op's first input does, by position.
_SHAPED_BY_FIRST_INPUT = {"Unique": (1,), shard_ops.STITCH: (0,)}


def has_open_shapes(args: Sequence[Arg]) -> bool:
    return any(arg.resizes if arg.dtype == RESOURCE else is_open(arg.shape) for arg in args)


def mark_varying(
    graph: Graph, rules: Mapping[str, ShapeRule], throughout: Variation = Variation.NONE
) -> Graph:
    """Marks the nodes whose shapes depend on data, and gives all other nodes the variation `throughout`."""
    marked = _Marker(rules, has_fixed_args=not throughout).mark(graph, {arg.name for arg in graph.args})
    return mark_all(marked, throughout)


def mark_all(graph: Graph, variation: Variation) -> Graph:
    """Marks each node that is not yet marked."""
    if not variation:
        return graph
    return replace(graph, nodes=tuple(_marked(node, variation) for node in graph.nodes))


def _marked(node: Node, variation: Variation) -> Node:
    bodies = tuple(mark_all(body, variation) for body in node.bodies)
    return replace(node, varying=node.varying or variation, bodies=bodies)


@dataclass(frozen=True)
class _Marker:
    rules: Mapping[str, ShapeRule]
    has_fixed_args: bool

    def mark(self, graph: Graph, data_args: Collection[str]) -> Graph:
        data = set(data_args)  # the nodes and arguments whose values differ between calls
        varying: set[Ref] = set()  # the tensors whose shapes do
        nodes = []
        for node in graph.nodes:
            takes_data = any(ref.name in data for ref in node.inputs)
            takes_varying = not varying.isdisjoint(node.inputs)
            if takes_varying or (takes_data and node.op not in _SHAPE_READERS) or _is_stateful_source(node):
                data.add(node.name)
            if takes_varying or (takes_data and self._starts_variation(node, data)):
                varying.update(_varying_outputs(node, varying))
                data.add(node.name)
                node = _marked(node, Variation.DATA)
            nodes.append(node)
        return replace(graph, nodes=tuple(nodes))

    def _starts_variation(self, node: Node, data: Collection[str]) -> bool:
        if node.bodies:
            # Where the arguments' sizes are open, so are a loop's, whether or not it changes them.
            grows = self.has_fixed_args and _changes_shapes(node)
            return grows or any(self._body_varies(node, body, data) for body in node.bodies)
        if node.op == "TensorListStack":
            return bool(node.attrs["num_elements"] < 0)
        rule = self.rules.get(node.op, ShapeRule())
        if rule.follows_data:
            return (
                any(dtype not in (RESOURCE, VARIANT) for dtype in node.dtypes)
                and node.op != "OptionalGetValue"
            )
        if not rule.static_inputs:
            return False
        ranges = signatures.arg_ranges(signatures.signature(node.op).input_arg, node.attrs)
        return any(node.inputs[slot].name in data for name in rule.static_inputs for slot in ranges[name])

    def _body_varies(self, node: Node, body: Graph, data: Collection[str]) -> bool:
        """Values that a loop carries do not count: XLA slices at a counter without compiling again."""
        operands = node.inputs[node.op == ops.CASE :]
        data_args = {
            arg.name
            for i, (arg, ref) in enumerate(zip(body.args, operands))
            if ref.name in data and arg.dtype != VARIANT and (node.op != ops.WHILE or body.passes_through(i))
        }
        return any(inner.varying for inner in self.mark(body, data_args).nodes)


def _is_stateful_source(node: Node) -> bool:
    return node.op.startswith("Random") or node.op in ("Multinomial", "TruncatedNormal", "Timestamp")


def _changes_shapes(node: Node) -> bool:
    """Returns whether a loop declares that a size of a value that it changes is open."""
    return node.op == ops.WHILE and any(
        shape is not None
        and is_open(shape)
        and dtype not in (RESOURCE, VARIANT)
        and not node.bodies[0].passes_through(i)
        for i, (shape, dtype) in enumerate(zip(node.shapes, node.dtypes))
    )


def _varying_outputs(node: Node, varying: Collection[Ref]) -> list[Ref]:
    fixed = _SHAPED_BY_FIRST_INPUT.get(node.op, ()) if node.inputs[0] not in varying else ()
    return [
        ref
        for ref, dtype in zip(node.outputs, node.dtypes)
        if ref.output not in fixed and (dtype != RESOURCE or node.op == "AssignVariableOp")
    ]
