"""Gives the tensors of a checkpoint to the variables of their names, all at once."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fnmesh_graph import devices
from fnmesh_graph.library import check_name
from fnmesh_protos import dtypes
from fnmesh_protos.errors import exhausted, invalid, unavailable
from fnmesh_protos.tensors import describe_shape
from fnmesh_protos.v1.mesh_pb2 import CheckpointResponse, VariableInfo
from fnmesh_server import limits, records
from fnmesh_server.calls import Reply
from fnmesh_server.catalog import Catalog, new_id, shard_name
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.outcomes import Key
from fnmesh_server.placement import packing
from fnmesh_server.tasks import on_thread, uninterrupted
from fnmesh_server.variables.staging import Staging
from fnmesh_storage.bundle import BundleReader
from fnmesh_storage.bundle.slices import TensorSlice, select
from fnmesh_storage.files import Folder
from fnmesh_storage.saved_model import OBJECT_GRAPH_KEY


@dataclass(frozen=True)
class _Part:
    """What is stored under one name: a variable, or a shard."""

    tensor: TensorSlice
    device: str  # where it is, or else where it was when it was saved
    exists: bool
    shard_rows: tuple[int, ...] = ()  # for a first shard, those of all


async def restore(coordinator: Coordinator, key: Key, folder: Folder, prefix: str) -> CheckpointResponse:
    catalog, namespace = coordinator.catalog, key[0]
    async with Staging(coordinator) as staging:
        with await on_thread(BundleReader, folder, prefix) as reader:
            await on_thread(reader.check_files)
            saved = [select(reader, name) for name in reader.entries if name != OBJECT_GRAPH_KEY]
            parts = _parts(catalog, namespace, saved)
            for name, home in _homes(reader.label, parts, coordinator.rooms.free()).items():
                await staging.store(name, parts[name].tensor, home)
            await staging.finish()
        async with coordinator.reserve(namespace, [tensor.key for tensor in saved], writing=True) as held:
            now = _parts(catalog, namespace, saved)
            if [part.tensor for part in now.values()] != [part.tensor for part in parts.values()]:
                raise unavailable("a variable was sharded anew during the restore; try again")
            staging.check_whole()
            response = CheckpointResponse(variables=list(held))
            await uninterrupted(_swap(coordinator, key, staging.scope, parts, response))
            return response


def _parts(catalog: Catalog, namespace: str, saved: Sequence[TensorSlice]) -> dict[str, _Part]:
    """A variable keeps its shards, and a new one gets those that it was saved with."""
    parts = {}
    for tensor in saved:
        check_name("variable", tensor.key)
        homes = tensor.reader.entry(tensor.key).homes or ((0, ""),)
        if (info := catalog.describe(namespace, tensor.key)) is not None:
            _check_match(info, tensor)
            homes = tuple((shard.rows, shard.device) for shard in info.shards) or ((0, info.device),)
        if len(homes) == 1 or len(homes) > limits.MAX_SHARDS:
            parts[tensor.key] = _Part(tensor, homes[0][1], info is not None)
            continue
        start, counts = 0, tuple(rows for rows, _ in homes)
        for index, (rows, device) in enumerate(homes):
            box, size = (slice(start, start + rows), *tensor.box[1:]), tensor.size * rows // tensor.shape[0]
            own = replace(tensor, box=box, size=size)
            parts[shard_name(tensor.key, index)] = _Part(
                own, device, info is not None, () if index else counts
            )
            start += rows
    return parts


def _homes(label: str, parts: Mapping[str, _Part], room: Mapping[str, int]) -> dict[str, str]:
    """A variable stays where it is, beside its old value. New ones go where they were, if all of them can."""

    def room_after(names: Iterable[str]) -> Counter[str]:
        left = Counter(room)
        for name in names:
            left[devices.worker_of(parts[name].device)] -= parts[name].tensor.size
        return left

    placeable = {name: part.device for name, part in parts.items() if devices.worker_of(part.device) in room}
    if len(placeable) == len(parts) and min(room_after(parts).values()) >= 0:
        return placeable
    homes = {name: device for name, device in placeable.items() if parts[name].exists}
    left = room_after(homes)
    for worker, free in left.items():
        if free < 0:
            raise exhausted(
                f"the values of {label} do not fit beside those that they replace, by {-free:,} bytes; "
                "delete the variables first, or raise --memory"
            ).at(worker=worker)
    new = [(name, part.tensor.size) for name, part in parts.items() if name not in homes]
    return homes | dict(zip(dict(new), packing.pack(f"the checkpoint {label}", new, left)))


async def _swap(
    coordinator: Coordinator, key: Key, scope: str, parts: Mapping[str, _Part], response: CheckpointResponse
) -> None:
    """Each variable trades its resource for the staged one. The old values go with the staging."""
    catalog, staged = coordinator.catalog, coordinator.catalog.view(scope).variables
    with contextlib.ExitStack() as stack:
        trades, changes = [], []
        for name, part in parts.items():
            variable, arrived = catalog.hold(key[0], name), staged[name]
            stack.callback(catalog.let_go, variable)
            assert arrived.info is not None
            arrived.info.shards.extend(VariableInfo.Shard(rows=rows) for rows in part.shard_rows)
            id = new_id() if variable.info is None else variable.info.id
            trades.append((variable, arrived, id))
            changes.append(records.of_variable(key[0], arrived, id))
            if variable.info is not None:
                changes.append(records.of_variable(scope, variable, id))
        await coordinator.record(key, changes, Reply(response.SerializeToString(), []))
        for trade in trades:
            catalog.trade(*trade)


def _check_match(info: VariableInfo, tensor: TensorSlice) -> None:
    dtype = dtypes.from_enum(info.dtype)
    if (dtype, tuple(info.shape)) != (tensor.dtype, tensor.shape):
        raise invalid(
            f"the variable {info.name!r} is {dtypes.name(dtype)}{describe_shape(info.shape)}, but "
            f"{tensor.reader.label} has {dtypes.name(tensor.dtype)}{describe_shape(tensor.shape)}, so "
            "nothing was restored; use a checkpoint of these variables, or delete this one first"
        )
