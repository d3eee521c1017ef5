"""The core's record of one request, from its arrival to its answer."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fnmesh_graph.graph import Graph
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.link_pb2 import Done
from fnmesh_protos.values import Portable
from fnmesh_server.planning.cache import Build
from fnmesh_server.planning.planner import Plan, Program
from fnmesh_server.state.outcomes import Reply
from fnmesh_server.state.resources import Reference, ResourceKey
from fnmesh_server.transactions.arguments import Argument
from fnmesh_server.transactions.binding import Binding, Location
from fnmesh_server.transactions.invocations import Invocation
from fnmesh_server.transactions.operations import CallSignature, Request

# Stands for whoever waits for an answer. The core only hands it back.
Waiter: TypeAlias = Any


class Phase(enum.IntEnum):
    QUEUED = enum.auto()  # it waits for its locks
    PLANNING = enum.auto()  # it holds them
    AWAITING_WORKER = enum.auto()  # a worker that its plan needs is not up
    RUNNING = enum.auto()
    COMMITTING = enum.auto()  # it is too late to stop it
    ENDED = enum.auto()


class Planned(NamedTuple):
    """The answer to a request that is only planned."""

    program: Program
    arguments: Sequence[Argument]
    tensors: Sequence[Tensor]
    keys: Sequence[ResourceKey]  # of the program's resources, or with a plan, of their shards
    plan: Plan | None = None


@dataclass(eq=False, slots=True)
class Attempt:
    """One try at running a call: the first phase of its two-phase commit."""

    number: int
    plan: Plan
    location: Location
    is_recorded: bool  # whether it commits through the journal
    is_early: bool = False  # whether it is an asynchronous step that began before its call held its locks
    reports: dict[str, tuple[Done, list[Portable]]] = field(default_factory=dict)  # by worker


@dataclass(eq=False, slots=True)
class Call:
    """The progress of one request. Only the core changes it; whoever is given it in an action may read it."""

    request: Request
    waiters: dict[Waiter, Request | None]  # each with the request that it brought, if any
    phase: Phase = Phase.QUEUED
    cancellers: Sequence[Waiter] = ()  # those that asked to cancel it while it was committing

    # What planning has found so far.
    invocation: Invocation | None = None
    references: dict[int, Reference] = field(default_factory=dict)  # by position among the arguments
    graph: Build[Graph] | None = None
    program: Build[Program] | None = None
    binding: Binding | None = None
    tensors: Sequence[Any] = ()  # arrays, and what stands for any that are staged
    workers: Sequence[str] = ()  # those that its plan needs

    # For an asynchronous step that began early: where its gradient is computed, as in `Placement`, and
    # how many steps were still to commit before it.
    gradient_worker: str | None = None
    staleness: int = 0

    attempt: Attempt | None = None
    tries: int = 0
    reply: Reply | None = None  # set once it has committed

    # By the core's clock, or 0 for a step that it has not reached.
    arrived_at: float = 0
    locked_at: float = 0
    dispatched_at: float = 0
    reported_at: float = 0

    @property
    def function(self) -> str:
        return "" if self.invocation is None else self.invocation.source.name

    @property
    def title(self) -> str:
        return self.function or type(self.request.operation).__name__

    @property
    def has_fallback(self) -> bool:
        """Whether its caller would rather try another replica than wait for a worker to return."""
        operation = self.request.operation
        return isinstance(operation, CallSignature) and operation.has_fallback

    @property
    def max_staleness(self) -> int:
        """How many steps may be ahead of it when it begins. It is 0 unless it is an asynchronous step."""
        parallelism = self.invocation and self.invocation.source.parallelism
        return parallelism.max_staleness if parallelism else 0

    @property
    def built_program(self) -> Program:
        assert self.program is not None and self.program.result is not None
        return self.program.result

    def planned(self, location: Location | None) -> Planned:
        assert self.invocation and self.binding
        keys, plan = (self.binding.keys, None) if location is None else (location.keys, location.plan.result)
        return Planned(self.built_program, self.invocation.arguments, self.tensors, keys, plan)


Answer: TypeAlias = Reply | Planned | Error
