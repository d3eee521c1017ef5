"""Transfers, replicated steps, reads and snapshots, while leaders, their database and workers fail.

FNMESH_FAULTS=100 makes that many faults, which go through the kinds in turn before they are shuffled.
FNMESH_FAULT_SEED chooses another order.
"""

import contextlib
import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import fnmesh
from tests.faults.test_faults import CLIENTS, FAULTS, MAX_CALLS, REFUSALS, SEED, Load
from tests.server.support import long_test
from tests.standby.support import LEASE_SECONDS, Cluster, Steps

KINDS = (
    *("kill_leader", "freeze_leader", "cut_leader_off", "restart_database", "kill_worker"),
    *("crash_database", "lose_a_commits_answer", "stop_leader", "pause_leader", "kill_leader_and_worker"),
)


class Faults:
    """Each returns once it has struck, and the mesh may still be recovering."""

    def __init__(self, postgres, cluster, rng, await_progress):
        self._postgres, self._cluster, self._rng = postgres, cluster, rng
        self._await_progress = await_progress

    def strike(self, kind):
        self._leader, self._standby = self._cluster.settle()
        getattr(self, kind)()

    def kill_leader(self):
        self._leader.kill()
        self._leader.start()

    def stop_leader(self):
        self._leader.stop()
        self._leader.start()

    def freeze_leader(self):
        """It wakes after its successor has committed, with requests from before and after in its sockets."""
        with self._leader.frozen():
            self._standby.becomes("leader")
            self._await_progress()

    def pause_leader(self):
        """It wakes at about the moment when its lease passes on."""
        with self._leader.frozen():
            time.sleep(LEASE_SECONDS * self._rng.uniform(0.7, 1.2))

    def cut_leader_off(self):
        """Its statements arrive late, after its successor has committed."""
        with self._leader.to_database.silenced():
            self._standby.becomes("leader")
            self._await_progress()

    def lose_a_commits_answer(self):
        for _ in range(3):
            self._leader.to_database.cut_at_next("answer")
            self._await_progress()

    def restart_database(self, crashing=False):
        with self._postgres.stopped(crashing):
            time.sleep(self._rng.choice([0, 0.5, 1.5 * LEASE_SECONDS]))

    def crash_database(self):
        self.restart_database(crashing=True)

    def kill_worker(self):
        worker = self._rng.choice(self._cluster.workers)
        worker.kill()
        worker.start()

    def kill_leader_and_worker(self):
        self.kill_leader()
        self.kill_worker()


def check_reads(load, address):
    """Reads through one coordinator alone, whether or not it leads. Returns how many reads were answered."""
    count, b = 0, load.variables[1]
    while not load.stopping.is_set():
        with contextlib.suppress(fnmesh.Error), fnmesh.connect(address) as mesh:
            while not load.stopping.wait(0.01):
                least = load.highest_balance
                assert mesh.call(load.reader, b, timeout=5)[0] >= least, "a read was stale"
                count += 1
    return count


def check_snapshots(load, address):
    """Returns how many snapshots were whole. One that a fault cuts short fails."""
    count = 0
    with fnmesh.connect(address) as mesh:
        while not load.stopping.wait(0.1):
            least = load.highest_balance
            with contextlib.suppress(fnmesh.Error):
                a, b = (rows for *_, rows in mesh.snapshot(load.variables[:2]))
                assert -a == b >= least, "a snapshot was torn or stale"
                count += 1
    return count


def take_steps(steps, stopping):
    while not stopping.wait(0.01):
        try:
            steps.take()
        except fnmesh.Error as error:
            assert any(text in error.message for text in REFUSALS), error
        steps.check()


@long_test
@pytest.mark.timeout(300 + 60 * FAULTS)
def test_no_acknowledged_call_is_lost_or_repeated_and_no_read_is_stale(postgres):
    rng = random.Random(SEED)
    kinds = list(itertools.islice(itertools.cycle(KINDS), FAULTS or 5))
    rng.shuffle(kinds)
    with ThreadPoolExecutor(CLIENTS + 5) as threads, Cluster(postgres.new_database()) as cluster:
        load, steps = Load(cluster.mesh), Steps(cluster.mesh)
        cluster.callback(load.stopping.set)
        addresses = [cluster.address, *(coordinator.address for coordinator in cluster.coordinators)]
        readers = [threads.submit(check_reads, load, address) for address in addresses]
        readers.append(threads.submit(check_snapshots, load, cluster.address))
        clients = [*readers, *(threads.submit(load.run, cluster.address) for _ in range(CLIENTS))]
        clients.append(threads.submit(take_steps, steps, load.stopping))
        faults = Faults(postgres, cluster, rng, lambda: load.await_progress(clients, rng.randrange(10, 50)))
        for kind in kinds:
            load.await_progress(clients, rng.randrange(20, 100))
            print(f"{kind} after {len(load.acknowledged)} calls", flush=True)
            faults.strike(kind)
        load.await_progress(clients, 20)
        load.stopping.set()
        *reads, snapshots = [client.result() for client in clients][: len(readers)]
        print(f"{sum(reads)} reads, {snapshots} snapshots and {steps.count} steps, under {Counter(kinds)}")
        assert sum(reads) and snapshots and steps.count
        assert len(load.acknowledged) + len(load.without_effect) < MAX_CALLS
        load.check()
        # The workers have kept their values so far, so only a reload shows what the database holds.
        for worker in cluster.workers:
            worker.kill()
            worker.start()
        load.check()
        steps.check()
