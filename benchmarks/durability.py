"""The cost of `--state`: small writes from several client processes, with and without it.

    python benchmarks/durability.py [--clients 8] [--seconds 5] [--folder DIR]

The folder must be on the disk of interest: a sync in a RAM-backed /tmp costs nothing.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import fnmesh

ROUNDS = 3
WARM_UP_CALLS = 20


@fnmesh.trace
def increment(variable: Any, amount: Any) -> None:
    variable.assign_add(amount)


def write_for(address: str, function: str, name: str, seconds: float, barrier: Any) -> int:
    with fnmesh.connect(address) as mesh:
        variable, one = mesh.variables[name], np.int64(1)
        for _ in range(WARM_UP_CALLS):
            mesh.call(function, variable, one)
        barrier.wait(120)
        end, calls = time.monotonic() + seconds, 0
        while time.monotonic() < end:
            mesh.call(function, variable, one)
            calls += 1
    return calls


def rate(mesh: fnmesh.Mesh, pool: Any, barrier: Any, clients: int, variables: int, seconds: float) -> float:
    targets = [mesh.variable(f"v{i}", np.int64(0)) for i in range(variables)]
    function = mesh.register(increment.build(targets[0], np.int64(1)).library)
    jobs = [(mesh.address, function.name, f"v{i % variables}", seconds, barrier) for i in range(clients)]
    calls: int = sum(pool.starmap(write_for, jobs, chunksize=1))
    if sum(target.read() for target in targets) != calls + clients * WARM_UP_CALLS:
        raise SystemExit("the variables do not hold the number of acknowledged calls")
    for target in targets:
        target.delete()
    return calls / seconds


def sync_seconds(folder: Path) -> float:
    times = []
    with open(folder / "probe", "wb", buffering=0) as file:
        for _ in range(200):
            began = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=5, help=f"for each of {ROUNDS} rounds")
    parser.add_argument("--folder", default=".")
    options = parser.parse_args()
    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        spawning.Manager() as manager,
        spawning.Pool(options.clients) as pool,
        fnmesh.local() as volatile,
        fnmesh.local(state=Path(folder, "state")) as durable,
    ):
        barrier = manager.Barrier(options.clients)
        print(f"{options.clients} clients; one sync takes {sync_seconds(Path(folder)) * 1000:.2f} ms")
        print(f"{'calls a second':<20}{'in memory':>10}{'--state':>10}{'ratio':>8}")
        for label, variables in (("separate variables", options.clients), ("one variable", 1)):
            # The two meshes take turns, so that a slow spell of the machine falls on both.
            rounds = [
                [
                    rate(mesh, pool, barrier, options.clients, variables, options.seconds)
                    for mesh in (volatile, durable)
                ]
                for _ in range(ROUNDS)
            ]
            without, with_state = map(statistics.median, zip(*rounds))
            print(f"{label:<20}{without:>10.0f}{with_state:>10.0f}{with_state / without:>8.2f}", flush=True)


if __name__ == "__main__":
    main()
