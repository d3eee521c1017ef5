"""Starts the coordinator's own workers, on its machine or on a Ray cluster, and restarts any that dies."""

import asyncio
import contextlib
import importlib.util
import itertools
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Protocol

from fnmesh_protos.errors import failed_precondition, unavailable
from fnmesh_protos.settings import ServerSettings
from fnmesh_server import limits
from fnmesh_server.cluster import local_launcher
from fnmesh_server.state.membership import Membership, WorkerState

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_RESTART_SECONDS = 1


class Process(Protocol):
    """One process of a worker."""

    def has_ended(self) -> bool: ...

    def is_working(self) -> bool:
        """Returns whether it has computed anything since it was last asked, as far as can be seen from
        outside.
        """

    def kill(self) -> None: ...


@contextlib.asynccontextmanager
async def launchers(
    settings: ServerSettings, link_address: str, secret: bytes
) -> AsyncIterator[Mapping[str, Callable[[], Process]]]:
    """Yields a function that starts each worker, by the worker's name."""
    if not settings.ray:
        yield await local_launcher.launchers(settings, link_address, secret)
        return
    if importlib.util.find_spec("ray") is None:
        raise failed_precondition("--ray needs Ray; install fnmesh[ray] here and on every node")
    # Importing Ray would make SIGTERM look like a crash, and add a field of its own to every log record.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    make_record = logging.getLogRecordFactory()
    from fnmesh_server.cluster import ray_launcher

    logging.setLogRecordFactory(make_record)
    async with ray_launcher.launchers(settings, link_address, secret) as on_ray:
        yield on_ray


class Supervisor:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._launchers: dict[str, Callable[[], Process]] = {}
        self._processes: dict[str, Process] = {}
        self._restarts: dict[str, asyncio.Task[None]] = {}

    async def start(self, launchers: Mapping[str, Callable[[], Process]]) -> None:
        """Starts the workers, and waits until they are up."""
        self._launchers = dict(launchers)
        for name, launch in launchers.items():
            self._membership.add(name).is_supervised = True
            self._processes[name] = launch()
        first = dict(self._processes)
        while not all(self._membership.workers[name].is_up for name in first):
            if ended := [name for name, process in first.items() if process.has_ended()]:
                raise unavailable("a worker ended as it started; its own message is above").at(
                    worker=ended[0]
                )
            await asyncio.sleep(_POLL_SECONDS)

    def computing(self) -> set[str]:
        """Returns the workers that have used the CPU lately. An op may keep one from sending heartbeats."""
        return {name for name, process in self._processes.items() if process.is_working()}

    def restart(self, name: str) -> None:
        if name in self._launchers and (name not in self._restarts or self._restarts[name].done()):
            self._restarts[name] = asyncio.create_task(self._restart(name))

    async def retire(self, *names: str) -> None:
        """Ends workers for good."""
        for name in names:
            self._launchers.pop(name, None)
            if (restarting := self._restarts.pop(name, None)) is not None:
                restarting.cancel()
        await _end([self._processes.pop(name) for name in names if name in self._processes])

    async def stop(self) -> None:
        await self.retire(*self._processes)

    async def _restart(self, name: str) -> None:
        for pause in itertools.chain([0], itertools.repeat(_RESTART_SECONDS)):
            await _end([self._processes[name]])  # first, so that two processes never have one name
            await asyncio.sleep(pause)
            try:
                process = self._processes[name] = self._launchers[name]()
            except OSError as error:
                log.error("cannot restart %s: %s", name, error)
                continue
            for _ in range(int(limits.WORKER_START_SECONDS / _POLL_SECONDS)):
                if self._membership.workers[name].state is not WorkerState.DOWN:
                    return
                if process.has_ended():
                    break
                await asyncio.sleep(_POLL_SECONDS)


async def _end(processes: Sequence[Process]) -> None:
    for process in processes:
        process.kill()
    while not all(process.has_ended() for process in processes):
        await asyncio.sleep(_POLL_SECONDS)
