import contextlib

import keras
import numpy as np

import fnmesh


def classifier(optimizer=None, rows=300, seed=0):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32", name="ids"),
            keras.layers.Embedding(rows, 16),
            keras.layers.Flatten(),
            keras.layers.Dense(32, "relu"),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(3),
        ]
    )
    model.compile(
        optimizer or keras.optimizers.Adam(0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        jit_compile=False,
    )
    return model


def built_on(mesh, build=classifier, shards=1):
    with mesh.scope("net") as scope:
        model = build()
        scope.track(model=model)
        if shards > 1:
            scope.shard(model.layers[0], shards)
    return model, scope


def batch(seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 300, (8, 3), np.int32), rng.integers(0, 3, 8)


@contextlib.contextmanager
def another_client(mesh):
    with fnmesh.connect(mesh.address, namespace=mesh.namespace) as other:
        yield other


def assert_same_weights(ours, theirs):
    for got, want in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)
