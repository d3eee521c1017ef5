"""`mesh.function` and `fit` on batches whose shapes or ids change."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.keras_front_end.support import assert_same_weights, built_on
from tests.traced import building_nothing


def test_a_size_is_left_open_once_it_has_varied(mesh):
    traced = []

    def total(x):
        traced.append(x.shape.rank)
        return tf.reduce_sum(x, 1)

    function = mesh.function(total)
    for length in range(1, 9):
        assert function(np.ones((2, length), np.float32)).numpy().tolist() == [length] * 2
    assert len(traced) == 2
    assert function(np.ones((3, 1), np.float32)).numpy().tolist() == [1] * 3


def test_a_function_that_reads_a_size_in_python_is_traced_for_each_shape(mesh):
    inner = tf.function(lambda x: x * (10 if x.shape[0] == 3 else 1))
    function = mesh.function(lambda x: inner(x))
    assert function(np.ones(2, np.float32)).numpy().tolist() == [1, 1]
    with pytest.warns(UserWarning, match="use tf.shape"):
        assert function(np.ones(3, np.float32)).numpy().tolist() == [10] * 3
    assert function(np.ones(4, np.float32)).numpy().tolist() == [1] * 4
    assert inner(tf.ones(3)).numpy().tolist() == [10] * 3


def masked_gru():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(30, 4, mask_zero=True), keras.layers.GRU(4), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    return model


def sentences(lengths):
    rng = np.random.default_rng(0)
    batches = [(rng.integers(0, 30, (4, n), np.int32), rng.random((4, 1), np.float32)) for n in lengths]
    specs = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, 1])
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches)))


def test_fit_builds_nothing_for_a_new_length_and_trains_as_keras_does(mesh):
    ours, theirs = built_on(mesh, masked_gru)[0], masked_gru()
    for model in (ours, theirs):
        model.fit(sentences([3, 5]), verbose=0, shuffle=False)
    with building_nothing(mesh):
        for model in (ours, theirs):
            model.fit(sentences([2, 9, 4, 17]), verbose=0, shuffle=False)
    assert_same_weights(ours, theirs)


def test_an_embedding_with_adam_builds_nothing_for_other_ids(mesh):
    model, rng = built_on(mesh)[0], np.random.default_rng(0)
    model.train_on_batch(rng.integers(0, 300, (64, 3), np.int32), rng.integers(0, 3, 64))
    with building_nothing(mesh):
        for distinct in (1, 5, 40, 200):
            model.train_on_batch(rng.integers(0, distinct, (64, 3), np.int32), rng.integers(0, 3, 64))


class Counting(keras.layers.Layer):
    traces = 0

    def call(self, x):
        self.traces += 1
        return x


class OwnSGD(keras.optimizers.SGD):
    pass


@pytest.mark.parametrize(
    ("make_optimizer", "traces"),
    [
        (keras.optimizers.Adam, 1),
        (lambda: OwnSGD(momentum=0.9), 2),
        (lambda: keras.optimizers.ScheduleFreeAdamW(epsilon=1e-2), 2),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), dynamic_growth_steps=1), 2),
    ],
    ids=["plain", "subclass", "slots that start as weights", "loss scale"],
)
def test_a_step_is_traced_again_only_if_its_new_variables_may_change_it(mesh, make_optimizer, traces):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, "sigmoid"), Counting()])
        model.compile(make_optimizer(), "mse", metrics=["mae", keras.metrics.F1Score()], jit_compile=False)
        model.layers[-1].traces = 0
        return model

    ours, theirs, x = built_on(mesh, build)[0], build(), np.random.default_rng(0).random((16, 3), np.float32)
    logs = [model.fit(x, x[:, :2].round(), 4, shuffle=False, verbose=0).history for model in (ours, theirs)]
    assert ours.layers[-1].traces == traces
    assert_same_weights(ours, theirs)
    for name, wanted in logs[1].items():
        np.testing.assert_allclose(logs[0][name], wanted, rtol=1e-4)
