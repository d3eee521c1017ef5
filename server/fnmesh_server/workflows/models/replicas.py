"""Says which of a model's replicas can take calls, chooses workers for more, and copies one to them."""

from collections.abc import Sequence

from fnmesh_protos.errors import exhausted, failed_precondition
from fnmesh_protos.v1.mesh_pb2 import ModelInfo
from fnmesh_server.planning import sources
from fnmesh_server.planning.capacity import Capacity
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.model import EVERY_WORKER, Model, Replica
from fnmesh_server.state.resources import Reference
from fnmesh_server.workflows.staging import Staging
from fnmesh_storage import model_functions


class Replicas:
    def __init__(self, catalog: Catalog, membership: Membership) -> None:
        self._catalog = catalog
        self._membership = membership
        self._capacity = Capacity(catalog, membership)

    def is_usable(self, replica: Replica) -> bool:
        return not self._catalog.is_lost(replica) and self._membership.are_up(
            self._catalog.workers_of(replica)
        )

    def usable(self, model: Model) -> list[Replica]:
        return list(filter(self.is_usable, model.replicas))

    def is_lost(self, model: Model) -> bool:
        return all(map(self._catalog.is_lost, model.replicas))

    def lasting(self, model: Model) -> list[Replica]:
        """Returns the replicas that are whole, on workers that are not leaving the mesh."""
        staying = {name for name, worker in self._membership.workers.items() if not worker.draining}
        whole = (replica for replica in model.replicas if not self._catalog.is_lost(replica))
        return [replica for replica in whole if staying.issuperset(self._catalog.workers_of(replica))]

    def check_wanted(self, model: Model) -> None:
        """Refuses a number of replicas that the model cannot have, before its variables are read."""
        if (wanted := model.record.wanted_replicas) <= 1:
            return
        if not model.only_reads:
            raise failed_precondition(
                f"a signature of {model.name!r} writes to a variable or a table, so its replicas would "
                "drift apart; load it with one, or export it without that signature"
            )
        if wanted > len(workers := self._capacity.free()):
            raise failed_precondition(
                f"{wanted} replicas need as many workers, and the mesh has {len(workers)}; "
                "add some, or ask for fewer"
            )

    def first_destinations(self, model: Model) -> list[str]:
        """Returns the workers for the other replicas of a new model, or raises if too few have room."""
        found = self._destinations(model, model.replicas, self._capacity.free())
        if 1 + len(found) < (wanted := model.record.wanted_replicas):
            raise exhausted(
                f"a replica of {model.name!r} takes {self._size(model.replicas[0]):,} bytes of one "
                "worker, and "
                f"fewer than {wanted} have room for that; free memory, add workers, or ask for fewer replicas"
            )
        return found

    def later_destinations(self, model: Model, kept: Sequence[Replica]) -> list[str]:
        """Returns the workers that are up, and should get a replica to add to those that are kept."""
        room = {name: free for name, free in self._capacity.room().items() if self._membership.are_up([name])}
        return self._destinations(model, kept, room)

    def _destinations(self, model: Model, kept: Sequence[Replica], room: dict[str, int]) -> list[str]:
        wanted = model.record.wanted_replicas
        taken = {worker for replica in kept for worker in self._catalog.workers_of(replica)}
        free = [name for name in sorted(room, key=room.__getitem__, reverse=True) if name not in taken]
        count = len(free) if wanted == EVERY_WORKER else max(wanted - len(kept), 0)
        is_partitioned = len(taken) > len(kept)
        if is_partitioned or not (count and model.only_reads):
            return []
        size = self._size((kept or model.replicas)[0])
        return [name for name in free if room[name] >= size][:count]

    async def copy(self, source: Replica, staging: Staging, worker: str) -> Replica:
        """Fills a scope with the values of a replica. They go straight from worker to worker."""
        for resource in self._catalog.resources_in(source.scope):
            ends = [Reference(resource.key), Reference(resource.key._replace(scope=staging.scope))]
            await staging.start(sources.COPY, ends, worker, resource.info.size)
        await staging.finish()
        return Replica(staging.scope, worker)

    def describe(self, model: Model) -> ModelInfo:
        held = [
            resource.info for scope, _ in model.replicas for resource in self._catalog.resources_in(scope)
        ]
        return ModelInfo(
            name=model.name,
            version=model.version,
            source=model.record.source,
            signatures={key: model_functions.describe(item) for key, item in model.record.signatures.items()},
            size=sum(info.size for info in held),
            devices=sorted({info.device for info in held}),
            lost=self.is_lost(model),
            replicas=len(self.usable(model)),
            versions=sorted(self._catalog.versions(model.namespace, model.name)),
            refused_signatures=model.record.refusals,
        )

    def _size(self, replica: Replica) -> int:
        return sum(resource.info.size for resource in self._catalog.resources_in(replica.scope))
