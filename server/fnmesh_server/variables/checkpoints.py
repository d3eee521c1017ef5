"""Saves a namespace's variables to a TensorFlow checkpoint, and restores them from one."""

import asyncio
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from grpc import StatusCode

from fnmesh_graph import devices
from fnmesh_graph.library import check_name
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, exhausted, invalid, unavailable
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.v1.mesh_pb2 import CheckpointRequest, CheckpointResponse, VariableInfo
from fnmesh_server import records
from fnmesh_server.calls import Reply
from fnmesh_server.catalog import Variable, new_id, shard_name
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.outcomes import Key
from fnmesh_server.placement import packing
from fnmesh_server.requests import key_of
from fnmesh_server.tasks import Turns, on_thread, uninterrupted
from fnmesh_server.variables import snapshots
from fnmesh_server.variables.staging import Staging
from fnmesh_storage.bundle import BundleReader, write_bundle
from fnmesh_storage.bundle.slices import TensorSlice, select
from fnmesh_storage.files import Access, Folder
from fnmesh_storage.saved_model import OBJECT_GRAPH_KEY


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
            async with Staging(self._coordinator) as staging:
                with await on_thread(BundleReader, folder, prefix) as reader:
                    await on_thread(reader.check_files)
                    saved = [select(reader, name) for name in reader.entries if name != OBJECT_GRAPH_KEY]
                    parts = self._parts(key[0], saved)
                    homes = self._homes(key[0], reader.label, parts)
                    for name, tensor in parts.items():
                        await staging.store(name, tensor, homes[name])
                    await staging.finish()
                names = [tensor.key for tensor in saved]
                async with self._coordinator.reserve(key[0], names, writing=True) as held:
                    if self._parts(key[0], saved) != parts:
                        raise unavailable("a variable was sharded anew during the restore; try again")
                    staging.check_whole()
                    return await uninterrupted(self._swap(key, held, staging.scope))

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
                writer.add_blocks(info.name, dtypes.from_enum(info.dtype), info.shape, blocks(info))

    def _parts(self, namespace: str, saved: Sequence[TensorSlice]) -> dict[str, TensorSlice]:
        """What to store under each name. A variable keeps its shards."""
        parts = {}
        for tensor in saved:
            check_name("variable", tensor.key)
            parts[tensor.key] = tensor
            if (info := self._catalog.describe(namespace, tensor.key)) is None:
                continue
            _check_match(info, tensor)
            bounds = itertools.accumulate((shard.rows for shard in info.shards), initial=0)
            for index, (start, stop) in enumerate(itertools.pairwise(bounds)):
                box, size = (
                    (slice(start, stop), *tensor.box[1:]),
                    tensor.size * (stop - start) // info.shape[0],
                )
                parts[shard_name(tensor.key, index)] = replace(tensor, box=box, size=size)
        return parts

    def _homes(self, namespace: str, label: str, parts: Mapping[str, TensorSlice]) -> dict[str, str]:
        """A variable stays where it is. Its old value stays too, until every new one has arrived."""
        variables, room = self._catalog.view(namespace).variables, self._coordinator.rooms.free()
        homes = {}
        for name, tensor in parts.items():
            if name in variables and (worker := devices.worker_of(variables[name].device)) in room:
                homes[name] = variables[name].device
                room[worker] -= tensor.size
        for worker, free in room.items():
            if free < 0:
                raise exhausted(
                    f"the values of {label} do not fit beside those that they replace, by {-free:,} bytes; "
                    "delete the variables first, or raise --memory"
                ).at(worker=worker)
        new = [(name, tensor.size) for name, tensor in parts.items() if name not in homes]
        return homes | dict(zip(dict(new), packing.pack(f"the checkpoint {label}", new, room)))

    async def _swap(self, key: Key, held: Mapping[str, Variable], scope: str) -> CheckpointResponse:
        """Each variable trades its resource for the staged one. The old values go with the staging."""
        staged = self._catalog.view(scope).variables
        parts = [part for variable in held.values() for part in self._catalog.parts(variable)]
        ids = [new_id() if part.info is None else part.info.id for part in parts]
        changes = []
        for part, id in zip(parts, ids):
            if part.info is not None and (arrived := staged[part.name].info) is not None:
                arrived.shards.extend(part.info.shards)
                changes.append(records.of_variable(scope, part, id))
            changes.append(records.of_variable(key[0], staged[part.name], id))
        response = CheckpointResponse(variables=list(held))
        await self._coordinator.record(key, changes, Reply(response.SerializeToString(), []))
        for part, id in zip(parts, ids):
            self._catalog.trade(part, staged[part.name], id)
        return response


def _check_match(info: VariableInfo, tensor: TensorSlice) -> None:
    dtype = dtypes.from_enum(info.dtype)
    if (dtype, tuple(info.shape)) != (tensor.dtype, tensor.shape):
        raise invalid(
            f"the variable {info.name!r} is {dtypes.name(dtype)}{describe_shape(info.shape)}, but "
            f"{tensor.reader.label} has {dtypes.name(tensor.dtype)}{describe_shape(tensor.shape)}, so "
            "nothing was restored; use a checkpoint of these variables, or delete this one first"
        )
