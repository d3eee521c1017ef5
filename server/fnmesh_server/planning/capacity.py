"""The free memory of the workers, and where one new variable or its shards should go."""

from collections import Counter
from collections.abc import Sequence

from fnmesh_graph import devices
from fnmesh_protos.errors import invalid, not_found, unavailable
from fnmesh_protos.v1.mesh_pb2 import NewVariable, VariableInfo
from fnmesh_server import limits
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership

_NO_LIMIT = 1 << 62


class Capacity:
    def __init__(self, catalog: Catalog, membership: Membership) -> None:
        self._catalog = catalog
        self._membership = membership

    def room(self) -> dict[str, int]:
        """Returns the bytes that each worker can still take, unless it is leaving or may not return."""
        return {
            name: max(0, (worker.join.memory_limit or _NO_LIMIT) - self._catalog.bytes_held[name])
            for name, worker in self._membership.workers.items()
            if worker.devices and worker.is_staying
        }

    def free(self) -> dict[str, int]:
        """Returns the room on the workers, and raises if there is no worker."""
        if not (room := self.room()):
            raise unavailable("no worker of the mesh is up; start one with `fnmesh worker --join`")
        return room

    def choose(self, request: str, sizes: Sequence[int], room: dict[str, int]) -> list[str]:
        """Chooses a device for each size, and takes the sizes from `room`.

        Where there is room, GPUs come before CPUs, as in TensorFlow. Then the sizes are spread over workers.
        """
        allowed, taken, chosen = self._membership.topology.matching(request), Counter[str](), []
        for size in sizes:

            def merit(device: str, size: int = size) -> tuple[bool, bool, int, int, int]:
                free = room.get(worker := devices.worker_of(device), -1)
                is_gpu = devices.parse(device).kind == "GPU"
                return free >= size, is_gpu, -taken[worker], free, -taken[device] if len(sizes) > 1 else 0

            chosen.append(device := max(allowed, key=merit))
            taken.update((device, worker := devices.worker_of(device)))
            room[worker] = room.get(worker, 0) - size
        return chosen

    def shards(
        self,
        new: NewVariable,
        shape: Sequence[int],
        size: int,
        leader: VariableInfo | None,
        room: dict[str, int],
    ) -> list[VariableInfo.Shard]:
        """Chooses the rows and the device of each shard of a new variable, which may be beside `leader`."""
        if new.beside and leader is None:
            raise not_found(
                f"{new.name!r} asks to be beside {new.beside!r}, which does not exist; create that first"
            )
        total = shape[0] if shape else 1
        if leader is not None and leader.shards and shape and total == leader.shape[0]:
            rows, requests = (
                [shard.rows for shard in leader.shards],
                [shard.device for shard in leader.shards],
            )
        else:
            rows = _split_rows(new, shape)
            requests = new.device.split(",") if leader is None else [leader.device]
        sizes = [size * count // max(total, 1) for count in rows]
        if len(requests) == 1:
            homes = self.choose(requests[0], sizes, room)
        elif len(requests) == len(rows):
            homes = [self.choose(request, [size], room)[0] for request, size in zip(requests, sizes)]
        else:
            raise invalid(
                f"{new.name!r} has {len(rows)} shards and asks for {len(requests)} devices; "
                "give one device for each shard, or one for all"
            )
        return [VariableInfo.Shard(rows=count, device=home) for count, home in zip(rows, homes)]


def _split_rows(new: NewVariable, shape: Sequence[int]) -> list[int]:
    count, total = new.shards or 1, shape[0] if shape else 1
    if count > limits.MAX_SHARDS:
        raise invalid(f"{new.name!r} asks for {count} shards, and the limit is {limits.MAX_SHARDS}")
    if count > max(total, 1):
        has = f"has only {total} rows" if shape else "is a scalar"
        raise invalid(f"{new.name!r} {has}, so it cannot be split into {count} shards; ask for fewer")
    return [total // count + (index < total % count) for index in range(count)]
