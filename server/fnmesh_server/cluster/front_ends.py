"""Starts the coordinator's own front ends, and restarts any that dies."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import subprocess
from collections.abc import AsyncIterator

from fnmesh_protos.errors import unavailable
from fnmesh_protos.settings import READY_PREFIX, FrontEndSettings, ServerSettings, ServingSettings
from fnmesh_protos.transport import rpc
from fnmesh_server import limits, listening
from fnmesh_server.tasks import on_thread

log = logging.getLogger(__name__)

_WORKERS_PER_FRONT_END = 2
_RESTART_SECONDS = 1
_POLL_SECONDS = 0.2


class FrontEnds:
    def __init__(
        self, settings: ServerSettings, serving: ServingSettings, coordinator: str, token: str
    ) -> None:
        """`serving` has the ports that are reserved, and `coordinator` is the address that they attach to."""
        self.serving = serving
        self._environment = {**os.environ, rpc.TOKEN_VARIABLE: token}
        count = serving.front_ends or math.ceil(settings.workers / _WORKERS_PER_FRONT_END) or 1
        # A Unix socket cannot be shared, so the first has it.
        others = dataclasses.replace(serving, socket_path="")
        shares = [own for own in (serving, *[others] * (count - 1)) if own.has_front_ends]
        common = {
            "coordinator": coordinator,
            "shares_ports": True,
            "parent": os.getpid(),
            **settings.shared(),
        }
        self._settings = [FrontEndSettings(serving=own, **common) for own in shares]
        self._first_starts = [asyncio.Future[bool]() for _ in shares]
        self._tasks = [
            asyncio.create_task(self._keep_running(*own)) for own in zip(self._settings, self._first_starts)
        ]

    async def wait_until_listening(self) -> None:
        if not all(await asyncio.gather(*self._first_starts)):
            raise unavailable("a front end ended as it started; its own message is above")

    async def stop(self) -> None:
        """Returns once they have finished their requests, and ended."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_running(self, settings: FrontEndSettings, first_start: "asyncio.Future[bool]") -> None:
        while True:
            try:
                await _run(settings, self._environment, first_start)
            except OSError as error:
                log.error("cannot start a front end: %s", error)
            if not first_start.done():
                first_start.set_result(False)
                return
            log.warning("a front end died, and is started again")
            await asyncio.sleep(_RESTART_SECONDS)


async def _run(
    settings: FrontEndSettings, environment: dict[str, str], first_start: "asyncio.Future[bool]"
) -> None:
    """Runs one process to its end. If this is cancelled, the process is asked to end."""
    # In a session of its own, so that Ctrl-C reaches the coordinator alone.
    process = subprocess.Popen(
        settings.command(),
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdout is not None
    try:
        if (await on_thread(process.stdout.readline)).decode().startswith(
            READY_PREFIX
        ) and not first_start.done():
            first_start.set_result(True)
        while process.poll() is None:
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await on_thread(process.wait, limits.SHUTDOWN_SECONDS + 1)
        process.kill()
        process.stdout.close()


@contextlib.asynccontextmanager
async def running(settings: ServerSettings, coordinator: str, token: str) -> AsyncIterator[FrontEnds]:
    """Reserves their ports at once, and runs them for the block.

    They listen once the first models are loaded.
    """
    wanted, flags = (
        settings.serving,
        ("--port", "--rest_api_port") if settings.serving.is_model_server else ("--serving", "--rest"),
    )
    with listening.reserved(wanted.grpc, flags[0]) as grpc, listening.reserved(wanted.rest, flags[1]) as rest:
        front_ends = FrontEnds(
            settings, dataclasses.replace(wanted, grpc=grpc, rest=rest), coordinator, token
        )
        try:
            yield front_ends
        finally:
            await front_ends.stop()
