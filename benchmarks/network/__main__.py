"""Runs the workloads of `benchmarks.runtimes` between hosts, on fnmesh and on TensorFlow's servers, in turns.

    python -m tests.cluster.isolation python -m benchmarks.network [WORKLOAD ...]

The hosts are namespaces that share nothing but TCP: the client, the coordinator, and one for each worker.
TensorFlow has no TLS, and gets the better of calling from the client and from a worker.
"""

import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import tensorflow as tf

import fnmesh
from benchmarks.network.switch import Switch
from benchmarks.runtimes import on_fnmesh, on_tensorflow, timing, workloads
from benchmarks.turns import spread
from tests.cluster.inside.hosts import GATEWAY, TOKEN, Network, certify
from tests.server.certificates import flags
from tests.server.support import await_workers, command

ROUNDS = 5
DELAY = 0.001
LONG_DELAY = 0.02  # long enough that a call's added time counts its trips
PLACES = ["/job:worker/task:0", "/job:localhost"]


def start_mesh(center, hosts, tls=None):
    security = flags(tls) if tls else ()
    *_, address = center.serve("--workers", 0, "--listen", "0.0.0.0:0", *security)
    for task, host in enumerate(hosts):
        host.start(*command("worker", "--join", address, "--task", task, *security))
    mesh = fnmesh.connect(address, token=TOKEN, tls=tls)
    await_workers(mesh, len(hosts))
    return mesh


def start_tensorflow(hosts):
    addresses = [f"{host.address}:2222" for host in hosts]
    for task, host in enumerate(hosts):
        host.start(sys.executable, "-c", on_tensorflow.SERVER, task, *addresses, stderr=subprocess.DEVNULL)
    return tf.train.ClusterSpec({"worker": addresses, "localhost": [f"{GATEWAY}:2222"]})


def prepare(names, meshes, cluster):
    """Returns each workload's warm calls, by system, once their results have been compared."""
    calls = {}
    for name in names:
        set_up = on_fnmesh.traced(name)
        calls[name] = {system: set_up(mesh) for system, mesh in meshes.items()}
    # A function that is freed later would be removed from servers that never had it, which is an error.
    del set_up
    gc.collect()
    tf.config.experimental_connect_to_cluster(cluster)
    for name, own in calls.items():
        both = on_tensorflow.calls(name, PLACES)
        checksums = [timing.checksum(call) for call in (both[0], *own.values())]
        np.testing.assert_allclose(
            checksums, checksums[0], rtol=2e-3, err_msg=f"the results of {name} differ"
        )
        own["TensorFlow"] = min(both, key=timing.median_seconds)
    return calls


def compare(title, calls, systems):
    systems = ["TensorFlow", *systems]
    rounds = range(ROUNDS)
    seconds = np.array(
        [[[timing.median_seconds(own[s]) for s in systems] for own in calls.values()] for _ in rounds]
    )
    ratios = (seconds[..., :1] / seconds[..., 1:]).transpose(1, 2, 0)  # by workload, system and round
    print(f"\n| {title}: ms, and ratio | {' | '.join(systems)} |\n|---|{'--:|' * len(systems)}")
    for name, times, gains in zip(calls, 1e3 * np.median(seconds, axis=0), ratios):
        cells = [f"{times[0]:.3g}", *(f"{ms:.3g}, {spread(own)}" for ms, own in zip(times[1:], gains))]
        print(f"| {name} | {' | '.join(cells)} |")
    means = [[*map(statistics.geometric_mean, own.T)] for own in ratios.transpose(1, 0, 2)]
    print(f"| Geometric mean | | {' | '.join(map(spread, means))} |", flush=True)


def count_traffic(calls, switch, center):
    """Prints the round trips that a call waits for, and the bytes that all hosts send for it."""
    found = {}
    for delay in (0, LONG_DELAY):
        switch.turn_on(delay, 10)
        for name, own in calls.items():
            for system in ("TensorFlow", "TCP"):
                own[system]()  # after a change of the delay, TCP must find its pace
                before, began = switch.bytes_sent(), time.perf_counter()
                own[system]()
                seconds = time.perf_counter() - began
                sent = {host: total - before[host] for host, total in switch.bytes_sent().items()}
                found[name, system, delay] = seconds, sum(sent.values()), sent[center.address]
    print("\n| TensorFlow / fnmesh | Round trips | kB | kB from fnmesh's coordinator |\n|---|--:|--:|--:|")
    for name in calls:
        quick, slow = (
            np.array([found[name, s, delay] for s in ("TensorFlow", "TCP")]) for delay in (0, LONG_DELAY)
        )
        trips = " / ".join(f"{x:.1f}" for x in (slow[:, 0] - quick[:, 0]) / (2 * LONG_DELAY))
        sizes = " / ".join(f"{x / 1e3:,.1f}" for x in quick[:, 1])
        print(f"| {name} | {trips} | {sizes} | {quick[1, 2] / 1e3:,.1f} |", flush=True)


def main(names):
    with contextlib.ExitStack() as stack:
        network, folder = Network(), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        center, *hosts = (stack.enter_context(network.host()) for _ in range(3))
        switch, cluster = Switch([center, *hosts]), start_tensorflow(hosts)
        stack.callback(switch.close)
        meshes = {
            "TCP": start_mesh(center, hosts),
            "TLS": start_mesh(center, hosts, certify(folder, f"IP:{center.address}")),
            "One machine": fnmesh.local(workers=2),
        }
        calls = prepare(names, meshes, cluster)
        compare("No delay", calls, meshes)
        for gigabits in (10, 1):
            switch.turn_on(DELAY, gigabits)
            compare(f"{DELAY * 1e3:g} ms, {gigabits} Gbit/s", calls, ["TCP", "TLS"])
        count_traffic(calls, switch, center)
    os._exit(0)  # TensorFlow's client would wait for the servers that it has just lost


main(sys.argv[1:] or workloads.DISTRIBUTED)
