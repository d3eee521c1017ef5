"""A worker's share of a plan: a component for each of its devices that takes part."""

import asyncio
from collections.abc import Sequence
from typing import Any

from fnmesh_graph import portable
from fnmesh_protos.v1.link_pb2 import Install
from fnmesh_worker import devices
from fnmesh_worker.attempt import Attempt
from fnmesh_worker.component import Component


class Share:
    """It takes the call's tensors and then its resources, and gives results and then new states."""

    def __init__(self, install: Install) -> None:
        parts = install.components
        self.written = list(install.written)  # positions among the resources
        self._components = [
            (Component(portable.decode(part.graphs), part.device), list(part.args)) for part in parts
        ]
        sources = {
            position: (component, output)
            for component, part in enumerate(parts)
            for output, position in enumerate(part.results)
        }
        self._sources = [sources[position] for position in sorted(sources)]
        own = [devices.find(part.device) for part in parts]
        self.uses_gpu = any(device.is_gpu for device in own)
        # The devices of the written resources, and of the inputs if the worker has a choice.
        self.targets = [own[component] for component, _ in self._sources[len(sources) - len(self.written) :]]
        self.homes = {i: device for part, device in zip(parts, own) if device.has_siblings for i in part.args}

    async def __call__(self, inputs: Sequence[Any], attempt: Attempt) -> list[Any]:
        outputs: Sequence[list[Any]]
        if len(self._components) == 1:
            component, args = self._components[0]
            outputs = [await component([inputs[i] for i in args], attempt)]
        else:
            outputs = await asyncio.gather(
                *(
                    attempt.own(asyncio.create_task(component([inputs[i] for i in args], attempt)))
                    for component, args in self._components
                )
            )
        return [outputs[component][output] for component, output in self._sources]
