"""The contexts of all clients: it makes, updates and finds them, and closes those whose clients have gone."""

import asyncio
import logging

from grpc import StatusCode

from fnmesh_graph import devices
from fnmesh_protos import buffers
from fnmesh_protos.errors import Error, exhausted, invalid, unavailable
from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator, clock
from fnmesh_server.eager.client import Client
from fnmesh_server.eager.cluster import task_name
from fnmesh_server.eager.context import Context
from fnmesh_server.eager.order import Order
from fnmesh_server.eager.rendezvous import incarnation_in
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership

log = logging.getLogger(__name__)


class Contexts:
    def __init__(self, coordinator: Coordinator, catalog: Catalog, membership: Membership) -> None:
        self._by_id: dict[int, Context] = {}
        self._coordinator = coordinator
        self._catalog = catalog
        self._membership = membership
        # RecvTensor names no context. But its key has an incarnation, and each client is given its own.
        self._by_incarnation: dict[int, Context] = {}
        self._chores: dict[Context, asyncio.Task[None]] = {}
        self._trimmed_for = 0.0  # the time of the last use whose memory has been given back

    def devices_of(self, worker: str) -> list[str]:
        """Returns the CPU devices, such as `device:CPU:0`, of a worker or of the one that replaced it."""
        if not self._coordinator.gate.has_started:
            raise unavailable(
                "the coordinator is starting or standing by; use the tasks of the one that leads"
            )
        topology, task = self._membership.topology, devices.parse(worker).task or 0
        prefix = f"{devices.worker_name(topology.replacements.get(task, task))}/"
        found = [
            name.removeprefix(prefix) for name in topology.devices if name.startswith(f"{prefix}device:CPU")
        ]
        if not found:
            raise unavailable("the worker has not joined the mesh; start it with `fnmesh worker --join`").at(
                worker=worker
            )
        return found

    def find(self, worker: str, id: int) -> Context:
        if (context := self._by_id.get(id)) is None or worker not in context.views:
            raise Error(
                StatusCode.ABORTED,
                f"the task has no context {id}: it was closed, its keep-alive lapsed, or the mesh was "
                "restarted; connect to the cluster again",
            )
        return context

    def order_of(self, id: int) -> Order:
        """Returns a context's order. A request for an unknown context waits for nothing before it fails."""
        return context.order if (context := self._by_id.get(id)) else Order()

    def sender_of(self, key: str) -> Context:
        if (context := self._by_incarnation.get(incarnation_in(key))) is None:
            raise Error(StatusCode.ABORTED, "the tensor belongs to no context that is open")
        return context

    async def create(self, worker: str, request: pb.CreateContextRequest, peer: str) -> None:
        own = self.devices_of(worker)
        if (context := self._by_id.get(request.context_id)) is None:
            if len(self._by_id) >= limits.MAX_CONTEXTS:
                raise exhausted(f"the mesh has {limits.MAX_CONTEXTS} TensorFlow clients, which is the limit")
            client = Client(request, peer)
            context = Context(request.context_id, client, self._coordinator, self._catalog)
        elif request.context_view_id < context.views.get(worker, 0):
            raise invalid(f"the context {context.id} already exists, with a later view of the cluster")
        elif worker in context.views:
            context.leave(worker)
        self._join(context, worker, own, request)
        context.keep_alive, context.used_at = max(request.keep_alive_secs, 0), clock()
        if self._by_id.setdefault(context.id, context) is context and len(context.views) == 1:
            await context.client.has_ended()  # so that it is known to have listened

    def update(self, worker: str, request: pb.UpdateContextRequest) -> None:
        context = self.find(worker, request.context_id)
        if request.context_view_id != context.views[worker] + 1:
            raise invalid(
                f"the task has view {context.views[worker]} of the cluster, and cannot go to view "
                f"{request.context_view_id}; each update must add one"
            )
        if request.cluster_device_attributes:
            self._join(context, worker, self.devices_of(worker), request)
        context.views[worker], context.used_at = request.context_view_id, clock()

    async def leave(self, worker: str, request: pb.CloseContextRequest) -> None:
        """Takes a task out of a context, unless it has since joined a later view of the cluster."""
        context = self._by_id.get(request.context_id)
        if context is None or worker not in context.views or request.context_view_id < context.views[worker]:
            return
        if len(context.views) > 1:
            context.leave(worker)
        else:
            await asyncio.shield(self._close(context))

    def tick(self) -> None:
        used_at = max((context.used_at for context in self._by_id.values()), default=0)
        if self._trimmed_for != used_at and clock() - used_at > 1:
            self._trimmed_for = used_at
            buffers.release_freed_memory()
        for context in self._by_id.values():
            is_silent = clock() - context.used_at > limits.CLIENT_PROBE_SECONDS
            if (is_silent or context.client.holds_garbage) and context not in self._chores:
                chore = self._chores[context] = asyncio.create_task(self._look_after(context))
                chore.add_done_callback(lambda _, context=context: self._chores.pop(context))  # type: ignore[misc]

    async def _look_after(self, context: Context) -> None:
        await context.client.collect_garbage()
        has_lapsed = 0 < context.keep_alive < clock() - context.used_at
        if has_lapsed or await context.client.has_ended():
            log.info(
                "closing a context, since %s", "its keep-alive lapsed" if has_lapsed else "its client ended"
            )
            await self._close(context)

    async def _close(self, context: Context) -> None:
        if self._by_id.get(context.id) is context:
            del self._by_id[context.id]
            self._by_incarnation = {n: own for n, own in self._by_incarnation.items() if own is not context}
            await context.close()

    def _join(
        self,
        context: Context,
        worker: str,
        own: list[str],
        request: pb.CreateContextRequest | pb.UpdateContextRequest,
    ) -> None:
        task = task_name(request.server_def.job_name, request.server_def.task_index)
        devices.parse(task)
        context.functions.set_cluster(context.functions.cluster.with_task(task, worker, own))
        context.views[worker] = request.context_view_id
        for device in request.cluster_device_attributes:
            if device.name.removeprefix(f"{task}/") in own:
                self._by_incarnation.setdefault(device.incarnation, context)
