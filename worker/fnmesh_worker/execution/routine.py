"""Evaluates a graph node by node. Both the host and the tracer work this way."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from grpc import StatusCode

from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.failures import as_error
from fnmesh_worker.inline_budget import OverBudgetError
from fnmesh_worker.kernels.checks import UntraceableError
from fnmesh_worker.kernels.registry import BoundKernel
from fnmesh_worker.profile import Profile

Step: TypeAlias = Callable[[list[Any]], Sequence[Any]]

# A larger constant is an argument of the compiled code, and not part of it.
LARGE_CONSTANT = 1024


@dataclass(slots=True)
class Control:
    """What the code that runs for one call shares with the rest of the worker."""

    memory_limit: int = 0
    stopped: bool = False
    profile: Profile | None = None
    on_stop: list[Callable[[], None]] = field(default_factory=list)

    def stop(self) -> None:
        self.stopped = True
        for interrupt in self.on_stop.copy():
            interrupt()

    def check(self) -> None:
        if self.stopped:
            raise Error(StatusCode.CANCELLED, "the call was stopped")


CONTROL: ContextVar[Control] = ContextVar("control")


class Routine:
    """A graph with a step for each node. Constants are made once, and values end at their last use."""

    def __init__(self, graph: Graph, bind: Callable[[Node], Step]) -> None:
        slots = {Ref(arg.name): slot for slot, arg in enumerate(graph.args)}
        self._initial: list[Any] = [None] * len(slots)
        bound = []
        for node in graph.nodes:
            inputs = [slots[ref] for ref in node.inputs]
            if node.op in ("Identity", "IdentityN"):
                slots.update(zip(node.outputs, inputs))
                continue
            outputs = slice(len(self._initial), len(self._initial) + len(node.dtypes))
            slots.update(zip(node.outputs, range(outputs.start, outputs.stop)))
            try:
                self._initial += [_constant(node)] if node.op == "Const" else [None] * len(node.dtypes)
                if node.op != "Const":
                    bound.append((node, bind(node), inputs, outputs))
            except Exception as exception:
                raise node.origin.blame(as_error(exception, node.op)) from None
        self._results = [slots[ref] for ref in graph.results]
        needed = set(self._results)
        self._steps: list[tuple[Node, Step, list[int], slice, set[int]]] = []
        for node, step, inputs, outputs in reversed(bound):
            dead = {*inputs, *range(outputs.start, outputs.stop)} - needed
            needed.update(inputs)
            self._steps.append((node, step, inputs, outputs, dead))
        self._steps.reverse()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        control = CONTROL.get()
        values = self._initial.copy()
        values[: len(args)] = args
        for node, step, inputs, outputs, dead in self._steps:
            if control.stopped:
                control.check()
            try:
                values[outputs] = step([values[slot] for slot in inputs])
            except (UntraceableError, OverBudgetError):
                raise
            except Exception as exception:
                raise node.origin.blame(as_error(exception, node.op)) from None
            for slot in dead:
                values[slot] = None
        return [values[slot] for slot in self._results]

    def prepare(self, args: Sequence[Any]) -> None:
        """Builds ahead what the steps would build at their first run. None stands for any value."""
        values = [*args, *self._initial[len(args) :]]
        for _, step, inputs, _, _ in self._steps:
            CONTROL.get().check()
            prepare(step, [values[slot] for slot in inputs])


def prepare(step: Step, inputs: Sequence[Any]) -> None:
    """Prepares a step, if it is of a kind that builds something at its first run."""
    if (method := getattr(step, "prepare", None)) is not None:
        method(inputs)


def on_host(node: Node) -> Step:
    return functools.partial(BoundKernel(node.op, node.attrs), np)


def _constant(node: Node) -> Any:
    (value,) = on_host(node)([])
    return (
        DEVICE.get().put(value) if value.size > LARGE_CONSTANT and dtypes.is_numeric(value.dtype) else value
    )
