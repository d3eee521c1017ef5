"""A step whose sizes fnmesh leaves open gives the numbers of one whose sizes are fixed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fnmesh.tensorflow import export_saved_model
from tests.training import models
from tests.training.models import FEATURES, TOKENS
from tests.training.support import assert_same_training, assert_same_weights, gathers, on_mesh

pytestmark = pytest.mark.filterwarnings("error:.*traced and compiled for each shape")


def two_heads():
    x = keras.Input([5])
    model = keras.Model(x, [layers.Dense(1, name=name)(x) for name in "ab"])
    model.compile("sgd", ["mse", "mae"])
    return model, (FEATURES, (FEATURES[:, :1], FEATURES[:, 1:2]))


def test_a_short_batch_counts_in_the_loss_of_each_output_as_in_keras(mesh):
    (theirs, data), ours = models.build(two_heads), on_mesh(mesh, two_heads, replicas=2)
    assert_same_training(ours, theirs, data, batch_size=9)
    plan = mesh.function(ours.train_step).explain(data)
    assert not [node for node in plan.nodes if "all_gather" in node.name]


@pytest.mark.parametrize(
    ("shapes", "steps_per_execution"),
    [([(3, 2), (2, 3), (3, 4), (3, 2)], 1), ([(3, 2), (3, 2), (3, 2), (2, 2)], 2)],
)
def test_each_batch_counts_in_the_loss_of_each_output_as_in_keras(mesh, shapes, steps_per_execution):
    def pooled_heads():
        x = keras.Input([None])
        pooled = keras.ops.mean(x, 1, keepdims=True)
        model = keras.Model(x, [layers.Dense(1, name=name)(pooled) for name in "ab"])
        model.compile("sgd", ["mse", "mae"], steps_per_execution=steps_per_execution)
        return model, ()

    batches = [(FEATURES[:n, :m], (FEATURES[:n, :1] + i,) * 2) for i, (n, m) in enumerate(shapes)]
    specs = tf.TensorSpec([None, None]), (tf.TensorSpec([None, 1]),) * 2
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    ours, theirs = on_mesh(mesh, pooled_heads), models.build(pooled_heads)[0]
    np.testing.assert_allclose(ours.evaluate(data, verbose=0), theirs.evaluate(data, verbose=0), 1e-5)


def test_a_loop_of_your_own_weighs_every_batch_by_its_rows(mesh):
    (theirs, (x, y)), ours = models.build(two_heads), on_mesh(mesh, two_heads)
    got, wanted = (
        [step((x[:n], (y[0][:n], y[1][:n]))) for n in (5, 3)][-1]["a_loss"]
        for step in (mesh.function(ours.test_step), tf.function(theirs.test_step))
    )
    np.testing.assert_allclose(got, wanted, 1e-5)


def test_a_layer_that_reads_its_rows_in_python_sees_what_it_does_in_keras(mesh):
    def divider():
        scale = layers.Lambda(lambda x: x / (x.shape[0] or 1))
        return keras.Sequential([keras.Input([5]), layers.Dense(1), scale]), ()

    theirs, ours = models.build(divider)[0], on_mesh(mesh, divider, replicas=2)
    got = ours.predict(FEATURES[:7], batch_size=4, verbose=0)
    np.testing.assert_allclose(got, theirs.predict(FEATURES[:7], batch_size=4, verbose=0), atol=1e-6)


class Heads(layers.Layer):
    """Its result depends on the number of rows that it unpacks."""

    def call(self, x):
        rows, width = x.shape
        if rows is None:
            return x
        return tf.reshape(tf.nn.softmax(tf.reshape(x, [rows * 2, width // 2]) * rows), [rows, width])


def test_a_layer_that_unpacks_its_rows_gets_them_as_in_keras_and_is_split(mesh):
    def kind():
        stack = [layers.Dense(10), layers.Dropout(0.2), Heads(), layers.Dense(3, "softmax")]
        return models.compiled(keras.Sequential([keras.Input([5]), *stack])), (FEATURES, models.CLASSES)

    (theirs, data), ours = models.build(kind), on_mesh(mesh, kind, replicas=2)
    assert_same_training(ours, theirs, data, batch_size=9)
    assert not gathers(mesh, ours, data)


def test_a_layer_that_ignores_the_rows_that_it_unpacks_needs_no_trace_for_another_batch(mesh):
    seen = []

    def scale(x):
        _, width = x.shape
        seen.append(width)
        return x / width

    ours = on_mesh(mesh, lambda: (keras.Sequential([keras.Input([5]), layers.Dense(2)]), ()), replicas=2)
    step = mesh.function(lambda x: scale(ours(x)))
    step(FEATURES[:4])
    seen.clear()
    np.testing.assert_allclose(step(FEATURES[:6]), ours(FEATURES[:6]) / 2, atol=1e-6)
    assert not seen


@pytest.mark.parametrize("task", [0, 1])
def test_a_replica_with_no_part_in_a_lone_row_still_gets_its_copy(mesh, task):
    def line():
        with tf.device(f"/job:worker/task:{task}"):
            return keras.Sequential([keras.Input([5]), layers.Dense(1)]), ()

    ours = on_mesh(mesh, line, replicas=2)
    got = [ours.predict(FEATURES[:rows], verbose=0) for rows in (1, 6)]
    kernel, bias = ours.get_weights()
    np.testing.assert_allclose(np.concatenate(got), FEATURES[[0, *range(6)]] @ kernel + bias, atol=1e-6)


def tagger():
    table, head = layers.Embedding(40, 3, mask_zero=True), layers.TimeDistributed(layers.Dense(3, "softmax"))
    model = keras.Sequential([keras.Input([None], dtype="int32"), table, head])
    model.compile("sgd", models.LOSS)
    return model, [TOKENS[:4], TOKENS[4:8, :2], TOKENS[8:11, :5]]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_layer_is_distributed_over_every_step_of_any_length(mesh, replicas, tmp_path):
    (theirs, batches), ours = models.build(tagger), on_mesh(mesh, tagger, replicas=replicas)
    specs = (tf.TensorSpec([None, None], tf.int32),) * 2
    data = tf.data.Dataset.from_generator(lambda: ((x, x % 3) for x in batches), output_signature=specs)
    theirs.run_eagerly = True
    got, wanted = (
        model.fit(data.repeat(), steps_per_epoch=3, shuffle=False, verbose=0) for model in (ours, theirs)
    )
    np.testing.assert_allclose(got.history["loss"], wanted.history["loss"], 1e-5)
    assert_same_weights(ours, theirs)
    export_saved_model(mesh, ours, tmp_path)
    exported = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(exported.serve(batches[0]), theirs(batches[0]), atol=1e-5)


def critic():
    return keras.Sequential(
        [keras.Input([5]), layers.Dense(4), layers.BatchNormalization(), layers.Dense(1, "tanh")]
    ), ()


def test_a_second_derivative_goes_through_the_batch_norm_of_replicas(mesh):
    def penalty_gradient(model, x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = model(x, training=True)
            penalty = tf.reduce_mean(inner.gradient(score, x) ** 2)
        return outer.gradient(penalty, model.layers[0].kernel)

    theirs, ours = models.build(critic)[0], on_mesh(mesh, critic, replicas=2)
    x = tf.constant(np.tile(FEATURES[:4], (2, 1)))  # each replica has the statistics of the whole
    got = mesh.function(lambda x: penalty_gradient(ours, x))(x)
    np.testing.assert_allclose(got, penalty_gradient(theirs, x), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_size_that_only_the_spec_leaves_open_stays_fixed(mesh, replicas):
    """Keras squeezes labels whose last size is known to be 1, and would otherwise broadcast them."""

    def scorer():
        model = keras.Sequential([keras.Input([5]), layers.Dense(1), layers.Reshape(())])
        model.compile("sgd", "mse")
        return model, ()

    (theirs, _), ours = models.build(scorer), on_mesh(mesh, scorer, replicas=replicas)
    data = tf.data.Dataset.from_tensor_slices((FEATURES, FEATURES[:, :1])).padded_batch(7, ([5], [None]))
    got, wanted = (model.fit(data, epochs=2, shuffle=False, verbose=0).history for model in (ours, theirs))
    np.testing.assert_allclose(got["loss"], wanted["loss"], 1e-5)


def test_looking_ahead_loses_no_batch_of_a_source_that_keeps_its_position(mesh):
    def pooler():
        model = keras.Sequential([keras.Input([None, 1]), layers.GlobalAveragePooling1D(), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model, ()

    def losses(model):
        source = ((np.full((2, 1 + i % 3, 1), i / 9), np.full((2, 1), i)) for i in range(20))
        specs = tf.TensorSpec([None, None, 1]), tf.TensorSpec([None, 1])
        data = tf.data.Dataset.from_generator(lambda: source, output_signature=specs)
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False  # which would lose some too
        data = data.with_options(options)
        fits = [model.fit(data, steps_per_epoch=2, shuffle=False, verbose=0).history["loss"][0] for _ in "ab"]
        return [*fits, *(model.evaluate(data, steps=1, verbose=0) for _ in "ab")]

    np.testing.assert_allclose(losses(on_mesh(mesh, pooler)), losses(models.build(pooler)[0]), 1e-5)
