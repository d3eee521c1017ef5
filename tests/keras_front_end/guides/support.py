"""The places, data and steps that the guides share."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.server.support import long_test

ROWS = 12
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, 4)).astype(np.float32)
Y = _rng.normal(size=(ROWS, 1)).astype(np.float32)
CLASSES = _rng.integers(0, 3, ROWS)
WEIGHTS = _rng.uniform(0.2, 2, ROWS).astype(np.float32)
IMAGES = _rng.uniform(size=(ROWS, 6, 6, 1)).astype(np.float32)
PADDED = keras.utils.pad_sequences([_rng.integers(1, 9, 1 + row % 5) for row in range(ROWS)], padding="post")


class InKeras:
    function = staticmethod(tf.function)

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def scope(self, name="guide"):
        return contextlib.nullcontext(mock.Mock())

    def build(self, make, name="guide"):
        with self.scope(name) as scope:
            model = make()
            scope.track(model=model)
        return model


class OnMesh(InKeras):
    def __init__(self, folder, mesh):
        super().__init__(folder)
        self.function, self._mesh = mesh.function, mesh

    def scope(self, name="guide"):
        return self._mesh.scope(name)


GUIDES = []


def guide(play):
    GUIDES.append(pytest.param(play, id=play.__name__))


def long_guide(play):
    GUIDES.append(pytest.param(play, id=play.__name__, marks=long_test))


def adam(rate=0.02):
    """A large epsilon keeps a gradient that is all rounding from becoming a full step."""
    return keras.optimizers.Adam(rate, epsilon=1e-2)


def dense(*middle, inputs=4, outputs=1):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(5, "tanh"), *middle, layers.Dense(outputs)])


def compiled(model, loss="mse", optimizer=None, **options):
    model.compile(optimizer or adam(), loss, **options)
    return model


def fit(model, *data, **options):
    batching = {"batch_size": 6} if isinstance(data[0], np.ndarray | dict | list) else {}
    return model.fit(*data, **{"epochs": 2, "shuffle": False, "verbose": 0, **batching, **options}).history


def evaluate(model, *data, **options):
    return model.evaluate(*data, verbose=0, return_dict=True, **options)


def predict(model, data):
    return model.predict(data, verbose=0)


def state(*owners):
    return [[variable.numpy() for variable in owner.variables] for owner in owners]


def exercise(model, x, y, **options):
    yield fit(model, x, y, **options)
    yield evaluate(model, x, y)
    yield predict(model, x)
    yield state(model, model.optimizer)


# The Functional API
