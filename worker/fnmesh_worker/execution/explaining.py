"""Says which engine runs each piece of a component, and why, without running anything."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node
from fnmesh_protos.v1.mesh_pb2 import Plan
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis, onnx_piece
from fnmesh_worker.execution.engines import Choice, Chooser, Engine, with_similar
from fnmesh_worker.execution.loop import Loop
from fnmesh_worker.execution.outer_loops import body_for_host
from fnmesh_worker.execution.program import Program
from fnmesh_worker.execution.split import simplified, split
from fnmesh_worker.execution.xla import gpu_piece
from fnmesh_worker.execution.xla.piece import XlaPiece

_SMALL = Choice(Engine.HOST, "it is little work, which NumPy finishes as soon")

# For each node by name, examples of its inputs. None stands for one of which nothing is known.
Examples = Mapping[str, Sequence[Any]]


def pieces(component: Graph, examples: Examples) -> Iterator[Plan.Piece]:
    """Yields the pieces of a component of the current device, stage by stage."""
    for node in component.nodes:
        for body in node.bodies:
            yield from _program(body, examples, {}) if node.op == ops.STAGE else pieces(body, examples)


def _program(graph: Graph, examples: Examples, refusals: Mapping[str, str]) -> Iterator[Plan.Piece]:
    """Follows the choices that `Program` makes."""
    chooser = Chooser(simpler := simplified(graph), refusals)
    listed = {node.name for node in graph.nodes} - chooser.shared
    choices = {node.name: chooser.choose(node) for node in simpler.nodes if node.name in listed}
    for piece in split(graph, refusals).nodes:
        for body in map(analysis.with_constant_operands, piece.bodies):
            own = {node: choices[node.name] for node in body.nodes if node.name in choices}
            engine, inputs = Engine(piece.op), _arguments(body, examples)
            if engine is Engine.HOST:
                yield from _on_host(own, examples)
            elif DEVICE.get().is_gpu and (outside := gpu_piece.foreseen_refusals(body)):
                yield from _program(body, examples, outside)
            elif onnx_piece.is_trivial(body) if engine is Engine.ONNX else _is_small(body, inputs):
                yield from _piece([*own], _SMALL)
            elif engine is Engine.ONNX and (refused := onnx_piece.foreseen_refusals(body, inputs)):
                yield from _program(body, examples, with_similar(body, refused) if refusals else refused)
            else:
                reasons = dict.fromkeys(choice.reason for choice in own.values())
                yield from _piece([*own], Choice(engine, "; ".join(reasons)))


def _on_host(choices: Mapping[Node, Choice], examples: Examples) -> Iterator[Plan.Piece]:
    groups: dict[Choice, list[Node]] = defaultdict(list)
    inner: list[Plan.Piece] = []
    for node, choice in choices.items():
        inputs = examples.get(node.name, ())
        if (
            node.op == ops.WHILE
            and Loop(node, Program).suits_xla(inputs)
            and analysis.is_traceable(node.bodies[0])
        ):
            inner += _piece([node], Choice(Engine.XLA, "the loop is compiled whole, for each shape"))
        else:
            groups[choice].append(node)
            bodies = [body_for_host(node)] if node.op == ops.WHILE else node.bodies
            inner += [piece for body in bodies for piece in _program(body, examples, {})]
    for choice, nodes in groups.items():
        yield from _piece(nodes, choice)
    yield from inner


def _is_small(graph: Graph, inputs: list[Any]) -> bool:
    piece = gpu_piece.GpuPiece(graph, lambda _: Program(graph)) if DEVICE.get().is_gpu else XlaPiece(graph)
    return all(value is not None for value in inputs) and piece.suits_host(inputs)


def _arguments(graph: Graph, examples: Examples) -> list[Any]:
    found = {
        ref.name: value
        for node in graph.nodes
        for ref, value in zip(node.inputs, examples.get(node.name, ()))
        if value is not None
    }
    return [found.get(arg.name) for arg in graph.args]


def _piece(nodes: Sequence[Node], choice: Choice) -> Iterator[Plan.Piece]:
    if names := [node.name for node in nodes if node.op not in ("Const", "Identity", "IdentityN", "NoOp")]:
        yield Plan.Piece(
            device=DEVICE.get().name, engine=choice.engine.value, reason=choice.reason, nodes=names
        )
