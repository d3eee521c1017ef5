"""Saves a namespace's variables to a TensorFlow checkpoint, and restores them from one."""

import asyncio
import threading
from collections.abc import Iterator, Mapping, Sequence

from grpc import StatusCode

from fnmesh_graph.library import check_name
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import CheckpointRequest, CheckpointResponse, VariableInfo
from fnmesh_server.calls import Reply
from fnmesh_server.catalog import Variable
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.requests import key_of
from fnmesh_server.tasks import Turns, on_thread, uninterrupted
from fnmesh_server.variables import snapshots
from fnmesh_server.variables.restoring import restore
from fnmesh_storage.bundle import write_bundle
from fnmesh_storage.files import Access, Folder


class Checkpoints:
    def __init__(self, coordinator: Coordinator, access: Access) -> None:
        self._coordinator = coordinator
        self._catalog = coordinator.catalog
        self._access = access
        # One at a time for each prefix: a save removes the files of the checkpoint before it.
        self._turns = Turns()
        self._loop = asyncio.get_running_loop()

    async def save(self, request: CheckpointRequest) -> CheckpointResponse:
        key, (folder, prefix) = key_of(request), self._access.split(request.prefix)
        async with self._turns.of((folder.location, prefix)):
            if (earlier := self._coordinator.earlier_response(key)) is not None:
                return CheckpointResponse.FromString(earlier)
            variables = self._catalog.view(key[0]).variables
            names = [name for name, v in variables.items() if not v.is_transient and not v.shard]
            async with self._coordinator.reserve(key[0], sorted(names), writing=False) as held:
                infos = [info for name in held if (info := self._catalog.describe(key[0], name))]
                saved = [info for info in infos if info.dtype not in snapshots.NOT_TENSORS]
                stopped = threading.Event()
                writing = on_thread(self._write, folder, prefix, held, saved, stopped)
                try:
                    await asyncio.wait([writing])
                finally:
                    stopped.set()
                    await uninterrupted(writing)
            response = CheckpointResponse(
                variables=[info.name for info in saved],
                skipped=[info.name for info in infos if info.dtype in snapshots.NOT_TENSORS],
            )
            self._coordinator.outcomes.keep(key, Reply(response.SerializeToString(), []), wrote=False)
            return response

    async def restore(self, request: CheckpointRequest) -> CheckpointResponse:
        key, (folder, prefix) = key_of(request), self._access.split(request.prefix)
        check_name("namespace", key[0])
        async with self._turns.of((folder.location, prefix)):
            if (earlier := self._coordinator.earlier_response(key)) is not None:
                return CheckpointResponse.FromString(earlier)
            return await restore(self._coordinator, key, folder, prefix)

    def _write(
        self,
        folder: Folder,
        prefix: str,
        held: Mapping[str, Variable],
        infos: Sequence[VariableInfo],
        stopped: threading.Event,
    ) -> None:
        """Runs on a thread, and asks the event loop for one block at a time."""

        def blocks(info: VariableInfo) -> Iterator[Tensor]:
            remaining = snapshots.blocks(self._coordinator, held[info.name])

            async def read() -> Tensor | None:
                return await anext(remaining, None)

            while (block := asyncio.run_coroutine_threadsafe(read(), self._loop).result()) is not None:
                if stopped.is_set():
                    raise Error(StatusCode.CANCELLED, "the save was cancelled")
                yield block

        with write_bundle(folder, prefix) as writer:
            for info in infos:
                homes = [(shard.rows, shard.device) for shard in info.shards] or [(0, info.device)]
                writer.add_blocks(info.name, dtypes.from_enum(info.dtype), info.shape, blocks(info), homes)
