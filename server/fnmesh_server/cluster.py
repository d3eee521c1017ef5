"""The workers: who has joined, who is alive, and the links to them."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Protocol

from fnmesh_graph import devices
from fnmesh_graph.passes.varying import ShapeRule
from fnmesh_protos import link as links
from fnmesh_protos import rpc
from fnmesh_protos.errors import Error, failed_precondition, unavailable
from fnmesh_protos.link import Link, Security
from fnmesh_protos.v1.link_pb2 import Counters, Join, Message, Peers, Restore, Welcome
from fnmesh_protos.values import Portable
from fnmesh_server import limits
from fnmesh_server.launcher import Process
from fnmesh_server.planner import Topology

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_RELAUNCH_SECONDS = 1


@dataclass(eq=False)
class Worker:
    """A name in the mesh, and the life of a process that now bears it, if any."""

    name: str
    devices: Sequence[str] = ()
    launch: Callable[[], Process] | None = None  # None for one that something else starts
    process: Process | None = None
    link: Link | None = None
    alive: bool = False  # joined, and reloaded
    draining: bool = False  # it takes no new variables, and retires once it holds none
    lives: int = 0  # how many times it has joined
    counters: Counters = field(default_factory=Counters)  # from its last heartbeat
    pid: int = 0
    address: str = ""
    memory_limit: int = 0
    silent_for: int = 0
    plans: set[int] = field(default_factory=set)
    joining: "asyncio.Task[None] | None" = None
    relaunching: "asyncio.Task[None] | None" = None
    restored: "asyncio.Future[None] | None" = None

    @property
    def task(self) -> int:
        return devices.parse(self.name).task or 0

    @property
    def is_staying(self) -> bool:
        """Whether it can be counted on: it is up or will be restarted, and is not being drained."""
        return (self.alive or self.launch is not None) and not self.draining

    def send(self, message: Message, values: Sequence[Portable] = ()) -> "asyncio.Task[None] | None":
        return None if self.link is None else self.link.send(message, values)

    async def restore(self, resource: int, value: Portable, is_edits: bool) -> None:
        """Waits until the worker has it, so that no more than one value is in flight."""
        self.restored = asyncio.Future()
        self.send(Message(restore=Restore(resource=resource, edits=is_edits)), [value])
        await self.restored


class Events(Protocol):
    async def reload(self, worker: Worker) -> None: ...

    def on_worker_up(self, worker: Worker) -> None: ...

    def on_worker_down(self, worker: Worker, why: str) -> None: ...

    def on_report(self, worker: Worker, message: Message, values: list[Portable]) -> None: ...


class Cluster:
    def __init__(self, events: Events, plugins: Sequence[str]) -> None:
        self.workers: dict[str, Worker] = {}
        self.kernels: dict[str, Sequence[str]] = {}  # the resource inputs that each op writes
        self.shape_rules: dict[str, ShapeRule] = {}
        self.topology = Topology()
        self._heirs: dict[int, int] = {}
        self._events = events
        self._plugins = sorted(plugins)
        self._version = version("fnmesh")
        self._by_link: dict[Link, Worker] = {}

    async def listen(self, address: str, security: Security) -> str:
        self._server, bound = await links.listen(address, self, security)
        return bound

    def expect(self, device: str) -> None:
        """Notes a device that holds durable variables, whose worker has yet to join."""
        worker = self._worker(devices.worker_of(device))
        if device not in worker.devices:
            worker.devices = (*worker.devices, device)
            self._update_devices()

    async def launch(self, launchers: dict[str, Callable[[], Process]]) -> None:
        """Starts workers, waits until they are ready, and from then on restarts any that dies."""
        started = []
        for name, launch in launchers.items():
            worker = self._worker(name)
            worker.launch, worker.process = launch, launch()
            started.append((worker, worker.process))
        while not all(worker.alive for worker, _ in started):
            for worker, process in started:
                if process.has_ended():
                    raise unavailable("a worker ended as it started; its own message is above").at(
                        worker=worker.name
                    )
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        self._by_link.clear()
        for worker in self.workers.values():
            if worker.relaunching is not None:
                worker.relaunching.cancel()
        await _end_processes(self.workers.values())

    def check_not_empty(self) -> None:
        if not self.topology.devices:
            raise unavailable("the mesh has no workers; start one with `fnmesh worker --join`")

    def matching(self, request: str) -> list[str]:
        return devices.matching(request, self.topology.devices, heirs=self.topology.heirs)

    @contextlib.contextmanager
    def draining(self, worker: Worker, heir: str) -> Iterator[None]:
        """Within the block, and for good if the worker retires, what asks for it goes to the heir."""
        before, successor = self._heirs, self.workers[heir].task
        self._heirs = {task: successor if to == worker.task else to for task, to in before.items()}
        self._heirs[worker.task], worker.draining = successor, True
        self._update_devices()
        try:
            yield
        finally:
            if self.workers.get(worker.name) is worker:
                self._heirs, worker.draining = before, False
                self._update_devices()

    async def retire(self, worker: Worker) -> None:
        """Ends a worker that holds nothing and runs nothing."""
        del self.workers[worker.name]
        for task in filter(None, (worker.joining, worker.relaunching)):
            task.cancel()
        if worker.link is not None:
            del self._by_link[worker.link]
            worker.link.send(Message(retire=True))
            worker.link.finish()
        self._events.on_worker_down(worker, "was drained")
        log.info("%s has retired", worker.name)
        await _end_processes([worker])

    def forget_plan(self, plan: int) -> None:
        for worker in self.workers.values():
            if plan in worker.plans:
                worker.plans.remove(plan)
                worker.send(Message(forget=plan))

    def tick(self, oldest_attempt: int) -> None:
        """Silence is counted in ticks, not by the clock, so a coordinator that was paused blames nobody."""
        for link, worker in list(self._by_link.items()):
            is_working = worker.process is not None and worker.process.is_working()
            worker.silent_for = 0 if link.heard or is_working else worker.silent_for + 1
            link.heard = False
            link.send(Message(oldest_attempt=oldest_attempt))
            if worker.silent_for >= limits.SILENCE_SECONDS:
                self._lose(link, "stopped responding")

    def on_message(self, link: Link, message: Message, values: list[Portable]) -> None:
        kind = message.WhichOneof("content")
        if (worker := self._by_link.get(link)) is None:
            if kind == "join":
                self._join(link, message.join)
        elif kind == "restored":
            if worker.restored is not None and not worker.restored.done():
                worker.restored.set_result(None)
        elif kind == "heartbeat":
            worker.counters = message.heartbeat
        else:
            self._events.on_report(worker, message, values)

    def on_close(self, link: Link) -> None:
        self._lose(link, "died")

    def _worker(self, name: str) -> Worker:
        if name not in self.workers:
            self.workers[name] = Worker(name)
            self.workers = dict(sorted(self.workers.items(), key=lambda item: item[1].task))
        return self.workers[name]

    def _join(self, link: Link, join: Join) -> None:
        try:
            worker = self._admit(join)
        except Error as error:
            link.send(Message(refusal=rpc.to_failure(error)))
            link.finish()
            return
        self._by_link[link] = worker
        worker.lives, worker.counters = worker.lives + 1, Counters()
        worker.link, worker.pid, worker.address, worker.memory_limit = (
            link,
            join.pid,
            join.address,
            join.memory_limit,
        )
        worker.devices, worker.silent_for = [f"{worker.name}/{device}" for device in join.devices], 0
        self.kernels.update((kernel.op, tuple(kernel.writes)) for kernel in join.kernels)
        self.shape_rules.update(
            (kernel.op, ShapeRule(tuple(kernel.static_inputs), kernel.follows_data))
            for kernel in join.kernels
        )
        link.send(Message(welcome=Welcome(name=worker.name)))
        link.send(
            Message(peers=Peers(addresses={other.name: other.address for other in self._by_link.values()}))
        )
        for other in self._by_link.values():
            other.send(Message(peers=Peers(addresses={worker.name: worker.address})))
        worker.joining = asyncio.create_task(self._bring_up(worker, link))

    def _admit(self, join: Join) -> Worker:
        if join.version != self._version:
            raise failed_precondition(
                f"the worker runs fnmesh {join.version} and the coordinator {self._version}; "
                "install one version on both"
            )
        if sorted(join.plugins) != self._plugins:
            raise failed_precondition(
                f"the worker needs the coordinator's plugins, {self._plugins}; pass each with --plugin"
            )
        if not join.devices:
            raise failed_precondition("the worker has no devices")
        if join.name:
            if join.name != devices.worker_name(devices.parse(join.name).task or 0):
                raise failed_precondition(f"{join.name!r} is not a worker's name")
            worker = self._worker(join.name)
            if worker.link is not None:
                raise unavailable(f"{join.name} is taken by a worker that has not been given up for dead")
            return worker
        vacant = (worker for worker in self.workers.values() if worker.link is None and worker.launch is None)
        names = (
            name for task in itertools.count() if (name := devices.worker_name(task)) not in self.workers
        )
        return next(vacant, None) or self._worker(next(names))

    async def _bring_up(self, worker: Worker, link: Link) -> None:
        try:
            await self._events.reload(worker)
        except Exception as error:
            log.error("cannot reload %s: %s", worker.name, error)
            link.close()
            return
        worker.alive = True
        log.info("%s is up", worker.name)
        self._update_devices()
        self._events.on_worker_up(worker)

    def _lose(self, link: Link, why: str) -> None:
        if (worker := self._by_link.pop(link, None)) is None:
            return
        log.warning("%s %s", worker.name, why)
        link.close()
        if worker.joining is not None:
            worker.joining.cancel()
        worker.link, worker.alive, worker.plans = None, False, set()
        if worker.launch is not None and (worker.relaunching is None or worker.relaunching.done()):
            worker.relaunching = asyncio.create_task(self._relaunch(worker, worker.launch))
        self._update_devices()
        self._events.on_worker_down(worker, why)

    async def _relaunch(self, worker: Worker, launch: Callable[[], Process]) -> None:
        """The old process ends before the new one starts, so two never bear one name."""
        for pause in itertools.chain([0], itertools.repeat(_RELAUNCH_SECONDS)):
            await _end_processes([worker])
            await asyncio.sleep(pause)
            try:
                process = worker.process = launch()
            except OSError as error:
                log.error("cannot restart %s: %s", worker.name, error)
                continue
            for _ in range(int(limits.WORKER_START_SECONDS / _POLL_SECONDS)):
                if worker.link is not None:
                    return
                if process.has_ended():
                    break
                await asyncio.sleep(_POLL_SECONDS)

    def _update_devices(self) -> None:
        """A worker that may never return comes last, so that it is not the default."""
        workers = [worker for worker in self.workers.values() if not worker.draining]
        ordered = sorted(workers, key=lambda worker: not worker.is_staying)
        current = tuple(device for worker in ordered for device in worker.devices)
        # A worker that joins under a drained one's name takes its place again.
        present = {worker.task for worker in workers if worker.devices}
        heirs = {task: heir for task, heir in self._heirs.items() if task not in present}
        if (current, heirs) != (self.topology.devices, self.topology.heirs):
            self.topology = Topology(current, heirs)


async def _end_processes(workers: Iterable[Worker]) -> None:
    processes = [worker.process for worker in workers if worker.process is not None]
    for process in processes:
        process.kill()
    while not all(process.has_ended() for process in processes):
        await asyncio.sleep(_POLL_SECONDS)
