"""Starts workers as processes on this machine."""

import asyncio
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fnmesh_graph import devices
from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.machine import THREADS_VARIABLE, assigned_gpus
from fnmesh_protos.settings import SECRET_VARIABLE, ServerSettings, WorkerSettings
from fnmesh_protos.transport import link


class LocalProcess:
    def __init__(
        self,
        settings: WorkerSettings,
        secret: bytes,
        *,
        output: int | None = None,
        files: Sequence[int] = (),
        threads: int = 0,
    ) -> None:
        """It writes to the descriptor `output`, or else to this process's log, and inherits `files`."""
        # In a session of its own, so that Ctrl-C reaches the coordinator alone and running calls can finish.
        self._process = subprocess.Popen(
            settings.command(),
            env={**os.environ, SECRET_VARIABLE: secret.hex(), THREADS_VARIABLE: str(threads or "")},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr if output is None else output,
            stderr=output,
            pass_fds=files,
            start_new_session=True,
        )
        self._ticks = 0

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def is_working(self) -> bool:
        try:
            fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return False
        before, self._ticks = self._ticks, int(fields[11]) + int(fields[12])
        return self._ticks > before

    def kill(self) -> None:
        self._process.kill()


async def launchers(
    settings: ServerSettings, link_address: str, secret: bytes
) -> dict[str, Callable[[], LocalProcess]]:
    needed = settings.workers * settings.gpus
    gpus = await asyncio.to_thread(_visible_gpus) if needed else []
    if len(gpus) < needed:
        raise failed_precondition(
            f"the workers need {needed} GPUs ({settings.workers} x {settings.gpus}), and {len(gpus)} "
            "are visible; ask for fewer, or check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    workers = (
        WorkerSettings(
            coordinator=link.dialable(link_address),
            name=devices.worker_name(task),
            listen=f"{link_address}-{task}"
            if link_address.startswith("unix:")
            else link.join_address(link.split_address(link_address)[0], 0),
            gpus=tuple(gpus[task * settings.gpus : (task + 1) * settings.gpus]),
            parent=os.getpid(),
            **settings.shared(),
        )
        for task in range(settings.workers)
    )
    return {
        worker.name: functools.partial(LocalProcess, worker, secret, threads=settings.threads)
        for worker in workers
    }


def _visible_gpus() -> list[str]:
    """Asks the driver's tool, since CUDA itself would stay loaded in the coordinator."""
    if (assigned := assigned_gpus()) is not None:
        return assigned
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
