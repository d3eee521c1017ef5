"""A graph made ready to run: its pieces, and the loops, branches and calls that the host drives."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fnmesh_graph import limits, ops
from fnmesh_graph.graph import Graph, Node
from fnmesh_protos.errors import exhausted
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.loop import Loop
from fnmesh_worker.execution.must_compile import require_compilable
from fnmesh_worker.execution.piece import Piece
from fnmesh_worker.execution.routine import Routine, Step, on_host
from fnmesh_worker.execution.split import XLA_PIECE, split
from fnmesh_worker.execution.tracing import select_branch
from fnmesh_worker.kernels.registry import Backend


class _Recursion(threading.local):
    depth = 0


_recursion = _Recursion()


class Program:
    def __init__(
        self, graph: Graph, varying: bool = False, enclosing: Mapping[str, Step] | None = None
    ) -> None:
        """`varying` says that data decides the arguments' shapes. `enclosing` holds the calls around it."""
        require_compilable(graph)
        self._graph = graph
        self._varying = varying
        self._enclosing = enclosing or {}
        # Whether equal shapes mean equal work.
        self.is_steady = all(
            analysis.backend(node) is not Backend.HOST or node.name in self._folded for node in graph.nodes
        ) and not analysis.static_args(graph)

    @functools.cached_property
    def _folded(self) -> set[str]:
        return analysis.foldable(self._graph)

    @functools.cached_property
    def _routine(self) -> Routine:
        return Routine(split(self._graph), self._bind_piece)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        return self._routine(args)

    def _bind_piece(self, piece: Node) -> Step:
        varying = self._varying or piece.attrs["varying"]
        if piece.op == XLA_PIECE:
            return Piece(piece.bodies[0], varying)
        return Routine(piece.bodies[0], lambda node: _bind_on_host(node, varying, self._enclosing))


def _bind_on_host(node: Node, varying: bool, enclosing: Mapping[str, Step]) -> Step:
    match node.op:
        case ops.WHILE:
            return Loop(
                node.bodies[0], varying, functools.partial(Program, node.bodies[0], enclosing=enclosing)
            )
        case ops.CASE:
            branches = [Program(body, varying, enclosing) for body in node.bodies]
            return lambda inputs: branches[select_branch(inputs[0], len(branches))](inputs[1:])
        case ops.CALL:
            body: Step = Program(
                node.bodies[0], varying, {**enclosing, node.attrs["function"]: lambda args: body(args)}
            )
            return body
        case ops.RECURSE:
            return functools.partial(_recurse, enclosing[node.attrs["function"]])
    return on_host(node)


def _recurse(call: Callable[[list[Any]], Sequence[Any]], args: list[Any]) -> Sequence[Any]:
    if _recursion.depth >= limits.MAX_RECURSION:
        raise exhausted(
            f"the function calls itself more than {limits.MAX_RECURSION} deep; write it as a loop"
        )
    _recursion.depth += 1
    try:
        return call(args)
    finally:
        _recursion.depth -= 1
