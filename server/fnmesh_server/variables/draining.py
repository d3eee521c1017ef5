"""Moves a worker's variables to the others, and retires it, while calls go on."""

import asyncio
import contextlib

from grpc import StatusCode

from fnmesh_graph import devices
from fnmesh_protos.errors import Error, failed_precondition, invalid, not_found, unavailable
from fnmesh_protos.v1.mesh_pb2 import DrainRequest, DrainResponse
from fnmesh_server.arguments import Handle
from fnmesh_server.calls import Reply
from fnmesh_server.catalog import DEFAULT_NAMESPACE, TRANSIENT, Variable, new_id
from fnmesh_server.cluster import Worker
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.placement import packing
from fnmesh_server.tasks import uninterrupted
from fnmesh_server.variables.calls import MoveVariable

_POLL_SECONDS = 0.02


class Drainer:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._cluster = coordinator.cluster
        self._catalog = coordinator.catalog
        self._one_at_a_time = asyncio.Lock()

    async def drain(self, request: DrainRequest) -> DrainResponse:
        """If it fails or is cancelled midway, the worker stays, and what has moved stays moved."""
        key = (DEFAULT_NAMESPACE, request.call_id)
        async with self._one_at_a_time:
            if (earlier := self._coordinator.earlier_response(key)) is not None:
                return DrainResponse.FromString(earlier)
            worker = self._find(request.worker)
            room = self._room_beside(worker)
            self._homes(worker)
            response = DrainResponse(worker=worker.name, heir=max(room, key=room.__getitem__))
            with self._cluster.draining(worker, response.heir):
                # A call that was planned before may yet make a variable there.
                while (homes := self._homes(worker)) or self._coordinator.is_running_on(worker.name):
                    for variable, home in homes.items():
                        await self._move(worker, variable, home, response)
                    await asyncio.sleep(_POLL_SECONDS)
                await uninterrupted(self._cluster.retire(worker))
            self._coordinator.outcomes.keep(key, Reply(response.SerializeToString(), []), wrote=False)
            return response

    def _find(self, text: str) -> Worker:
        if (task := devices.parse(text).task) is None:
            raise invalid(f"{text!r} names no worker; write one like '/job:worker/task:1'")
        if (worker := self._cluster.workers.get(devices.worker_name(task))) is None:
            raise not_found(f"the mesh has no worker {text!r}; `fnmesh status` lists those that it has")
        return worker

    def _room_beside(self, worker: Worker) -> dict[str, int]:
        others = self._cluster.workers.values()
        if not any(other.alive and other is not worker for other in others):
            raise failed_precondition(f"{worker.name} is the only worker that is up; add another first")
        free = self._coordinator.rooms.free()
        return {other.name: free[other.name] for other in others if other.alive and other is not worker}

    def _homes(self, worker: Worker) -> dict[Variable, str]:
        held = {v: v.info for v in self._catalog.variables_on(worker.name) if v.info and not v.info.lost}
        if held and not worker.alive and worker.launch is None:
            raise unavailable(
                f"{worker.name} is down, so its variables cannot be moved; start a worker to take its place"
            )
        items = [(variable.locked_name, info.size) for variable, info in held.items()]
        return dict(zip(held, packing.pack(f"what {worker.name} holds", items, self._room_beside(worker))))

    async def _move(self, worker: Worker, variable: Variable, home: str, response: DrainResponse) -> None:
        if variable.info is None or devices.worker_of(variable.device) != worker.name:
            return
        if variable.namespace in self._catalog.staging:
            return  # a restore takes it without its lock, so it waits for a later round
        size, arrival = (
            variable.info.size,
            self._catalog.hold(variable.namespace, f"{TRANSIENT}arrival/{new_id()}"),
        )
        call = MoveVariable(
            namespace=variable.namespace,
            arguments=[Handle(variable.locked_name)],
            moving=variable,
            origin=variable.device,
            destination=home + variable.device.removeprefix(worker.name),
            arrival=arrival,
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self._catalog.let_go, arrival)
            try:
                await self._coordinator.run(call)
            except Error as error:
                if error.code not in (StatusCode.NOT_FOUND, StatusCode.DATA_LOSS):
                    raise
            else:
                response.variables += 1
                response.bytes += size
