"""The nodes that a CPU leaves to the host, and that a GPU compiles with the nodes around them.

On a CPU, a piece's end costs nothing. On a GPU it is a wait, and what the host needs must cross the bus.
"""

from collections import defaultdict
from collections.abc import Container

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref, Variation
from fnmesh_protos.dtypes import STRING, VARIANT
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.xla import counted_loops
from fnmesh_worker.kernels.registry import Backend


def is_lookup(node: Node) -> bool:
    return node.op == "ResourceGather" and not node.attrs["batch_dims"] and node.dtypes[0] != STRING


def lookups(graph: Graph) -> set[str]:
    """Returns the lookups of rows that are worth compiling.

    One whose size depends on data costs a compilation for each size, unless what follows does so anyway.
    """
    computed_from: set[str] = set()
    for node in reversed(graph.nodes):
        computes = node.op not in ops.FREE and analysis.backend(node) in (Backend.EITHER, Backend.XLA)
        if computes or (node.op in ops.FREE and node.name in computed_from):
            computed_from.update(ref.name for ref in node.inputs)
    return {
        node.name
        for node in graph.nodes
        if is_lookup(node) and (node.varying is not Variation.DATA or node.name in computed_from)
    }


def branches(graph: Graph, folded: Container[str]) -> set[str]:
    """Returns the branches that shapes choose, and that hold only what XLA computes."""
    types = graph.dtypes()
    return {
        node.name
        for node in graph.nodes
        if node.op == ops.CASE
        and all(ref.name in folded for ref in (node.inputs[0], *analysis.static_inputs(node)))
        and {STRING, VARIANT}.isdisjoint([*node.dtypes, *(types[ref] for ref in node.inputs)])
        and all(_suits_branch(inner) for body in node.bodies for inner in body.walk())
    }


def _suits_branch(node: Node) -> bool:
    return node.op == ops.CASE or analysis.backend(node) in (Backend.EITHER, Backend.XLA)


def loops_and_lists(graph: Graph, folded: Container[str], refused: Container[str]) -> set[str]:
    """Returns the counted loops and the ops on lists, but for those that share a list with the host."""
    types = graph.dtypes()
    found = _counted_loops(graph, folded)
    neighbours: dict[str, list[str]] = defaultdict(list)
    for node in (node for node in graph.nodes if node.name not in folded):
        used = [*node.dtypes, *(types[ref] for ref in node.inputs)]
        if VARIANT in used and analysis.backend(node) is not Backend.HOST:
            found.add(node.name)
        if STRING in used or node.name in refused:
            found.discard(node.name)
        for ref in node.inputs:
            if types[ref] == VARIANT and ref.name not in folded:
                neighbours[ref.name].append(node.name)
                neighbours[node.name].append(ref.name)
    found -= {ref.name for ref in graph.results if types[ref] == VARIANT}
    on_host = [name for name in neighbours if name not in found]
    while on_host:
        sharing = found.intersection(neighbours[on_host.pop()])
        found -= sharing
        on_host += sharing
    return found


def _counted_loops(graph: Graph, folded: Container[str]) -> set[str]:
    """Returns the loops that XLA can hold and whose steps can be counted, as their gradients' then can."""
    found: set[str] = set()
    known: set[Ref] = set()
    for node in graph.nodes:
        if node.op == ops.WHILE and analysis.is_innermost(node) and analysis.is_traceable(node.bodies[0]):
            at_start = [i for i, ref in enumerate(node.inputs) if ref in known]
            positions, _ = counted_loops.counters(node.bodies[0], at_start)
            if 0 in positions:
                found.add(node.name)
                known.update(Ref(node.name, i) for i in positions)
        elif counted_loops.does_counting(node) and (node.name in folded or known.issuperset(node.inputs)):
            known.update(node.outputs)
    return found
