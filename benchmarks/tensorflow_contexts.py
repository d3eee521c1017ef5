"""Shows the memory of a mesh while TensorFlow clients come and go. Every third one is killed in a call.

python -m benchmarks.tensorflow_contexts [CLIENTS]
"""

import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil

import fnmesh

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
WARM_UP = 6


def work(cluster, is_killed):
    import tensorflow as tf
    from tensorflow.python.eager import context

    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster))
    with tf.device("/job:worker/task:1"):
        table = tf.Variable(tf.ones([2048, 1024]))

    @tf.function
    def step(x):
        with tf.device("/job:worker/task:1"):
            y = table.assign_add(table * x)
        with tf.device("/job:worker/task:0"):
            return tf.tanh(y), tf.reduce_sum(y[0])

    _, total = step(tf.constant(1.0))
    assert total.numpy() == 2048
    if is_killed:
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGKILL]).start()
        while True:
            step(tf.constant(0.0))
    context._reset_context()  # as at the end of a program, which a forked process skips


def run_clients(cluster, count):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tensorflow"])
    for number in range(count):
        client = processes.Process(target=work, args=(cluster, number % 3 == 2))
        client.start()
        client.join()
        assert client.exitcode == (-signal.SIGKILL if number % 3 == 2 else 0)


def report(title, mesh):
    time.sleep(7)  # for the killed ones to be noticed, and for the workers to give memory back
    workers = mesh.workers()
    processes = [psutil.Process(worker.pid) for worker in workers]
    sizes = [f"{process.memory_info().rss / 1e6:.0f}" for process in (*processes, processes[0].parent())]
    print(f"| {title} | {sum(worker.memory_used for worker in workers)} | {' | '.join(sizes)} |", flush=True)


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    print("| | Bytes held | Worker 0, MB | Worker 1, MB | Coordinator, MB |\n|---|--:|--:|--:|--:|")
    with fnmesh.local(workers=2, tensorflow=True) as mesh:
        report("At the start", mesh)
        run_clients(mesh.cluster_spec(), WARM_UP)
        report(f"After {WARM_UP} clients", mesh)
        run_clients(mesh.cluster_spec(), count)
        report(f"After {count} more", mesh)


if __name__ == "__main__":
    main()
