"""The workloads on two TensorFlow servers."""

import contextlib
import subprocess
import sys
import time

import psutil
import tensorflow as tf

from benchmarks.runtimes import timing, workloads
from benchmarks.runtimes.data import SMALL
from benchmarks.turns import free_address

SERVER = """
import sys, tensorflow as tf
tf.distribute.Server(tf.train.ClusterSpec({"worker": sys.argv[2:]}), "worker", int(sys.argv[1])).join()
"""


def calls(name, devices):
    """Returns a function that calls the workload from each device."""
    body, args = workloads.ALL[name](workloads.Variables(workloads.on))
    function = tf.function(body)
    function.get_concrete_function(*args)

    def call_from(device):
        def call():
            with tf.device(device):
                return function(*args).numpy()

        return call

    return list(map(call_from, devices))


def measure(name):
    # TensorFlow's hops depend on where the call is made from, so it gets the better of the two.
    both = calls(name, ["/job:worker/task:0", "/job:localhost"])
    remote, local = map(timing.latency, both)
    figures = remote | {key: min(remote[key], local[key]) for key in ("median", "p99")}
    return figures | ({"rate": max(map(timing.rate, both))} if name in SMALL else {})


@contextlib.contextmanager
def servers():
    """Yields the addresses and the processes of two servers."""
    addresses = [free_address(), free_address()]
    processes = [
        subprocess.Popen([sys.executable, "-c", SERVER, str(task), *addresses], stderr=subprocess.DEVNULL)
        for task in range(2)
    ]
    try:
        yield addresses, processes
    finally:
        for process in processes:
            process.kill()


def run(names):
    began = time.perf_counter()
    with servers() as (addresses, processes):
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
        with workloads.on(1):
            (tf.constant(1) + 1).numpy()
        start, idle = time.perf_counter() - began, psutil.Process(processes[0].pid).memory_info().rss
        return {"start": start, "idle": idle, "workloads": {name: measure(name) for name in names}}
