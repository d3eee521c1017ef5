"""Moves a worker's variables to the others, and retires it, while calls go on."""

import asyncio
import contextlib
import logging
from collections.abc import Container

from grpc import StatusCode

from fnmesh_graph import devices
from fnmesh_protos.errors import Error, failed_precondition, invalid, not_found, unavailable
from fnmesh_protos.v1.mesh_pb2 import DrainRequest, DrainResponse
from fnmesh_server.coordinator import Coordinator, Transaction
from fnmesh_server.planning import bin_packing
from fnmesh_server.planning.capacity import Capacity
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Member, Membership
from fnmesh_server.state.resources import Scope
from fnmesh_server.transactions.operations import (
    MoveResource,
    Request,
)
from fnmesh_server.workflows.models.repairing import Repairer
from fnmesh_server.workflows.models.routing import RoutePublisher
from fnmesh_server.workflows.staging import StagingLock

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


class Drainer:
    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        membership: Membership,
        repairer: Repairer,
        routes: RoutePublisher,
    ) -> None:
        self._repairer = repairer
        self._routes = routes
        self._coordinator = coordinator
        self._catalog = catalog
        self._membership = membership
        self._capacity = Capacity(catalog, membership)
        self._one_at_a_time = asyncio.Lock()

    async def drain(self, transaction: Transaction, namespace: str, request: DrainRequest) -> None:
        """Drains a worker.

        If it fails or is cancelled midway, the worker stays, and what has moved stays moved.
        """
        async with self._one_at_a_time:
            worker = self._find(request.worker)
            room = self._room_beside(worker)
            self._moves(worker, self._repairer.spare_scopes())  # refuses at once what would not fit
            replacement = max(room, key=room.__getitem__)
            response = DrainResponse(worker=worker.name, heir=replacement)
            with contextlib.ExitStack() as stack:
                stack.callback(self._routes.announce)  # a worker that stays gets its targets back
                stack.enter_context(self._membership.draining(worker, replacement))
                await self._repairer.vacate()
                await self._routes.publish()
                # A call that was planned before may yet make a variable there.
                while (moves := self._moves(worker)) or self._is_running_on(worker.name):
                    for move in moves:
                        await self._move(move, response)
                    await asyncio.sleep(_POLL_SECONDS)
                transaction.begin_commit()
                async with self._coordinator.retiring(worker.name):
                    await transaction.commit([], response)
            log.info("%s has retired", worker.name)

    def _is_running_on(self, worker: str) -> bool:
        """A request to a model must end where it is, since its version may be on no other worker by now."""
        return self._coordinator.is_running_on(worker) or self._routes.is_running_on(worker)

    def _find(self, text: str) -> Member:
        if (task := devices.parse(text).task) is None:
            raise invalid(f"{text!r} names no worker; write one like '/job:worker/task:1'")
        if (worker := self._membership.workers.get(devices.worker_name(task))) is None:
            raise not_found(f"the mesh has no worker {text!r}; `fnmesh status` lists those that it has")
        return worker

    def _room_beside(self, worker: Member) -> dict[str, int]:
        others = [
            other.name for other in self._membership.workers.values() if other.is_up and other is not worker
        ]
        if not others:
            raise failed_precondition(f"{worker.name} is the only worker that is up; add another first")
        free = self._capacity.free()
        return {name: free[name] for name in others}

    def _moves(self, worker: Member, spared: Container[Scope] = ()) -> list[MoveResource]:
        whole = (resource for resource in self._catalog.resources_on(worker.name) if not resource.info.lost)
        held = [resource for resource in whole if resource.key.scope not in spared]
        if held and not worker.is_up and not worker.is_supervised:
            raise unavailable(
                f"{worker.name} is down, so its variables cannot be moved; start a worker to take its place"
            )
        items = [(resource.key.name, resource.info.size) for resource in held]
        homes = bin_packing.pack(f"what {worker.name} holds", items, self._room_beside(worker))
        return [
            MoveResource(resource, home + resource.info.device.removeprefix(worker.name))
            for resource, home in zip(held, homes)
        ]

    async def _move(self, move: MoveResource, response: DrainResponse) -> None:
        if self._coordinator.is_locked(StagingLock(move.resource.key.scope)):
            return  # a restore will take it without its lock, so it waits for a later round
        try:
            await self._coordinator.run(Request(move))
        except Error as error:
            if error.code not in (StatusCode.NOT_FOUND, StatusCode.DATA_LOSS):
                raise
        else:
            response.variables += 1
            response.bytes += move.resource.info.size
