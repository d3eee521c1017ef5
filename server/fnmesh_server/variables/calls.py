"""The calls that create, read, assign, delete and move a variable.

They work on its shards directly, so that no worker ever sees a sharded variable whole.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np
from grpc import StatusCode

from fnmesh_graph.library import check_name
from fnmesh_graph.passes.resources import Named, Passed
from fnmesh_protos import dtypes, literals, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import CallResponse, NewVariable, VariableInfo
from fnmesh_server import arguments, sources
from fnmesh_server.arguments import Literal
from fnmesh_server.calls import Call, Effect, Reply
from fnmesh_server.catalog import Catalog, Variable, shard_name
from fnmesh_server.placement.rooms import Rooms
from fnmesh_server.planner import Program, Source


class _VariableCall(Call):
    """Its first argument is the variable."""

    @property
    def variable(self) -> Variable:
        return self.held[self.handles[0].name]

    @property
    def info(self) -> VariableInfo:
        assert self.variable.info is not None
        return self.variable.info

    @property
    def shards(self) -> int:
        return len(self.info.shards) or 1

    def dtype(self) -> DType:
        dtype = dtypes.from_enum(self.info.dtype)
        if dtype in (dtypes.RESOURCE, dtypes.VARIANT):
            raise invalid(
                f"{self.variable.name!r} is a table or a list, not a tensor; use it through a function"
            )
        return dtype

    def name_of(self, key: Passed | Named) -> str:
        return shard_name(self.variable.name, sources.shard_index(key))

    def as_sharded(self, variable: Variable) -> VariableInfo | None:
        return None

    def fit(self, program: Program, explaining: bool) -> list[Tensor]:
        """A value for a sharded variable is split here, so that each worker is sent only its own rows."""
        if self.shards == 1 or len(program.args) == 1:
            return super().fit(program, explaining)
        rows = [shard.rows for shard in self.info.shards]
        whole = replace(program.args[1], name="value", shape=(sum(rows), *self.info.shape[1:]))
        values = arguments.fit(self.arguments, [program.args[0], whole], explaining=explaining)
        return [part for value in values for part in np.split(value, list(itertools.accumulate(rows[:-1])))]


class ReadVariable(_VariableCall):
    may_write = False

    def source(self) -> Source:
        return sources.read(self.dtype(), self.handles[0].is_tensor, self.shards)

    def conclude(self) -> Reply:
        reply = super().conclude()
        return reply if len(reply.results) == 1 else Reply(b"", [np.concatenate(reply.results)])


class AssignVariable(_VariableCall):
    def source(self) -> Source:
        return sources.assign(self.dtype(), self.shards)


class DeleteVariable(_VariableCall):
    def source(self) -> Source:
        return sources.destroy(self.shards)

    def check_not_lost(self) -> None:
        """A lost variable can be deleted."""

    def conclude(self) -> Reply:
        self.effects = [Effect(variable, None) for variable in self.parts]
        return Reply(b"", [])


class DeletePart(DeleteVariable):
    """Deletes a variable or a single shard, in a private namespace that is being emptied."""

    shards = 1


@dataclass(eq=False, kw_only=True)
class CreateVariable(_VariableCall):
    new: NewVariable
    catalog: Catalog
    rooms: Rooms
    planned: VariableInfo = field(default_factory=VariableInfo)  # what it will be, with a shard at least

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name("variable", self.new.name)
        if self.new.HasField("initializer"):
            if len(self.arguments) != 1 or not self.new.initializer.function:
                raise invalid(
                    "an initializer must hold a function, and comes in place of the variable's value"
                )
            dtype, shape = dtypes.from_enum(self.new.outline.dtype), tuple(self.new.outline.shape)
            tensors.count_elements(shape)
        elif len(self.arguments) == 2 and isinstance(given := self.arguments[1], Literal | np.ndarray):
            value = self.arguments[1] = (
                literals.with_default_dtype(given.array) if isinstance(given, Literal) else given
            )
            dtype, shape = value.dtype, value.shape
        else:
            raise invalid("a new variable needs one tensor, its value")
        self.planned = VariableInfo(
            dtype=dtypes.to_enum(dtype), shape=shape, size=math.prod(shape) * dtype.itemsize
        )

    @property
    def info(self) -> VariableInfo:
        return self.planned

    def check(self) -> None:
        if self.variable.info is not None:
            raise Error(
                StatusCode.ALREADY_EXISTS,
                f"a variable is already named {self.variable.name!r}; "
                "use it, delete it, or choose another name",
            )
        if not self.planned.shards:
            leader = self.catalog.describe(self.namespace, self.new.beside)
            shape, size = self.planned.shape, self.planned.size
            self.planned.shards.extend(self.rooms.shards(self.new, shape, size, leader, self.rooms.free()))

    def source(self) -> Source:
        if self.new.HasField("initializer"):
            return sources.initialize(self.new.initializer, self.dtype(), tuple(self.planned.shape))
        return sources.assign(self.dtype(), self.shards)

    def as_sharded(self, variable: Variable) -> VariableInfo | None:
        return self.planned if self.shards > 1 and self.new.HasField("initializer") else None

    def new_home(self, variable: Variable, request: str) -> str:
        return self.planned.shards[variable.shard].device

    def conclude(self) -> Reply:
        super().conclude()
        self.effects.sort(key=lambda effect: effect.variable.shard)
        infos = [effect.info for effect in self.effects if effect.info is not None]
        if self.shards > 1:
            infos[0].shards.extend(VariableInfo.Shard(rows=shard.rows) for shard in self.planned.shards)
        return Reply(CallResponse(created=Catalog.joined(infos)).SerializeToString(), [])


@dataclass(eq=False, kw_only=True)
class MoveVariable(Call):
    """Takes a variable, or one shard, to another device. Its one argument is the name that calls lock."""

    reports_values = False
    moves_variables = True

    moving: Variable
    origin: str
    destination: str
    # What the plan writes at the destination. It bears the same resource, so the journal's values still hold.
    arrival: Variable

    def source(self) -> Source:
        return sources.MOVE

    def name_of(self, key: Passed | Named) -> str:
        return (self.moving if isinstance(key, Passed) else self.arrival).name

    def as_sharded(self, variable: Variable) -> VariableInfo | None:
        return None

    def check(self) -> None:
        if self.moving.device != self.origin:
            raise not_found(f"the variable {self.moving.name!r} has gone meanwhile")
        self.arrival.resource = self.moving.resource

    def new_home(self, variable: Variable, request: str) -> str:
        return self.destination

    def conclude(self) -> Reply:
        assert self.plan is not None and self.moving.info is not None
        moved = VariableInfo()
        moved.CopyFrom(self.moving.info)
        moved.device = self.plan.homes[self.parts.index(self.arrival)]
        self.effects = [Effect(self.moving, moved, is_move=True)]
        return Reply(b"", [])
