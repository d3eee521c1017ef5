"""A worker's part of a plan: a component for each of its devices that takes part."""

import asyncio
from collections.abc import Sequence
from typing import Any

from fnmesh_graph import portable
from fnmesh_graph.graph import Variation
from fnmesh_protos.v1.link_pb2 import Install
from fnmesh_worker import devices
from fnmesh_worker.execution.routine import Control
from fnmesh_worker.kernels.random import sequences
from fnmesh_worker.plans.attempt import Attempt
from fnmesh_worker.plans.component import Component


class WorkerPlan:
    def __init__(self, install: Install) -> None:
        parts = install.components
        own = [devices.find(part.device) for part in parts]
        graphs = [portable.decode(part.graphs) for part in parts]
        for graph in graphs:
            sequences.attach(graph)
        sources = {
            position: (component, output)
            for component, part in enumerate(parts)
            for output, position in enumerate(part.results)
        }
        self._sources = [sources[position] for position in sorted(sources)]
        self._result_count = len(sources) - len(install.written)
        answers = self._sources[: self._result_count]
        self._components = [
            (Component(graph, part.device, {output for of, output in answers if of == i}), list(part.args))
            for i, (graph, part) in enumerate(zip(graphs, parts))
        ]
        self.deferred = install.deferred
        self.uses_gpu = any(device.is_gpu for device in own)
        # What it writes is most likely read by its own next call, and so by the same engine.
        self.is_for_xla = self.uses_gpu or not any(
            node.varying is Variation.ARGUMENTS for graph in graphs for node in graph.walk()
        )
        # For each new state, its position among the resources, and its device.
        self.written = [
            (position, own[component])
            for position, (component, _) in zip(install.written, self._sources[self._result_count :])
        ]
        # The devices of the inputs, if the worker has more than one.
        self.homes = {i: device for part, device in zip(parts, own) if device.has_siblings for i in part.args}

    def prepare(self, states: Sequence[Any], control: Control) -> None:
        """Makes the plan ready to run, given the states of its resources."""
        count = 1 + max((i for _, args in self._components for i in args), default=-1)
        inputs = [*[None] * (count - len(states)), *states]
        for component, args in self._components:
            component.prepare([inputs[i] for i in args], control)

    async def __call__(self, inputs: list[Any], attempt: Attempt) -> tuple[list[Any], list[Any]]:
        """Takes the call's tensors followed by its resources, and returns the results and the new states.

        It empties `inputs`, so that each ends at its last use. A pinned state costs every commit until then.
        """
        runs = [component([inputs[i] for i in args], attempt) for component, args in self._components]
        inputs.clear()
        outputs: Sequence[list[Any]]
        if len(runs) == 1:
            outputs = [await runs[0]]
        else:
            outputs = await asyncio.gather(*(attempt.own(asyncio.create_task(run)) for run in runs))
        values = [outputs[component][output] for component, output in self._sources]
        return values[: self._result_count], values[self._result_count :]
