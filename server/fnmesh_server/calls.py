"""A call, as the coordinator holds it from its arrival to its answer."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from fnmesh_graph import devices
from fnmesh_graph.passes.remote import KEPT_RESULT
from fnmesh_graph.passes.resources import Named, Passed
from fnmesh_protos.errors import Error, data_loss, not_found
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.link_pb2 import Done
from fnmesh_protos.v1.mesh_pb2 import CallResponse, RemoteTensor, Value, VariableInfo
from fnmesh_protos.values import Portable
from fnmesh_server import arguments
from fnmesh_server.arguments import Argument, Handle
from fnmesh_server.catalog import Variable, new_id, tensor_name
from fnmesh_server.planner import Plan, Program, Source


class Reply(NamedTuple):
    response: bytes  # the RPC's response message, without the results
    results: list[Tensor]


class Effect(NamedTuple):
    """What a call does to one variable."""

    variable: Variable
    info: VariableInfo | None
    value: Portable | None = None  # for the journal
    is_edits: bool = False
    is_move: bool = False  # then its value stays as it is


@dataclass(eq=False, kw_only=True)
class Call:
    may_write: ClassVar[bool] = True
    takes_locks: ClassVar[bool] = True
    moves_variables: ClassVar[bool] = False
    reports_values: ClassVar[bool] = True  # whether a journal needs the values that it writes
    only_prepares: ClassVar[bool] = False  # whether its workers make the plan ready, and do not run it

    namespace: str
    scope: str = ""  # the namespace of its variables, if that is not the one of its id
    arguments: list[Argument]
    call_id: str = ""
    strict: bool = False
    deadline: float | None = None  # by the event loop's clock
    function: Source | None = None

    answer: "asyncio.Future[Reply | Error]" = field(default_factory=asyncio.Future)
    waiters: int = 0
    timer: asyncio.TimerHandle | None = None
    held: dict[str, Variable] = field(default_factory=dict)
    planning: "asyncio.Future[Program] | None" = None
    claimed: Program | None = None  # the program whose resources it has queued for
    variables: list[Variable] = field(default_factory=list)  # one for each of those resources
    parts: list[Variable] = field(default_factory=list)  # those, with its shards in place of a sharded one
    tensors: list[Tensor] = field(default_factory=list)
    plan: Plan | None = None
    uploads: list["asyncio.Task[None]"] = field(default_factory=list)
    reports: dict[str, tuple[Done, list[Portable]]] = field(default_factory=dict)  # by worker
    effects: list[Effect] = field(default_factory=list)
    reply: Reply | None = None

    # By `time.perf_counter`, or 0 for a step that it has not reached.
    arrived_at: float = field(default_factory=time.perf_counter)
    locked_at: float = 0
    dispatched_at: float = 0
    reported_at: float = 0  # when its last worker reported

    def __post_init__(self) -> None:
        self.handles = {i: given for i, given in enumerate(self.arguments) if isinstance(given, Handle)}

    @property
    def title(self) -> str:
        return self.function.name if self.function is not None and self.function.name else type(self).__name__

    def source(self) -> Source:
        """What to run. Only a function's is known before the call holds its locks."""
        assert self.function is not None
        return self.function

    def let_go(self) -> None:
        """The call has ended, or has been explained."""

    def name_of(self, key: Passed | Named) -> str:
        return key.name if isinstance(key, Named) else self.handles[key.position].name

    def fit(self, program: Program, explaining: bool) -> list[Tensor]:
        return arguments.fit(self.arguments, program.args, explaining=explaining)

    def as_sharded(self, variable: Variable) -> VariableInfo | None:
        """The variable's details, if the plan should split what the program does to it."""
        return variable.info if variable.info is not None and variable.info.shards else None

    def is_lasting(self) -> bool:
        """Whether it writes anything that a journal would keep."""
        assert self.claimed is not None
        pairs = zip(self.variables, self.claimed.resources)
        return self.claimed.writes and any(
            use.written and not variable.is_transient for variable, use in pairs
        )

    def check(self) -> None:
        """Runs once the call holds its locks."""
        for position, handle in self.handles.items():
            info = self.held[handle.name].info
            if info is None and handle.is_tensor:
                raise not_found("a remote tensor is gone: it was freed, or the coordinator restarted")
            if info is None or handle.id not in (0, info.id):
                fate = "was deleted" if handle.id else "does not exist; create it first"
                raise not_found(f"the variable {handle.name!r} {fate}")
            if handle.is_tensor and self.function is not None and self.claimed is not None:
                arguments.check_remote(position, self.claimed.args[position], info)

    def check_not_lost(self) -> None:
        for variable in self.parts:
            if variable.info is not None and variable.info.lost:
                raise data_loss(
                    "a remote tensor was lost with its worker; compute it again"
                    if variable.is_transient
                    else f"the variable {variable.locked_name!r} was lost with its worker; restore it, or "
                    "delete it and create it again, and run the mesh with --state to prevent this"
                ).at(worker=devices.worker_of(variable.device))

    def new_home(self, variable: Variable, request: str) -> str:
        """Where to make a resource that has no value, given what the program asks for."""
        return request

    def conclude(self) -> Reply:
        """Gathers the workers' reports into the effects and the reply."""
        assert self.plan is not None and self.claimed is not None
        parts = zip(self.parts, self.plan.homes) if self.claimed.writes else ()
        homes = {variable.resource: (variable, home) for variable, home in parts}
        results: list[Portable | None] = [None] * self.claimed.result_count
        self.effects = []
        for worker, (done, values) in self.reports.items():
            positions = self.plan.shares[worker].results
            written = values[len(positions) :]
            for position, value in zip(positions, values):
                # A result may outlive the call, and must not keep the written values alive with it.
                results[position] = value.copy() if written and isinstance(value, np.ndarray) else value
            for index, write in enumerate(done.writes):
                variable, home = homes[write.resource]
                stored = written[index] if written else None
                self.effects.append(Effect(variable, variable.after(write, home), stored, write.edits))
        return Reply(b"", [result for result in results if isinstance(result, np.ndarray)])


@dataclass(eq=False, kw_only=True)
class KeepingCall(Call):
    """A call that leaves its results on the workers."""

    kept: dict[str, int] = field(default_factory=dict)  # the id of each result's tensor, in order

    def name_of(self, key: Passed | Named) -> str:
        if isinstance(key, Named) and key.name.startswith(KEPT_RESULT):
            return tensor_name(self.kept.setdefault(key.name, new_id()))
        return super().name_of(key)

    def conclude(self) -> Reply:
        super().conclude()
        infos = {effect.variable.name: effect.info for effect in self.effects if effect.info is not None}
        response = CallResponse()
        for id in self.kept.values():
            info = infos[tensor_name(id)]
            response.results.append(
                Value(remote=RemoteTensor(id=id, dtype=info.dtype, shape=info.shape, device=info.device))
            )
        return Reply(response.SerializeToString(), [])


@dataclass(eq=False, kw_only=True)
class Reservation(Call):
    """Runs nothing, but holds the locks of its arguments until it is abandoned."""

    granted: asyncio.Event = field(default_factory=asyncio.Event)


class SharedReservation(Reservation):
    may_write = False
