"""Both modes and second derivatives of models split over two workers, against TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh.gradients import Rows
from tests.kernels.oracle import integers, normal
from tests.traced import assert_close, on, register


def weights(*shapes):
    return [tf.Variable(normal(*shape, seed=i) / 2) for i, shape in enumerate(shapes)]


def convnet():
    kernel, dense, bias = weights((3, 3, 2, 3), (12, 4), (3,))

    def loss(x):
        with on(0):
            x = tf.nn.max_pool2d(
                tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias)), 2, 2, "VALID"
            )
        with on(1):
            logits = tf.reshape(x, [2, -1]) @ dense
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits([1, 3], logits))

    return loss, normal(2, 4, 4, 2)


def transformer():
    heads, dense = weights((3, 4, 2, 2), (4, 4))

    def loss(x):
        query, key, value = tf.unstack(tf.einsum("btd,ndhk->nbhtk", x, heads))
        attended = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 2) @ value
        x += tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), tf.shape(x))
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return tf.reduce_sum(tf.nn.gelu((x - mean) * tf.math.rsqrt(variance + 0.1) @ dense))

    return loss, normal(2, 3, 4)


def rnn():
    entry, recurrent = weights((3, 4), (4, 4))

    def loss(x):
        states = tf.scan(lambda h, step: tf.tanh(step @ entry + h @ recurrent), x, tf.zeros([2, 4]))
        return tf.reduce_sum(states * states)

    return loss, normal(5, 2, 3)


def embeddings():
    table, dense = weights((20, 3), (3, 2))

    def loss(x):
        return tf.reduce_sum(tf.sigmoid(tf.gather(table, [[1, 7], [7, 19]]) * x @ dense))

    return loss, normal(2, 2, 3)


def branches_and_nested_loops():
    table, dense = weights((6, 3), (3, 3))

    def layer(h):
        return tf.sin(h @ dense)

    def loss(x):
        for i in tf.range(3):
            if i % 2 == 0:
                x = x * tf.gather(table, [i, 5])
            else:
                for _ in tf.range(2):
                    x = layer(x) if tf.executing_eagerly() else tf.function(layer)(x)
        return tf.switch_case(tf.size(x) % 5, [lambda: tf.reduce_sum(x), lambda: tf.reduce_sum(x * x)])

    return loss, normal(2, 3)


def dense_gradients(tape, target, sources):
    return [tf.convert_to_tensor(g) for g in tape.gradient(target, sources)]


@pytest.mark.parametrize("model", [convnet, transformer, rnn, embeddings, branches_and_nested_loops])
def test_first_and_second_derivatives(mesh, model):
    loss, x = model()
    function, captured, pairs = register(mesh, loss, tf.TensorSpec(x.shape))
    sources = [tf.constant(x), *(local for _, local in pairs)]
    tangents = [normal(*source.shape, seed=9) for source in sources]
    with tf.autodiff.ForwardAccumulator(sources, list(map(tf.constant, tangents))) as accumulator:
        value = loss(sources[0])
    with tf.GradientTape() as outer:
        outer.watch(sources[0])
        with tf.GradientTape() as tape:
            tape.watch(sources[0])
            total = loss(sources[0])
        first = dense_gradients(tape, total, sources)
        slope = sum(tf.reduce_sum(g * t) for g, t in zip(first, tangents))
    second = dense_gradients(outer, slope, sources)

    args, one, zero = [x, *captured], np.float32(1), np.float32(0)
    vjp = function.vjp()
    for got, want in zip(vjp(*args, one), first, strict=True):
        assert_close(got, want)
    got_value, got_slope = function.jvp()(*args, *tangents)
    assert_close(got_value, total)
    assert_close(got_slope, accumulator.jvp(value))
    by_forward = vjp.jvp()(*args, one, *tangents, zero)[len(args) :]
    by_reverse = vjp.vjp()(*args, one, *tangents)[:-1]
    for got, want in zip([*by_forward, *by_reverse], second * 2, strict=True):
        assert_close(got, want, 1e-3)


def scattered(rows, shape):
    table = np.zeros(shape, np.float32)
    np.add.at(table, rows.ids, rows.values)
    return table


def test_a_keras_embedding_and_lstm_give_rows_and_dense_gradients(mesh):
    model = keras.Sequential(
        [keras.Input([4], dtype="int32"), keras.layers.Embedding(50, 3), keras.layers.LSTM(2)]
    )
    ids = integers(50, 2, 4)
    function, captured, pairs = register(
        mesh, lambda ids: tf.reduce_sum(model(ids)), tf.TensorSpec([None, 4], tf.int32)
    )
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(model(ids))
    wanted = dense_gradients(tape, total, [local for _, local in pairs])
    (value,), (rows, *others) = function.value_and_grad([remote for remote, _ in pairs])(ids, *captured)
    assert isinstance(rows, Rows) and rows.values.shape == (8, 3)
    for got, want in zip([value, scattered(rows, (50, 3)), *others], [total, *wanted], strict=True):
        assert_close(got, want)


def test_rows_survive_loops_and_branches(mesh):
    loss, x = branches_and_nested_loops()
    function, captured, pairs = register(mesh, loss, tf.TensorSpec(x.shape))
    remote, table = next(pair for pair in pairs if pair[0].shape == (6, 3))
    with tf.GradientTape() as tape:
        total = loss(tf.constant(x))
    _, (rows,) = function.value_and_grad(remote.name)(x, *captured)
    assert sorted(rows.ids) == [0, 2, 5, 5]
    assert_close(scattered(rows, (6, 3)), dense_gradients(tape, total, [table])[0])


def test_tensor_arrays_outside_loops(mesh):
    def function(x):
        array = tf.TensorArray(tf.float32, 2, dynamic_size=True, infer_shape=False, clear_after_read=False)
        array = array.split(x, [2, 2]).write(2, x[1:3] ** 2).scatter([3], [tf.sin(x[:2])])
        return tf.reduce_sum(array.gather([3, 0]) ** 2) + tf.reduce_sum(tf.cos(array.concat()))

    x, tangent = tf.constant(normal(4, 2)), normal(4, 2, seed=1)
    ours, _, _ = register(mesh, function, tf.TensorSpec([4, 2]))
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = function(x)
    wanted = tf.convert_to_tensor(tape.gradient(total, x))
    assert_close(ours.vjp()(x, 1.0)[0], wanted)
    assert_close(ours.jvp()(x, tangent)[1], tf.reduce_sum(wanted * tangent))


def test_a_branch_that_tensorflow_differentiated_can_be_differentiated_again(mesh):
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(x > 0, lambda: x * x * x, lambda: tf.sin(x) * x)
        return tape.gradient(y, x)

    ours, _, _ = register(mesh, slope, tf.TensorSpec([]))
    for x, curvature in [(2.0, 12), (-1.0, 2 * np.cos(1) - np.sin(1))]:
        assert_close(ours.vjp()(x, 1.0)[0], np.float32(curvature))
        assert_close(ours.jvp()(x, 1.0)[1], np.float32(curvature))
