"""Where XLA must take varying shapes: batches are padded if that is safe, and otherwise the log says so."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.errors import Error
from fnmesh_worker.counters import TOTALS
from fnmesh_worker.execution.xla.padding import padded_size
from tests.execution.direct import Direct

ROWS = tf.TensorSpec([None, 6])
WEIGHTS = np.random.default_rng(0).standard_normal((6, 6), np.float32)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def count(x):
    return tf.shape(x)[0]


def test_sizes_grow_by_at_most_a_half_and_are_few():
    sizes = {size: padded_size(size) for size in range(1025)}
    assert all(size <= padded <= 1.5 * size for size, padded in sizes.items())
    assert len(set(sizes.values())) == 21


APART = {
    "dense": lambda x: tf.tanh(x @ WEIGHTS),
    "softmax": tf.nn.softmax,
    "centred": lambda x: x - tf.reduce_mean(x, 1, keepdims=True),
    "folded into rows": lambda x: tf.reshape(tf.reshape(x, [-1, 3]) @ WEIGHTS[:3, :3], [count(x), 6]),
    "transposed twice": lambda x: tf.transpose(WEIGHTS @ tf.transpose(x)),
    "lookup": lambda x: tf.gather(WEIGHTS, tf.argmax(x, 1)),
    "tiled constant": lambda x: tf.concat([tf.tile(WEIGHTS[:1, :2], [count(x), 1]), x[:, 2:]], 1),
    "columns reversed": lambda x: tf.cumsum(x[:, ::-1], 1),
}
MIXED = {
    "mean of rows": lambda x: x - tf.reduce_mean(x, 0),
    "softmax of rows": lambda x: tf.nn.softmax(x, axis=0),
    "rows reversed": lambda x: x[::-1],
    "sums to the end": lambda x: tf.cumsum(x, 0, reverse=True),
    "over the count": lambda x: x / tf.cast(count(x), tf.float32),
    "pairs": lambda x: tf.matmul(x, x, transpose_b=True) @ x,
    "scrambled": lambda x: tf.reshape(tf.transpose(x), [-1, 6]),
    "other rows": lambda x: tf.gather(x, tf.argmax(x[:, :2], 1)),
    "shifted": lambda x: tf.pad(x, [[0, 1], [0, 0]])[1:],
    "tiled rows": lambda x: tf.reshape(tf.tile(x, [2, 1]), [-1, 12])[:, :6],
    "rows of a constant": lambda x: x + tf.tile(WEIGHTS, [2, 1])[-count(x) :],
}


@pytest.mark.parametrize("name", [*APART, *MIXED])
def test_rows_are_added_only_if_they_change_no_result(engines, name):
    step = {**APART, **MIXED}[name]
    direct = Direct(lambda x: step(x * 2) + 1, ROWS, on_gpu=True)
    direct.check(noise(7, 6))
    compiles = engines.compiles
    direct.check(noise(8, 6))
    assert (engines.compiles == compiles) == (name in APART)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_are_right_whether_or_not_they_are_padded(seed):
    rng = np.random.default_rng(seed)
    steps = rng.permutation([*rng.choice([*APART.values()], 4), *rng.choice([*MIXED.values()], seed % 2)])

    def chain(x):
        for step in steps:
            x = step(x)
        return x

    Direct(chain, ROWS, on_gpu=True).check(noise(9, 6))


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [keras.layers.Conv1D(4, 3), keras.layers.BatchNormalization(), keras.layers.MaxPool1D()],
        lambda: [keras.layers.Bidirectional(keras.layers.LSTM(4, return_sequences=True))],
        lambda: [keras.layers.GRU(4), keras.layers.LayerNormalization()],
    ],
    ids=["convolution", "LSTM", "GRU"],
)
def test_keras_models_share_their_code_between_batch_sizes(engines, layers):
    ids = keras.Input([5], dtype="int32")
    words = keras.layers.Embedding(20, 4)(ids)
    model = keras.Model(
        ids, keras.Sequential(layers())(words + keras.layers.MultiHeadAttention(2, 2)(words, words))
    )
    direct, rng = Direct(model, tf.TensorSpec([None, 5], tf.int32), on_gpu=True), np.random.default_rng(0)
    direct.check(rng.integers(0, 20, (9, 5), np.int32))
    compiles = engines.compiles
    for rows in (10, 11, 12):
        direct.check(rng.integers(0, 20, (rows, 5), np.int32))
    assert engines.compiles == compiles > 0


def test_padding_neither_hides_an_error_nor_changes_its_words():
    def checked(x):
        tf.debugging.assert_equal(count(x) % 2, 0)
        return x * 2

    Direct(checked, ROWS, on_gpu=True).check(noise(5, 6))
    with pytest.raises(Error, match=r"\[5, 4\]"):
        Direct(lambda x: x @ WEIGHTS, tf.TensorSpec([None, None]), on_gpu=True)(noise(5, 4))


def test_a_loop_over_lists_is_compiled_for_a_few_lengths(engines):
    direct = Direct(lambda x: tf.scan(lambda state, row: tf.tanh(state + row), x), ROWS, on_gpu=True)
    for length in range(9, 17):
        direct.check(noise(length, 6))
    assert engines.loop_compiles == 2


def test_a_function_that_keeps_compiling_is_logged_and_counted(caplog):
    direct = Direct(lambda x: tf.nn.softmax(x, name="scores"), tf.TensorSpec([None, None]), on_gpu=True)
    before = TOTALS.read().recompiles["1"]
    for length in range(1, 5):
        direct(noise(2, length))
    assert not caplog.messages
    for length in range(5, 8):
        direct(noise(2, length))
    assert TOTALS.read().recompiles["1"] - before == 3
    assert len(caplog.messages) == 2
    assert "node 'scores' varies in dimension 1 (from 4 to 5)" in caplog.messages[0]
