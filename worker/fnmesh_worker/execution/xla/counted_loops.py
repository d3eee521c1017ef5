"""Traces a loop whose number of steps follows from constants and shapes, such as a recurrent layer's.

For any other loop, a GPU must send its condition to the host after each step.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos import dtypes
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.routine import Routine, on_host
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.checks import UntraceableError
from fnmesh_worker.kernels.registry import Backend
from fnmesh_worker.values.opaque import Opaque
from fnmesh_worker.values.tensor_lists import TensorList, TracedList

# Compiled code cannot be interrupted, so a longer loop is left to return to the host now and then.
MAX_STEPS = 1024


def does_counting(node: Node) -> bool:
    """Returns whether NumPy gives exactly what XLA would, which rounding could prevent for floats."""
    return (
        analysis.is_pure(node)
        and analysis.backend(node) is not Backend.XLA
        and not analysis.is_large_constant(node)
        and all(dtype.kind in "iub" for dtype in node.dtypes)
    )


def counters(body: Graph, known: Collection[int]) -> tuple[list[int], Graph]:
    """Returns those of the values that are `known` at a loop's start which are known at every step.

    They come by position, with the part of the body that updates them. The condition has position 0.
    """
    shaped = {arg.name for arg in body.args if dtypes.is_numeric(arg.dtype)}
    found, nodes = {body.args[i].name for i in known}, []
    for node in body.nodes:
        inputs = {ref.name for ref in node.inputs}
        if node.op == "Identity" and inputs <= shaped:
            shaped.add(node.name)
        if does_counting(node) and inputs <= (shaped | found if node.op in ops.SHAPE_READERS else found):
            found.add(node.name)
        if node.name in found or node.name in shaped:
            nodes.append(node)
    positions = sorted(i for i in known if body.results[i].name in found)
    if len(positions) < len(known):
        return counters(body, positions)
    return positions, Graph(body.args, tuple(nodes), tuple(body.results[i] for i in positions))


class CountedLoop:
    def __init__(self, loop: Node, traceable: Callable[[Graph], Routine]) -> None:
        self._body = body = loop.bodies[0]
        self._changing = [i for i in range(len(body.args)) if not body.passes_through(i)]
        self._invariant_pushes = analysis.invariant_pushes(body)
        self._pushes: dict[int, Ref] = analysis.pushes(body)
        self._routine = traceable(replace(body, results=(*body.results, *self._pushes.values())))

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if any(isinstance(x, Opaque) and not isinstance(x, TensorList | TracedList) for x in inputs):
            raise UntraceableError("the loop holds a value that is not an array")
        steps, counts = self._count(inputs)
        if not steps:
            return inputs
        values = [TracedList.of(x) if isinstance(x, TensorList) else x for x in inputs]
        # One step shows what the loop does to each list. XLA drops all of it that nothing uses.
        with checks.tracing(checks.upcoming_entropy()):
            first, first_items = self._step(values)
        lists = {
            i: _CarriedList(values[i], TracedList.of(first[i]), steps)
            for i in self._changing
            if isinstance(values[i], TracedList)
        }
        results, known_items = self._scan(values, lists, steps)
        # What is recorded unchanged at every step is kept once, and a shape stays known for the gradient.
        for i, item in ({i: first_items[i] for i in self._invariant_pushes} | known_items).items():
            if not values[i].length and not isinstance(item, Opaque):
                results[i] = TracedList(values[i].type, steps, None, np.int32(steps), repeated=item)
        return [counts.get(i, value) for i, value in enumerate(results)]

    def _count(self, inputs: Sequence[Any]) -> tuple[int, dict[int, Any]]:
        """Runs the counters in NumPy. Returns the number of steps, and their last values by position."""
        known = [i for i, x in enumerate(inputs) if type(x) is np.ndarray and x.dtype.kind in "iub"]
        positions, graph = counters(self._body, known)
        if 0 not in positions:
            raise UntraceableError("the number of steps depends on the data")
        routine = Routine(graph, on_host)
        values = [x if i in positions else _with_shape_of(x) for i, x in enumerate(inputs)]
        for steps in range(MAX_STEPS + 1):
            if not values[0]:
                return steps, {i: values[i] for i in positions}
            for i, value in zip(positions, routine(values)):
                values[i] = value
        raise UntraceableError("the loop takes too many steps")

    def _step(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        """Returns the values after a step, and the items that it has pushed, by their list's position."""
        results = self._routine(values)
        return results[: len(values)], dict(zip(self._pushes, results[len(values) :]))

    def _scan(
        self, values: list[Any], lists: dict[int, "_CarriedList"], steps: int
    ) -> tuple[list[Any], dict[int, Any]]:
        """Returns the values after the last step, and those pushed items that are known in advance."""
        entropy = checks.upcoming_entropy() * checks.ENTROPY_SPREAD
        known_items: dict[int, Any] = {}
        is_random = False

        def step(progress: tuple[Any, dict[int, Any]], number: Any) -> Any:
            nonlocal is_random
            passed, carry = progress
            args = [
                lists[i].during(carry[i]) if i in lists else carry.get(i, x) for i, x in enumerate(values)
            ]
            with checks.tracing(entropy.at[1].add(number)) as trace:
                results, items = self._step(args)
                carry = {
                    i: lists[i].carry(TracedList.of(results[i])) if i in lists else results[i] for i in carry
                }
            is_random = trace.seeds_drawn > 0
            known_items.update((i, item) for i, item in items.items() if type(item) is np.ndarray)
            return (passed & trace.passed(), carry), None

        start = {i: lists[i].carry(lists[i].start) if i in lists else values[i] for i in self._changing}
        (passed, carry), _ = jax.lax.scan(step, (np.True_, start), jax.lax.iota(np.uint64, steps))
        checks.require(passed, "a check in a loop failed")
        if is_random:
            checks.next_entropy()
        results = [lists[i].end(carry[i]) if i in lists else carry.get(i, x) for i, x in enumerate(values)]
        return results, known_items


class _CarriedList:
    """A list of which a loop carries only what it changes: the buffer, the length or both."""

    def __init__(self, before: TracedList, after_one_step: TracedList, steps: int) -> None:
        if checks.is_traced(before.length) or checks.is_traced(after_one_step.length):
            raise UntraceableError("the length of a list depends on the data")
        self._growth = steps * (int(after_one_step.length) - int(before.length))
        self._last_length = np.int32(int(before.length) + self._growth)
        self._is_written = not after_one_step.has_items_of(before)
        self.start = before
        if self._is_written:
            self.start = before.with_buffer(max(before.capacity, int(self._last_length)), after_one_step)

    def carry(self, items: TracedList) -> tuple[Any, Any]:
        if not (self._is_written or items.has_items_of(self.start)):
            raise UntraceableError("the loop writes to a list at some of its steps")
        if not self._growth:
            checks.require(items.length == self._last_length, "the list changes its length")
        return items.dense() if self._is_written else None, items.length if self._growth else None

    def during(self, carry: tuple[Any, Any]) -> TracedList:
        buffer, length = carry
        items = self.start if buffer is None else replace(self.start, buffer=buffer)
        return items if length is None else replace(items, length=length)

    def end(self, carry: tuple[Any, Any]) -> TracedList:
        items = self.during(carry)
        checks.require(items.length == self._last_length, "the list does not grow evenly")
        return replace(items, length=self._last_length)


def _with_shape_of(value: Any) -> Any:
    return None if isinstance(value, Opaque) else np.broadcast_to(np.zeros((), value.dtype), value.shape)
