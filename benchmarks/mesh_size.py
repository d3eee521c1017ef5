"""What a small call costs the coordinator, by the size of the mesh and by the number of workers that it uses.

    python benchmarks/mesh_size.py [SIZE ...]

A call adds to one variable on each worker that it uses. So many processes would not fit a small machine, so a
mesh's workers share one, each with its own link and store. Down a column, the cost should stay level.
"""

import asyncio
import contextlib
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np
from turns import free_address

import fnmesh

ROUNDS, CALLS = 5, 60
ONE = np.int64(1)


def be_workers(address, count):
    import uvloop

    from fnmesh_protos.settings import WorkerSettings
    from fnmesh_worker import devices, kernels, process

    kernels.load_all()
    settings = WorkerSettings(join=address)
    names = devices.claim(settings)

    async def serve():
        await asyncio.gather(*(process._Process(settings, names).run() for _ in range(int(count))))

    uvloop.run(serve())


def start_mesh(stack, size):
    """Returns a mesh, and the clock of its coordinator's CPU time."""
    address = free_address()

    def start(*args):
        started = stack.enter_context(subprocess.Popen([sys.executable, *args], stdout=subprocess.PIPE))
        stack.callback(started.kill)
        return started

    coordinator = start("-m", "fnmesh", "serve", "--workers=0", f"--listen={address}", "--log-level=error")
    coordinator.stdout.readline()
    start(__file__, "--workers", address, str(size))
    mesh = stack.enter_context(fnmesh.connect(address))
    while sum(worker.alive for worker in mesh.workers()) < size:
        time.sleep(0.2)
    # What clock_getcpuclockid gives on Linux. Process times in /proc count in steps of 10 ms.
    return mesh, lambda: time.clock_gettime(~coordinator.pid << 3 | 2)


def increment_each(*variables):
    for variable in variables:
        variable.assign_add(ONE)


def measure(mesh, cpu, used):
    """Returns the coordinator's CPU time for a call."""
    variables = [mesh.variable(f"v{task}", np.int64(0), device=f"/task:{task}") for task in range(used)]
    function = mesh.register(fnmesh.trace(increment_each).build(*variables).library)
    function(*variables)
    before = cpu()
    for _ in range(CALLS):
        function(*variables)
    spent = cpu() - before
    for variable in variables:
        if variable.read() != CALLS + 1:
            raise SystemExit("a variable does not hold the number of calls")
        variable.delete()
    return spent / CALLS


def main(sizes):
    uses, rounds = sorted({1, *sizes}), defaultdict(list)
    with contextlib.ExitStack() as stack:
        meshes = {size: start_mesh(stack, size) for size in sizes}
        # The meshes take turns, so that a slow spell of the machine falls on all of them.
        for used in uses * ROUNDS:
            for size in (size for size in sizes if size >= used):
                rounds[size, used].append(measure(*meshes[size], used))
    print(
        f"| Workers in the mesh | {' | '.join(f'Uses {used}' for used in uses)} |\n|---|{'--:|' * len(uses)}"
    )
    for size in sizes:
        cells = (f"{np.median(rounds[size, used]) * 1e3:.2f}" if used <= size else "" for used in uses)
        print(f"| {size} | {' | '.join(cells)} |")


if __name__ == "__main__":
    be_workers(*sys.argv[2:]) if sys.argv[1:2] == ["--workers"] else main(
        [*map(int, sys.argv[1:])] or [4, 16, 64]
    )
