"""Real coordinators that share a database, and workers that outlive them."""

import contextlib
import json
import signal
import subprocess
import threading
import urllib.parse

import numpy as np

import fnmesh
from fnmesh import op
from fnmesh_graph import ops
from fnmesh_protos.settings import READY_PREFIX, STANDBY_PREFIX
from fnmesh_protos.tensors import shape_to_proto
from tests.faults.proxy import Proxy
from tests.monitoring.support import get
from tests.server.support import (
    FIRST,
    PATIENCE,
    PLUGIN,
    await_workers,
    command,
    environment,
    eventually,
    free_port,
)

# Shorter than the default, so that the tests wait less.
LEASE_SECONDS = 2


class Process:
    """A command that can be killed and started again. What it has printed and logged can be read."""

    def __init__(self, *args):
        self.args, self.variables = (*args, "--log-format=json", "--log-level=info"), {}
        self.process, self.log = None, []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        self.lines = []
        self.process = subprocess.Popen(
            command(*self.args),
            env=environment() | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for pipe, lines in ((self.process.stdout, self.lines), (self.process.stderr, self.log)):
            threading.Thread(target=_collect, args=[pipe, lines], daemon=True).start()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.lines = []

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0
        self.lines = []

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def logged(self, words):
        records = (json.loads(line) for line in list(self.log) if line.startswith("{"))
        return [record for record in records if words in record["message"]]


def _collect(pipe, lines):
    with pipe:
        for line in pipe:
            lines.append(line.strip())
            if "Traceback" in line or '"level": "info"' not in line:
                print(line.strip()[:3000])  # pytest shows it if the test fails


class Worker(Process):
    def __init__(self, addresses, task):
        super().__init__("worker", "--join", addresses, "--task", task, *PLUGIN)


class Coordinator(Process):
    def __init__(self, state, *args, workers=0):
        self.address, self._http = (f"127.0.0.1:{free_port()}" for _ in range(2))
        listening = ("--listen", self.address, "--http", self._http)
        super().__init__("serve", "--workers", workers, *listening, "--state", state, *PLUGIN, *args)

    @property
    def role(self):
        """What it last said of itself: "leader", "standby" or None."""
        roles = {READY_PREFIX + self.address: "leader", STANDBY_PREFIX + self.address: "standby"}
        return next((roles[line] for line in reversed(self.lines) if line in roles), None)

    def becomes(self, role):
        eventually(lambda: self.role == role or self.process.poll() is not None)
        assert self.role == role

    def get(self, path):
        return get(f"http://{self._http}/{path}")

    def metric(self, name):
        """Returns the sum of a metric's series."""
        lines = self.get("metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.split("{")[0].split()[0] == name)

    def connect(self, **options):
        return fnmesh.connect(self.address, **options)


class Cluster(contextlib.ExitStack):
    """Two coordinators, each of which reaches the database through a proxy of its own, and their workers."""

    def __init__(self, url, *args, workers=2, own_workers=0, lease=LEASE_SECONDS):
        super().__init__()
        self.url, self._args = url, (*args, *(() if lease is None else ("--lease", lease)))
        self._count, self._own_workers = workers, own_workers

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.coordinators = [self._new_coordinator() for _ in range(2)]
            self.address = ",".join(coordinator.address for coordinator in self.coordinators)
            self.workers = [Worker(self.address, task) for task in range(self._count)]
            for process in (*self.coordinators, *self.workers):
                self.enter_context(process)
            self.settle()
            self.mesh = self.enter_context(self.connect())
            await_workers(self.mesh, self._count + self._own_workers)
            on_failure.pop_all()
        return self

    def connect(self, **options):
        return fnmesh.connect(self.address, **options)

    def settle(self):
        """Waits until one leads and the other stands by, and returns those two."""

        def by_role():
            found = {coordinator.role: coordinator for coordinator in self.coordinators}
            assert all(coordinator.process.poll() is None for coordinator in self.coordinators)
            return found.keys() == {"leader", "standby"} and (found["leader"], found["standby"])

        return eventually(by_role)

    def _new_coordinator(self):
        database = urllib.parse.urlsplit(self.url)
        proxy = self.enter_context(Proxy(database.port))
        url = self.url.replace(f"{database.hostname}:{database.port}", proxy.address)
        coordinator = Coordinator(url, *self._args, workers=self._own_workers)
        coordinator.to_database = proxy
        return coordinator


def count_rows(total, table, rows):
    total.assign_add(op.Sum(rows, 0))
    table.scatter_add([0], op.Sum(rows, 0))
    return total.read()


class Steps:
    """A counter and a table that data-parallel steps write, so that each worker has a copy of both."""

    def __init__(self, mesh):
        self.count = 0
        values = {"total": np.float32(0), "table": np.zeros(1000, np.float32)}
        self.variables = [mesh.variable(name, value, device=FIRST) for name, value in values.items()]
        self._rows = np.full(4, 0.25, np.float32)
        library = fnmesh.trace(count_rows).build(*self.variables, self._rows).library
        library.function[-1].arg_attr[2].attr["_output_shapes"].list.shape[0].CopyFrom(shape_to_proto([-1]))
        self._step = mesh.register(library)

    def take(self):
        answer = self._step(*self.variables, self._rows, attrs={ops.REPLICAS: 2, ops.BATCH_AXES: [0]})
        self.count += 1
        assert answer == [self.count]

    def check(self):
        assert (self.variables[0].read(), self.variables[1].read_rows([0])) == (self.count, self.count)
