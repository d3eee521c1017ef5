"""Runs a stage on its device: on a thread, unless it is known to be quick."""

import math
import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fnmesh_graph.graph import Graph
from fnmesh_worker import inline_budget
from fnmesh_worker.devices import DEVICE, Device, on_gpu
from fnmesh_worker.execution import cost_estimate
from fnmesh_worker.execution.program import Program
from fnmesh_worker.execution.routine import CONTROL, Control, prepare
from fnmesh_worker.execution.xla.padding import with_padding
from fnmesh_worker.plans.attempt import Attempt
from fnmesh_worker.profile import summary

# A stage that took no longer than this is not worth the trip to a thread and back. It may then hold the event
# loop for twice as long.
_QUICK_SECONDS = 0.002
# The trip costs up to 0.4 ms, so a longer stage skips it too if nothing is likely to wait for the loop.
_QUICK_SECONDS_ALONE = 0.02
_MAX_BACKOFF = 64


class Stage:
    def __init__(self, graph: Graph, device: Device, for_host: Collection[int], has_peers: bool) -> None:
        """`for_host` has the positions of the results that only the host will use.

        `has_peers` says that tensors may travel to or from other devices while the stage runs.
        """
        self._has_peers = has_peers
        # Any use of a GPU may wait behind the work of other calls.
        self._may_run_inline = cost_estimate.is_foreseeable(graph) and not device.is_gpu
        program = Program(graph, budgeted=self._may_run_inline, for_host=for_host)
        self._program = with_padding(graph, device, program)
        self._name = summary(graph)
        self._device = device
        self._seconds = math.inf  # of its latest run
        # A try that is refused is wasted, so each refusal in a row doubles the calls until the next try.
        self._backoff = self._calls_to_skip = 0

    async def __call__(self, inputs: list[Any], attempt: Attempt) -> Sequence[Any]:
        quick = _QUICK_SECONDS_ALONE if attempt.is_alone and not self._has_peers else _QUICK_SECONDS
        if self._calls_to_skip:
            self._calls_to_skip -= 1
        elif self._may_run_inline and self._seconds < quick:
            budget = inline_budget.DEADLINE.set(time.perf_counter() + 2 * quick)
            try:
                outputs = attempt.compute_inline(self._run, inputs, attempt.control)
            except inline_budget.OverBudgetError:
                self._calls_to_skip, self._backoff = self._backoff, min(2 * self._backoff + 1, _MAX_BACKOFF)
            else:
                self._backoff = 0
                return outputs
            finally:
                inline_budget.DEADLINE.reset(budget)
        return await attempt.compute(self._run, inputs, attempt.control)

    @np.errstate(all="ignore")
    def prepare(self, inputs: Sequence[Any], control: Control) -> None:
        CONTROL.set(control)
        DEVICE.set(self._device)
        with self._device.as_default():
            prepare(self._program, inputs)

    @np.errstate(all="ignore")
    def _run(self, inputs: list[Any], control: Control) -> Sequence[Any]:
        device = self._device
        CONTROL.set(control)
        DEVICE.set(device)
        began = time.perf_counter()
        if device.has_siblings:
            with device.as_default():
                outputs = self._program([self._fetch(value) for value in inputs])
        else:
            outputs = self._program(inputs)
        self._seconds = time.perf_counter() - began
        if control.profile:
            control.profile.add("run", self._name, began, device.name)
        return outputs

    def _fetch(self, value: Any) -> Any:
        if not self._device.is_foreign(value):
            return value
        if not (self._device.is_gpu or on_gpu(value)):
            return np.asarray(value)  # a view, as CPU devices share their memory
        inline_budget.require()
        return self._device.put(value)
