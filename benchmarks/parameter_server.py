"""A two-tower recommender, trained asynchronously on fnmesh and under TensorFlow's ParameterServerStrategy.

Usage: python benchmarks/parameter_server.py [TABLE_MIB]

Each shards the user table over four processes and has two steps in flight. Keras 3 cannot hold a sharded
variable of TensorFlow's, so that side has the same arithmetic in plain TensorFlow. Its two workers hold
their batches already, and apply their updates without locks. fnmesh's are sent each batch by two threads.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import numpy as np
import tensorflow as tf
from turns import Contestant, answer_turns, free_address, spread

import fnmesh
from fnmesh.tensorflow import RowwiseAdagrad

WIDTH, ITEMS, GENRES, BATCH, SHARDS, LEARNING_RATE = 64, 10_000, 4, 512, 4, 0.1
CHECKED_STEPS, TIMED_STEPS, ROUNDS = 8, 200, 5
TENSORFLOW_SERVER = """
import json, sys, tensorflow as tf
tf.distribute.Server(tf.train.ClusterSpec(json.loads(sys.argv[1])), sys.argv[2], int(sys.argv[3])).join()
"""
SHAPES = {
    "item_table": [(ITEMS, WIDTH)],
    **{f"{side}_hidden": [(WIDTH, WIDTH), (WIDTH,)] for side in ("user", "item")},
    **{f"{side}_vector": [(WIDTH, WIDTH // 2), (WIDTH // 2,)] for side in ("user", "item")},
}


def clicks(users, rng):
    """A user likes the items of one genre. A few users and items make most of the clicks."""
    user, item = (rng.zipf(1.2, BATCH) % 2**31 for _ in range(2))
    liked = (user % GENRES == item % GENRES).astype(np.float32)
    # The multiplier scatters the popular users over the shards.
    return {"user": user * 2_654_435_761 % users, "item": item % ITEMS}, liked[:, None]


def held_out(users):
    rng = np.random.default_rng(1)
    return tf.nest.map_structure(
        lambda *parts: np.concatenate(parts), *(clicks(users, rng) for _ in range(40))
    )


def workload(users):
    """The batches; the small layers' weights; and the rows of the users whose losses are compared."""
    rng = np.random.default_rng(0)
    data = [clicks(users, rng) for _ in range(TIMED_STEPS)]
    ids = np.unique([batch[0]["user"] for batch in data[:CHECKED_STEPS]])

    def draw(shape):
        return rng.uniform(-0.3, 0.3, shape).astype(np.float32)

    return (
        data,
        {name: list(map(draw, shapes)) for name, shapes in SHAPES.items()},
        ids,
        draw((len(ids), WIDTH)),
    )


def answer(first_losses, run_all, loss):
    """Each turn is an epoch."""

    def epoch():
        began = time.perf_counter()
        run_all()
        return {
            "rate": TIMED_STEPS / (time.perf_counter() - began),
            "first": first_losses,
            "loss": float(loss()),
        }

    answer_turns(epoch)


def tower(name, rows):
    ids = keras.Input((), dtype="int64", name=name)
    vectors = keras.layers.Embedding(rows, WIDTH, name=f"{name}_table")(ids)
    hidden = keras.layers.Dense(WIDTH, "relu", name=f"{name}_hidden")(vectors)
    return ids, keras.layers.Dense(WIDTH // 2, name=f"{name}_vector")(hidden)


def keras_towers(mesh, users):
    with mesh.scope("recommender", asynchronous=True) as scope:
        (user, taste), (item, style) = tower("user", users), tower("item", ITEMS)
        model = keras.Model({"user": user, "item": item}, keras.layers.Dot(1)([taste, style]))
        model.compile(RowwiseAdagrad(LEARNING_RATE), keras.losses.BinaryCrossentropy(from_logits=True))
        scope.track(model=model)
        scope.shard(model.get_layer("user_table"), SHARDS)
    return model


def on_fnmesh(users):
    data, weights, ids, rows = workload(users)
    with fnmesh.local(workers=SHARDS) as mesh, ThreadPoolExecutor(2) as feeders:
        model = keras_towers(mesh, users)
        step = mesh.function(model.train_step)
        step.explain(data[0])  # places the variables as a first step would
        for name, values in weights.items():
            model.get_layer(name).set_weights(values)
        model.get_layer("user_table").embeddings.value.scatter_update(tf.IndexedSlices(rows, ids))
        # Keras reports the mean so far.
        losses = [float(step(batch)["loss"]) for batch in data[:CHECKED_STEPS]]
        new = held_out(users)
        answer(losses, lambda: list(feeders.map(step, data)), lambda: model.test_on_batch(*new))


class PlainTowers:
    def __init__(self, strategy, users, weights):
        with strategy.scope():
            self.users = tf.Variable(uniform_part, shape=(users, WIDTH), dtype=tf.float32)
            self.layers = {name: list(map(tf.Variable, values)) for name, values in weights.items()}
            self.tables = [*self.users.variables, *self.layers["item_table"]]
            self.dense = [v for name, layer in self.layers.items() if name != "item_table" for v in layer]
            self.sums = []
            for variable in (*self.tables, *self.dense):
                shape = (variable.shape[0], 1) if len(self.sums) < len(self.tables) else variable.shape
                with strategy.extended.colocate_vars_with(variable):
                    self.sums.append(tf.Variable(tf.fill(shape, 0.1)))

    def tower(self, side, table, ids):
        (w, b), (u, c) = self.layers[f"{side}_hidden"], self.layers[f"{side}_vector"]
        return tf.nn.relu(tf.nn.embedding_lookup(table, ids) @ w + b) @ u + c

    def loss(self, ids, liked):
        taste = self.tower("user", self.users, ids["user"])
        style = self.tower("item", self.tables[-1], ids["item"])
        scores = tf.reduce_sum(taste * style, 1, keepdims=True)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(liked, scores))

    def step(self, ids, liked):
        variables = [*self.tables, *self.dense]
        with tf.GradientTape() as tape:
            loss = self.loss(ids, liked)
        for variable, sums, gradient in zip(variables, self.sums, tape.gradient(loss, variables)):
            # Each update runs on its variable's server, so only the gradient travels.
            with tf.device(variable.device):
                if isinstance(gradient, tf.IndexedSlices):
                    rows, groups = tf.unique(gradient.indices)
                    summed = tf.math.unsorted_segment_sum(gradient.values, groups, tf.size(rows))
                    total = tf.gather(sums, rows) + tf.reduce_mean(summed**2, 1, keepdims=True)
                    sums.scatter_update(tf.IndexedSlices(total, rows))
                    variable.scatter_sub(
                        tf.IndexedSlices(LEARNING_RATE * summed / tf.sqrt(total + 1e-7), rows)
                    )
                else:
                    total = sums.assign_add(gradient**2)
                    variable.assign_sub(LEARNING_RATE * gradient / tf.sqrt(total + 1e-7))
        return loss


