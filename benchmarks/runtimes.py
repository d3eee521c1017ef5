"""Runs the same functions on TensorFlow's distributed runtime and on fnmesh, each with two workers.

Usage: python benchmarks/runtimes.py [WORKLOAD ...]
"""

import contextlib
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import time

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import psutil

SECONDS = 2
TENSORFLOW_WORKER = """
import sys, tensorflow as tf
tf.distribute.Server(tf.train.ClusterSpec({"worker": sys.argv[2:]}), "worker", int(sys.argv[1])).join()
"""


def measure(call):
    began = time.perf_counter()
    checksum = float(np.abs(np.asarray(call(), np.float64)).sum())
    first = time.perf_counter() - began
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < 13 or time.perf_counter() < end:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    median, tail = np.percentile(times[3:], [50, 99])
    return {"checksum": checksum, "first": first, "median": median, "p99": tail}


class Variables:
    """Makes the workloads' variables, and remembers which worker each is for."""

    def __init__(self, scope):
        self.scope = scope
        self.tasks = {}

    def __call__(self, task, value):
        import tensorflow as tf

        with self.scope(task):
            variable = tf.Variable(value)
        self.tasks[id(variable)] = task
        return variable


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def on_tensorflow(names):
    import tensorflow as tf
    import workloads

    addresses, began = [free_address(), free_address()], time.perf_counter()
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", TENSORFLOW_WORKER, str(task), *addresses], stderr=subprocess.DEVNULL
        )
        for task in range(2)
    ]
    try:
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
        with workloads.on(1):
            (tf.constant(1) + 1).numpy()
        figures = {
            "start": time.perf_counter() - began,
            "idle": psutil.Process(workers[0].pid).memory_info().rss,
        }
        for name in names:
            body, args = workloads.ALL[name](Variables(workloads.on))
            function = tf.function(body)
            function.get_concrete_function(*args)

            def call_from(device, function=function, args=args):
                with tf.device(device):
                    return function(*args).numpy()

            # TensorFlow's hops depend on where the call is made from, so it gets the better of the two.
            remote, local = (
                measure(lambda job=job: call_from(job)) for job in ("/job:worker/task:0", "/job:localhost")
            )
            figures[name] = remote | {key: min(remote[key], local[key]) for key in ("median", "p99")}
        return figures
    finally:
        for worker in workers:
            worker.kill()


def on_fnmesh(names):
    import tensorflow as tf
    import workloads

    import fnmesh
    from fnmesh.tensorflow.naming import library_of

    began = time.perf_counter()
    with fnmesh.local(workers=2) as mesh:
        figures = {
            "start": time.perf_counter() - began,
            "idle": psutil.Process(mesh.workers()[0].pid).memory_info().rss,
        }
        for name in names:
            variables = Variables(lambda task: contextlib.nullcontext())
            body, args = workloads.ALL[name](variables)
            concrete = tf.function(body).get_concrete_function(*args)
            function, local = (
                mesh.register(library_of(concrete)[0]),
                {id(v.handle): v for v in concrete.variables},
            )
            captured = [
                mesh.variable(f"{name}/{i}", v.numpy(), f"/task:{variables.tasks.get(id(v), 0)}")
                if (v := local.get(id(tensor))) is not None
                else tensor.numpy()
                for i, tensor in enumerate(concrete.captured_inputs)
            ]
            figures[name] = measure(lambda function=function, args=(*args, *captured): function(*args)[0])
    return figures


def report(names, theirs, ours):
    print("| Workload | TensorFlow ms | fnmesh ms | Ratio | 99th percentiles | First calls |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        a, b = theirs[name], ours[name]
        if not math.isclose(a["checksum"], b["checksum"], rel_tol=2e-3):
            sys.exit(f"{name}: the results differ, {a['checksum']} against {b['checksum']}")
        medians = f"{a['median'] * 1e3:.2f} | {b['median'] * 1e3:.2f} | {a['median'] / b['median']:.1f}"
        tails, firsts = (f"{a[key] * 1e3:.1f}, {b[key] * 1e3:.1f}" for key in ("p99", "first"))
        print(f"| {name} | {medians} | {tails} | {firsts} |")
    mean = statistics.geometric_mean(theirs[name]["median"] / ours[name]["median"] for name in names)
    print(f"\nGeometric mean of the ratios: {mean:.1f}")
    for runtime, figures in (("TensorFlow", theirs), ("fnmesh", ours)):
        print(
            f"{runtime} starts in {figures['start']:.1f} s; an idle worker has {figures['idle'] / 1e6:.0f} MB"
        )


def main(args):
    runtimes = {"--tensorflow": on_tensorflow, "--fnmesh": on_fnmesh}
    if args and args[0] in runtimes:
        import workloads

        print(json.dumps(runtimes[args[0]](args[1:] or workloads.DISTRIBUTED)), flush=True)
        os._exit(0)  # TensorFlow's client would wait for the workers that it has just lost
    # Each in a process of its own, so that neither's threads take time from the other.
    theirs, ours = (
        json.loads(subprocess.check_output([sys.executable, __file__, flag, *args]).splitlines()[-1])
        for flag in runtimes
    )
    report([name for name in ours if name not in ("start", "idle")], theirs, ours)


if __name__ == "__main__":
    main(sys.argv[1:])
