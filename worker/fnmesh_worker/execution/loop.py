"""Runs a While: compiled whole if its body allows, and otherwise step by step from the host."""

import functools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fnmesh_graph.graph import Graph, Node, Variation
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.varying import mark_all
from fnmesh_protos import dtypes
from fnmesh_worker import inline_budget
from fnmesh_worker.execution import analysis, engines
from fnmesh_worker.execution.compiled import CompileCache, compile_function, unless_untraceable
from fnmesh_worker.execution.outer_loops import body_for_host
from fnmesh_worker.execution.routine import CONTROL, Routine, Step, prepare
from fnmesh_worker.execution.xla.carried_lists import (
    ListLayout,
    changes,
    describe_list,
    find_layouts,
    updated,
)
from fnmesh_worker.execution.xla.piece import host_limit
from fnmesh_worker.execution.xla.recompiles import Recompiles
from fnmesh_worker.execution.xla.tracing import traceable
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.checks import UntraceableError
from fnmesh_worker.values.opaque import Opaque
from fnmesh_worker.values.rows import EditedRows
from fnmesh_worker.values.tensor_lists import TensorList, TracedList

# Compiled code cannot be interrupted, so it comes back this often to see whether the call was stopped.
_BURST_SECONDS = 0.05


@dataclass
class _Bursts:
    """A compiled loop that takes a limited number of steps, and what is known of how many fit a burst."""

    run: Callable[..., Any]
    steps: int = 1
    shortest: float = math.inf
    step_seconds: float = math.inf

    def budget(self) -> int:
        """Returns the steps that the next burst may take."""
        inline_budget.require(self.step_seconds)
        left = inline_budget.seconds_left()
        return self.steps if left == math.inf else max(1, min(self.steps, int(left / self.step_seconds)))

    def learn(self, steps: int, seconds: float) -> None:
        self.step_seconds = seconds / max(steps, 1)
        # Entering the loop copies its values, which may alone take longer than a burst should.
        self.shortest = min(self.shortest, seconds)
        target = max(_BURST_SECONDS, 2 * self.shortest)
        if steps == self.steps or seconds > target:
            self.steps = max(1, int(steps * min(16, target / seconds)))