def uniform_part(partition_shape, partition_offset):
    return tf.random.uniform(partition_shape, -0.05, 0.05)


def on_tensorflow(users):
    data, weights, ids, rows = workload(users)
    cluster = {
        job: [free_address() for _ in range(n)] for job, n in (("ps", SHARDS), ("worker", 2), ("chief", 1))
    }
    servers = [
        subprocess.Popen(
            [sys.executable, "-c", TENSORFLOW_SERVER, json.dumps(cluster), job, str(task)],
            stderr=subprocess.DEVNULL,
        )
        for job in ("ps", "worker")
        for task in range(len(cluster[job]))
    ]
    try:
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(cluster), task_type="chief", task_id=0, rpc_layer="grpc"
        )
        strategy = tf.distribute.ParameterServerStrategy(
            resolver,
            variable_partitioner=lambda shape, dtype: (
                [SHARDS if shape[0] == users else 1] + [1] * (len(shape) - 1)
            ),
        )
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        model = PlainTowers(strategy, users, weights)
        model.users.scatter_update(tf.IndexedSlices(tf.constant(rows), tf.constant(ids)))

        step = tf.function(lambda batch: strategy.run(model.step, batch))
        losses = [float(coordinator.schedule(step, [batch]).fetch()) for batch in data[:CHECKED_STEPS]]

        stacked = tf.nest.map_structure(lambda *parts: np.stack(parts), *data)
        batches = iter(
            coordinator.create_per_worker_dataset(
                lambda: tf.data.Dataset.from_tensor_slices(stacked).repeat().prefetch(2)
            )
        )
        next_step = tf.function(lambda batches: strategy.run(model.step, next(batches)))

        def run_all():
            for _ in data:
                coordinator.schedule(next_step, [batches])
            coordinator.join()

        means = np.cumsum(losses) / np.arange(1, CHECKED_STEPS + 1)
        new, loss = held_out(users), tf.function(model.loss)
        answer(means.tolist(), run_all, lambda: coordinator.schedule(loss, new).fetch())
    finally:
        for server in servers:
            server.kill()


def main(args):
    runtimes = {"--tensorflow": on_tensorflow, "--fnmesh": on_fnmesh}
    if args and args[0] in runtimes:
        runtimes[args[0]]((int(args[1]) << 20) // (WIDTH * 4))
        os._exit(0)  # TensorFlow's client would wait for the servers that it has just lost
    size = args[0] if args else "1024"
    commands = [[sys.executable, __file__, flag, size] for flag in runtimes]
    with Contestant(commands[0]) as tensorflow, Contestant(commands[1]) as mesh:
        # The first round also traces and compiles.
        rounds = [(tensorflow.take_turn(), mesh.take_turn()) for _ in range(1 + ROUNDS)][1:]
    theirs, ours = rounds[-1]
    np.testing.assert_allclose(ours["first"], theirs["first"], rtol=1e-4, err_msg="the first losses differ")
    rates = np.array([[side["rate"] for side in pair] for pair in rounds])
    ratios, medians = rates[:, 1] / rates[:, 0], np.median(rates, axis=0)
    print(f"A {size} MiB table and batches of {BATCH}; the first {CHECKED_STEPS} losses agree.")
    print(f"Steps a second: TensorFlow {medians[0]:.0f}, fnmesh {medians[1]:.0f}.")
    print(f"The ratio is {spread(ratios)}.")
    print(f"The last loss on new clicks: TensorFlow {theirs['loss']:.4f}, fnmesh {ours['loss']:.4f}.")


if __name__ == "__main__":
    main(sys.argv[1:])
