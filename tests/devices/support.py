import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import fnmesh
from tests.devices import probe as plugin

ROOT = Path(__file__).resolve().parents[2]


def real_gpus():
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return sum(name not in ("", "-1") for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


@contextlib.contextmanager
def probed_mesh(environment, plugin=plugin, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        for name, value in environment.items():
            patch.setenv(name, value)
        mesh = fnmesh.local(plugins=[plugin.__name__], **options)
    with mesh:
        yield mesh


@fnmesh.trace
def _probe():
    with fnmesh.device("/task:0/device:CPU:0"):
        return fnmesh.op.TestProbe()


def probe(mesh):
    return json.loads(_probe.on(mesh)().item())


def location(mesh, shape):
    """Where the first worker keeps its variable of a shape."""
    return probe(mesh)["arrays"][str(shape)]
