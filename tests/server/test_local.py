"""A private mesh belongs to one user, and ends with its parent."""

import asyncio
import gc
import json
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import pytest

import fnmesh
from fnmesh import local_mesh
from fnmesh.transport import blocking
from fnmesh_protos.transport import rpc
from tests.server.support import eventually, is_gone, refused

PARENT = """
import sys, fnmesh
mesh = fnmesh.local(workers=1)
print(mesh.address, flush=True)
sys.stdin.read()
"""


def folder_of(address):
    return Path(address.removeprefix("unix:")).parent


def test_it_is_closed_to_other_users_and_ends_when_its_parent_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        folder = folder_of(parent.stdout.readline().strip())
        processes = psutil.Process(parent.pid).children(recursive=True)
        assert len(processes) == 2
        assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.getuid())
        assert not [port for process in processes for port in process.net_connections("inet")]
        parent.kill()
    eventually(lambda: all(map(is_gone, processes)))
    assert not folder.exists()


def test_a_killed_coordinator_is_an_error_and_leaves_nothing():
    with fnmesh.local(workers=1) as mesh:
        variable = mesh.variable("v", 1)
        worker = psutil.Process(mesh.workers()[0].pid)
        worker.parent().kill()
        with refused("UNAVAILABLE", "has died"):
            variable.read()
    eventually(lambda: is_gone(worker))
    assert not folder_of(mesh.address).exists()


def test_a_frozen_coordinator_with_full_sockets_holds_up_nothing(tmp_path, monkeypatch):
    # The coordinator refuses pings that come more often than this.
    pings = {"grpc.keepalive_time_ms": 2600, "grpc.http2.ping_timeout_ms": 1000}
    monkeypatch.setattr(rpc, "_CLIENT_OPTIONS", list((dict(rpc._CLIENT_OPTIONS) | pings).items()))
    monkeypatch.setattr(blocking, "CANCEL_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(local_mesh, "_STOP_SECONDS", 0.2)
    large = fnmesh.trace(lambda x: x + np.arange(1 << 18, dtype=np.int32)).build(np.int32(0)).library

    async def freeze_while_profiling():
        async with fnmesh.aio.connect(mesh.address) as other:
            with mesh.profile(tmp_path / "blocking.json"):
                async with other.profile(tmp_path / "asyncio.json"):
                    coordinator.send_signal(signal.SIGSTOP)
                    requests = asyncio.gather(other.register(large), asyncio.to_thread(mesh.register, large))
            coordinator.send_signal(signal.SIGCONT)
            return await requests

    with ThreadPoolExecutor(1) as thread, fnmesh.local(workers=1) as mesh:
        worker = psutil.Process(mesh.workers()[0].pid)
        coordinator = worker.parent()
        with pytest.warns(UserWarning, match="stopped answering") as caught:
            _, function = asyncio.run(freeze_while_profiling())
        assert sum("stopped answering" in str(warning.message) for warning in caught) == 2
        assert [json.loads(file.read_text()) for file in tmp_path.iterdir()] == [{"traceEvents": []}] * 2
        # Each request was sent twice, and has counted once.
        function.remove()
        function.remove()
        assert not mesh.functions

        coordinator.send_signal(signal.SIGSTOP)
        last = thread.submit(mesh.register, large)
        assert not wait([last], 0.2).done
    with refused("CANCELLED", "the mesh was closed"):
        last.result()
    eventually(lambda: is_gone(coordinator) and is_gone(worker))
    assert not folder_of(mesh.address).exists()


def test_a_coordinator_that_is_suspended_as_it_starts_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "suspending.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGSTOP)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    monkeypatch.setattr(local_mesh, "_STOP_SECONDS", 0.5)
    before = set(psutil.Process().children())
    with refused("UNAVAILABLE", "suspended as it started"):
        fnmesh.local(workers=1, plugins=["suspending"])
    assert set(psutil.Process().children()) <= before


def test_a_dropped_mesh_lasts_as_long_as_its_handles_and_then_ends():
    mesh = fnmesh.local(workers=1)
    coordinator = psutil.Process(mesh.workers()[0].pid).parent()
    kept = mesh.run_op("Neg", 1, keep=True)[0]
    del mesh
    gc.collect()
    assert kept.read() == -1
    del kept
    eventually(lambda: gc.collect() is not None and is_gone(coordinator))


def test_a_worker_has_no_signal_handlers():
    """A handler that interrupts one of XLA's matrix products corrupts the heap."""
    with fnmesh.local(workers=1) as mesh:
        mesh.run_op("MatMul", *np.ones((2, 300, 300), np.float32))
        status = Path(f"/proc/{mesh.workers()[0].pid}/status").read_text()
    caught = int(status.partition("SigCgt:")[2].split()[0], 16)
    assert [number for number in signal.valid_signals() if caught >> (number - 1) & 1] == []
