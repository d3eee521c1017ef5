"""Starts the coordinator's own workers: on its machine, or on a Ray cluster."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.settings import ServerSettings
from fnmesh_server.launcher import local


class Process(Protocol):
    """One life of a worker that the coordinator started."""

    def has_ended(self) -> bool: ...

    def is_working(self) -> bool:
        """Whether it has computed anything since it was last asked, as far as can be seen from outside."""

    def kill(self) -> None: ...


@contextlib.asynccontextmanager
async def for_workers(
    settings: ServerSettings, link_address: str, secret: bytes
) -> AsyncIterator[dict[str, Callable[[], Process]]]:
    """How to start each of the coordinator's own workers, by name."""
    if not settings.ray:
        yield {**await local.launchers(settings, link_address, secret)}
        return
    if importlib.util.find_spec("ray") is None:
        raise failed_precondition("--ray needs Ray; install fnmesh[ray] here and on every node")
    # Importing Ray would make SIGTERM look like a crash, and add a field of its own to every log record.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    make_record = logging.getLogRecordFactory()
    from fnmesh_server.launcher import on_ray

    logging.setLogRecordFactory(make_record)
    async with on_ray.launchers(settings, link_address, secret) as launchers:
        yield {**launchers}
