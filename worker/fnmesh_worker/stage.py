"""Runs a stage on its device: on a thread, unless it is known to be quick."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnmesh_graph.graph import Graph
from fnmesh_worker.attempt import Attempt
from fnmesh_worker.devices import DEVICE, Device
from fnmesh_worker.execution.compiled import Variants
from fnmesh_worker.execution.program import Program
from fnmesh_worker.execution.routine import CONTROL, Control
from fnmesh_worker.profile import summary
from fnmesh_worker.threads import on_thread

# A stage that took no longer than this is not worth the trip to a thread and back.
_QUICK_SECONDS = 0.001


class Stage:
    def __init__(self, graph: Graph, device: Device) -> None:
        self._program = Program(graph)
        self._name = summary(graph)
        self._device = device
        # Any use of a GPU may wait behind the work of other calls.
        self._can_be_quick = self._program.is_steady and not device.is_gpu
        self._quick: object = None

    async def __call__(self, inputs: list[Any], attempt: Attempt) -> Sequence[Any]:
        shapes = [getattr(value, "shape", None) for value in inputs] if self._can_be_quick else None
        # After an eviction, the stage might have to compile again.
        case = (Variants.evictions, shapes)
        if case == self._quick:
            return self._run(inputs, attempt.control, case)
        return await on_thread(self._run, inputs, attempt.control, case)

    def _run(self, inputs: list[Any], control: Control, case: object) -> list[Any]:
        device = self._device
        CONTROL.set(control)
        DEVICE.set(device)
        began = time.perf_counter()
        with np.errstate(all="ignore"):
            if device.has_siblings:
                with device.as_default():
                    outputs = self._program([device.put(x) if device.is_foreign(x) else x for x in inputs])
            else:
                outputs = self._program(inputs)
        if control.profile:
            control.profile.add("run", self._name, began, device.name)
        is_quick = self._can_be_quick and time.perf_counter() - began < _QUICK_SECONDS
        self._quick = case if is_quick else None
        return outputs
