"""Reads the files in `deploy/`."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.server.support import ROOT, environment

DEPLOY = ROOT / "deploy"


def instructions(keyword):
    """The arguments of each of the Dockerfile's instructions of one kind."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (.*)$", text, re.MULTILINE)


def image_command(args=None):
    (entrypoint,), (default,) = instructions("ENTRYPOINT"), instructions("CMD")
    return json.loads(entrypoint) + (args or json.loads(default))


def compose_config(token):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed")
    # It may be a Python program of the system's, which must not see this project's packages.
    variables = {name: value for name, value in environment(token).items() if name != "PYTHONPATH"}
    command = ["docker-compose", "--file", DEPLOY / "compose.yaml", "--profile", "monitoring", "config"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def objects(folder):
    """Kubernetes objects, by kind and name."""
    return {
        (found["kind"], found["metadata"]["name"]): found
        for path in sorted((DEPLOY / folder).glob("*.yaml"))
        for found in yaml.safe_load_all(path.read_text())
    }


def ray_groups():
    spec = objects("kuberay")["RayCluster", "fnmesh"]["spec"]
    return [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
