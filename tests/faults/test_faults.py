"""Concurrent transfers, while processes are killed and frozen, connections are cut and the disk fills up.

By default each quick kind of fault strikes once. FNMESH_FAULTS=100 makes that many, of which the first 12
are one of each kind, and FNMESH_FAULT_SEED chooses another order.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from tests.faults.proxy import Proxy
from tests.server.functions import ONE, register
from tests.server.small_disk import run_on_small_disk
from tests.server.support import FIRST, PLUGIN, SECOND, Command, Server, await_workers, eventually, free_port

FAULTS = int(os.environ.get("FNMESH_FAULTS", "0"))
SEED = int(os.environ.get("FNMESH_FAULT_SEED", "0"))
CLIENTS = 4
REFUSALS = ("was tried 3 times, and had no effect", "nothing was changed, so free some space")
MAX_CALLS = 2000 * (FAULTS or 10)


def transfer(a, b, ledger_a, ledger_b, ids):
    """Each worker counts the call in a ledger, and the second needs a tensor from the first."""
    a.assign_sub(ONE)
    ledger_a.scatter_add(ids, np.int8(1))
    with fnmesh.device(SECOND):
        b.assign(op.Neg(a.read()))
    ledger_b.scatter_add(ids, np.int8(1))
    return b.read()


def total(a, b):
    return a + b


class Faults:
    """The coordinator starts the first worker. The second joins, and the first reaches it by a proxy."""

    WITHOUT_RESTART = ("cut_clients", "cut_peers", "pause_worker", "pause_coordinator", "fill_disk")
    QUICK = (*WITHOUT_RESTART, "kill_own_worker", "kill_joined_worker", "kill_coordinator")
    SLOW = ("freeze_own_worker", "freeze_joined_worker", "kill_all", "kill_coordinator_during_recovery")

    def __init__(self, stack, disk, rng):
        self._rng, self._ballast = rng, Path(disk, "ballast")
        self._server = stack.enter_context(Server("--state", Path(disk, "state"), workers=1))
        port = free_port()
        self.clients = stack.enter_context(Proxy(self._server.port))
        self._peers = stack.enter_context(Proxy(port))
        self._joined = stack.enter_context(
            Command(
                *("worker", "--join", self._server.address, "--task", 1, *PLUGIN),
                *("--listen", f"127.0.0.1:{port}", "--advertise", self._peers.address),
            )
        )
        self.mesh = stack.enter_context(self._server.connect())
        await_workers(self.mesh, 2)

    def cut_clients(self):
        self._cut_repeatedly(self.clients)

    def cut_peers(self):
        self._cut_repeatedly(self._peers)

    def fill_disk(self):
        """It goes on taking whatever room the coordinator frees, its reserve included."""
        end = time.monotonic() + self._rng.uniform(0.3, 1)
        with self._ballast.open("wb", buffering=0) as ballast:
            while time.monotonic() < end:
                with contextlib.suppress(OSError):
                    ballast.write(bytes(1 << 20))
        self._ballast.unlink()

    def kill_own_worker(self):
        await_workers(self.mesh, 2, replacing=self._server.signal_worker(self.mesh, 0))

    def kill_joined_worker(self):
        self._joined.restart()

    def kill_coordinator(self):
        self._server.restart()

    def kill_all(self):
        self._joined.restart()
        self._server.restart()

    def kill_coordinator_during_recovery(self):
        self._server.signal_worker(self.mesh, 0)
        time.sleep(self._rng.uniform(0, 2))
        self._server.restart()

    def pause_worker(self):
        self._pause(self._joined.process)

    def pause_coordinator(self):
        self._pause(self._server.process)

    def freeze_own_worker(self):
        await_workers(self.mesh, 2, replacing=self._server.signal_worker(self.mesh, 0, signal.SIGSTOP))

    def freeze_joined_worker(self):
        """It wakes after it was given up for dead, with work from before in hand."""
        self._joined.process.send_signal(signal.SIGSTOP)
        eventually(lambda: not self.mesh.workers()[1].alive)
        self._joined.process.send_signal(signal.SIGCONT)

    def _pause(self, process):
        process.send_signal(signal.SIGSTOP)
        time.sleep(self._rng.uniform(0.2, 1.5))
        process.send_signal(signal.SIGCONT)

    def _cut_repeatedly(self, proxy):
        for _ in range(3):
            proxy.cut()
            time.sleep(self._rng.uniform(0, 0.3))


class Load:
    def __init__(self, mesh):
        self.variables = [
            mesh.variable("a", np.int64(0), device=FIRST),
            mesh.variable("b", np.int64(0), device=SECOND),
            mesh.variable("ledger_a", np.zeros(MAX_CALLS, np.int8), device=FIRST),
            mesh.variable("ledger_b", np.zeros(MAX_CALLS, np.int8), device=SECOND),
        ]
        self._transfer = register(mesh, transfer, *self.variables, [0]).name
        self._total = register(mesh, total, *self.variables[:2]).name
        self.reader = register(mesh, lambda b: b.read(), self.variables[1]).name
        self.highest_balance = 0  # at least one acknowledged call has returned it
        self._ids = itertools.count()
        self.stopping = threading.Event()
        self.acknowledged = {}  # the balance that each call returned
        self.without_effect = []

    def run(self, address):
        with fnmesh.connect(address) as mesh:
            while not self.stopping.is_set() and (id := next(self._ids)) < MAX_CALLS:
                self._call(mesh, id)

    def _call(self, mesh, id):
        try:
            balance = self.acknowledged[id] = int(mesh.call(self._transfer, *self.variables, [id])[0])
            self.highest_balance = max(self.highest_balance, balance)
            assert id % 4 or mesh.call(self._total, *self.variables[:2]) == [0]
        except fnmesh.Error as error:
            if not any(text in error.message for text in REFUSALS):
                raise
            if id not in self.acknowledged:
                self.without_effect.append(id)

    def check(self):
        """Asserts that exactly the acknowledged calls have taken effect, each once and one at a time."""
        a, b, *ledgers = (variable.read() for variable in self.variables)
        count = len(self.acknowledged)
        print(f"{count} calls acknowledged and {len(self.without_effect)} refused")
        expected = np.zeros(MAX_CALLS, np.int8)
        expected[list(self.acknowledged)] = 1
        for ledger in ledgers:
            np.testing.assert_array_equal(ledger, expected)
        assert (a, b) == (-count, count)
        assert sorted(self.acknowledged.values()) == list(range(1, count + 1))

    def await_progress(self, clients, calls):
        goal = len(self.acknowledged) + calls
        eventually(lambda: len(self.acknowledged) >= goal or any(client.done() for client in clients))
        for client in filter(lambda client: client.done(), clients):
            client.result()


@pytest.mark.timeout(300 + 60 * FAULTS)
def test_every_acknowledged_call_is_applied_exactly_once(tmp_path):
    run_on_small_disk(transfer_under_faults, tmp_path, 32 + FAULTS // 4)


def transfer_under_faults(disk):
    rng = random.Random(SEED)
    mixture = Faults.QUICK + Faults.SLOW + Faults.WITHOUT_RESTART * 4
    kinds = list(itertools.islice(itertools.cycle(mixture), FAULTS or len(Faults.QUICK)))
    rng.shuffle(kinds)
    with ThreadPoolExecutor(CLIENTS) as threads, contextlib.ExitStack() as stack:
        faults = Faults(stack, disk, rng)
        load = Load(faults.mesh)
        stack.callback(load.stopping.set)
        clients = [threads.submit(load.run, faults.clients.address) for _ in range(CLIENTS)]
        for kind in kinds:
            load.await_progress(clients, rng.randrange(20, 100))
            print(f"{kind} after {len(load.acknowledged)} calls", flush=True)
            getattr(faults, kind)()
        load.await_progress(clients, 20)
        load.stopping.set()
        for client in clients:
            client.result()
        print(f"under {Counter(kinds)}")
        load.check()
