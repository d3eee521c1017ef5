"""Runs the eight distributed workloads on TensorFlow's own client, against its servers and against a mesh.

    python -m benchmarks.tensorflow_client [WORKLOAD ...]

The two take turns. Each workload is called from a task, which gets the whole function, and from the client's
device, where the client cuts it into components. The better of the two counts, for both.
"""

import argparse
import os
import statistics
import sys

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import tensorflow as tf

import fnmesh
from benchmarks.runtimes import on_tensorflow, timing, workloads
from benchmarks.turns import Contestant, answer_turns, spread

PLACES = ("/job:worker/task:0", "/job:localhost")
ROUNDS = 5


def be_client(names, addresses):
    """Runs in a process of its own, since a process can be in only one cluster."""
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
    calls = [on_tensorflow.calls(name, PLACES) for name in names]
    checksums = [timing.checksum(from_task) for from_task, _ in calls]
    answer_turns(lambda: (checksums, [[*map(timing.median_seconds, both)] for both in calls]))


def compare(names):
    client = [sys.executable, "-m", __spec__.name, *names, "--cluster"]
    with (
        on_tensorflow.servers() as (addresses, _),
        fnmesh.local(workers=2, tensorflow=True) as mesh,
        Contestant([*client, *addresses]) as theirs,
        Contestant([*client, *mesh.cluster_spec()["worker"]]) as ours,
    ):
        theirs.wait_until_ready(), ours.wait_until_ready()
        rounds = [(theirs.take_turn(), ours.take_turn()) for _ in range(ROUNDS)]
    np.testing.assert_allclose(rounds[0][1][0], rounds[0][0][0], rtol=2e-3, err_msg="the results differ")
    seconds = np.array([[times for _, times in pair] for pair in rounds])  # by round, system, name and place
    ratios = seconds[:, 0].min(-1) / seconds[:, 1].min(-1)
    print("| Median ms, TensorFlow / fnmesh | From a task | From the client | Ratio of the better |")
    print("|---|--:|--:|--:|")
    for name, times, own in zip(names, 1e3 * np.median(seconds, 0).transpose(1, 2, 0), ratios.T):
        cells = [" / ".join(f"{x:,.{2 if x < 10 else 1 if x < 100 else 0}f}" for x in pair) for pair in times]
        print(f"| {name} | {' | '.join(cells)} | {spread(own)} |")
    print(f"\nGeometric mean: {spread([statistics.geometric_mean(row) for row in ratios])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", default=workloads.DISTRIBUTED)
    parser.add_argument("--cluster", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    be_client(options.names, options.cluster) if options.cluster else compare(options.names)
