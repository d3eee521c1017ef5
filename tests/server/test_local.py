"""A private mesh belongs to one user, and ends with its parent."""

import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import fnmesh
from fnmesh import local_mesh
from fnmesh.reports import profiles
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


def test_a_frozen_coordinator_holds_up_neither_a_profile_nor_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "_SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(local_mesh, "_STOP_SECONDS", 0.2)

    async def freeze_while_profiling(mesh, coordinator):
        async with fnmesh.aio.connect(mesh.address) as other, other.profile(tmp_path / "asyncio.json"):
            coordinator.send_signal(signal.SIGSTOP)

    with fnmesh.local(workers=1) as mesh:
        worker = psutil.Process(mesh.workers()[0].pid)
        coordinator = worker.parent()
        with (
            pytest.warns(UserWarning, match="sent nothing") as caught,
            mesh.profile(tmp_path / "blocking.json"),
        ):
            asyncio.run(freeze_while_profiling(mesh, coordinator))
    assert sum("sent nothing" in str(warning.message) for warning in caught) == 2
    assert [json.loads(file.read_text()) for file in tmp_path.iterdir()] == [{"traceEvents": []}] * 2
    eventually(lambda: is_gone(coordinator) and is_gone(worker))
    assert not folder_of(mesh.address).exists()
