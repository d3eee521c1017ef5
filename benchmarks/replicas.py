"""Trains on one replica, on two, and under TensorFlow's MultiWorkerMirroredStrategy with two workers.

    python benchmarks/replicas.py [MODEL ...]
    python benchmarks/replicas.py --traffic

Each worker has one core, and talks TCP. fnmesh's client and coordinator run on the same two cores, and send
every batch. TensorFlow's workers hold their batches already. They run the same model and optimizer in a
custom loop. `--traffic` counts what a step sends instead.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.request

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from turns import Contestant, answer_turns, free_address, spread

import fnmesh

ROUNDS, STEPS, BATCH, WORDS = 5, 10, 128, 2000
CORES = sorted(os.sched_getaffinity(0))[:2]


def convnet(rng):
    x = images = keras.Input((32, 32, 3))
    for width in (32, 64, 128):
        x = layers.MaxPooling2D()(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
    features = layers.Dense(128, "relu")(layers.Flatten()(x))
    return images, features, rng.normal(size=(STEPS * BATCH, 32, 32, 3)).astype(np.float32)


def transformer(rng):
    ids = keras.Input((64,), dtype="int32")
    x = layers.Embedding(WORDS, 128)(ids)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(256, "relu")(x)))
    return ids, layers.GlobalAveragePooling1D()(x), rng.integers(0, WORDS, (STEPS * BATCH, 64), np.int32)


MODELS = {"convnet": convnet, "transformer": transformer}


def build(name):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    inputs, features, x = MODELS[name](rng)
    model = keras.Model(inputs, layers.Dense(10, "softmax")(features))
    model.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy", jit_compile=False)
    return model, tf.data.Dataset.from_tensor_slices((x, rng.integers(0, 10, len(x)))).batch(BATCH, True)


def on_core(core, *args):
    return ["taskset", "--cpu-list", str(core), sys.executable, *map(str, args)]


@contextlib.contextmanager
def pinned_mesh(workers):
    """Yields a mesh whose workers have one core each, and the address of its metrics."""
    address, http = free_address(), free_address()
    serve = [sys.executable, "-m", "fnmesh", "serve", "--workers", "0", "--listen", address, "--http", http]
    with contextlib.ExitStack() as stack:

        def start(command):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.terminate)
            return process

        start(serve).stdout.readline()
        for task in range(workers):
            start(on_core(CORES[task % 2], "-m", "fnmesh", "worker", "--join", address))
        mesh = stack.enter_context(fnmesh.connect(address))
        while sum(worker.alive for worker in mesh.workers()) < workers:
            time.sleep(0.2)
        yield mesh, f"http://{http}/metrics"


def in_scope(mesh, name, replicas):
    with mesh.scope(f"{name}{replicas}", replicas=replicas) as scope:
        model, batches = build(name)
        scope.track(model=model)
    return model, batches


def timed_epoch(model, batches):
    """Returns the seconds of a step, and the epoch's loss."""
    began = time.perf_counter()
    loss = model.fit(batches, shuffle=False, verbose=0).history["loss"][0]
    return (time.perf_counter() - began) / STEPS, loss


def mirrored_worker(name, addresses, task):
    cluster = {"cluster": {"worker": addresses.split(",")}, "task": {"type": "worker", "index": int(task)}}
    os.environ["TF_CONFIG"] = json.dumps(cluster)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, batches = build(name)
        model.optimizer.build(model.trainable_variables)
    own = list(strategy.experimental_distribute_dataset(batches))

    def train_step(batch):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(batch[1], model(batch[0], training=True))
            loss = tf.nn.compute_average_loss(losses)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    step = tf.function(lambda batch: strategy.reduce("sum", strategy.run(train_step, [batch]), None))

    def epoch():
        began = time.perf_counter()
        loss = np.mean([float(step(batch)) for batch in own])
        return (time.perf_counter() - began) / STEPS, loss

    answer_turns(epoch)
    os._exit(0)  # each worker would otherwise wait for the other to leave


def compare(names):
    print("| A step, ms | One replica | Two | TensorFlow's two | Gain over one | Gain over TensorFlow |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        addresses = ",".join(free_address() for _ in CORES)
        workers = [on_core(core, __file__, "--mirrored", name, addresses, i) for i, core in enumerate(CORES)]
        with pinned_mesh(2) as (mesh, _), Contestant(*workers) as theirs:
            one, two = (in_scope(mesh, name, replicas) for replicas in (1, 2))
            runs = [(timed_epoch(*one), timed_epoch(*two), theirs.take_turn()) for _ in range(1 + ROUNDS)]
        seconds, losses = np.array(runs)[1:, :, 0], np.array(runs)[..., 1]
        np.testing.assert_allclose(losses[:, 1:], losses[:, [0, 0]], rtol=1e-2, err_msg="the losses differ")
        gains = [*map(spread, seconds.T[[0, 2]] / seconds[:, 1])]
        times = [f"{each * 1e3:.0f}" for each in np.median(seconds, axis=0)]
        print(f"| {name} | {' | '.join(times + gains)} |", flush=True)


def settled_bytes_sent(metrics):
    time.sleep(3)  # workers report their totals with their heartbeats
    with urllib.request.urlopen(metrics) as page:
        found = re.findall(r"^fnmesh_worker_sent_bytes_total\S* (\S+)", page.read().decode(), re.MULTILINE)
    return np.array(found, float)


def hops(plan):
    """Returns the greatest number of transfers between workers that follow one another in a step."""
    depth, workers = {}, {node.name: node.device.partition("/device")[0] for node in plan.nodes}
    for node in plan.nodes:
        sources = [name for name in node.inputs if name in depth]
        depth[node.name] = max(
            (depth[own] + (workers[own] != workers[node.name]) for own in sources), default=0
        )
    return max(depth.values())


def count_traffic():
    print("| Replicas | Weights, MB | The most that a worker sends, MB | Hops between workers |")
    print("|---|--:|--:|--:|")
    with pinned_mesh(16) as (mesh, metrics):
        for replicas in (2, 4, 16):
            model, batches = in_scope(mesh, "convnet", replicas)
            batch, step = next(iter(batches)), mesh.function(model.train_step)
            step(batch)
            before = settled_bytes_sent(metrics)
            step(batch)
            sent = max(settled_bytes_sent(metrics) - before)
            cells = (
                replicas,
                f"{model.count_params() * 4e-6:.2f}",
                f"{sent / 1e6:.2f}",
                hops(step.explain(batch)),
            )
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--mirrored", *args]:
            mirrored_worker(*args)
        case ["--traffic"]:
            count_traffic()
        case names:
            compare(names or MODELS)
