"""The calls and transfers on two Ray actors, written as a user of Ray would, with NumPy."""

import os
import time

import numpy as np
import psutil
import ray

from benchmarks.runtimes import timing
from benchmarks.runtimes.data import SMALL, normal
from tests.cluster import isolation


@ray.remote(num_cpus=1)
class Actor:
    def pid(self):
        return os.getpid()

    def keep(self, value):
        self.value = value

    def add_kept(self, x):
        return self.value + x

    def add_one(self, x):
        return x + 1

    def triple(self, x):
        return 3 * x

    def largest(self, x):
        return x.max()


def run(names):
    if isolation.MARK not in os.environ:
        raise SystemExit("start Ray only through tests.cluster.isolation")
    began = time.perf_counter()
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    first, second = Actor.remote(), Actor.remote()
    pid, _ = ray.get([first.pid.remote(), second.pid.remote()])
    start, idle = time.perf_counter() - began, psutil.Process(pid).memory_info().rss
    x, large = normal(), normal(16 << 20)
    # What the second actor keeps, and the call.
    cases = {
        "null_call": (None, lambda: ray.get(first.add_one.remote(x))),
        "remote_variable": (np.float32(2), lambda: ray.get(first.triple.remote(second.add_kept.remote(x)))),
        "transfer_64mb": (large, lambda: ray.get(first.largest.remote(second.add_kept.remote(x)))),
        "upload_64mb": (None, lambda: ray.get(first.largest.remote(large))),
    }
    figures = {}
    for name in (name for name in names if name in cases):
        kept, call = cases[name]
        ray.get(second.keep.remote(kept))
        figures[name] = timing.latency(call) | ({"rate": timing.rate(call)} if name in SMALL else {})
    ray.shutdown()
    return {"start": start, "idle": idle, "workloads": figures}
