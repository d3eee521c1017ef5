"""The workloads on two TensorFlow servers."""

import socket
import subprocess
import sys
import time

import psutil
import tensorflow as tf

from benchmarks.runtimes import timing, workloads
from benchmarks.runtimes.data import SMALL

SERVER = """
import sys, tensorflow as tf
tf.distribute.Server(tf.train.ClusterSpec({"worker": sys.argv[2:]}), "worker", int(sys.argv[1])).join()
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def measure(name):
    body, args = workloads.ALL[name](workloads.Variables(workloads.on))
    function = tf.function(body)
    function.get_concrete_function(*args)

    def call_from(device):
        def call():
            with tf.device(device):
                return function(*args).numpy()

        return call

    # TensorFlow's hops depend on where the call is made from, so it gets the better of the two.
    calls = [call_from(device) for device in ("/job:worker/task:0", "/job:localhost")]
    remote, local = map(timing.latency, calls)
    figures = remote | {key: min(remote[key], local[key]) for key in ("median", "p99")}
    return figures | ({"rate": max(map(timing.rate, calls))} if name in SMALL else {})


def run(names):
    addresses, began = [free_address(), free_address()], time.perf_counter()
    servers = [
        subprocess.Popen([sys.executable, "-c", SERVER, str(task), *addresses], stderr=subprocess.DEVNULL)
        for task in range(2)
    ]
    try:
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
        with workloads.on(1):
            (tf.constant(1) + 1).numpy()
        start, idle = time.perf_counter() - began, psutil.Process(servers[0].pid).memory_info().rss
        return {"start": start, "idle": idle, "workloads": {name: measure(name) for name in names}}
    finally:
        for server in servers:
            server.kill()
