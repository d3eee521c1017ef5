"""A Ray cluster of two hosts that share no files. The coordinator runs on the head."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import fnmesh
from tests.cluster.inside.hosts import TOKEN, certify
from tests.cluster.inside.load import Load
from tests.server.certificates import flags
from tests.server.support import PATIENCE, await_workers, command, environment, eventually, long_test

pytest.importorskip("ray")

_LEFT_BEHIND = """
import ray
ray.init("auto")
actors = [actor["State"] for actor in ray._private.state.actors().values()]
groups = [group["state"] for group in ray.util.placement_group_table().values()]
print(sum(state not in ("DEAD", "REMOVED") for state in actors + groups), "of", len(actors + groups))
"""


class Cluster:
    def __init__(self, stack, network, folder):
        self._stack, self._network = stack, network
        self.head = stack.enter_context(network.host())
        self.address = f"{self.head.address}:6379"
        self.tls = certify(folder / "tls", f"IP:{self.head.address}")
        # Ray's defaults take longer to give a node up.
        self.environment = environment(TOKEN) | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "0123456789abcdef",
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "3",
        }
        self._start_ray(self.head, "--head", "--include-dashboard=false", "--num-cpus=2", "--num-gpus=0")
        self.node = self.add_node()

    def add_node(self):
        node = self._stack.enter_context(self._network.host())
        node.hide(self.tls.key.parent)
        node.hide(f"{os.environ['RAY_TMPDIR']}/ray")
        self._start_ray(node, f"--address={self.address}", "--num-cpus=1", "--num-gpus=2")
        return node

    @contextlib.contextmanager
    def mesh(self, *args, **options):
        self.started, self.coordinator, address = self.head.serve(
            *("--ray", self.address, "--listen", "0.0.0.0:0", *flags(self.tls), *args),
            env=self.environment,
            **options,
        )
        try:
            with fnmesh.connect(address, token=TOKEN, tls=self.tls) as mesh:
                yield mesh
        finally:
            if self.started.poll() is None:
                self.coordinator.terminate()
                self.started.wait(PATIENCE)

    def refusal(self, *args, host=None, **variables):
        done = (host or self.head).run(
            *command("serve", "--ray", self.address, "--listen", "0.0.0.0:0", *args),
            env=self.environment | variables,
            check=False,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stdout) == (1, "")
        assert "Traceback" not in done.stderr
        return done.stderr

    def assert_nothing_is_left(self):
        def count():
            asked = self.head.run(
                sys.executable, "-c", _LEFT_BEHIND, env=self.environment, capture_output=True
            )
            return asked.stdout.split()

        eventually(lambda: not self.head.workers() + self.node.workers())
        eventually(lambda: (counts := count())[0] == b"0" and counts[2] != b"0")

    def _start_ray(self, host, *args):
        sizes = ("--memory=4294967296", "--object-store-memory=80000000")
        start = (sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={host.address}")
        host.run(*start, *sizes, *args, env=self.environment, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def cluster(network, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, network, tmp_path_factory.mktemp("ray"))


def test_a_request_that_cannot_fit_fails_with_the_shortfall(cluster):
    said = cluster.refusal("--workers", 3, "--cpus", 1.5, "--gpus", 1, "--memory", "3GiB")
    assert "3 x (1.5 CPU, 1 GPU, 3,072 MiB)" in said
    assert all(short in said for short in ("1.5 CPU short", "1 GPU short", "1,024 MiB short"))


def test_a_coordinator_on_loopback_is_refused_when_other_nodes_could_not_reach_it(cluster):
    assert f"node at {cluster.node.address} cannot reach it" in cluster.refusal("--listen", "127.0.0.1:0")


@long_test
def test_a_wrong_address_is_refused(cluster):
    assert "Connection refused" in cluster.refusal("--ray", f"{cluster.head.address}:1")


@long_test
def test_a_worker_that_cannot_start_says_why_in_the_coordinators_log(cluster, tmp_path):
    (tmp_path / "only_on_the_head.py").touch()
    plugin = ("--plugin", "only_on_the_head", "--log-format", "json")
    said = cluster.refusal("--workers", 1, *plugin, PYTHONPATH=str(tmp_path))
    cause, effect = (json.loads(line) for line in said.splitlines() if line.startswith("{"))
    assert cause["process"] == "worker" and "only_on_the_head" in cause["message"]
    assert effect.keys() == {"time", "level", "process", "message"}


@long_test
def test_what_another_mesh_holds_counts_towards_the_shortfall(cluster):
    with cluster.mesh():
        assert "it has 1 CPU free, 1 CPU short" in cluster.refusal()
    assert "Ray's nodes hold 1 of the 2" in cluster.refusal("--cpus", 1.5)


@long_test
def test_the_wrong_token_and_a_machine_outside_the_cluster_are_refused(cluster, network):
    assert "token" in cluster.refusal(RAY_AUTH_MODE="disabled").lower()
    with network.host() as outsider:
        assert "one of its nodes" in cluster.refusal(host=outsider)


def test_neither_a_drained_worker_nor_a_killed_coordinator_leaves_anything_behind(cluster):
    with cluster.mesh() as mesh:
        moved = mesh.variable("moved", np.int64(3), device="/task:1")
        mesh.drain("/task:1")
        assert moved.read() == 3
        eventually(lambda: len(cluster.head.workers() + cluster.node.workers()) == 1)
        cluster.coordinator.kill()
        cluster.started.wait()
    cluster.assert_nothing_is_left()


@long_test
def test_a_worker_waits_for_a_new_node_when_the_others_are_full(cluster, tmp_path):
    with cluster.mesh("--state", tmp_path, "--workers", 3) as mesh:
        kept = [mesh.variable(f"v{task}", np.int64(task), device=f"/task:{task}") for task in range(3)]
        cluster.node.unplug()
        await_workers(mesh, 2)
        eventually(lambda: not cluster.node.workers())
        cluster.node.kill()
        cluster.node = cluster.add_node()
        await_workers(mesh, 3)
        assert [variable.read() for variable in kept] == [0, 1, 2]


def test_losing_a_worker_and_then_a_node_under_load_loses_no_acknowledged_call(cluster, tmp_path):
    """It comes last, since it leaves the cluster with one node."""
    with cluster.mesh("--state", tmp_path, "--memory", "1GiB") as mesh:
        (first,), (_,) = cluster.head.workers(), cluster.node.workers()
        large = [mesh.variable(f"v{task}", np.arange(1 << 20), device=f"/task:{task}") for task in (0, 1)]
        with Load(mesh) as load:
            load.await_progress()
            first.kill()
            load.await_progress()
            cluster.node.kill()
            load.await_progress()
        assert len(cluster.head.workers()) == 2
        load.assert_each_acknowledged_call_counted_once()
        for variable in large:
            np.testing.assert_array_equal(variable.read(), np.arange(1 << 20))
    assert cluster.started.returncode == 0
    cluster.assert_nothing_is_left()
