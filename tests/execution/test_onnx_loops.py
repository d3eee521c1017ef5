"""Loops over sequences take any length in one session."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fnmesh_worker.values.tensor_lists import TensorList
from tests.execution.direct import Direct
from tests.kernels.oracle import integers, normal

SEQUENCES, MASK = tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, None], tf.bool)
MATRIX, COUNT = tf.TensorSpec([None, None]), tf.TensorSpec([], tf.int32)
SIZES = [(2, 5), (1, 1), (4, 9)]


def mask_with_gaps(batch, steps):
    """The first sequence takes no step at all."""
    mask = integers(3, batch, steps) > 0
    mask[0] = batch == 1
    return mask


def randomized(layer):
    keras.utils.set_random_seed(0)
    layer.build((None, None, 3))
    for seed, weight in enumerate(layer.weights):
        weight.assign(normal(*weight.shape, seed=seed) / 2)
    return layer


LAYERS = {
    "last": lambda kind: kind(4),
    "all": lambda kind: kind(4, return_sequences=True, return_state=True),
    "backwards without a bias": lambda kind: kind(
        4, return_sequences=True, go_backwards=True, use_bias=False
    ),
    "bidirectional": lambda kind: layers.Bidirectional(kind(4, return_sequences=True)),
    "bidirectional last": lambda kind: layers.Bidirectional(kind(4)),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_recurrent_layer_becomes_one_op(engines, kind, name, masked):
    layer = randomized(LAYERS[name](kind))
    direct = Direct(lambda x, mask: layer(x, mask=mask if masked else None), SEQUENCES, MASK)
    for batch, steps in SIZES:
        direct.check(normal(batch, steps, 3), mask_with_gaps(batch, steps))
    engines.assert_one_session()
    assert engines.onnx_ops[kind.__name__] and not engines.onnx_ops["Loop"]


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_recurrent_layer_starts_from_its_state_and_passes_nan_on(kind):
    layer = randomized(kind(4, return_sequences=True, return_state=True))
    count = 2 if kind is layers.LSTM else 1

    def run(x, mask, state):
        return layer(x, mask=mask, initial_state=[state * (i + 1) for i in range(count)])

    direct = Direct(run, SEQUENCES, MASK, tf.TensorSpec([None, 4]))
    x, state = normal(3, 6, 3), normal(3, 4)
    direct.check(x, mask_with_gaps(3, 6), state)
    for poisoned in (x, state):
        kept = poisoned.copy()
        poisoned[1, 2] = np.nan
        direct.check(x, np.ones((3, 6), bool), state)
        poisoned[...] = kept


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.SimpleRNN(4, return_sequences=True),
        lambda: layers.GRU(4, reset_after=False),
        lambda: layers.LSTM(4, activation="relu", return_sequences=True),
        lambda: layers.LSTM(4, recurrent_activation="hard_sigmoid"),
        lambda: layers.RNN([layers.GRUCell(4), layers.LSTMCell(2)]),
    ],
)
def test_other_cells_stay_loops(engines, make):
    layer = randomized(make())
    direct = Direct(lambda x, mask: layer(x, mask=mask), SEQUENCES, MASK)
    for batch, steps in SIZES:
        direct.check(normal(batch, steps, 3), mask_with_gaps(batch, steps))
    engines.assert_one_session()
    assert engines.onnx_ops["Loop"] == 1


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", ["last", "bidirectional"])
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_the_gradient_of_a_recurrent_layer_is_one_session(engines, kind, name, masked):
    layer = randomized(LAYERS[name](kind))

    def step(x, mask):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_mean(layer(x, mask=mask if masked else None) ** 2)
        return loss, tape.gradient(loss, [x, *layer.trainable_variables])

    direct = Direct(step, SEQUENCES, MASK)
    for batch, steps in SIZES:
        direct.check(normal(batch, steps, 3), mask_with_gaps(batch, steps))
    engines.assert_one_session()


def mapped(x, n):
    return tf.map_fn(lambda row: tf.sin(row) * tf.reduce_sum(row), x)


def mapped_with_a_branch(x, n):
    return tf.map_fn(lambda row: tf.cond(row[0] > 0, lambda: row * 2, lambda: tf.exp(row)), x)


def nested(x, n):
    return tf.map_fn(lambda row: tf.scan(lambda total, item: total * 0.5 + item, row), x)


def scanned_with_its_gradient(x, n):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.scan(lambda total, row: tf.tanh(total + row), x, reverse=True)
    return y, tape.gradient(y, x)


def growing(x, n):
    def step(tokens):
        return [tf.concat([tokens, tf.reduce_mean(tokens, 1, keepdims=True)], 1)]

    return tf.while_loop(lambda tokens: tf.shape(tokens)[1] < n + 9, step, [x], [MATRIX.shape])


def decoding(x, n):
    tokens = tf.TensorArray(tf.int64, 0, dynamic_size=True).write(0, tf.argmax(x, 1))
    for t in tf.range(n):
        x = tf.sin(x * 3)
        tokens = tokens.write(t + 1, tf.argmax(x, 1))
        if tf.reduce_all(x > 0.99):
            break
    return tokens.stack()


def written_out_of_order(x, n):
    rows = tf.TensorArray(tf.float32, 4, element_shape=[None])
    for t in tf.range(n):
        rows = rows.write(t * 2 % 3, x[0] * tf.cast(t, tf.float32)).write(3, x[-1] + tf.cast(t, tf.float32))
    return rows.stack()


@pytest.mark.parametrize(
    "function",
    [
        mapped,
        mapped_with_a_branch,
        nested,
        scanned_with_its_gradient,
        growing,
        decoding,
        written_out_of_order,
    ],
)
def test_a_loop_takes_any_length(engines, function):
    direct = Direct(function, MATRIX, COUNT)
    for rows, columns in [(2, 5), (3, 2), (7, 9)]:
        direct.check(normal(rows, columns), columns)
    engines.assert_one_session()


def test_a_loop_that_reads_what_it_wrote_is_driven_by_the_host_and_compiles_nothing(engines):
    def fibonacci(x, n):
        terms = tf.TensorArray(tf.float32, n + 2, clear_after_read=False).write(0, x).write(1, x)
        for t in tf.range(n):
            terms = terms.write(t + 2, tf.tanh(terms.read(t) + terms.read(t + 1)) * 2 - 1)
        return terms.stack()

    direct = Direct(fibonacci, MATRIX, COUNT)
    sessions = []
    for rows, columns in SIZES:
        direct.check(normal(rows, columns), columns)
        sessions.append(engines.sessions)
    assert list(engines.refusals.values()) == ["the loop reads a list that it writes"]
    assert (len(set(sessions)), engines.compiles) == (1, 0)


@pytest.mark.parametrize("function", [mapped, decoding, written_out_of_order])
def test_a_loop_that_takes_no_step_gives_what_tensorflow_does(function):
    Direct(function, tf.TensorSpec([None, 3]), COUNT).check(normal(0 if function is mapped else 2, 3), 0)


def test_a_failed_check_ends_a_loop_that_would_go_on_for_ever():
    def endless(x, n):
        while n > 0:
            x = x + tf.gather(x, n)
            n += 1
        return x

    Direct(endless, MATRIX, COUNT).check(normal(5, 2), 1)


def test_a_list_crosses_from_piece_to_piece(engines):
    def step(x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.scan(lambda total, row: tf.tanh(total * row), x)
            loss = tf.reduce_sum(tf.math.lgamma(y + 2))
        return tape.gradient(loss, x)

    direct = Direct(step, MATRIX, COUNT)
    for rows, columns in [(4, 5), (3, 1), (7, 9)]:
        direct.check(normal(rows, columns), 0)
    assert (engines.refusals, engines.failed_runs, engines.compiles) == ({}, 0, 0)
    assert engines.onnx_ops["Loop"] == 2


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_layer_gets_no_empty_input_whatever_follows_it(kind):
    layer = randomized(kind(4))
    direct = Direct(lambda x: tf.nn.softmax(layer(x) @ normal(4, 2)), SEQUENCES)
    for shape in ((0, 5, 3), (2, 0, 3), (2, 5, 3)):
        direct.check(normal(*shape))


def test_a_loop_that_the_host_drives_copies_no_list_into_a_session():
    def step(x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.map_fn(lambda row: tf.tanh(tf.math.lgamma(tf.exp(row * row) * 2 + 1) * row - 1), x)
        return y, tape.gradient(y, x)

    direct = Direct(step, MATRIX, COUNT)
    with mock.patch.object(TensorList, "padded", autospec=True, side_effect=TensorList.padded) as stacking:
        counts = []
        for rows in (3, 3, 30):
            stacking.reset_mock()
            direct.check(normal(rows, 4) / 4, 0)
            counts.append(stacking.call_count)
    assert counts[1] == counts[2]


@pytest.mark.parametrize(("reader", "pushes"), [("nobody", 0), ("the loop", 1), ("the caller", 1)])
def test_a_loop_appends_only_to_the_lists_that_are_read(reader, pushes):
    def halve(x, steps):
        def step(i, x, history):
            history = tf.raw_ops.TensorListPushBack(input_handle=history, tensor=x)
            length = tf.raw_ops.TensorListLength(input_handle=history) if reader == "the loop" else 0
            return i + 1, x / 2 + tf.cast(length, tf.float32), history

        empty = tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=tf.float32)
        _, x, history = tf.while_loop(lambda i, *_: i < steps, step, (0, x, empty))
        return x, tf.raw_ops.TensorListLength(input_handle=history) if reader == "the caller" else 0

    direct = Direct(halve, MATRIX, COUNT)
    for steps in (0, 3):
        direct.check(normal(2, 3), steps)
    assert sum(node.op == "TensorListPushBack" for node in direct.graph.walk()) == pushes


def test_the_values_that_graph_mode_keeps_for_a_gradient_leave_the_loop(engines):
    def recur(x, steps):
        weights = tf.constant(normal(3, 3))
        body = lambda i, x: (i + 1, tf.tanh(x @ weights) * x)  # noqa: E731
        with mock.patch("tensorflow.python.ops.control_flow_util_v2.output_all_intermediates", lambda: True):
            return tf.while_loop(lambda i, _: i < steps, body, (0, x))[1]

    direct = Direct(recur, tf.TensorSpec([None, 3]), COUNT)
    assert "EmptyTensorList" in {op.type for op in direct.concrete.graph.get_operations()}
    direct.check(normal(2, 3), 4)
    engines.assert_one_session()
    assert "TensorListPushBack" not in {node.op for node in direct.graph.walk()}
