"""Runs one device's share of a function: its stages, and the sends and receives between them."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_worker.attempt import Attempt
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution.compiled import Variants
from fnmesh_worker.execution.program import Program
from fnmesh_worker.execution.routine import CONTROL, Control
from fnmesh_worker.execution.tracing import select_branch
from fnmesh_worker.profile import summary

_Step: TypeAlias = Callable[[list[Any], Attempt], Awaitable[Sequence[Any]]]

# Threads are made on demand, and there are enough that long calls leave some for short ones.
THREADS = ThreadPoolExecutor(256, "stage")
# A stage that took no longer than this is not worth the trip to a thread and back.
_QUICK_SECONDS = 0.001
# A member of a loop may get this many steps ahead of another, twice over. It bounds what waits in between.
_STEPS_AHEAD = 16
_TOKEN = np.array(True)


class Component:
    def __init__(self, graph: Graph, device: str) -> None:
        refs = [
            *(Ref(arg.name) for arg in graph.args),
            *(ref for node in graph.nodes for ref in node.outputs),
        ]
        slots = {ref: slot for slot, ref in enumerate(refs)}
        self._results = [slots[ref] for ref in graph.results]
        needed = set(self._results)
        # Each with the slots of its inputs and of the values that end with it. Outputs take new slots.
        self._steps: list[tuple[_Step, list[int], set[int]]] = []
        for node in reversed(graph.nodes):
            inputs = [slots[ref] for ref in node.inputs]
            dead = {*inputs, *(slots[ref] for ref in node.outputs)} - needed
            self._steps.append((_bind(node, device), inputs, dead))
            needed.update(inputs)
        self._steps.reverse()

    async def __call__(self, args: Sequence[Any], attempt: Attempt) -> list[Any]:
        values = list(args)
        for step, inputs, dead in self._steps:
            values += await step([values[slot] for slot in inputs], attempt)
            for slot in dead:
                values[slot] = None
        return [values[slot] for slot in self._results]


def _bind(node: Node, device: str) -> _Step:
    if node.op == ops.STAGE:
        return _Stage(node.bodies[0], device)
    bodies = [Component(body, device) for body in node.bodies]

    async def send(inputs: list[Any], attempt: Attempt) -> Sequence[Any]:
        await attempt.send(node.attrs["channel"], device, node.attrs["peer"], inputs[0])
        return ()

    async def receive(inputs: list[Any], attempt: Attempt) -> Sequence[Any]:
        return [await attempt.receive(node.attrs["channel"], node.attrs["peer"], device)]

    async def branch(inputs: list[Any], attempt: Attempt) -> Sequence[Any]:
        return await bodies[select_branch(inputs[0], len(bodies))](inputs[1:], attempt)

    async def loop(values: list[Any], attempt: Attempt) -> Sequence[Any]:
        for step in itertools.count(1):
            if not values[0]:
                break
            values = await bodies[0](values, attempt)
            if step % _STEPS_AHEAD == 0:
                await _keep_pace(node, device, attempt, wait=step > _STEPS_AHEAD)
        return values

    steps: dict[str, _Step] = {
        ops.SEND: send,
        ops.RECEIVE: receive,
        ops.SHARED_CASE: branch,
        ops.SHARED_WHILE: loop,
    }
    return bodies[0] if node.op == ops.SHARED_CALL else steps[node.op]


async def _keep_pace(loop: Node, device: str, attempt: Attempt, wait: bool) -> None:
    members, first = loop.attrs["members"], loop.attrs["channel"]
    me = members.index(device)
    others = [other for other in range(len(members)) if other != me]
    for other in others:
        await attempt.send(first + me * len(members) + other, device, members[other], _TOKEN)
    for other in others if wait else ():
        await attempt.receive(first + other * len(members) + me, members[other], device)
    await asyncio.sleep(0)


class _Stage:
    """Runs on a thread, unless it is known to be quick for these shapes."""

    def __init__(self, graph: Graph, device: str) -> None:
        self._program = Program(graph)
        self._name = summary(graph)
        self._device = device
        self._quick: object = None

    async def __call__(self, inputs: list[Any], attempt: Attempt) -> Sequence[Any]:
        shapes = [getattr(value, "shape", None) for value in inputs] if self._program.is_steady else None
        # After an eviction, the stage might have to compile again.
        case = (Variants.evictions, shapes)
        if case == self._quick:
            return self._run(inputs, attempt.control, case)
        return await asyncio.get_running_loop().run_in_executor(
            THREADS, self._run, inputs, attempt.control, case
        )

    def _run(self, inputs: list[Any], control: Control, case: object) -> list[Any]:
        CONTROL.set(control)
        DEVICE.set(self._device)
        began = time.perf_counter()
        with np.errstate(all="ignore"):
            outputs = self._program(inputs)
        if control.profile:
            control.profile.add("run", self._name, began, self._device)
        is_quick = self._program.is_steady and time.perf_counter() - began < _QUICK_SECONDS
        self._quick = case if is_quick else None
        return outputs
