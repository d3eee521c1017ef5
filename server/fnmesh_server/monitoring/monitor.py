"""Gathers the state of the mesh, for the status RPC, the metrics and the page."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from fnmesh_protos.v1 import status_pb2
from fnmesh_protos.v1.status_pb2 import Status
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.cluster.leadership import Leadership
from fnmesh_server.journal.writer import JournalWriter
from fnmesh_server.monitoring.call_stats import CallStats, RecentCall
from fnmesh_server.monitoring.inventory import Inventory, take_inventory
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Member, Membership, WorkerState
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.models.routing import RoutePublisher

MONITOR = status_pb2.DESCRIPTOR.services_by_name["Monitor"]
WORKER_STATES = ("up", "draining", "joining", "down")


@dataclass
class Monitor:
    catalog: Catalog
    membership: Membership
    journal: JournalWriter | None
    stats: CallStats
    closing: asyncio.Event
    calls_in_progress: Callable[[], int]
    routes: RoutePublisher
    leadership: Leadership
    has_started: bool = False

    def __post_init__(self) -> None:
        self.replicas = Replicas(self.catalog, self.membership)
        self._version = version("fnmesh")
        self._started_at = time.monotonic()

    @property
    def is_ready(self) -> bool:
        """It does not depend on the workers, since they must be able to reach the coordinator to join."""
        return self.has_started and not self.closing.is_set()

    async def GetStatus(self, request: status_pb2.GetStatusRequest, context: Any) -> Status:
        return self.status(await take_inventory(self.catalog, self.replicas))

    def status(self, inventory: Inventory) -> Status:
        return Status(
            version=self._version,
            uptime_seconds=time.monotonic() - self._started_at,
            ready=self.is_ready,
            epoch=self.leadership.epoch,
            standing_by=self.leadership.is_standing_by,
            durable=self.journal is not None,
            journal_bytes=0 if self.journal is None else self.journal.size(),
            workers=map(self._describe, self.membership.workers.values()),
            functions=inventory.functions.count,
            models=inventory.models.count,
            variables=inventory.variables.count,
            lost=inventory.lost,
            calls_in_progress=self.calls_in_progress(),
            calls=sum(self.stats.calls.values(), Counter()),
            recent_calls=_newest_first(self.stats.recent),
            recent_errors=_newest_first(self.stats.errors),
        )

    def _describe(self, worker: Member) -> Status.Worker:
        described = Status.Worker(
            name=worker.name,
            state="draining" if worker.is_up and worker.draining else worker.state,
            pid=worker.join.pid,
            devices=worker.devices,
            memory_used=self.catalog.bytes_held[worker.name],
            memory_limit=worker.join.memory_limit,
            restarts=max(worker.joins - 1, 0),
            compiles=worker.counters.compiles,
        )
        if worker.state is not WorkerState.DOWN:
            described.resident_bytes = worker.counters.resident_bytes
            described.gpu_bytes = worker.counters.gpu_bytes
        return described


def _newest_first(calls: Iterable[RecentCall]) -> list[Status.Call]:
    """Returns those of the calls that the caller may see."""
    described, caller = [], CALLER.get()
    for call in (call for call in calls if caller.sees(call.namespace)):
        fields = call._asdict()
        described.append(Status.Call(ended={"seconds": int(fields.pop("time"))}, **fields))
    return described[::-1]
