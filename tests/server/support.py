"""Real coordinators and workers on loopback, and ways to wait for them."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

import fnmesh
from fnmesh_protos.settings import READY_PREFIX
from fnmesh_protos.transport import call_socket
from tests.server import plugin

ROOT = Path(__file__).parents[2]
PLUGIN = ("--plugin", plugin.__name__)
FIRST, SECOND = "/task:0", "/task:1"
# For what must happen, however busy the machine is.
PATIENCE = 90

long_test = pytest.mark.long


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition did not come true in {seconds} seconds"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def refused(code, match=None):
    with pytest.raises(fnmesh.Error, match=match) as caught:
        yield caught
    assert caught.value.code.name == code, caught.value


def free_port():
    """Below the ports that the system hands out, so that it stays free while a process restarts."""
    for port in random.SystemRandom().sample(range(15_000, 32_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def environment(token=""):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "FNMESH_TOKEN": token}


def command(*args):
    return [sys.executable, "-m", "fnmesh", *map(str, args)]


def run_to_end(*args, token=""):
    return subprocess.run(
        command(*args), env=environment(token), capture_output=True, text=True, timeout=PATIENCE
    )


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def resident(pid):
    return psutil.Process(pid).memory_info().rss


def await_workers(mesh, count, replacing=None):
    def ready():
        workers = [worker for worker in mesh.workers() if worker.alive and worker.pid != replacing]
        return len(workers) == count and workers

    return eventually(ready)


def on_call_socket(mesh, is_local=True):
    """Waits until a client has found the call socket. Unless `is_local`, it takes the call port."""
    endpoints = mesh.transport.endpoints
    found = eventually(endpoints.current)
    if not is_local:
        with mock.patch.object(call_socket, "is_own_user", return_value=False):
            endpoints._found = endpoints._first_in_reach(found.shortcut, mesh.address)
    assert endpoints.current().is_local == is_local
    return mesh


class Command:
    """A command that runs until it is killed, and can be started again."""

    def __init__(self, *args, token=""):
        self._args, self.token = args, token
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(
            command(*self._args), env=environment(self.token), stdout=subprocess.PIPE, text=True
        )

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def restart(self):
        self.kill()
        self.start()


class Server(Command):
    def __init__(self, *args, workers=2, token=""):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        super().__init__("serve", "--workers", workers, "--listen", self.address, *PLUGIN, *args, token=token)

    def start(self):
        super().start()
        assert self.process.stdout.readline() == f"{READY_PREFIX}{self.address}\n"

    def connect(self, **options):
        return fnmesh.connect(self.address, **{"token": self.token, **options})

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def signal_worker(self, mesh, task, number=signal.SIGKILL):
        pid = mesh.workers()[task].pid
        next(worker for worker in self.workers() if worker.pid == pid).send_signal(number)
        return pid


class Gate:
    """The test's side of the op TestGate."""

    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        self.path = os.fsencode(folder)
        (folder / "arrivals").touch()

    @property
    def arrivals(self):
        return (self._folder / "arrivals").stat().st_size

    def await_arrivals(self, count=1):
        eventually(lambda: self.arrivals >= count)

    def open(self):
        (self._folder / "open").touch()
