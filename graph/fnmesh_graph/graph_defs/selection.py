"""Finds the nodes that some results need, orders them, and checks their edges."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fnmesh_graph import ordering
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.nodes import BACK_EDGES, MERGES, ImportedNode
from fnmesh_graph.library import no_kernels
from fnmesh_protos.errors import Error, invalid


class Cut(NamedTuple):
    """A function in the making."""

    args: Sequence[ImportedNode]
    nodes: Sequence[ImportedNode]
    results: Sequence[Ref]
    targets: Sequence[str]

    @property
    def roots(self) -> list[str]:
        return [*(ref.name for ref in self.results), *self.targets]


def reach(roots: Iterable[str], find: Callable[[str], ImportedNode | None]) -> dict[str, ImportedNode]:
    """Returns the roots and all that they need. The search stops where `find` gives None."""
    found: dict[str, ImportedNode] = {}
    pending = list(roots)
    while pending:
        name = pending.pop()
        if name not in found and (node := find(name)) is not None:
            found[name] = node
            pending += node.sources
    return found


def prune(cut: Cut) -> Cut:
    needed = reach(cut.roots, {node.name: node for node in cut.nodes}.get)
    return cut._replace(nodes=[node for node in cut.nodes if node.name in needed])


def in_order(nodes: Mapping[str, ImportedNode], positions: Mapping[str, int]) -> list[ImportedNode]:
    """Returns each node after its inputs, a loop's back edges aside, and otherwise as written."""
    names = sorted(nodes, key=positions.__getitem__)
    ranks = {name: rank for rank, name in enumerate(names)}
    sources = [[ranks[source] for source in _forward_sources(nodes[name], nodes)] for name in names]
    try:
        return [nodes[names[rank]] for rank in ordering.topological(sources)]
    except ordering.Cycle as cycle:
        cause = f"the nodes form a cycle outside a loop, {cycle.describe(names)}; use tf.while_loop"
        raise invalid(cause).at(node=names[cycle.positions[0]]) from None


def _forward_sources(node: ImportedNode, nodes: Mapping[str, ImportedNode]) -> list[str]:
    names = [name for name in node.sources if name in nodes]
    if node.op in MERGES:
        return [name for name in names if nodes[name].op not in BACK_EDGES or name in node.after]
    return names


def check(cut: Cut, catalog: Catalog) -> None:
    """Refuses unknown ops and edges that fit no signature, so that the passes can rely on both."""
    if unknown := {node.op: node.name for node in cut.nodes if not catalog.knows(node.op)}:
        raise no_kernels(unknown)
    counts = {node.name: len(catalog.outputs(node)) for node in (*cut.args, *cut.nodes)}
    for node in cut.nodes:
        if len(node.inputs) != (wanted := len(catalog.inputs(node))):
            raise invalid(f"{node.op} takes {wanted} inputs, but has {len(node.inputs)}").at(node=node.name)
        for ref in node.inputs:
            if ref.output >= counts[ref.name]:
                raise missing_output(ref, counts[ref.name]).at(node=node.name)


def missing_output(ref: Ref, count: int) -> Error:
    cure = f"the index must be below {count}" if count else "it has no outputs, so it can only be a target"
    return invalid(f"node {ref.name!r} has no output {ref.output}; {cure}")
