"""TensorFlow's own client, in a process of its own, with a mesh as its cluster."""

import json
import subprocess
import sys

import pytest

import fnmesh
from tests.server.support import ROOT, Server, environment, eventually, long_test


def run_client(module, config, *args, **variables):
    command = [sys.executable, "-m", f"tests.eager.{module}", *args]
    given = {**environment(), "TF_CONFIG": config, **variables}
    return subprocess.check_output(command, cwd=ROOT, env=given, text=True)


@pytest.mark.parametrize(
    ("group", "onednn"),
    [("quick", "0"), pytest.param("long", "0", marks=long_test), pytest.param("long", "1", marks=long_test)],
)
def test_programs_give_tensorflows_results(group, onednn):
    with fnmesh.local(workers=2, tensorflow=True) as mesh:
        config = json.dumps({"cluster": mesh.cluster_spec()})
        printed = run_client("run_programs", config, group, TF_ENABLE_ONEDNN_OPTS=onednn)
        outcomes = list(map(json.loads, printed.splitlines()))
        failures = [f"{outcome['name']}: {outcome['failure']}" for outcome in outcomes if outcome["failure"]]
        assert outcomes and not failures, "\n".join(failures)
        eventually(lambda: not any(worker.memory_used for worker in mesh.workers()))


@long_test
def test_parameter_server_strategy_runs_from_the_printed_tf_config():
    with Server("--tensorflow", "127.0.0.1:0", "--tensorflow-jobs", "worker=2,ps=1", workers=3) as server:
        name, _, config = server.process.stdout.readline().strip().partition("=")
        assert name == "TF_CONFIG"
        printed = run_client("parameter_server", config.strip("'"))
    assert printed.split() == ["/job:ps/replica:0/task:0/device:CPU:0", "3.000", "40"]
