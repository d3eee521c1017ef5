"""What `fnmesh backup` takes, and what it costs a client that keeps writing rows of the tables meanwhile.

python benchmarks/backup.py [--mib 1024] [--rounds 3]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import fnmesh
from fnmesh import op

COLUMNS = 256
ROWS_PER_STEP = 64


@fnmesh.trace
def step(first: Any, second: Any, ids: Any) -> None:
    for table in (first, second):
        op.ResourceScatterAdd(table, ids, np.ones((ROWS_PER_STEP, COLUMNS), np.float32))


def latencies(call: Callable[[], object], is_over: Callable[[], bool]) -> list[float]:
    times = []
    while not is_over():
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return times


def one_round(address: str, call: Callable[[], object]) -> dict[str, float]:
    end = time.monotonic() + 2
    alone = latencies(call, lambda: time.monotonic() > end)
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        command = [sys.executable, "-m", "fnmesh", "backup", folder, "--address", address]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as backup:
            beside = latencies(call, lambda: backup.poll() is not None)
        if backup.returncode:
            raise SystemExit("the backup failed")
        seconds = time.monotonic() - began
    return {
        "the backup, s": seconds,
        "a write alone, median ms": 1e3 * statistics.median(alone),
        "a write beside it, median ms": 1e3 * statistics.median(beside),
        "a write beside it, slowest ms": 1e3 * max(beside),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows, random = (options.mib << 20) // (2 * 4 * COLUMNS), np.random.default_rng(0)
    with fnmesh.local(workers=2) as mesh:
        tables = [mesh.variable(name, random.random((rows, COLUMNS), np.float32)) for name in "ab"]
        function = mesh.register(step.build(*tables, np.arange(ROWS_PER_STEP)).library)
        runs = [
            one_round(mesh.address, lambda: function(*tables, random.integers(rows, size=ROWS_PER_STEP)))
            for _ in range(options.rounds)
        ]
    for name in runs[0]:
        print(f"{name}: {statistics.median(run[name] for run in runs):.1f}")


if __name__ == "__main__":
    main()
