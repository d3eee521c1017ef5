"""Runs a component's flow nodes by TensorFlow's rules, and starts each segment when its inputs are there.

It computes nothing. A token is a value, or None if it is *dead*, which is what a Switch gives to the branch
that is not taken. A node with a dead input does not run, and its outputs are dead too.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from fnmesh_graph.components.segments import SEGMENT, SWITCHES, Frame, Segmented, frame_name
from fnmesh_graph.graph_defs.nodes import ImportedNode, branch_count
from fnmesh_protos import murmur
from fnmesh_protos.errors import invalid
from fnmesh_server.eager.rendezvous import Edge, Sent
from fnmesh_server.eager.values import Value

Token: TypeAlias = Value | None
_CONTROL = -1  # the slot of a control edge, at both its ends
_ALIVE = np.array(True)  # what a control edge carries
_DEFAULT_PARALLEL_ITERATIONS = 10
_NODES_PER_TURN = 500  # of the event loop


class Step(Protocol):
    """What one run of a component needs from its context."""

    async def run(self, segment: str, inputs: Sequence[Value]) -> Sequence[Value]: ...

    def send(self, key: str, sent: Sent) -> None: ...

    async def receive(self, edge: Edge, key: str) -> Token: ...


class Dataflow:
    def __init__(self, component: Segmented) -> None:
        self.args, self.enters, self.exits = component.args, component.enters, component.exits
        self.end = ImportedNode("", "", tuple(component.results))
        nodes = [*component.nodes, self.end]
        self.roots = [node for node in nodes if not node.inputs and not node.after]
        self.edges = {node.name: Edge.of(node.attrs) for node in nodes if node.op in ("Send", "Recv")}
        # For each node: the slot of an output, the node that takes it, and the slot of that input.
        self.users: dict[str, list[tuple[int, ImportedNode, int]]] = defaultdict(list)
        for node in nodes:
            for slot, ref in enumerate(node.inputs):
                self.users[ref.name].append((ref.output, node, slot))
            for name in node.after:
                self.users[name].append((_CONTROL, node, _CONTROL))
        # A loop's Merge gets one of its two inputs in each iteration.
        back_edges = {node.name for node in nodes if node.op == "NextIteration"}
        self.input_counts = {
            node.name: len(node.after)
            + sum(node.op != "Merge" or ref.name not in back_edges for ref in node.inputs)
            for node in nodes
        }

    async def __call__(self, inputs: Sequence[Value], step: Step) -> list[Value]:
        if len(inputs) != len(self.args):
            raise invalid(f"the function takes {len(self.args)} inputs, but is given {len(inputs)}")
        return await _Run(self, step).finish(inputs)


@dataclass(eq=False, slots=True)
class _Inputs:
    """What has arrived for one node in one iteration."""

    tokens: list[Token]
    missing: int
    missing_controls: int
    is_dead: bool = False
    has_started: bool = False


@dataclass(eq=False, slots=True)
class _Iteration:
    loop: "_Loop"
    number: int
    waiting: dict[str, _Inputs] = field(default_factory=dict)
    active: int = 0  # its nodes that are ready or running, and its inner loops
    inner: dict[str, "_Loop"] = field(default_factory=dict)


@dataclass(eq=False)
class _Loop:
    """One run of a loop, or of the whole component."""

    frame: Frame = ()
    id: int = 0  # every device works out the same one
    outer: _Iteration | None = None
    width: int = 1  # how many iterations may be in progress
    missing_enters: int = 0
    iterations: dict[int, _Iteration] = field(default_factory=dict)  # those in progress, the oldest first
    invariants: list[tuple[ImportedNode, Token]] = field(default_factory=list)
    postponed: list[tuple[ImportedNode, Token]] = field(default_factory=list)  # until an iteration ends
    started: int = 0
    exited: set[str] = field(default_factory=set)


class _Run:
    def __init__(self, flow: Dataflow, step: Step) -> None:
        self._flow = flow
        self._step = step
        self._ready: deque[tuple[ImportedNode, _Iteration, list[Token], bool]] = deque()
        self._running: dict[asyncio.Task[Sequence[Token] | None], tuple[ImportedNode, _Iteration]] = {}
        self._ended: asyncio.Queue[asyncio.Task[Sequence[Token] | None]] = asyncio.Queue()
        self._results: Sequence[Token] | None = None

    async def finish(self, inputs: Sequence[Value]) -> list[Value]:
        top = self._start_iteration(_Loop())
        for node in self._flow.roots:
            self._schedule(node, top, [], is_dead=False)
        for arg, value in zip(self._flow.args, inputs):
            self._emit(arg, top, [value])
        try:
            while self._ready or self._running:
                await self._advance()
        finally:
            for task in self._running:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # only the first error is raised
        if self._results is None or any(token is None for token in self._results):
            raise invalid(
                "a result of the function has no value, as it comes from a branch that was not taken"
            )
        return [token for token in self._results if token is not None]

    async def _advance(self) -> None:
        for _ in range(_NODES_PER_TURN):
            if self._ready:
                self._start(*self._ready.popleft())
            elif self._running:
                task = await self._ended.get()
                node, iteration = self._running.pop(task)
                self._emit(node, iteration, task.result())
                self._retire(iteration)
            else:
                return
        await asyncio.sleep(0)

    def _start(self, node: ImportedNode, at: _Iteration, tokens: list[Token], is_dead: bool) -> None:
        if node.op == "Recv":
            self._await(node, at, self._receive(self._flow.edges[node.name], at, is_dead))
        elif node.op == SEGMENT and not is_dead:
            self._await(node, at, self._step.run(node.name, [token for token in tokens if token is not None]))
        else:
            self._route(node, at, tokens, is_dead)
            self._retire(at)

    def _await(
        self, node: ImportedNode, at: _Iteration, work: Coroutine[Any, Any, Sequence[Token] | None]
    ) -> None:
        task = asyncio.create_task(work)
        self._running[task] = node, at
        task.add_done_callback(self._ended.put_nowait)

    async def _receive(self, edge: Edge, at: _Iteration, is_dead: bool) -> Sequence[Token] | None:
        """Takes the token even if the node is dead, since the other side sends it in any case."""
        token = await self._step.receive(edge, edge.key(at.loop.id, at.number))
        return None if is_dead else [token]

    def _route(self, node: ImportedNode, at: _Iteration, tokens: list[Token], is_dead: bool) -> None:
        token = None if is_dead or not tokens else tokens[0]
        if node is self._flow.end:
            self._results = tokens
        elif node.op == "Send":
            key = self._flow.edges[node.name].key(at.loop.id, at.number)
            self._step.send(key, Sent(token, node.attrs["T"].type))
            self._emit(node, at, None if is_dead else ())
        elif node.op == "Enter":
            self._enter(node, at, token)
        elif node.op == "Exit":
            self._exit(node, at.loop, token)
        elif node.op == "NextIteration":
            self._next_iteration(node, at, token)
        elif node.op == "Merge":
            alive = next((slot for slot, token in enumerate(tokens) if token is not None), None)
            self._emit(node, at, None if alive is None else [tokens[alive], np.array(alive, np.int32)])
        elif node.op in SWITCHES and not is_dead:
            outputs: list[Token] = [None] * branch_count(node)
            outputs[_branch(node, tokens[1], len(outputs))] = token
            self._emit(node, at, outputs)
        else:
            self._emit(node, at, None if is_dead and node.op != "ControlTrigger" else tokens)

    def _emit(self, node: ImportedNode, at: _Iteration, outputs: Sequence[Token] | None) -> None:
        """Hands a node's outputs to their users. None stands for a node that is dead."""
        for output, user, slot in self._flow.users[node.name]:
            token = None if outputs is None else _ALIVE if output == _CONTROL else outputs[output]
            if (inputs := at.waiting.get(user.name)) is None:
                count = self._flow.input_counts[user.name]
                inputs = at.waiting[user.name] = _Inputs([None] * len(user.inputs), count, len(user.after))
            inputs.missing -= 1
            inputs.is_dead |= token is None
            if slot == _CONTROL:
                inputs.missing_controls -= 1
            else:
                inputs.tokens[slot] = token
            if not inputs.missing:
                del at.waiting[user.name]
            if not inputs.has_started and (not inputs.missing or _can_merge(user, inputs)):
                inputs.has_started = True
                self._schedule(user, at, inputs.tokens.copy(), inputs.is_dead)

    def _emit_one(self, node: ImportedNode, at: _Iteration, token: Token) -> None:
        self._emit(node, at, None if token is None else [token])

    def _schedule(self, node: ImportedNode, at: _Iteration, tokens: list[Token], is_dead: bool) -> None:
        at.active += 1
        self._ready.append((node, at, tokens, is_dead))

    def _enter(self, node: ImportedNode, at: _Iteration, token: Token) -> None:
        name = frame_name(node)
        if (loop := at.inner.get(name)) is None:
            frame = (*at.loop.frame, name)
            id = murmur.combine(at.loop.id, murmur.combine(at.number, murmur.murmur64(name.encode())))
            given = node.attrs.get("parallel_iterations")
            width = max(1, _DEFAULT_PARALLEL_ITERATIONS if given is None else given.i)
            loop = at.inner[name] = _Loop(frame, id, at, width, len(self._flow.enters[frame]))
            at.active += 1
            self._start_iteration(loop)
        loop.missing_enters -= 1
        if node.flag("is_constant"):
            loop.invariants.append((node, token))
            for iteration in loop.iterations.values():
                self._emit_one(node, iteration, token)
        else:
            self._emit_one(node, loop.iterations[0], token)
        self._end_iterations(loop)

    def _exit(self, node: ImportedNode, loop: _Loop, token: Token) -> None:
        """Passes on a live token. An Exit gets a dead one in every iteration but the last."""
        if token is not None and loop.outer is not None:
            loop.exited.add(node.name)
            self._emit_one(node, loop.outer, token)

    def _next_iteration(self, node: ImportedNode, at: _Iteration, token: Token) -> None:
        loop = at.loop
        if token is None:
            return
        if at.number + 1 < loop.started:
            self._emit_one(node, loop.iterations[at.number + 1], token)
        elif len(loop.iterations) < loop.width:
            self._emit_one(node, self._start_iteration(loop), token)
        else:
            loop.postponed.append((node, token))

    def _start_iteration(self, loop: _Loop) -> _Iteration:
        iteration = loop.iterations[loop.started] = _Iteration(loop, loop.started)
        loop.started += 1
        given, loop.postponed = [*loop.invariants, *loop.postponed], []
        for node, token in given:
            self._emit_one(node, iteration, token)
        return iteration

    def _retire(self, at: _Iteration) -> None:
        """Notes that one of an iteration's nodes or inner loops has ended."""
        at.active -= 1
        if not at.active:
            self._end_iterations(at.loop)

    def _end_iterations(self, loop: _Loop) -> None:
        if loop.outer is None or loop.missing_enters:
            return
        while loop.iterations:
            oldest = next(iter(loop.iterations.values()))
            if oldest.active:
                return
            del loop.iterations[oldest.number]
            if loop.postponed:
                self._start_iteration(loop)
        del loop.outer.inner[loop.frame[-1]]
        for node in self._flow.exits.get(loop.frame, ()):
            if node.name not in loop.exited:
                self._emit(node, loop.outer, None)
        self._retire(loop.outer)


def _can_merge(node: ImportedNode, inputs: _Inputs) -> bool:
    """Returns whether a node is a Merge that need not wait for its other inputs, as one is alive."""
    return node.op == "Merge" and not inputs.missing_controls and any(t is not None for t in inputs.tokens)


def _branch(switch: ImportedNode, selector: Token, count: int) -> int:
    if not isinstance(selector, np.ndarray) or selector.ndim or selector.dtype.kind not in "bi":
        raise invalid("the condition of a loop or a branch must be a scalar").at(node=switch.name)
    return int(selector) if 0 <= int(selector) < count else count - 1
