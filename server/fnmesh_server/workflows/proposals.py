"""Proposes devices for the variables of a model that a client is about to make."""

from collections.abc import Mapping, Sequence

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import invalid
from fnmesh_protos.v1.mesh_pb2 import NewVariable, PlaceResponse, VariableInfo
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.planning import bin_packing
from fnmesh_server.planning.capacity import Capacity
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.resources import ResourceKey, Scope
from fnmesh_server.transactions.operations import (
    Operation,
)
from fnmesh_server.workflows.partitioning import UnplacedVariables, spread

# How many variables may each be beside the next.
_MAX_CHAIN = 8


async def place(
    coordinator: Coordinator,
    catalog: Catalog,
    capacity: Capacity,
    scope: Scope,
    variables: Sequence[NewVariable],
    use: Operation | None,
) -> PlaceResponse:
    """Variables that say where they go take their room first, and the others are spread over the rest."""
    what = f"the variable {variables[0].name!r}" if len(variables) == 1 else "the model"
    named = {name for new in variables for name in (new.name, new.beside) if name}
    infos = {name: info for name in named if (info := catalog.describe(ResourceKey(scope, name)))}
    absent = {new.name: new for new in variables if new.name not in infos}
    sizes = {
        name: tensors.count_elements(new.outline.shape) * dtypes.from_enum(new.outline.dtype).itemsize
        for name, new in absent.items()
    }
    room = capacity.free()
    bin_packing.check_total(what, sum(sizes.values()), room)
    chains = {name: _chain(new, absent) for name, new in absent.items()}
    leaders = {}
    for name in sorted(absent, key=lambda name: len(chains[name])):
        new, first = absent[name], chains[name][-1]
        if first.device or first.beside or first.shards > 1:
            shards = capacity.shards(new, new.outline.shape, sizes[name], infos.get(new.beside), room)
            infos[name] = VariableInfo(device=shards[0].device, shape=new.outline.shape)
            infos[name].shards.extend(shards if len(shards) > 1 else ())
        else:
            leaders[name] = first.name
    bin_packing.check_each(what, room)
    outlines = {name: new.outline for name, new in absent.items()}
    loose = UnplacedVariables(
        what, {name: sizes[name] for name in absent if name in leaders}, outlines, leaders
    )
    homes = await spread(coordinator, catalog, loose, room, use)
    for name, info in infos.items():
        homes[name] = ",".join(shard.device for shard in info.shards) or info.device
    return PlaceResponse(devices=[homes[new.name] for new in variables])


def _chain(new: NewVariable, absent: Mapping[str, NewVariable]) -> list[NewVariable]:
    """Returns the variable, the new one that it is beside, and so on."""
    chain = [new]
    while chain[-1].beside in absent:
        chain.append(absent[chain[-1].beside])
        if len(chain) > _MAX_CHAIN:
            raise invalid(
                f"{new.name!r} is beside a circle or a long chain of variables; name the first of them"
            )
    return chain
