"""Runs a function in a process for which a folder is a small disk of its own."""

import shutil
import subprocess
import sys

import pytest

from tests.server.support import environment


def run_on_small_disk(function, folder, mebibytes):
    """Calls `function(folder)`, which must be importable. The test skips if no such disk can be made."""
    mount = f'mount -t tmpfs -o size={mebibytes}m none "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")
    script = f"import sys; from {function.__module__} import {function.__name__} as run; run(sys.argv[1])"
    subprocess.run([*prefix, sys.executable, "-c", script, folder], env=environment(), check=True)
