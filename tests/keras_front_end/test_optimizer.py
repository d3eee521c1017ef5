"""The row-wise Adagrad, against NumPy and against Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh.tensorflow import RowwiseAdagrad
from tests.keras_front_end.support import assert_same_weights, batch, classifier


@pytest.mark.parametrize("where", ["eager", "traced", "mesh"])
@pytest.mark.parametrize("name", ["embeddings", "other"])
def test_rows_change_as_in_numpy(mesh, where, name):
    rng = np.random.default_rng(0)
    want = rng.standard_normal((9, 4), np.float32)
    table, optimizer = keras.Variable(want, name=name), RowwiseAdagrad(0.5)
    sums = np.full((9, 1 if name == "embeddings" else 4), 0.1)

    def apply(ids, values):
        optimizer.apply([tf.IndexedSlices(values, ids, table.shape)], [table])

    step = {"eager": lambda f: f, "traced": tf.function, "mesh": mesh.function}[where](apply)
    for ids in ([1, 5, 1, 1], [5, 0, 8, 8], []):
        ids, values = np.array(ids, np.int64), rng.standard_normal((len(ids), 4), np.float32)
        step(tf.constant(ids), tf.constant(values))
        gradient = np.zeros_like(want)
        np.add.at(gradient, ids, values)
        sums += (gradient**2).mean(1, keepdims=True) if name == "embeddings" else gradient**2
        want = want - 0.5 * gradient / np.sqrt(sums + 1e-7)
    if where == "mesh":
        step.pull()
    np.testing.assert_allclose(table.numpy(), want, atol=1e-6)
    np.testing.assert_allclose(optimizer.variables[-1].numpy(), sums, rtol=1e-6)


def test_without_tables_it_is_keras_adagrad():
    optimizer = RowwiseAdagrad.from_config(RowwiseAdagrad(0.1, tables=()).get_config())
    ours, theirs = classifier(optimizer), classifier(keras.optimizers.Adagrad(0.1))
    for seed in range(2):
        for model in (ours, theirs):
            # No id twice in a batch: Keras would square each repeat's gradient, and not their sum.
            model.train_step((np.arange(24).reshape(8, 3) + seed, batch(seed)[1]))
    assert_same_weights(ours, theirs)


def test_a_dense_gradient_of_a_table_shares_its_accumulators():
    table, gradient = (
        keras.Variable(np.zeros((2, 2), "f"), name="embeddings"),
        np.array([[1, 3], [0, 0]], "f"),
    )
    RowwiseAdagrad(1.0).apply([tf.constant(gradient)], [table])
    np.testing.assert_allclose(table.numpy(), -gradient / np.sqrt(5.1), rtol=1e-6)
