"""Runs the eight distributed workloads on TensorFlow's own client, against its servers and against a mesh.

    python -m benchmarks.tensorflow_client [WORKLOAD ...] [--runs N]

The two take turns. Each workload is called from a task, which gets the whole function, and from the client's
device, where the client cuts it into components. The better of the two counts, for both.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys

import fnmesh

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
PLACES = ("/job:worker/task:0", "/job:localhost")


def measure(names, addresses):
    """Runs in the client's process, since a process can be in only one cluster."""
    import tensorflow as tf

    from benchmarks.runtimes import on_tensorflow, timing, workloads

    timing.SECONDS = 1
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
    names = names or workloads.DISTRIBUTED
    return {name: list(map(timing.latency, on_tensorflow.calls(name, PLACES))) for name in names}


def run_client(names, addresses):
    command = [sys.executable, "-m", __spec__.name, *names, "--cluster", *addresses]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def one_round(names):
    from benchmarks.runtimes import on_tensorflow

    with on_tensorflow.servers() as (addresses, _):
        theirs = run_client(names, addresses)
    with fnmesh.local(workers=2, tensorflow=True) as mesh:
        ours = run_client(names, mesh.cluster_spec()["worker"])
    for name in theirs:
        # Only the first call of all has the same variables on both sides.
        wanted, found = (run[name][0]["checksum"] for run in (theirs, ours))
        if not math.isclose(wanted, found, rel_tol=2e-3):
            sys.exit(f"{name}: TensorFlow gives {wanted}, and fnmesh {found}")
    return theirs, ours


def report(rounds):
    def milliseconds(system, name, place):
        return 1e3 * statistics.median(run[system][name][place]["median"] for run in rounds)

    def best(run, name):
        return min(figures["median"] for figures in run[name])

    print("| Median ms, TensorFlow / fnmesh | From a task | From the client | Ratio of the better |")
    print("|---|--:|--:|--:|")
    ratios = {
        name: statistics.median(best(theirs, name) / best(ours, name) for theirs, ours in rounds)
        for name in rounds[0][0]
    }
    for name, ratio in ratios.items():
        cells = [
            f"{milliseconds(0, name, place):.3g} / {milliseconds(1, name, place):.3g}" for place in (0, 1)
        ]
        print(f"| {name} | {' | '.join(cells)} | {ratio:.2f} |")
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cluster", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cluster:
        print(json.dumps(measure(options.names, options.cluster)))
    else:
        report([one_round(options.names) for _ in range(options.runs)])


main()
