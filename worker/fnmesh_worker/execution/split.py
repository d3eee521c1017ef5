"""Splits a stage into pieces that XLA can compile and the work that the host does between them.

Even levels are the host's and odd ones are XLA's. A node takes the first level of its kind after its
inputs; a value that decides a shape must come from an earlier piece, which makes it part of the key
of this one. Foldable nodes belong to no level: every piece computes those that it needs.
"""

from collections import defaultdict
from dataclasses import replace

from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.grouping import group, rewire
from fnmesh_protos.dtypes import STRING, VARIANT
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.kernels.registry import Backend

HOST_PIECE, XLA_PIECE = "host piece", "XLA piece"


def split(graph: Graph) -> Graph:
    """A graph of pieces and large constants. A piece is `varying` if data decides its shapes."""
    types, folded, deciders = graph.dtypes(), analysis.foldable(graph), analysis.shape_deciders(graph)
    consumed = {ref.name for node in graph.nodes for ref in node.inputs}
    results = {ref.name for ref in graph.results}
    levels: dict[str, int] = defaultdict(int)
    members: dict[int, list[Node]] = defaultdict(list)
    varying: set[Ref] = set()
    steps = [node for node in graph.nodes if analysis.is_large_constant(node)]
    constants = {node.name for node in steps}

    def on_host(node: Node) -> bool:
        used = [*node.dtypes, *(types[ref] for ref in node.inputs if ref.name not in folded)]
        if analysis.backend(node) is Backend.HOST or STRING in used or VARIANT in used:
            return True
        if analysis.backend(node) is Backend.HOST_OUTSIDE_LOOPS and not _gathers_from_gpu(node):
            # A stitch at known indices costs no further compilation, and must not cut a piece in two.
            static = analysis.static_inputs(node)
            if not static or any(ref.name not in folded for ref in static):
                return True
        return node.name in deciders and all(dtype.kind in "iub" for dtype in used)

    for node in graph.nodes:
        if node.name in constants:
            continue
        level = max((levels[name] for name in node.sources), default=0)
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        if node.name in folded:
            if node.name in results or node.name not in consumed:
                members[level].append(node)
        elif on_host(node):
            level += level % 2
            members[level].append(node)
            if (
                analysis.backend(node) is Backend.HOST
                and not analysis.is_control_flow(node)
                and node.name not in deciders
            ):
                # Unique's second output has the shape of its input.
                varying.update(node.outputs[:1] if node.op == "Unique" else node.outputs)
        else:
            keyed = [ref.name for ref in analysis.static_inputs(node) if ref.name not in folded]
            level = max([level, *(levels[name] + 1 for name in keyed)]) | 1
            members[level].append(node)
        levels[node.name] = level

    pieces = _with_folded_inputs(graph, members, folded)
    wanted = {
        ref
        for level, nodes in pieces.items()
        for node in nodes
        for ref in node.inputs
        if ref.name not in folded and levels[ref.name] != level
    }
    wanted.update(graph.results)
    moved: dict[Ref, Ref] = {}
    for level, nodes in pieces.items():
        own = {ref for node in members[level] for ref in node.outputs if ref in wanted}
        piece, outputs = group(f"piece:{level}", XLA_PIECE if level % 2 else HOST_PIECE, nodes, own, types)
        tainted = any(ref in varying for node in nodes for ref in (*node.inputs, *node.outputs))
        steps.append(replace(rewire(piece, moved), attrs={"varying": tainted}))
        moved.update(zip(outputs, piece.outputs))
    return Graph(graph.args, tuple(steps), tuple(moved.get(ref, ref) for ref in graph.results))


def _gathers_from_gpu(node: Node) -> bool:
    """Whether it picks something other than rows, for which the host would need the whole variable."""
    return DEVICE.get().is_gpu and (
        node.op == "ResourceGatherNd" or (node.op == "ResourceGather" and node.attrs["batch_dims"] != 0)
    )


def _with_folded_inputs(
    graph: Graph, members: dict[int, list[Node]], folded: set[str]
) -> dict[int, list[Node]]:
    positions = {node.name: position for position, node in enumerate(graph.nodes)}
    pieces = {}
    for level in sorted(members):
        pending = list(members[level])
        included = {positions[node.name] for node in pending}
        while pending:
            for ref in pending.pop().inputs:
                if ref.name in folded and positions[ref.name] not in included:
                    included.add(positions[ref.name])
                    pending.append(graph.nodes[positions[ref.name]])
        pieces[level] = [graph.nodes[position] for position in sorted(included)]
    return pieces
