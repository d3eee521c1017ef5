"""A private mesh on this machine."""

import os
import selectors
import shutil
import signal
import subprocess
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

from grpc import StatusCode

from fnmesh.mesh import Mesh
from fnmesh.transport.connection import Connection
from fnmesh_protos.errors import Error, invalid, unavailable
from fnmesh_protos.settings import (
    FAILURE_PREFIX,
    READY_PREFIX,
    ServerSettings,
    checked_state,
    is_database,
    task_jobs,
)

_STOP_SECONDS = 10


def local(
    workers: int = 2,
    *,
    state: str | os.PathLike[str] | None = None,
    memory: int | None = None,
    plugins: Iterable[str] = (),
    allow: Iterable[str] = (),
    gpus: int = 0,
    cpu_devices: int = 1,
    allow_tf32: bool = True,
    deterministic: bool = False,
    compile_cache: str | os.PathLike[str] | None = None,
    tensorflow: bool | Mapping[str, int] = False,
) -> Mesh:
    """Starts a coordinator and workers that end with the mesh's `with` block, or with this process.

    Only this user can reach them. With `state`, a folder or a postgresql:// URL, what they hold outlives
    them. `memory` limits the bytes on each worker, and `plugins` names modules for them to import. Models
    and checkpoints may be at any local path, and at the URLs below the prefixes in `allow`.

    Each worker gets `gpus` GPUs of its own, and `cpu_devices` CPU devices. `allow_tf32` lets GPUs multiply
    float32 less precisely, and `deterministic` has them give equal bits for equal calls. Compiled code is
    kept in the folder `compile_cache`, or nowhere if that is "".

    With `tensorflow`, each worker is also a task for TensorFlow's own client, on a loopback port that any
    user of this machine can reach: see `cluster_spec`. It is True, or jobs such as {"worker": 2, "ps": 1}.
    """
    if workers < 1:
        raise invalid(f"a mesh needs at least one worker, not {workers}")
    if memory is not None and (isinstance(memory, str) or memory <= 0):
        raise invalid(f"memory must be a positive number of bytes, such as 8 << 30 for 8 GiB, not {memory!r}")
    if gpus < 0:
        raise invalid(f"gpus is the number for each worker, so it cannot be {gpus}")
    if cpu_devices < 1:
        raise invalid(f"a worker needs at least one CPU device, not {cpu_devices}")
    jobs = ",".join(f"{job}={n}" for job, n in tensorflow.items()) if isinstance(tensorflow, Mapping) else ""
    if (tasks := len(task_jobs(jobs, workers))) > workers:
        raise invalid(f"the jobs have {tasks} tasks, and each needs a worker; pass workers={tasks}")
    settings = ServerSettings(
        workers=workers,
        state=None if state is None else _place(os.fspath(state)),
        memory=int(memory or 0),
        plugins=tuple(plugins),
        allow=tuple(allow),
        gpus=gpus,
        cpu_devices=cpu_devices,
        allow_tf32=allow_tf32,
        deterministic=deterministic,
        compile_cache=None if compile_cache is None else os.fspath(compile_cache),
        tensorflow="127.0.0.1:0" if tensorflow else "",
        tensorflow_jobs=jobs,
        parent=os.getpid(),
    )
    # In a session of its own, the coordinator outlives a signal to this process's group, and so can clean up.
    process = subprocess.Popen(
        settings.command(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        address = _await_address(process)
    except BaseException:
        _stop(process, None, os.getpid())
        raise
    connection = Connection(
        address, token="", has_ended=lambda: process.poll() is not None, shares_memory=True
    )
    folder = Path(address.removeprefix("unix:")).parent
    stop = weakref.finalize(connection, _stop, process, folder, os.getpid())
    mesh = Mesh(connection, stop)
    mesh.transport.close_after(mesh, stop)
    return mesh


def _place(state: str) -> str:
    return state if is_database(checked_state(state)) else os.path.abspath(state)


def _await_address(process: "subprocess.Popen[bytes]") -> str:
    assert process.stdout is not None
    with process.stdout, selectors.DefaultSelector() as selector:
        # A start has no time limit, since it may have much state to read.
        selector.register(process.stdout, selectors.EVENT_READ)
        was_suspended = False
        while not selector.select(_STOP_SECONDS):
            is_suspended = _is_suspended(process)
            if was_suspended and is_suspended:
                process.send_signal(signal.SIGCONT)  # so that it can clean up when it is told to end
                raise unavailable(
                    "the coordinator was suspended as it started; check what sent it SIGSTOP, and try again"
                )
            was_suspended = is_suspended
        line = process.stdout.readline().decode()
        if line.startswith(READY_PREFIX):
            return line.removeprefix(READY_PREFIX).strip()
        if line.startswith(FAILURE_PREFIX):
            code, _, message = (line.removeprefix(FAILURE_PREFIX) + process.stdout.read().decode()).partition(
                " "
            )
            raise Error(StatusCode[code], message.strip())
    raise unavailable("the coordinator ended as it started; its own message is above")


def _is_suspended(process: "subprocess.Popen[bytes]") -> bool:
    if not hasattr(os, "waitid") or process.poll() is not None:
        return False
    found = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return found is not None and found.si_code == os.CLD_STOPPED


def _stop(process: "subprocess.Popen[bytes]", folder: Path | None, owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked child is exiting
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)  # in case the coordinator was killed
