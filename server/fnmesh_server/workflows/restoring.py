"""Works out what a restore stores where, and the changes that give the stored values to their variables."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fnmesh_graph import devices
from fnmesh_graph.library import check_name
from fnmesh_protos import dtypes
from fnmesh_protos.errors import exhausted, invalid
from fnmesh_protos.tensors import describe_shape
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server import limits
from fnmesh_server.planning import bin_packing
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import Change, SetResource
from fnmesh_server.state.resources import ResourceKey, Scope, new_id
from fnmesh_storage.bundle.slices import TensorSlice


@dataclass(frozen=True)
class _Part:
    """What is stored under one key: a variable, or a shard."""

    tensor: TensorSlice
    device: str  # where it is, or else where it was when it was saved
    exists: bool
    shard_rows: tuple[int, ...] = ()  # for the first shard, the rows of every shard


def parts_of(catalog: Catalog, scope: Scope, saved: Sequence[TensorSlice]) -> dict[ResourceKey, _Part]:
    """Cuts each saved tensor into the shards of its variable, or for a new one, those it was saved with."""
    parts = {}
    for tensor in saved:
        check_name("variable", tensor.key)
        key, homes = ResourceKey(scope, tensor.key), tensor.reader.entry(tensor.key).homes or ((0, ""),)
        if (info := catalog.describe(key)) is not None:
            _check_match(info, tensor)
            homes = tuple((shard.rows, shard.device) for shard in info.shards) or ((0, info.device),)
        if len(homes) == 1 or len(homes) > limits.MAX_SHARDS:
            parts[key] = _Part(tensor, homes[0][1], info is not None)
            continue
        start, counts = 0, tuple(rows for rows, _ in homes)
        for index, (rows, device) in enumerate(homes):
            box, size = (slice(start, start + rows), *tensor.box[1:]), tensor.size * rows // tensor.shape[0]
            own = replace(tensor, box=box, size=size)
            parts[key._replace(shard=index)] = _Part(own, device, info is not None, () if index else counts)
            start += rows
    return parts


def choose_homes(
    label: str, parts: Mapping[ResourceKey, _Part], room: Mapping[str, int]
) -> dict[ResourceKey, str]:
    """Chooses a device for each part.

    A variable stays where it is, beside its old value. New ones go where they were, if all of them can.
    """

    def room_after(keys: Iterable[ResourceKey]) -> Counter[str]:
        left = Counter(room)
        for key in keys:
            left[devices.worker_of(parts[key].device)] -= parts[key].tensor.size
        return left

    placeable = {key: part.device for key, part in parts.items() if devices.worker_of(part.device) in room}
    if len(placeable) == len(parts) and min(room_after(parts).values()) >= 0:
        return placeable
    homes = {key: device for key, device in placeable.items() if parts[key].exists}
    left = room_after(homes)
    for worker, free in left.items():
        if free < 0:
            raise exhausted(
                f"the values of {label} do not fit beside those that they replace, by {-free:,} bytes; "
                "delete the variables first, or raise --memory"
            ).at(worker=worker)
    new = [key for key in parts if key not in homes]
    items = [(key.name, parts[key].tensor.size) for key in new]
    return homes | dict(zip(new, bin_packing.pack(f"the checkpoint {label}", items, left)))


def swap(catalog: Catalog, staging: Scope, parts: Mapping[ResourceKey, _Part]) -> Iterator[Change]:
    """Yields the changes that swap each variable's resource with the staged one. No value moves."""
    for key, part in parts.items():
        old, staged = catalog.get(key), catalog.get(key._replace(scope=staging))
        assert staged is not None
        new = staged.with_info(id=new_id() if old is None else old.info.id)._replace(key=key)
        new.info.shards.extend(VariableInfo.Shard(rows=rows) for rows in part.shard_rows)
        yield SetResource(new)
        if old is not None:
            yield SetResource(old._replace(key=staged.key))


def _check_match(info: VariableInfo, tensor: TensorSlice) -> None:
    dtype = dtypes.from_enum(info.dtype)
    if (dtype, tuple(info.shape)) != (tensor.dtype, tensor.shape):
        raise invalid(
            f"the variable {info.name!r} is {dtypes.name(dtype)}{describe_shape(info.shape)}, but "
            f"{tensor.reader.label} has {dtypes.name(tensor.dtype)}{describe_shape(tensor.shape)}, so "
            "nothing was restored; use a checkpoint of these variables, or delete this one first"
        )
