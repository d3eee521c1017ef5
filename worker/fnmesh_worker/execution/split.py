"""Splits a stage into pieces, each of which one engine runs.

Levels go to the host, to XLA and to ONNX Runtime in turn. A node takes the first level of its engine after
its inputs. For XLA, a value that decides a shape must come from an earlier piece, which makes it part of the
key of this one. Shared nodes belong to no level: every piece computes those that it needs.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.grouping import group, rewire
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.engines import Chooser, Engine, suits_onnx
from fnmesh_worker.execution.onnx_piece import is_trivial
from fnmesh_worker.execution.simplifying.idioms import without_idioms
from fnmesh_worker.execution.simplifying.masks import with_masks_on_gpu
from fnmesh_worker.execution.simplifying.repeats import without_repeats
from fnmesh_worker.execution.simplifying.slices import with_dynamic_positions

_TURNS = list(Engine)
# XLA's time to compile grows with the square of the longest chain of nodes, so longer ones are cut.
_LONGEST_XLA_CHAIN = 1000


def split(graph: Graph, refusals: Mapping[str, str]) -> Graph:
    """Returns a graph of large constants and of pieces, whose op is the value of their `Engine`."""
    graph = simplified(graph)
    steps = [node for node in graph.nodes if analysis.is_large_constant(node)]
    chooser = Chooser(graph, refusals)
    levels, members = _find_levels(graph, chooser, {node.name for node in steps})
    _postpone_sessions(graph, levels, members, chooser.shared)
    pieces = _with_shared_inputs(graph, members, chooser.shared)
    wanted = {
        ref
        for level, nodes in pieces.items()
        for node in nodes
        for ref in node.inputs
        if ref.name not in chooser.shared and levels[ref.name] != level
    }
    wanted.update(graph.results)
    types, declarations = graph.dtypes(), {**analysis.from_variables(graph), **graph.declarations()}
    moved: dict[Ref, Ref] = {}
    for level, nodes in pieces.items():
        own = {ref for node in members[level] for ref in node.outputs if ref in wanted}
        engine = _TURNS[level % len(_TURNS)]
        piece, outputs = group(f"piece:{level}", engine.value, nodes, own, types, declarations)
        steps.append(rewire(piece, moved))
        moved.update(zip(outputs, piece.outputs))
    return Graph(graph.args, tuple(steps), tuple(moved.get(ref, ref) for ref in graph.results))


def simplified(graph: Graph) -> Graph:
    """Returns the graph in a form that takes fewer pieces and compilations. Its nodes keep their names."""
    return with_dynamic_positions(with_masks_on_gpu(without_repeats(without_idioms(graph))))


def _find_levels(
    graph: Graph, chooser: Chooser, constants: set[str]
) -> tuple[dict[str, int], dict[int, list[Node]]]:
    """Returns the level of each node, and the nodes that belong to each level."""
    consumed = {ref.name for node in graph.nodes for ref in node.inputs}
    results = {ref.name for ref in graph.results}
    levels: dict[str, int] = defaultdict(int)
    chains: dict[str, int] = defaultdict(int)  # the longest that ends at a node, within its level
    members: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.name in constants:
            continue
        level = max((levels[name] for name in node.sources), default=0)
        if node.name in chooser.shared:
            if node.name in results or (node.name not in consumed and not chooser.reads_constant(node)):
                if _TURNS[level % len(_TURNS)] is Engine.XLA and suits_onnx(node):
                    level = _next_turn(level, Engine.HOST)
                members[level].append(node)
        else:
            engine = chooser.choose(node).engine
            if engine is Engine.XLA:
                keyed = [ref.name for ref in analysis.static_inputs(node) if ref.name not in chooser.shared]
                level = _next_turn(max([level, *(levels[name] + 1 for name in keyed)]), engine)
                chain = 1 + max((chains[name] for name in node.sources if levels[name] == level), default=0)
                level, chains[node.name] = (level, chain) if chain <= _LONGEST_XLA_CHAIN else (level + 1, 1)
            level = _next_turn(level, engine)
            members[level].append(node)
        levels[node.name] = level
    return levels, members


def _postpone_sessions(
    graph: Graph, levels: dict[str, int], members: dict[int, list[Node]], shared: set[str]
) -> None:
    """Moves a session's work into the next session, if what cannot wait is too little to need one."""
    sessions = sorted(level for level in members if _TURNS[level % len(_TURNS)] is Engine.ONNX)
    nodes = {node.name: node for node in graph.nodes}
    for level, later in itertools.pairwise(sessions):
        pending = [node for between in range(level + 1, later) for node in members.get(between, ())]
        urgent: set[str] = set()
        while pending:
            for name in pending.pop().sources:
                if name in nodes and name not in urgent and (name in shared or levels[name] >= level):
                    urgent.add(name)
                    pending.append(nodes[name])
        staying = [node for node in members[level] if node.name in urgent]
        if is_trivial(Graph((), tuple(staying), ())):
            waiting = [node for node in members[level] if node.name not in urgent]
            levels.update((node.name, later) for node in waiting)
            members[later] += waiting
            members[level] = staying
            if not staying:
                del members[level]


def _next_turn(level: int, engine: Engine) -> int:
    return level + (_TURNS.index(engine) - level) % len(_TURNS)


def _with_shared_inputs(
    graph: Graph, members: dict[int, list[Node]], shared: set[str]
) -> dict[int, list[Node]]:
    positions = {node.name: position for position, node in enumerate(graph.nodes)}
    pieces = {}
    for level in sorted(members):
        pending = list(members[level])
        included = {positions[node.name] for node in pending}
        while pending:
            for ref in pending.pop().inputs:
                if ref.name in shared and positions[ref.name] not in included:
                    included.add(positions[ref.name])
                    pending.append(graph.nodes[positions[ref.name]])
        pieces[level] = [graph.nodes[position] for position in sorted(included)]
    return pieces
