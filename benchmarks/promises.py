"""Measures the promises that are about time: stopping a loop, and noticing a death.

Usage: python benchmarks/promises.py
"""

import time

import numpy as np
import psutil

import fnmesh


@fnmesh.trace
def spin(x):
    with fnmesh.device("/task:1"):
        return fnmesh.while_loop(lambda x: x < 2, lambda x: (fnmesh.op.Sin(x),), (x,))


def main():
    with fnmesh.local(workers=2) as mesh:
        worker, x = psutil.Process(mesh.workers()[1].pid), np.float32(1)
        endless = mesh.register(spin.build(x).library)
        running = endless.submit(x)
        time.sleep(2)
        began = time.perf_counter()
        running.cancel()
        while worker.cpu_percent(0.05) > 25:
            pass
        print(f"from cancel() until the worker has left a compiled loop: {time.perf_counter() - began:.2f} s")

        running = endless.submit(x)
        time.sleep(0.5)
        began = time.perf_counter()
        worker.kill()
        error = running.exception()
        print(f"from killing {error.worker} until its error: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
