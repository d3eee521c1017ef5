"""A graph made ready to run: its pieces, and the loops, branches and calls that the host drives."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fnmesh_graph import limits, ops
from fnmesh_graph.graph import Graph, Node
from fnmesh_protos.errors import exhausted
from fnmesh_worker.execution.loop import Loop
from fnmesh_worker.execution.must_compile import require_compilable
from fnmesh_worker.execution.pace import Paced
from fnmesh_worker.execution.piece import Piece
from fnmesh_worker.execution.routine import Routine, Step, on_host
from fnmesh_worker.execution.split import XLA_PIECE, split
from fnmesh_worker.execution.tracing import select_branch
from fnmesh_worker.kernels.registry import static_slots


class _Recursion(threading.local):
    depth = 0


_recursion = _Recursion()


class Program:
    def __init__(
        self,
        graph: Graph,
        varying: bool = False,
        enclosing: Mapping[str, Step] | None = None,
        paced: bool = False,
    ) -> None:
        """`varying` says that data decides the arguments' shapes. `enclosing` holds the calls around it.

        If it is `paced`, each step asks for its time, so that the program can run in haste.
        """
        require_compilable(graph)
        self._graph = graph
        self._varying = varying
        self._enclosing = enclosing or {}
        self._paced = paced

    @functools.cached_property
    def _routine(self) -> Routine:
        return Routine(split(self._graph), self._bind_piece)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        return self._routine(args)

    def _bind_piece(self, piece: Node) -> Step:
        varying = self._varying or piece.attrs["varying"]
        if piece.op == XLA_PIECE:
            step = Piece(piece.bodies[0], varying)
            return Paced(step, step.static) if self._paced else step

        def bind(node: Node) -> Step:
            step = _bind_on_host(node, varying, self._enclosing)
            if not self._paced:
                return step
            return Paced(step, () if node.bodies else static_slots(node.op, node.attrs))

        return Routine(piece.bodies[0], bind)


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
