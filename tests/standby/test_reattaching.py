"""Workers outlive their coordinator, and the next one sends only what they lack."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from tests.server.functions import ONE, add, register
from tests.server.support import FIRST, PATIENCE, SECOND, await_workers, eventually, long_test
from tests.standby.support import Cluster, Coordinator, Worker


class Restarted(contextlib.ExitStack):
    """One coordinator with a folder, and workers that joined it."""

    def __init__(self, folder, workers):
        super().__init__()
        self.coordinator = self.enter_context(Coordinator(folder / "state"))
        self.workers = [self.enter_context(Worker(self.coordinator.address, task)) for task in range(workers)]

    def connect(self):
        self.coordinator.becomes("leader")
        mesh = self.enter_context(self.coordinator.connect())
        await_workers(mesh, len(self.workers))
        return mesh

    def compilations(self):
        """Returns those of the workers' lives, as of their last heartbeats."""
        return sum(
            self.coordinator.metric(f"fnmesh_worker_{kind}_total") for kind in ("compiles", "sessions")
        )

    def restart(self):
        """Returns how many values each worker kept, and how many it was sent."""
        self.coordinator.kill()
        self.coordinator.log = []
        self.coordinator.start()
        eventually(lambda: len(self.coordinator.logged("is up")) == len(self.workers))
        records = sorted(self.coordinator.logged("is up"), key=lambda record: record["message"])
        return [(record["kept"], record["reloaded"]) for record in records]


def dense(weights, x):
    values = weights.read()
    return fnmesh.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, op.Tanh(op.MatMul(x, values))), (0, x))[
        1
    ]


def on_second(x):
    with fnmesh.device(SECOND):
        return -x


def test_a_restart_keeps_values_code_and_the_replacement_of_a_drained_worker(tmp_path):
    with Restarted(tmp_path, 2) as own:
        mesh = own.connect()
        x = np.ones((256, 256), np.float32)
        weights, moved = (
            mesh.variable("weights", x / 256, device=FIRST),
            mesh.variable("moved", 7, device=SECOND),
        )
        layer, negate = register(mesh, dense, weights, x), register(mesh, on_second, ONE)
        (expected,), _ = layer(weights, x), register(mesh, lambda x: -x, ONE)(ONE, keep=True)
        mesh.drain(SECOND)
        assert own.workers.pop().process.wait(PATIENCE) == 0
        compiles = eventually(own.compilations)

        assert own.restart() == [(2, 0)]
        np.testing.assert_array_equal(layer(weights, x)[0], expected)
        assert (moved.read(), negate(ONE)) == (7, [-1])
        # Another function does compile, and shows when the count is up to date.
        register(mesh, lambda weights, x: op.Sin(dense(weights, x)), weights, x)(weights, x)
        eventually(lambda: own.compilations() > compiles)
        assert own.compilations() == compiles + 1


@long_test
def test_models_with_one_graph_keep_their_own_sessions_and_weights(tmp_path, models):
    def answers():
        return [model.signatures["serving_default"](x=[[2.0]])["y"].item() for model in loaded]

    with Restarted(tmp_path, 1) as own:
        mesh = own.connect()
        loaded = [mesh.load(path, name=f"half{index}") for index, path in enumerate(models)]
        assert answers() == [2, 3]
        ((kept, reloaded),) = own.restart()
        assert (kept > 0, reloaded, answers()) == (True, 0, [2, 3])


@long_test
@pytest.mark.parametrize(("lost", "kept"), [("request", 0), ("answer", 1)])
def test_a_write_that_was_left_undecided_follows_the_journal(cluster, mesh, lost, kept):
    """The leader dies while it waits to learn whether a write was stored, and its caller has gone."""
    leader, standby = cluster.settle()
    name = register(mesh, add, variable := mesh.variable("v", np.int64(0), device=FIRST), ONE).name
    mesh.call(name, variable, ONE)
    with leader.connect(namespace=mesh.namespace) as direct, leader.to_database.holding(lost, b"value/"):
        direct.submit(name, variable, ONE)
        eventually(lambda: leader.to_database.is_holding)
        leader.kill()
        leader.to_database.cut()
    standby.becomes("leader")
    leader.start()
    assert variable.read() == 1 + kept
    assert standby.logged("task:0 is up")[-1]["reloaded"] == 0


@long_test
def test_a_drain_that_its_leader_could_not_record_is_finished_by_the_next(postgres):
    with Cluster(postgres.new_database()) as cluster, ThreadPoolExecutor() as threads:
        leader, standby = cluster.settle()
        moved = cluster.mesh.variable("moved", 7, device=SECOND)  # the first roster is stored with it
        # By then the worker is no longer listed, and its replacement is on its way to the database.
        with leader.to_database.holding("request", b"roster/"):
            draining = threads.submit(cluster.mesh.drain, SECOND)
            eventually(lambda: leader.to_database.is_holding)
            leader.kill()
            leader.to_database.cut()
        draining.result(PATIENCE)
        assert cluster.workers[1].process.wait(PATIENCE) == 0
        leader.start()
        standby.stop()
        assert (moved.read(), register(cluster.mesh, on_second, ONE)(ONE)) == (7, [-1])
