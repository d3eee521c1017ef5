"""Finds which named variables some functions assign, and which they need a value of."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fnmesh_graph import ops
from fnmesh_graph.attrs import Callee
from fnmesh_graph.definitions import Lookup
from fnmesh_graph.graph import Graph, Ref
from fnmesh_graph.library import shared_name
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.prune import prune

_WORK_WITHOUT_A_VALUE = frozenset(
    {"VarIsInitializedOp", "DestroyResourceOp", "DisableCopyOnRead", ops.RECURSE}
)


class VariableUses(NamedTuple):
    assigned: set[str]
    needed: set[str]


def variable_uses(functions: Iterable[str], lookup: Lookup) -> VariableUses:
    uses = VariableUses(set(), set())
    for name in functions:
        _visit(prune(inline(Callee(name), lookup)), {}, uses)
    return uses


def _visit(graph: Graph, passed: Mapping[Ref, str], uses: VariableUses) -> None:
    handles = dict(passed)
    for node in graph.nodes:
        if node.op == ops.VARIABLE_HANDLE:
            if (name := shared_name(node.op, node.attrs, node.origin)) is not None:
                handles[node.outputs[0]] = name
        elif node.op == "Identity" and node.inputs[0] in handles:
            handles[node.outputs[0]] = handles[node.inputs[0]]
        elif node.bodies:
            operands = node.inputs[node.op == ops.CASE :]
            for body in node.bodies:
                inner = {
                    Ref(arg.name): handles[ref] for arg, ref in zip(body.args, operands) if ref in handles
                }
                _visit(body, inner, uses)
        elif node.op not in _WORK_WITHOUT_A_VALUE:
            found = uses.assigned if node.op == "AssignVariableOp" else uses.needed
            found.update(handles[ref] for ref in node.inputs if ref in handles)
