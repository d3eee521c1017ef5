"""Ops with which a test decides what a worker is doing when a fault strikes."""

import itertools
import os
import signal
import time
from pathlib import Path

from fnmesh_graph import plugins

_PASSES_X = 'input_arg { name: "x" type: DT_INT64 } output_arg { name: "y" type: DT_INT64 } is_stateful: true'
plugins.declare_op("TestCrash", _PASSES_X)
plugins.declare_op("TestHog", _PASSES_X)
plugins.declare_op("TestGate", _PASSES_X + ' input_arg { name: "folder" type: DT_STRING }')


@plugins.on_worker
def define_kernels():
    from fnmesh_worker.kernels.registry import host_kernel

    @host_kernel("TestCrash")
    def crash(x):
        os.kill(os.getpid(), signal.SIGKILL)

    @host_kernel("TestHog")
    def hog(seconds):
        """Computes without ever letting go of the interpreter, so no heartbeat can leave."""
        end = time.monotonic() + int(seconds)
        sum(itertools.takewhile(end.__gt__, iter(time.monotonic, None)))
        return seconds

    @host_kernel("TestGate")
    def gate(x, folder):
        """Notes its arrival in a folder, and waits until the test opens it."""
        folder = Path(folder.item().decode())
        with open(folder / "arrivals", "a") as arrivals:
            arrivals.write(".")
        for _ in range(12_000):
            time.sleep(0.01)
            if (folder / "open").exists():
                break
        return x
