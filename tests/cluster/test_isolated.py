"""Runs each file of `inside/` in namespaces of its own, where it can make hosts and start Ray."""

import subprocess
import sys

import pytest

from tests.cluster import isolation
from tests.server.support import ROOT, long_test


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "name", ["on_ray", "across_hosts", "deployments", pytest.param("standby", marks=long_test)]
)
def test_inside_namespaces(name, tmp_path):
    if not isolation.is_possible():
        pytest.skip("no network namespace can be made here")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--basetemp",
        tmp_path,
        f"tests/cluster/inside/{name}.py",
    ]
    done = isolation.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    if " passed" not in done.stdout.splitlines()[-1]:
        pytest.skip(f"every test of {name} skipped")