class Loop:
    def __init__(self, loop: Node, make_program: Callable[[Graph], Step]) -> None:
        self._body = body = loop.bodies[0]
        # The steps that the host runs may turn out to change their shapes.
        self._on_host = functools.cache(
            lambda varying: make_program(mark_all(body, Variation.DATA) if varying else body_for_host(loop))
        )
        self._is_for_xla = not engines.suits_onnx(loop)
        self._node = loop
        self._is_innermost = analysis.is_innermost(loop)
        self._limit = host_limit(body) if loop.varying is Variation.DATA and self._is_innermost else -1
        self._pads_lists = bool(loop.varying)
        self._carried = [i for i in range(len(body.args)) if not body.passes_through(i)]
        self._static = set(analysis.static_args(body))
        self._pushed = analysis.invariant_pushes(body)
        self._compiled_for = CompileCache()
        self._recompiles = Recompiles(body)

    def prepare(self, values: Sequence[Any]) -> None:
        if not self._is_for_xla:
            invariants = [None if i in self._carried else value for i, value in enumerate(values)]
            prepare(self._on_host(False), invariants)

    def suits_xla(self, values: Sequence[Any]) -> bool:
        """Returns whether XLA is given the loop, for these values.

        It may still turn out that it cannot be traced.
        """
        return (
            (self._is_for_xla or analysis.is_scalar_loop(self._node, values))
            and self._is_innermost
            and max((math.prod(getattr(value, "shape", ())) for value in values), default=0) > self._limit
        )

    def __call__(self, values: list[Any]) -> Sequence[Any]:
        control = CONTROL.get()
        compiles = self.suits_xla(values)
        varying = False
        while np.asarray(values[0]):
            control.check()
            if compiles:
                try:
                    values, failed = self._run_compiled(values)
                except UntraceableError:
                    compiles, varying = False, True
                    continue
                if not failed:
                    continue
            # The host runs the step whose check failed, to say why or to make a full list longer.
            inline_budget.require()
            before, values = values, list(self._on_host(varying)(values))
            varying = varying or (
                self._is_for_xla
                and any(
                    getattr(before[i], "shape", ()) != getattr(values[i], "shape", ()) for i in self._carried
                )
            )
        return values

    @functools.cached_property
    def _traceable(self) -> Routine:
        return traceable(self._body)

    def _run_compiled(self, values: list[Any]) -> tuple[list[Any], bool]:
        """Runs until the loop ends, a list is full, or the next step would fail a check."""
        state, layouts = self._enter(values)
        fixed = {i: np.asarray(state[i]) for i in self._static if i not in layouts and i not in self._carried}
        key = (
            *(layouts[i] if i in layouts else self._describe(value, i) for i, value in enumerate(state)),
            "compiled",
        )
        bursts = self._compiled_for.get(
            key, lambda: unless_untraceable(lambda: self._compile(state, fixed, layouts))
        )
        if bursts is None:
            raise UntraceableError
        control = CONTROL.get()
        while True:
            entropy, budget, began = checks.new_entropy(), bursts.budget(), time.perf_counter()
            steps, passed, carry, pushed = bursts.run(state, np.int64(budget), entropy)
            steps, failed = int(np.asarray(steps)), not np.asarray(passed)
            bursts.learn(steps, time.perf_counter() - began)
            if failed:
                _, _, carry, _ = bursts.run(state, np.int64(steps - 1), entropy)
            for i, value in zip(self._carried, carry):
                state[i] = updated(state[i], value) if i in layouts else value
            if failed or steps < budget or not np.asarray(state[0]):
                break
            control.check()
        for i, item in pushed.items():
            state[i] = item, state[i][1]
        results = list(values)
        for i in self._carried:
            results[i] = layouts[i].leave(state[i], values[i]) if i in layouts else state[i]
        return results, failed

    def _enter(self, values: list[Any]) -> tuple[list[Any], dict[int, ListLayout]]:
        """Returns the values as arrays for XLA, and how each tensor list among them is laid out."""
        state = [value.whole() if isinstance(value, EditedRows) else value for value in values]
        for value in state:
            if not isinstance(value, TensorList) and (
                isinstance(value, Opaque) or value.dtype == dtypes.STRING
            ):
                raise UntraceableError
        lists = {
            i: describe_list(value, i in self._static, i in self._pushed)
            for i, value in enumerate(state)
            if isinstance(value, TensorList)
        }
        if not lists:
            return state, {}
        if self._pads_lists:
            lists = {i: layout.padded() for i, layout in lists.items()}
        fixed = {i: np.asarray(state[i]) for i in self._static if i not in lists and i not in self._carried}
        key = tuple(lists[i] if i in lists else self._describe(value, i) for i, value in enumerate(state))
        layouts = self._compiled_for.get(
            key, lambda: unless_untraceable(lambda: find_layouts(self._traceable, state, fixed, lists))
        )
        if layouts is None:
            raise UntraceableError
        return [layouts[i].enter(value) if i in layouts else value for i, value in enumerate(state)], layouts

    def _describe(self, value: Any, position: int) -> Hashable:
        is_fixed = position in self._static and position not in self._carried
        return value.shape, value.dtype, np.asarray(value).tobytes() if is_fixed else None

    def _compile(self, example: list[Any], fixed: dict[int, Any], layouts: dict[int, ListLayout]) -> _Bursts:
        carried, routine = self._carried, self._traceable
        pushed = {i: ref for i, ref in self._pushed.items() if layouts[i].element is None}
        invariants = traceable(prune(replace(self._body, results=tuple(pushed.values()), effects=())))

        def burst(state: list[Any], budget: Any, entropy: Any) -> Any:
            def goes_on(progress: Any) -> Any:
                steps, passed, carry = progress
                current = {**dict(enumerate(state)), **dict(zip(carried, carry))}
                going = current[0] & passed & (steps < budget)
                for i, layout in layouts.items():
                    going &= layout.has_room(current[i])
                return going

            def step(progress: Any) -> Any:
                steps, _, carry = progress
                current = {**dict(enumerate(state)), **dict(zip(carried, carry)), **fixed}
                args = [layouts[i].traced(value) if i in layouts else value for i, value in current.items()]
                with checks.tracing(entropy.at[1].add(steps.astype(np.uint64))) as trace:
                    results = routine(args)
                carry = [
                    layouts[i].arrays(TracedList.of(results[i])) if i in layouts else results[i]
                    for i in carried
                ]
                return steps + 1, trace.passed(), carry

            with checks.tracing(entropy):
                items = invariants([fixed.get(i, value) for i, value in enumerate(state)])
            start = (np.int64(0), np.True_, [state[i] for i in carried])
            steps, passed, carry = jax.lax.while_loop(goes_on, step, start)
            carry = [changes(state[i], value) if i in layouts else value for i, value in zip(carried, carry)]
            return steps, passed, carry, dict(zip(pushed, items))

        compiled = compile_function(self._body, burst, example, np.int64(0), checks.new_entropy())
        shapes = {i: layouts[i].shape if i in layouts else x.shape for i, x in enumerate(example)}
        self._recompiles.note(shapes, fixed)
        return _Bursts(compiled)
