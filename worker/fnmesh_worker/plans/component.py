"""Runs one device's share of a function: its stages, and the sends and receives between them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_worker import devices
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.routine import Control
from fnmesh_worker.execution.xla.tracing import select_branch
from fnmesh_worker.plans.attempt import Attempt
from fnmesh_worker.plans.stage import Stage

_Step: TypeAlias = Callable[[list[Any], Attempt], Awaitable[Sequence[Any]]]

# The devices of a loop exchange a token after this many steps, and wait for the previous one. So none gets
# more than twice as many steps ahead of another, which bounds the tensors that wait between them.
_STEPS_AHEAD = 16
_TOKEN = np.array(True)


class Component:
    def __init__(self, graph: Graph, device: str, for_host: Container[int] = ()) -> None:
        """`for_host` has the positions of the results that only the host will use."""
        leaving = analysis.unused_results(graph, for_host)
        refs = [
            *(Ref(arg.name) for arg in graph.args),
            *(ref for node in graph.nodes for ref in node.outputs),
        ]
        slots = {ref: slot for slot, ref in enumerate(refs)}
        self._results = [slots[ref] for ref in graph.results]
        needed = set(self._results)
        has_peers = any(node.op != ops.STAGE for node in graph.nodes)
        # Each with the slots of its inputs and of the values that end with it. Outputs take new slots.
        self._steps: list[tuple[_Step, list[int], set[int]]] = []
        for nodes in reversed(list(_steps_of(graph.nodes))):
            inputs = [slots[ref] for node in nodes for ref in node.inputs]
            dead = {*inputs, *(slots[ref] for node in nodes for ref in node.outputs)} - needed
            step = (
                _send(nodes, device)
                if nodes[0].op == ops.SEND
                else _bind(nodes[0], device, leaving, has_peers)
            )
            self._steps.append((step, inputs, dead))
            needed.update(inputs)
        self._steps.reverse()

    def prepare(self, args: Sequence[Any], control: Control) -> None:
        """Makes the stages ready to run. None stands for an argument that only a call has."""
        for step, inputs, _ in self._steps:
            if isinstance(step, Stage):
                step.prepare([args[slot] if slot < len(args) else None for slot in inputs], control)

    async def __call__(self, values: list[Any], attempt: Attempt) -> list[Any]:
        """Takes over the list of its arguments, and adds to it the values that it computes."""
        for step, inputs, dead in self._steps:
            values += await step([values[slot] for slot in inputs], attempt)
            for slot in dead:
                values[slot] = None
        return [values[slot] for slot in self._results]


def _steps_of(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yields the nodes of each step.

    The sends to one device that follow a stage make one message, and the latest states are read together.
    """
    for op, run in itertools.groupby(nodes, lambda node: node.op):
        groups: dict[str, list[Node]] = {}
        for node in run:
            key = node.attrs["peer"] if op == ops.SEND else "" if op == ops.LATEST else node.name
            groups.setdefault(key, []).append(node)
        yield from groups.values()


def _send(nodes: Sequence[Node], device: str) -> _Step:
    channels, peer = [node.attrs["channel"] for node in nodes], nodes[0].attrs["peer"]

    async def send(inputs: list[Any], attempt: Attempt) -> Sequence[Any]:
        await attempt.send(channels, device, peer, inputs)
        return ()

    return send


def _bind(node: Node, device: str, for_host: Container[Ref], has_peers: bool) -> _Step:
    if node.op == ops.STAGE:
        leaving = {ref.output for ref in node.outputs if ref in for_host}
        return Stage(node.bodies[0], devices.find(device), leaving, has_peers)
    bodies = [Component(body, device) for body in node.bodies]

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
                await _limit_lead(node, device, attempt, wait=step > _STEPS_AHEAD)
        return values

    async def latest(inputs: list[Any], attempt: Attempt) -> Sequence[Any]:
        await attempt.await_turn()
        return [read() for read in inputs]

    steps: dict[str, _Step] = {
        ops.LATEST: latest,
        ops.RECEIVE: receive,
        ops.SHARED_CASE: branch,
        ops.SHARED_WHILE: loop,
    }
    return bodies[0] if node.op == ops.SHARED_CALL else steps[node.op]


async def _limit_lead(loop: Node, device: str, attempt: Attempt, wait: bool) -> None:
    members, first = loop.attrs["members"], loop.attrs["channel"]
    me = members.index(device)
    others = [other for other in range(len(members)) if other != me]
    for other in others:
        await attempt.send([first + me * len(members) + other], device, members[other], [_TOKEN])
    for other in others if wait else ():
        await attempt.receive(first + other * len(members) + me, members[other], device)
    await asyncio.sleep(0)
