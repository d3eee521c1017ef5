"""A graph made ready to run: its pieces, and the loops, branches and calls that the host drives."""

import functools
import threading
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any

from fnmesh_graph import limits, ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos.errors import exhausted
from fnmesh_worker import inline_budget
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.cost_estimate import INSTANT_OPS, TimedStep
from fnmesh_worker.execution.engines import Engine, with_similar
from fnmesh_worker.execution.host_routine import host_routine
from fnmesh_worker.execution.loop import Loop
from fnmesh_worker.execution.onnx_piece import FAILED, OnnxPiece, is_trivial
from fnmesh_worker.execution.routine import Routine, Step, on_host
from fnmesh_worker.execution.split import split
from fnmesh_worker.execution.xla import gpu_piece
from fnmesh_worker.execution.xla.must_compile import require_compilable
from fnmesh_worker.execution.xla.piece import XlaPiece
from fnmesh_worker.execution.xla.tracing import select_branch
from fnmesh_worker.kernels.registry import static_slots


class _Recursion(threading.local):
    depth = 0


_recursion = _Recursion()


class Program:
    def __init__(
        self,
        graph: Graph,
        enclosing: Mapping[str, Step] | None = None,
        budgeted: bool = False,
        refusals: Mapping[str, str] | None = None,
        for_host: Collection[int] = (),
    ) -> None:
        """`enclosing` holds the calls around it, and `refusals` the nodes that their piece cannot take.

        If it is `budgeted`, each step checks its estimated time, so that the program can run inline.
        `for_host` has the positions of the results that only the host will use.
        """
        require_compilable(graph)
        self._graph = graph
        self._enclosing = enclosing or {}
        self._budgeted = budgeted
        self._refusals = refusals or {}
        self._for_host = for_host

    @functools.cached_property
    def _routine(self) -> Routine:
        inline_budget.require()
        pieces = split(self._graph, self._refusals)
        leaving = analysis.unused_results(pieces, self._for_host)
        return Routine(pieces, lambda piece: self._bind_piece(piece, leaving))

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        return self._routine(args)

    def prepare(self, args: Sequence[Any]) -> None:
        self._routine.prepare(args)

    def _bind_piece(self, piece: Node, for_host: Collection[Ref]) -> Step:
        engine, (graph,) = Engine(piece.op), piece.bodies
        if engine is Engine.HOST or (engine is Engine.ONNX and is_trivial(graph)):
            # A session that failed keeps its own packed weights, and a second copy would double them.
            packs = FAILED not in self._refusals.values()
            graph = analysis.with_constant_operands(graph, packs)
            constants = {arg.name for arg in graph.args if arg.is_constant}
            constants.update(node.name for node in graph.nodes if node.op == "Const")
            return host_routine(graph, functools.partial(self._bind_on_host, constants))
        without = functools.partial(self._without, graph)
        if DEVICE.get().is_gpu:
            if refused := gpu_piece.foreseen_refusals(graph):
                return without(refused)
            return gpu_piece.GpuPiece(
                graph, without, {ref.output for ref in piece.outputs if ref in for_host}
            )
        step = XlaPiece(graph) if engine is Engine.XLA else OnnxPiece(graph, without)
        changing = [position for position, arg in enumerate(graph.args) if not arg.is_constant]
        return TimedStep(step, step.static, changing) if self._budgeted else step

    def _without(self, graph: Graph, refusals: Mapping[str, str]) -> Step:
        """Runs a piece with some of its nodes between smaller pieces."""
        refusals = with_similar(graph, refusals) if self._refusals else refusals
        return Program(graph, self._enclosing, self._budgeted, refusals)

    def _bind_on_host(self, constants: Container[str], node: Node) -> Step:
        step = _bind_on_host(node, self._enclosing)
        if not self._budgeted or node.op in INSTANT_OPS:
            return step
        changing = [slot for slot, ref in enumerate(node.inputs) if ref.name not in constants]
        static = () if node.bodies else static_slots(node.op, node.attrs)
        return TimedStep(step, [slot for slot in static if slot in changing], changing, node.op)


class _Branches:
    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs = programs

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self._programs[select_branch(inputs[0], len(self._programs))](inputs[1:])

    def prepare(self, inputs: Sequence[Any]) -> None:
        for program in self._programs:
            program.prepare(inputs[1:])


def _bind_on_host(node: Node, enclosing: Mapping[str, Step]) -> Step:
    match node.op:
        case ops.WHILE:
            return Loop(node, functools.partial(Program, enclosing=enclosing))
        case ops.CASE:
            return _Branches([Program(body, enclosing) for body in node.bodies])
        case ops.CALL:
            body: Step = Program(
                node.bodies[0], {**enclosing, node.attrs["function"]: lambda args: body(args)}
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
