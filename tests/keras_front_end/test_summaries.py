"""Summaries that a function writes on a mesh reach the client's event files, as in TensorFlow."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import fnmesh


def events(folder):
    found = [event for path in folder.iterdir() for event in tf.compat.v1.train.summary_iterator(str(path))]
    return [
        (event.step, value.tag, tf.make_ndarray(value.tensor).tolist() if value.HasField("tensor") else value)
        for event in found
        for value in event.summary.value
    ]


def logging_function(folder):
    first, second = (tf.summary.create_file_writer(str(folder / name)) for name in "ab")
    step = tf.Variable(0, dtype=tf.int64)

    @tf.function
    def log_words():
        with second.as_default(step):
            tf.summary.write("words", ["a", "b"])
            tf.raw_ops.WriteScalarSummary(writer=second._resource, step=step, tag="old", value=2.5)
        second.flush()

    def function(x):
        with first.as_default(step), tf.summary.record_if(lambda: step % 2 == 0):
            for i in tf.range(tf.size(x)):
                tf.summary.write("prefix", x[: i + 1])
        log_words()
        first.flush()
        step.assign_add(1)
        return tf.debugging.check_numerics(x, "bad") * 2

    return function


def test_events_from_loops_branches_and_calls_are_those_of_tensorflow(mesh, tmp_path):
    ours = mesh.function(logging_function(tmp_path / "ours"))
    theirs = tf.function(logging_function(tmp_path / "theirs"))
    with pytest.raises(fnmesh.Error, match="bad"):
        ours(tf.constant([1.0, np.nan]))
    for x in ([1.0, 2.0], [3.0, 4.0], [5.0, 6.0]):
        np.testing.assert_array_equal(ours(tf.constant(x)), theirs(tf.constant(x)))
    for name, count in ("a", 4), ("b", 6):
        assert events(tmp_path / "ours" / name) == events(tmp_path / "theirs" / name)
        assert len(events(tmp_path / "ours" / name)) == count


class Logging(keras.layers.Dense):
    def call(self, x, training=False):
        if training:
            tf.summary.scalar("mean_input", tf.reduce_mean(x))
        return super().call(x)


def test_the_tensorboard_callback_writes_what_it_does_in_keras(mesh, tmp_path):
    x = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)

    def logged(scope, folder):
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        with scope as opened:
            model = keras.Sequential([keras.Input([3]), Logging(1)])
            model.compile("sgd", "mse")
            opened.track(model=model)
        board = keras.callbacks.TensorBoard(folder, histogram_freq=1, update_freq="batch", write_graph=False)
        model.fit(x, x[:, :1], 4, 2, 0, [board], validation_data=(x, x[:, :1]), shuffle=False)
        return sorted(events(folder / "train") + events(folder / "validation"))

    theirs = logged(contextlib.nullcontext(mock.Mock()), tmp_path / "theirs")
    ours = logged(mesh.scope("logged"), tmp_path / "ours")
    assert [event[:2] for event in ours] == [event[:2] for event in theirs]
    assert {"batch_loss", "epoch_loss", "mean_input"} <= {tag.rpartition("/")[2] for _, tag, _ in ours}
    for (_, tag, got), (_, _, wanted) in zip(ours, theirs):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6, err_msg=tag)
