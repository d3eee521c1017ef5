"""Gathers the state of the mesh, for the status RPC, the metrics and the page."""

import time
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from fnmesh_protos.v1 import status_pb2
from fnmesh_protos.v1.status_pb2 import Status
from fnmesh_server.cluster import Worker
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.intake import Intake
from fnmesh_server.monitoring.census import Census, take_census
from fnmesh_server.monitoring.tally import Ended, Tally

MONITOR = status_pb2.DESCRIPTOR.services_by_name["Monitor"]
WORKER_STATES = ("up", "draining", "joining", "down")


class Monitor:
    def __init__(self, coordinator: Coordinator, intake: Intake, *, counts_calls: bool) -> None:
        self.coordinator = coordinator
        self.tally = Tally()
        self.has_started = False
        self._intake = intake
        self._version = version("fnmesh")
        self._started_at = time.monotonic()
        if counts_calls:
            coordinator.observers.append(self.tally.on_end)
            intake.refusal_observers.append(self.tally.on_refusal)

    @property
    def is_ready(self) -> bool:
        """Whatever the workers' state, since they must be able to reach the coordinator to join."""
        return self.has_started and not self._intake.closing.is_set()

    async def GetStatus(self, request: status_pb2.GetStatusRequest, context: Any) -> Status:
        return self.status(await take_census(self.coordinator.catalog))

    def status(self, census: Census) -> Status:
        recorder = self.coordinator.recorder
        return Status(
            version=self._version,
            uptime_seconds=time.monotonic() - self._started_at,
            ready=self.is_ready,
            durable=recorder is not None,
            journal_bytes=0 if recorder is None else recorder.size(),
            workers=map(self._describe, self.coordinator.cluster.workers.values()),
            functions=census.functions.count,
            models=census.models.count,
            variables=census.variables.count,
            lost=census.lost,
            calls_in_progress=self._intake.calls,
            calls=sum(self.tally.calls.values(), Counter()),
            recent_calls=_newest_first(self.tally.recent),
            recent_errors=_newest_first(self.tally.errors),
        )

    def _describe(self, worker: Worker) -> Status.Worker:
        described = Status.Worker(
            name=worker.name,
            state=_state(worker),
            pid=worker.pid,
            devices=worker.devices,
            memory_used=self.coordinator.catalog.bytes_held[worker.name],
            memory_limit=worker.memory_limit,
            restarts=max(worker.lives - 1, 0),
            compiles=worker.counters.compiles,
        )
        if worker.link is not None:
            described.resident_bytes = worker.counters.resident_bytes
            described.gpu_bytes = worker.counters.gpu_bytes
        return described


def _state(worker: Worker) -> str:
    if worker.alive:
        return "draining" if worker.draining else "up"
    return "down" if worker.link is None else "joining"


def _newest_first(calls: Iterable[Ended]) -> list[Status.Call]:
    described = []
    for call in calls:
        fields = call._asdict()
        described.append(Status.Call(ended={"seconds": int(fields.pop("time"))}, **fields))
    return described[::-1]
