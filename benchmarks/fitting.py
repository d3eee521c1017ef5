"""Times the epochs of Keras's `fit` with and without a mesh, and checks the losses.

    python benchmarks/fitting.py [MODEL ...]

Each run has a new process, and fnmesh an empty cache, so the first epoch pays for tracing and compiling.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from turns import spread

import fnmesh

RUNS, EPOCHS, STEPS, ROWS, WORDS = 5, 2, 60, 32, 5000


def sentences(rng):
    """Each batch is padded to its own longest sentence."""
    batches = []
    for longest in rng.integers(10, 70, STEPS):
        ids = rng.integers(1, WORDS, (ROWS, longest), np.int32)
        ids[np.arange(longest) >= rng.integers(3, longest + 1, (ROWS, 1))] = 0
        batches.append((ids, (ids[:, :1] % 2).astype(np.float32)))
    specs = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, 1])
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    return {"x": dataset.apply(tf.data.experimental.assert_cardinality(STEPS))}


def clicks(rng):
    """The batches have one shape, but each has its own number of distinct ids."""
    ids = (rng.zipf(1.2, (STEPS * 256, 8)) % 20_000).astype(np.int32)
    return {"x": ids, "y": (ids[:, :1] % 2).astype(np.float32), "batch_size": 256}


def measurements(rng):
    """Its steps are so small that the cost of a call is most of their time."""
    x = rng.normal(size=(2000 * ROWS, 20)).astype(np.float32)
    return {"x": x, "y": (x[:, :1] > 0).astype(np.float32), "batch_size": ROWS}


def dense(x):
    return layers.Dense(64, "relu")(layers.Dense(64, "relu")(x))


def masked_gru(ids):
    return layers.GRU(64)(layers.Embedding(WORDS, 64, mask_zero=True)(ids))


def transformer(ids):
    state = layers.Embedding(WORDS, 64)(ids)
    for _ in range(2):
        state = layers.LayerNormalization()(state + layers.MultiHeadAttention(4, 16)(state, state))
        state = layers.LayerNormalization()(state + layers.Dense(64)(layers.Dense(128, "relu")(state)))
    return layers.GlobalAveragePooling1D()(state)


def embedding(ids):
    return layers.Dense(64, "relu")(layers.Flatten()(layers.Embedding(20_000, 32)(ids)))


MODELS = {
    "masked_gru": (masked_gru, None, "int32", sentences),
    "transformer": (transformer, None, "int32", sentences),
    "embedding": (embedding, 8, "int32", clicks),
    "dense": (dense, 20, "float32", measurements),
}


def fit(name, on_mesh):
    """The seconds and the loss of each epoch."""
    features, length, dtype, make_data = MODELS[name]
    data = make_data(np.random.default_rng(0))
    keras.utils.set_random_seed(0)
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(fnmesh.local(workers=1)) if on_mesh else None
        with mesh.scope(name) if mesh else contextlib.nullcontext() as scope:
            x = keras.Input([length], dtype=dtype)
            model = keras.Model(x, layers.Dense(1, "sigmoid")(features(x)))
            model.compile(keras.optimizers.Adam(), "binary_crossentropy")
            if mesh:
                scope.track(model=model)
        times = [time.perf_counter()]
        clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.perf_counter()))
        history = model.fit(**data, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[clock]).history
    return np.diff(times).tolist(), history["loss"]


def in_new_process(name, system):
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, __file__, "--only", system, name], {"XDG_CACHE_HOME": cache}
        output = subprocess.check_output(command, env={**os.environ, **environment})
    return json.loads(output.splitlines()[-1])


def main(names):
    print("| Keras / fnmesh, in seconds, and fnmesh over Keras | First epoch | Last epoch |\n|---|--:|--:|")
    for name in names:
        runs = np.array([[in_new_process(name, side) for side in ("keras", "fnmesh")] for _ in range(RUNS)])
        seconds, losses = runs[:, :, 0][..., [0, -1]], runs[:, :, 1]
        np.testing.assert_allclose(losses[:, 1, 0], losses[:, 0, 0], rtol=1e-2)
        ratios = (seconds[:, 1] / seconds[:, 0]).T
        cells = [f"{a:.2f} / {b:.2f}, {spread(r)}" for a, b, r in zip(*np.median(seconds, axis=0), ratios)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--only"]:
        print(json.dumps(fit(sys.argv[3], sys.argv[2] == "fnmesh")))
    else:
        main(sys.argv[1:] or MODELS)
