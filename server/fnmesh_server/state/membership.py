"""The workers of the mesh: which there are, which are up, and the devices that plans may use."""

import contextlib
import enum
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fnmesh_graph import devices
from fnmesh_graph.passes.varying import ShapeRule
from fnmesh_protos.errors import failed_precondition, unavailable
from fnmesh_protos.transport import link_versions
from fnmesh_protos.v1.link_pb2 import Counters, Join


@dataclass(frozen=True, eq=False)
class Topology:
    """The devices of the mesh, the default one first. A new one takes its place when they change."""

    devices: tuple[str, ...] = ()
    replacements: Mapping[int, int] = field(default_factory=dict)  # for each drained task, its stand-in

    def matching(self, request: str) -> list[str]:
        return devices.matching(request, self.devices, replacements=self.replacements)


@functools.cache
def _topology_of(own: tuple[str, ...]) -> Topology:
    return Topology(own)


class WorkerState(enum.StrEnum):
    DOWN = enum.auto()
    JOINING = enum.auto()  # it is connected, and its values are being reloaded
    UP = enum.auto()


@dataclass(eq=False)
class Member:
    """A worker as the coordinator knows it. The name outlives any one process that has it."""

    name: str
    devices: Sequence[str] = ()
    state: WorkerState = WorkerState.DOWN
    is_supervised: bool = False  # whether the coordinator starts its process, and restarts it
    draining: bool = False  # it takes no new variables, and retires once it holds none
    joins: int = 0
    join: Join = field(default_factory=Join)  # what its latest process said of itself
    counters: Counters = field(default_factory=Counters)  # from its last heartbeat
    silent_seconds: int = 0
    absent_seconds: int = 0
    plans: set[int] = field(default_factory=set)  # those that are installed on it

    @property
    def task(self) -> int:
        return devices.parse(self.name).task or 0

    @property
    def topology(self) -> Topology:
        """Its own devices. A plan for these alone stays valid while other workers come and go."""
        return _topology_of(tuple(self.devices))

    @property
    def is_up(self) -> bool:
        return self.state is WorkerState.UP

    @property
    def is_staying(self) -> bool:
        """Whether new variables may go to it: it is up or will be restarted, and is not being drained."""
        return (self.is_up or self.is_supervised) and not self.draining


class Membership:
    def __init__(self, plugins: Sequence[str] = ()) -> None:
        """A worker may join only if it has these plugins."""
        self.workers: dict[str, Member] = {}  # in the order of their tasks
        self.kernels: dict[str, Sequence[str]] = {}  # the resource inputs that each op writes
        self.fixed_attrs: dict[str, Sequence[str]] = {}  # of each op, those that must keep their defaults
        self.shape_rules: dict[str, ShapeRule] = {}
        self.topology = Topology()
        self._replacements: dict[int, int] = {}
        self._plugins = sorted(plugins)

    def connected(self) -> list[Member]:
        return [worker for worker in self.workers.values() if worker.state is not WorkerState.DOWN]

    def are_up(self, names: Iterable[str]) -> bool:
        return all(name in self.workers and self.workers[name].is_up for name in names)

    def add(self, name: str) -> Member:
        """Returns the worker of a name. One that is new starts as down."""
        if name not in self.workers:
            self.workers[name] = Member(name)
            self.workers = dict(sorted(self.workers.items(), key=lambda item: item[1].task))
        return self.workers[name]

    def restore(self, held_on: Iterable[str], replacements: Mapping[int, int]) -> None:
        """Notes the devices that hold durable variables, whose workers have yet to join, and past drains."""
        for device in dict.fromkeys(held_on):
            worker = self.add(devices.worker_of(device))
            worker.devices = (*worker.devices, device)
        self._replacements = dict(replacements)
        self._update_topology()

    def replacements_of_removed(self) -> dict[int, int]:
        present = {worker.task for worker in self.workers.values()}
        return {task: to for task, to in self._replacements.items() if task not in present}

    def admit(self, join: Join) -> Member:
        """Gives a joining process its name, or raises the reason why it may not join."""
        worker = self._name_for(join)
        worker.state, worker.join, worker.counters = WorkerState.JOINING, join, Counters()
        worker.devices = [f"{worker.name}/{device}" for device in join.devices]
        worker.joins, worker.silent_seconds = worker.joins + 1, 0
        for kernel in join.kernels:
            self.kernels[kernel.op] = tuple(kernel.writes)
            self.fixed_attrs[kernel.op] = tuple(kernel.fixed_attrs)
            self.shape_rules[kernel.op] = ShapeRule(tuple(kernel.static_inputs), kernel.follows_data)
        return worker

    def mark_up(self, worker: Member) -> None:
        worker.state, worker.absent_seconds = WorkerState.UP, 0
        self._update_topology()

    def mark_down(self, worker: Member) -> None:
        worker.state, worker.plans = WorkerState.DOWN, set()
        self._update_topology()

    def remove(self, worker: Member) -> None:
        del self.workers[worker.name]
        self.mark_down(worker)

    @contextlib.contextmanager
    def draining(self, worker: Member, replacement: str) -> Iterator[None]:
        """Sends what asks for the worker to its replacement: in the block, and for good if it is removed."""
        before, successor = self._replacements, self.workers[replacement].task
        self._replacements = {task: successor if to == worker.task else to for task, to in before.items()}
        self._replacements[worker.task], worker.draining = successor, True
        self._update_topology()
        try:
            yield
        finally:
            if self.workers.get(worker.name) is worker:
                self._replacements, worker.draining = before, False
                self._update_topology()

    def _name_for(self, join: Join) -> Member:
        link_versions.check(coordinator=link_versions.OWN, worker=join.link)
        if sorted(join.plugins) != self._plugins:
            raise failed_precondition(
                f"the worker needs the coordinator's plugins, {self._plugins}; pass each with --plugin"
            )
        if not join.devices:
            raise failed_precondition("the worker has no devices")
        if join.name:
            if join.name != devices.worker_name(devices.parse(join.name).task or 0):
                raise failed_precondition(f"{join.name!r} is not a worker's name")
            if (worker := self.add(join.name)).state is not WorkerState.DOWN:
                raise unavailable(f"{join.name} is taken by a worker that has not been given up for dead")
            return worker
        for worker in self.workers.values():
            if worker.state is WorkerState.DOWN and not worker.is_supervised:
                return worker
        names = map(devices.worker_name, itertools.count())
        return self.add(next(name for name in names if name not in self.workers))

    def _update_topology(self) -> None:
        workers = [worker for worker in self.workers.values() if not worker.draining]
        # A worker that may never return comes last, so that it is not the default.
        ordered = sorted(workers, key=lambda worker: not worker.is_staying)
        current = tuple(device for worker in ordered for device in worker.devices)
        # A worker that joins under a drained one's name takes its place again.
        present = {worker.task for worker in workers if worker.devices}
        replacements = {task: to for task, to in self._replacements.items() if task not in present}
        if (current, replacements) != (self.topology.devices, self.topology.replacements):
            self.topology = Topology(current, replacements)
