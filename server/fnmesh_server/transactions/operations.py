"""What the core can be asked to do. Operations are immutable: the core keeps each one's progress apart."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from fnmesh_protos.v1.mesh_pb2 import NewVariable
from fnmesh_server.planning.sources import GraphSource
from fnmesh_server.state.model import Model, ModelSignature, Replica
from fnmesh_server.state.outcomes import CallKey
from fnmesh_server.state.resources import Reference, Resource, ResourceKey, Scope
from fnmesh_server.transactions.arguments import Argument
from fnmesh_server.transactions.locks import Claims


class CallFunction(NamedTuple):
    source: GraphSource
    arguments: Sequence[Argument]
    scope: Scope
    strict: bool = False  # whether a request for an absent device fails
    client_id: str = ""  # the client that gets the lease on any results that stay on the workers


class CallSignature(NamedTuple):
    model: Model
    replica: Replica
    signature: ModelSignature
    arguments: Sequence[Argument]  # already in the signature's order and dtypes
    strict: bool = False
    home: str = ""  # the device to plan for, where the model's variables do not exist yet
    outputs: tuple[str, ...] = ()  # those to compute, in the signature's order; by default, all
    is_routed: bool = False  # whether it is one try at a request, or at a batch, that is counted elsewhere
    has_fallback: bool = False  # whether another replica could run it


class FillScope(NamedTuple):
    """Runs a graph that makes or fills resources of a private scope, on the device `home`."""

    source: GraphSource
    arguments: Sequence[Argument]
    scope: Scope
    home: str
    namespace: str = ""  # the one whose quota bounds the scope


class ReadReserved(NamedTuple):
    """Runs a graph on one shard without locking it, as a reservation holds the lock."""

    source: GraphSource
    arguments: Sequence[Argument]
    scope: Scope


class CreateVariable(NamedTuple):
    variable: Reference
    arguments: Sequence[Argument]  # its value, unless `new` has an initializer
    new: NewVariable


class ReadVariable(NamedTuple):
    variable: Reference  # or a remote tensor


class AssignVariable(NamedTuple):
    variable: Reference
    arguments: Sequence[Argument]  # the new value


class DeleteVariable(NamedTuple):
    variable: Reference  # or a remote tensor


class MoveResource(NamedTuple):
    """Takes a variable, or one shard, to another device."""

    resource: Resource
    destination: str


class Reserve(NamedTuple):
    """Takes locks in its turn, is answered, and then holds them until it is abandoned."""

    claims: Claims


class Job(NamedTuple):
    """A workflow that commits at most once. The core never looks at `work`, which the shell runs."""

    work: Any


# The graph of these is known when they arrive.
GraphCall: TypeAlias = CallFunction | CallSignature | FillScope | ReadReserved
# The graph of these depends on the variable, and so is known only once they hold its lock.
VariableCall: TypeAlias = CreateVariable | ReadVariable | AssignVariable | DeleteVariable | MoveResource
Operation: TypeAlias = GraphCall | VariableCall | Reserve | Job


class Goal(enum.IntEnum):
    """The point to which an operation is taken.

    The first three take no locks, and are answered with a `Planned`.
    """

    PROGRAM = 0  # find what it would read and write; its variables need not exist
    PLAN = 1
    INSTALL = 2  # also send the plan to those of its workers that are up
    PREPARE = 3  # have the workers build what they need to run it
    RUN = 4


class Request(NamedTuple):
    operation: Operation
    key: CallKey = CallKey()
    deadline: float | None = None  # by the core's clock
    goal: Goal = Goal.RUN
    may_write: bool = True  # if not, it is refused unless its program leaves every variable and table alone
    stages_results: bool = False  # if it writes nothing, its large results may stay on the workers
    keeps_order: bool = False  # whether its client may have sent later calls, which must not overtake it


def variable_claims(operation: VariableCall) -> dict[ResourceKey | Scope, bool]:
    if isinstance(operation, MoveResource):
        # A model that only reads locks its scope in place of each variable.
        return {operation.resource.key.first_shard: True, operation.resource.key.scope: True}
    claims: dict[ResourceKey | Scope, bool] = {}
    if isinstance(operation, AssignVariable):
        claims = {given.key: False for given in operation.arguments if isinstance(given, Reference)}
    claims[operation.variable.key.first_shard] = not isinstance(operation, ReadVariable)
    return claims
