"""Runs a command with no way out to any network: `python -m tests.cluster.isolation COMMAND...`.

Start Ray only this way. It asks the clouds' metadata addresses as it starts, even with usage reports off,
unless its bootstrap file exists. Every process that the command leaves behind ends with it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MARK = "FNMESH_ISOLATED"
OWN_PROCESSES = ("--pid", "--fork", "--kill-child", "--mount-proc")
_UNSHARE = ("unshare", *(["--map-root-user"] if os.geteuid() else []), "--net", *OWN_PROCESSES)


def is_possible():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "openssl"))):
        return False
    trial = [*_UNSHARE, "sh", "-c", "ip link add name one type veth && ip link add name two type bridge"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def run(command, **options):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {MARK: "1", "HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        # The shell stays, as the first process, to collect orphans.
        shell = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
        return subprocess.run([*_UNSHARE, *shell, *command], env=environment, **options)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
