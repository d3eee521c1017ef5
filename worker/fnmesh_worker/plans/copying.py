"""Keeps the copies of a resource equal: a worker sends its states to its peers, or takes theirs."""

from collections.abc import Callable, Iterable
from typing import Any

from fnmesh_graph.devices import worker_of
from fnmesh_protos.v1.link_pb2 import Copying
from fnmesh_worker import devices
from fnmesh_worker.devices import Device
from fnmesh_worker.plans.attempt import Attempt
from fnmesh_worker.values import opaque


async def exchange(
    attempt: Attempt, deliveries: Iterable[Copying.Delivery], state_of: Callable[[int], Any]
) -> dict[int, tuple[Any, Device]]:
    """Sends what the worker is the source of. Returns the states that it receives, with their devices."""
    outgoing: dict[tuple[str, str], list[Copying.Delivery]] = {}
    incoming = []
    for delivery in deliveries:
        if worker_of(delivery.source) == attempt.worker:
            outgoing.setdefault((delivery.source, delivery.destination), []).append(delivery)
        else:
            incoming.append(delivery)
    for (source, destination), own in outgoing.items():
        states = [state_of(delivery.resource) for delivery in own]
        if any(isinstance(state, opaque.Editable) for state in states):  # making one whole may copy it
            states = await attempt.compute(list, map(opaque.to_portable, states))
        await attempt.send([delivery.channel for delivery in own], source, destination, states)
    return {
        delivery.resource: (
            await attempt.receive(delivery.channel, delivery.source, delivery.destination),
            devices.find(delivery.destination),
        )
        for delivery in incoming
    }
