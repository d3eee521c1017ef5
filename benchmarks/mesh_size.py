"""What a small call costs, by the size of the mesh and by the number of workers that the call uses.

    python benchmarks/mesh_size.py [--sizes 2 4 8 16] [--calls 300]

A call adds to one variable on each worker that it uses. Its cost is given as its time, and as the CPU time
of the coordinator and all the workers, idle ones included. Down a column, both should stay level.
"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import fnmesh

ROUNDS = 7
ONE = np.int64(1)


def increment_each(*variables: Any) -> None:
    for variable in variables:
        variable.assign_add(ONE)


def cpu_clock(mesh: fnmesh.Mesh) -> Callable[[], float]:
    pids = [worker.pid for worker in mesh.workers()]
    pids.append(psutil.Process(pids[0]).ppid())
    # What clock_getcpuclockid gives on Linux. Process times in /proc count in steps of 10 ms.
    clocks = [~pid << 3 | 2 for pid in pids]
    return lambda: sum(map(time.clock_gettime, clocks))


def measure(mesh: fnmesh.Mesh, used: int, calls: int) -> tuple[float, float]:
    """The median time of a call, and its mean CPU time."""
    variables = [mesh.variable(f"v{task}", np.int64(0), device=f"/task:{task}") for task in range(used)]
    function = mesh.register(fnmesh.trace(increment_each).build(*variables).library)
    for _ in range(calls // 10):
        function(*variables)
    cpu, times = cpu_clock(mesh), []
    cpu_before = cpu()
    for _ in range(calls):
        began = time.perf_counter()
        function(*variables)
        times.append(time.perf_counter() - began)
    spent = cpu() - cpu_before
    for variable in variables:
        if variable.read() != calls + calls // 10:
            raise SystemExit("a variable does not hold the number of calls")
        variable.delete()
    return statistics.median(times), spent / calls


def show(title: str, seconds: dict[tuple[int, int], float], sizes: list[int], uses: list[int]) -> None:
    print(f"\n{title}, in ms (and against the smallest mesh that can run the call)")
    print(f"{'workers':<10}" + "".join(f"{f'uses {used}':>15}" for used in uses))
    for size in sizes:
        cells = (
            f"{seconds[size, used] * 1000:.2f} ({seconds[size, used] / seconds[smallest, used]:.2f})"
            for used in uses
            if used <= size and (smallest := min(other for other in sizes if other >= used))
        )
        print(f"{size:<10}" + "".join(f"{cell:>15}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--calls", type=int, default=300, help=f"in each of {ROUNDS} rounds")
    options = parser.parse_args()
    sizes, uses = sorted(options.sizes), sorted({1, *options.sizes})
    rounds = defaultdict(list)
    with contextlib.ExitStack() as stack:
        meshes = {size: stack.enter_context(fnmesh.local(workers=size)) for size in sizes}
        # The meshes take turns, so that a slow spell of the machine falls on all of them.
        for used in uses * ROUNDS:
            for size in (size for size in sizes if size >= used):
                rounds[size, used].append(measure(meshes[size], used, options.calls))
    for column, title in enumerate(("Time of a call", "Servers' CPU time for a call")):
        medians = {key: statistics.median(pair[column] for pair in pairs) for key, pairs in rounds.items()}
        show(title, medians, sizes, uses)


if __name__ == "__main__":
    main()
