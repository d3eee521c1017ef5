"""The cost of `--state`: small writes from several client processes, with and without it.

    python benchmarks/durability.py [--clients 8] [--seconds 5] [--folder DIR] [--database URL]

The folder must be on the disk of interest: a sync in a RAM-backed /tmp costs nothing.
A database, which should hold no other mesh, adds a column for the journal in PostgreSQL.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from turns import spread

import fnmesh

ROUNDS = 5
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
    parser.add_argument("--database", metavar="URL")
    options = parser.parse_args()
    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="fnmesh-durability-", dir=options.folder) as folder,
        spawning.Manager() as manager,
        spawning.Pool(options.clients) as pool,
        contextlib.ExitStack() as stack,
    ):
        states = {"in memory": None, "folder": Path(folder, "state")}
        states |= {"PostgreSQL": options.database} if options.database else {}
        meshes = [stack.enter_context(fnmesh.local(state=state)) for state in states.values()]
        barrier = manager.Barrier(options.clients)
        print(f"{options.clients} clients; one sync takes {sync_seconds(Path(folder)) * 1000:.2f} ms")
        print(f"{'calls a second':<20}", *(f"{name:>28}" for name in states))
        for label, variables in (("separate variables", options.clients), ("one variable", 1)):
            # The meshes take turns, so that a slow spell of the machine falls on all.
            rounds = [
                [rate(mesh, pool, barrier, options.clients, variables, options.seconds) for mesh in meshes]
                for _ in range(ROUNDS)
            ]
            rates = np.array(rounds).T
            cells = (f"{np.median(own):,.0f}, {spread(own / rates[0])}" for own in rates)
            print(f"{label:<20}", *(f"{cell:>28}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
