"""Saves a namespace's variables to a TensorFlow checkpoint, and restores them from one."""

import asyncio
import itertools
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from grpc import StatusCode

from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import CheckpointRequest, CheckpointResponse, VariableInfo
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator, Transaction
from fnmesh_server.planning.capacity import Capacity
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.outcomes import CANCELLED
from fnmesh_server.state.resources import ResourceKey, Scope
from fnmesh_server.tasks import on_thread, uninterrupted
from fnmesh_server.workflows import restoring, snapshots
from fnmesh_server.workflows.staging import Staging
from fnmesh_storage.bundle import BundleReader, write_bundle
from fnmesh_storage.bundle.slices import select
from fnmesh_storage.files import Access, Folder
from fnmesh_storage.files.locations import Location
from fnmesh_storage.saved_model import OBJECT_GRAPH_KEY


class _PrefixLock(NamedTuple):
    """The lock on a checkpoint's files. A save removes those of the checkpoint before it."""

    folder: Location
    prefix: str


class Checkpoints:
    def __init__(
        self, coordinator: Coordinator, catalog: Catalog, capacity: Capacity, access: Access
    ) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._capacity = capacity
        self._access = access
        self._loop = asyncio.get_running_loop()

    async def save(self, transaction: Transaction, namespace: str, request: CheckpointRequest) -> None:
        scope, (folder, prefix) = Scope(namespace), self._access.split(request.prefix)
        async with self._coordinator.reserve({_PrefixLock(folder.location, prefix): True}):
            for tries in itertools.count(1):
                try:
                    response = await self._save_once(transaction, scope, folder, prefix)
                    break
                except Error as error:
                    # The death of a worker takes its pins, also where the variables outlive it.
                    if (
                        error.code is not StatusCode.UNAVAILABLE
                        or not error.worker
                        or tries == limits.MAX_TRIES
                    ):
                        raise
        await transaction.commit([], response)

    async def _save_once(
        self, transaction: Transaction, scope: Scope, folder: Folder, prefix: str
    ) -> CheckpointResponse:
        keys = sorted(self._catalog.variable_keys(scope))
        async with snapshots.one_moment(self._coordinator, self._catalog, keys) as moment:
            infos = {key: moment.describe(key) for key in moment.shards}
            saved = {key: info for key, info in infos.items() if info.dtype not in snapshots.NOT_TENSORS}
            stopped = threading.Event()
            writing = on_thread(self._write, transaction, folder, prefix, moment, saved, stopped)
            try:
                await asyncio.wait([writing])
            finally:
                stopped.set()
                await uninterrupted(writing)
        return CheckpointResponse(
            variables=[key.name for key in saved], skipped=[key.name for key in infos if key not in saved]
        )

    async def restore(self, transaction: Transaction, namespace: str, request: CheckpointRequest) -> None:
        """Stages the new values beside the old ones, and then swaps all of them in one commit."""
        scope, (folder, prefix), catalog = Scope(namespace), self._access.split(request.prefix), self._catalog
        async with (
            self._coordinator.reserve({_PrefixLock(folder.location, prefix): True}),
            Staging(self._coordinator, catalog, namespace=namespace) as staging,
        ):
            with await on_thread(BundleReader, folder, prefix) as reader:
                await on_thread(reader.check_files)
                saved = [select(reader, name) for name in reader.entries if name != OBJECT_GRAPH_KEY]
                parts = restoring.parts_of(catalog, scope, saved)
                for key, home in restoring.choose_homes(reader.label, parts, self._capacity.free()).items():
                    await staging.store(key._replace(scope=staging.scope), parts[key].tensor, home)
                await staging.finish()
            async with self._coordinator.reserve({key.first_shard: True for key in parts}):
                now = restoring.parts_of(catalog, scope, saved)
                if [part.tensor for part in now.values()] != [part.tensor for part in parts.values()]:
                    raise unavailable("a variable was sharded anew during the restore; try again")
                staging.check_nothing_lost()
                response = CheckpointResponse(variables=[tensor.key for tensor in saved])
                await transaction.commit(list(restoring.swap(catalog, staging.scope, parts)), response)

    def _write(
        self,
        transaction: Transaction,
        folder: Folder,
        prefix: str,
        moment: snapshots.Moment,
        infos: Mapping[ResourceKey, VariableInfo],
        stopped: threading.Event,
    ) -> None:
        """Runs on a thread, and asks the event loop for one block at a time."""

        def blocks(key: ResourceKey) -> Iterator[Tensor]:
            remaining = moment.blocks(key)

            async def read() -> Tensor | None:
                return await anext(remaining, None)

            while (block := asyncio.run_coroutine_threadsafe(read(), self._loop).result()) is not None:
                if stopped.is_set():
                    raise Error(*CANCELLED)
                yield block

        async def begin_commit() -> None:
            transaction.begin_commit()

        with write_bundle(folder, prefix) as writer:
            for key, info in infos.items():
                homes = [(shard.rows, shard.device) for shard in info.shards] or [(0, info.device)]
                writer.add_blocks(info.name, dtypes.from_enum(info.dtype), info.shape, blocks(key), homes)
            # The end of this block replaces the checkpoint, after which a cancellation must not succeed.
            asyncio.run_coroutine_threadsafe(begin_commit(), self._loop).result()
