import contextlib
import subprocess
import sys
import time

import numpy as np
from typer.testing import CliRunner

from fnmesh import cli

X = np.array([[1, 2, 3]], np.float32)


def scale_of(model):
    return float(model.signatures["serving_default"](x=X)["y"][0, 0] - 1)


def memory_used(mesh):
    return sum(worker.memory_used for worker in mesh.workers())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def command(*args):
    return CliRunner().invoke(cli.app, list(map(str, args)), catch_exceptions=False)


@contextlib.contextmanager
def serving(*options, env=None):
    """The address of a server on loopback."""
    line = [sys.executable, "-m", "fnmesh", "serve", "--workers", "1", "--listen", "127.0.0.1:0", *options]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()
