"""Wraps runs of nodes into nodes with bodies."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_protos.dtypes import DType


def group(
    name: str,
    op: str,
    nodes: Sequence[Node],
    wanted: Container[Ref],
    dtypes: Mapping[Ref, DType],
    declarations: Mapping[Ref, Arg],
) -> tuple[Node, list[Ref]]:
    """Returns one node that does the work of `nodes`, and the `wanted` outputs of theirs that its outputs
    stand for.

    Its inputs name values as `nodes` did; `rewire` points them at their new producers.
    """
    inside = {node.name for node in nodes}
    inputs = list(dict.fromkeys(ref for node in nodes for ref in node.inputs if ref.name not in inside))
    args = {ref: Ref(f"{ref.name}:{ref.output}") for ref in inputs}
    outputs = [ref for node in nodes for ref in node.outputs if ref in wanted]
    body = Graph(
        tuple(replace(declarations.get(ref) or Arg("", dtypes[ref]), name=args[ref].name) for ref in inputs),
        tuple(rewire(node, args) for node in nodes),
        tuple(outputs),
    )
    return Node(name, op, tuple(inputs), tuple(dtypes[ref] for ref in outputs), bodies=(body,)), outputs


def rewire(node: Node, moved: Mapping[Ref, Ref]) -> Node:
    inputs = tuple(moved.get(ref, ref) for ref in node.inputs)
    return node if inputs == node.inputs else replace(node, inputs=inputs)
