"""Trains a recommender whose user table is sharded over four workers, from two feeder processes.

Usage: python examples/two_tower.py [--table-mib 4096] [--steps 300]

It needs TensorFlow. At full size the workers hold 4 GiB, the export takes as much in the temporary folder,
and the process that checks the export loads all of it.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import numpy as np

import fnmesh
from fnmesh.tensorflow import RowwiseAdagrad, export_saved_model

WIDTH, ITEMS, GENRES, BATCH, SHARDS, LEARNING_RATE = 64, 10_000, 4, 512, 4, 0.1

SCORE_IN_TENSORFLOW = """
import sys, numpy as np, tensorflow as tf
folder = sys.argv[1]
model = tf.saved_model.load(f"{folder}/model")
np.save(f"{folder}/scores.npy", model.serve(dict(np.load(f"{folder}/ids.npz"))))
"""


def tower(name, rows):
    ids = keras.Input((), dtype="int64", name=name)
    vectors = keras.layers.Embedding(rows, WIDTH, name=f"{name}_table")(ids)
    hidden = keras.layers.Dense(WIDTH, "relu", name=f"{name}_hidden")(vectors)
    return ids, keras.layers.Dense(WIDTH // 2, name=f"{name}_vector")(hidden)


def two_towers(users):
    """Ordinary Keras."""
    (user, taste), (item, style) = tower("user", users), tower("item", ITEMS)
    model = keras.Model({"user": user, "item": item}, keras.layers.Dot(1)([taste, style]))
    model.compile(RowwiseAdagrad(LEARNING_RATE), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def on_mesh(mesh, users, name="recommender"):
    """Every process that calls this with one name gets the same model."""
    with mesh.scope(name) as scope:
        model = two_towers(users)
        scope.track(model=model)
        scope.shard(model.get_layer("user_table"), SHARDS)
    return model


def batches(users, seed):
    """A user likes the items of one genre. A few users and items make most of the clicks."""
    rng = np.random.default_rng(seed)
    while True:
        user, item = (rng.zipf(1.2, BATCH) % 2**31 for _ in range(2))
        liked = (user % GENRES == item % GENRES).astype(np.float32)
        # The multiplier scatters the popular users over the shards.
        yield {"user": user * 2_654_435_761 % users, "item": item % ITEMS}, liked[:, None]


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def feed(address, users, steps, seed):
    with fnmesh.connect(address) as mesh:
        step = mesh.function(on_mesh(mesh, users).train_step)
        for _, batch in zip(range(steps), batches(users, seed)):
            step(batch)
    return peak_megabytes()


def step_milliseconds(mesh, models, steps):
    """The median for each model, by its count of users. They take turns, so that noise falls on all."""
    runs = [(mesh.function(model.train_step), batches(users, 3), []) for users, model in models.items()]
    for _ in range(steps):
        for step, data, times in runs:
            batch, began = next(data), time.perf_counter()
            step(batch)
            times.append(time.perf_counter() - began)
    return [statistics.median(times) * 1e3 for _, _, times in runs]


def exported_scores(mesh, model, ids):
    with tempfile.TemporaryDirectory() as folder:
        export_saved_model(mesh, model, f"{folder}/model")
        np.savez(f"{folder}/ids.npz", **ids)
        subprocess.run([sys.executable, "-c", SCORE_IN_TENSORFLOW, folder], check=True)
        return np.load(f"{folder}/scores.npy")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--table-mib", type=int, default=4096, help="the size of the user table")
    parser.add_argument("--steps", type=int, default=300, help="for each feeder")
    options = parser.parse_args()
    users = (options.table_mib << 20) // (WIDTH * 4)

    with fnmesh.local(workers=SHARDS) as mesh:
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            feeders = [pool.submit(feed, mesh.address, users, options.steps, seed) for seed in range(2)]
            feeder_peak = max(feeder.result() for feeder in feeders)

        model = on_mesh(mesh, users)
        print(f"Two feeders took {int(model.optimizer.iterations.numpy())} steps")
        print("The workers hold", ", ".join(f"{w.memory_used / 2**20:.0f}" for w in mesh.workers()), "MiB")

        ids, liked = next(batches(users, seed=2))
        scores = mesh.function(model)(ids).numpy()
        loss = float(keras.losses.BinaryCrossentropy(from_logits=True)(liked, scores))
        print(f"The loss on new clicks is {loss:.3f}; untrained, it is {np.log(2):.3f}")

        np.testing.assert_allclose(exported_scores(mesh, model, ids), scores, rtol=1e-4, atol=1e-4)
        print("TensorFlow gives the same scores from the export")

        models = {users: model, users // 10: on_mesh(mesh, users // 10, "tenth")}
        full, tenth = step_milliseconds(mesh, models, options.steps)
        print(f"A step takes {full:.2f} ms; {tenth:.2f} with a tenth of the rows ({full / tenth - 1:+.0%})")
        print(f"Peak memory: {peak_megabytes():.0f} MB in this client, {feeder_peak:.0f} MB in a feeder")


if __name__ == "__main__":
    main()
