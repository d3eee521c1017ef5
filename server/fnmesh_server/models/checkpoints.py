"""Saves a namespace's variables to a TensorFlow checkpoint, and restores them from one."""

import asyncio
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from grpc import StatusCode

from fnmesh_graph import devices
from fnmesh_graph.library import check_name
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.v1.mesh_pb2 import CheckpointRequest, CheckpointResponse, VariableInfo
from fnmesh_server import records, sources
from fnmesh_server.arguments import Argument, Handle
from fnmesh_server.calls import Reply
from fnmesh_server.catalog import Variable, new_id
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.intake import key_of
from fnmesh_server.models import calls, packing
from fnmesh_server.models.staging import Staging, free_room
from fnmesh_server.models.tasks import Turns, on_thread, uninterrupted
from fnmesh_server.outcomes import Key
from fnmesh_server.planner import Source
from fnmesh_storage.bundle import BundleReader, write_bundle
from fnmesh_storage.bundle.reader import BLOCK_BYTES
from fnmesh_storage.bundle.slices import TensorSlice, select
from fnmesh_storage.files import Access, Folder
from fnmesh_storage.saved_model import OBJECT_GRAPH_KEY

_NOT_TENSORS = (dtypes.to_enum(dtypes.RESOURCE), dtypes.to_enum(dtypes.VARIANT))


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
            names = [name for name, v in self._catalog.view(key[0]).variables.items() if not v.is_transient]
            async with self._coordinator.reserve(key[0], sorted(names), writing=False) as held:
                infos = [variable.info for variable in held.values() if variable.info is not None]
                saved = [info for info in infos if info.dtype not in _NOT_TENSORS]
                stopped = threading.Event()
                writing = on_thread(self._write, folder, prefix, key[0], saved, stopped)
                try:
                    await asyncio.wait([writing])
                finally:
                    stopped.set()
                    await uninterrupted(writing)
            response = CheckpointResponse(
                variables=[info.name for info in saved],
                skipped=[info.name for info in infos if info.dtype in _NOT_TENSORS],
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
                    homes = self._homes(key[0], reader.label, saved)
                    for tensor in saved:
                        await staging.store(tensor.key, tensor, homes[tensor.key])
                    await staging.finish()
                async with self._coordinator.reserve(key[0], list(homes), writing=True) as held:
                    for tensor in saved:
                        _check_match(held[tensor.key], tensor)
                    staging.check_whole()
                    return await uninterrupted(self._swap(key, held, staging.scope))

    def _write(
        self,
        folder: Folder,
        prefix: str,
        namespace: str,
        infos: Sequence[VariableInfo],
        stopped: threading.Event,
    ) -> None:
        """Runs on a thread, and asks the event loop for one block at a time."""

        async def run(source: Source, given: list[Argument]) -> Tensor:
            call = calls.ReservedRead(namespace=namespace, function=source, arguments=given)
            return (await self._coordinator.run(call)).results[0]

        def blocks(info: VariableInfo) -> Iterator[Tensor]:
            for source, given in _reads(info):
                if stopped.is_set():
                    raise Error(StatusCode.CANCELLED, "the save was cancelled")
                yield asyncio.run_coroutine_threadsafe(run(source, given), self._loop).result()

        with write_bundle(folder, prefix) as writer:
            for info in infos:
                writer.add_blocks(info.name, dtypes.from_enum(info.dtype), info.shape, blocks(info))

    def _homes(self, namespace: str, label: str, saved: Sequence[TensorSlice]) -> dict[str, str]:
        """A variable stays where it is. Its old value stays too, until every new one has arrived."""
        variables, room = self._catalog.view(namespace).variables, free_room(self._coordinator)
        firsts = {devices.worker_of(device): device for device in room}
        homes = {}
        for tensor in saved:
            check_name("variable", tensor.key)
            if (variable := variables.get(tensor.key)) is None or variable.info is None:
                continue
            _check_match(variable, tensor)
            if first := firsts.get(devices.worker_of(variable.device)):
                homes[tensor.key] = variable.device
                room[first] -= tensor.size
        for device, free in room.items():
            if free < 0:
                raise exhausted(
                    f"the values of {label} do not fit beside those that they replace, by {-free:,} bytes; "
                    "delete the variables first, or raise --memory"
                ).at(worker=devices.worker_of(device))
        new = [(tensor.key, tensor.size) for tensor in saved if tensor.key not in homes]
        return homes | dict(zip(dict(new), packing.pack(f"the checkpoint {label}", new, room)))

    async def _swap(self, key: Key, held: Mapping[str, Variable], scope: str) -> CheckpointResponse:
        """Each variable trades its resource for the staged one. The old values go with the staging."""
        staged = self._catalog.view(scope).variables
        ids = {
            name: new_id() if variable.info is None else variable.info.id for name, variable in held.items()
        }
        changes = []
        for name, variable in held.items():
            changes.append(records.of_variable(key[0], staged[name], ids[name]))
            if variable.info is not None:
                changes.append(records.of_variable(scope, variable, ids[name]))
        response = CheckpointResponse(variables=list(held))
        await self._coordinator.record(key, changes, Reply(response.SerializeToString(), []))
        for name, variable in held.items():
            self._catalog.trade(variable, staged[name], ids[name])
        return response


def _reads(info: VariableInfo) -> Iterator[tuple[Source, list[Argument]]]:
    dtype, handle = dtypes.from_enum(info.dtype), Handle(info.name)
    if info.size <= BLOCK_BYTES or not info.shape:
        yield sources.read(dtype), [handle]
        return
    step = max(BLOCK_BYTES * info.shape[0] // info.size, 1)
    for start in range(0, info.shape[0], step):
        stop = min(start + step, info.shape[0])
        yield calls.read_rows(dtype), [handle, np.array(start, np.int64), np.array(stop, np.int64)]


def _check_match(variable: Variable, tensor: TensorSlice) -> None:
    if (info := variable.info) is None:
        return
    dtype = dtypes.from_enum(info.dtype)
    if (dtype, tuple(info.shape)) != (tensor.dtype, tensor.shape):
        raise invalid(
            f"the variable {variable.name!r} is {dtypes.name(dtype)}{describe_shape(info.shape)}, but "
            f"{tensor.reader.label} has {dtypes.name(tensor.dtype)}{describe_shape(tensor.shape)}, so "
            "nothing was restored; use a checkpoint of these variables, or delete this one first"
        )
