"""The cost of `--tokens`: small calls from one client, with no token, with FNMESH_TOKEN, and with a role.

    python benchmarks/tokens.py [--rounds 9]

The three meshes take turns. The one with roles has both quotas, and logs each write.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fnmesh

CALLS = 500
FNMESH = [sys.executable, "-m", "fnmesh"]


@fnmesh.trace
def increment(variable: Any) -> None:
    variable.assign_add(np.int64(1))


@contextlib.contextmanager
def serving(flags: list[str], shared_token: str, token: str) -> Iterator[fnmesh.Mesh]:
    command = [*FNMESH, "serve", "--workers", "1", "--listen", "127.0.0.1:0", *flags]
    environment = {**os.environ, "FNMESH_TOKEN": shared_token}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        assert server.stdout is not None
        try:
            with fnmesh.connect(server.stdout.readline().split()[-1], token=token) as mesh:
                yield mesh
        finally:
            server.terminate()


def calls_of(mesh: fnmesh.Mesh) -> dict[str, Callable[[], object]]:
    variable = mesh.variable("total", np.int64(0))
    function = mesh.register(increment.build(variable).library)
    return {
        "read, blocking": variable.read,
        "write, blocking": lambda: function(variable),
        "write, submitted": lambda: function.submit(variable).result(),
    }


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(CALLS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        file = ["--tokens", f"{stack.enter_context(tempfile.TemporaryDirectory())}/tokens.json"]
        create = [*FNMESH, "token", "create", "writer", "--role", "write", *file]
        token = subprocess.check_output(create, text=True).strip()
        subprocess.check_call([*FNMESH, "quota", "set", "*", "--memory", "1GiB", "--calls", "100", *file])
        meshes = {
            "no token": serving([], "", ""),
            "FNMESH_TOKEN": serving([], "shared", "shared"),
            "--tokens": serving(file, "", token),
        }
        calls = {name: calls_of(stack.enter_context(mesh)) for name, mesh in meshes.items()}
        for kind in calls["no token"]:
            runs = [{name: microseconds(own[kind]) for name, own in calls.items()} for _ in range(rounds)]
            medians = (f"{name} {statistics.median(run[name] for run in runs):.0f} µs" for name in calls)
            ratio = statistics.median(run["--tokens"] / run["no token"] for run in runs)
            print(f"{kind}: {', '.join(medians)}; --tokens takes {ratio:.2f} times as long as no token")


if __name__ == "__main__":
    main()
