"""Runs programs in the environment that has TensorFlow 2.21 and the libraries that are built for it."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / "build/tf221/bin/python"


def run(*arguments):
    assert PYTHON.exists(), "run `make build/tf221/ready`"
    subprocess.run([PYTHON, *arguments], cwd=ROOT, check=True)
