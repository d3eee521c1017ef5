"""Reads the files in `deploy/`."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.server.support import ROOT, environment

DEPLOY = ROOT / "deploy"


def instructions(keyword):
    """The arguments of each of the Dockerfile's instructions of one kind."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (.*)$", text, re.MULTILINE)


def image_arguments(args, variables):
    """What the image's entrypoint passes to fnmesh, whose place is taken by a script that prints it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fnmesh").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        Path(folder, "fnmesh").chmod(0o755)
        command = [DEPLOY / "entrypoint.sh", *args]
        return subprocess.check_output(command, env={"PATH": folder, **variables}, text=True).splitlines()


def image_command(args=None):
    return ["fnmesh", *image_arguments(args or [], {})]


def compose_config(token, file="compose.yaml"):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed")
    # It may be a Python program of the system's, which must not see this project's packages.
    variables = {name: value for name, value in environment(token).items() if name != "PYTHONPATH"}
    variables["PGPASSWORD"] = token
    command = ["docker-compose", "--file", DEPLOY / file, "--profile", "monitoring", "config"]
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
