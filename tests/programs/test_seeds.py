"""Stateful random ops with seeds give TensorFlow's numbers, call after call."""

import numpy as np
import pytest
import tensorflow as tf

from tests.traced import assert_close


def in_a_loop():
    total = tf.zeros([2])
    for _ in tf.range(3):
        # TensorFlow's steps would otherwise draw in any order.
        tf.autograph.experimental.set_loop_options(parallel_iterations=1)
        total = total * 2 + tf.random.uniform([2])
    return total


DRAWS = {
    "uniform": lambda: tf.random.uniform([5]),
    "large": lambda: tf.random.normal([300, 300]) @ tf.random.uniform([300, 200]),
    "doubles": lambda: tf.random.normal([3], dtype=tf.float64),
    "halves": lambda: tf.cast(tf.random.uniform([7], dtype=tf.float16), tf.float32),
    "truncated": lambda: tf.random.truncated_normal([40]),
    "integers": lambda: tf.random.uniform([6], -3, 1000, tf.int64),
    "op seed": lambda: tf.random.uniform([4], seed=3) - tf.random.uniform([4], seed=4),
    "categorical": lambda: tf.random.categorical([[0.0, 1.0, 0.5]], 12),
    "gamma": lambda: tf.random.gamma([4], [0.5, 3.0]),
    "poisson": lambda: tf.random.poisson([4], [2.0, 30.0]),
    "shuffle": lambda: tf.random.shuffle(tf.range(9)),
    "crop": lambda: tf.image.random_crop(tf.reshape(tf.range(36), [6, 6]), [2, 2]),
    "dropout": lambda: tf.nn.dropout(tf.ones([20]), 0.5),
    "loop": in_a_loop,
}


@pytest.fixture(autouse=True)
def no_seed_afterwards():
    yield
    tf.random.set_seed(None)


def three_calls(wrap, draw):
    tf.random.set_seed(7)
    function = wrap(draw)
    return [np.asarray(function()) for _ in range(3)]


@pytest.mark.parametrize("name", DRAWS)
def test_each_call_takes_the_next_numbers_of_tensorflows_sequence(mesh, name):
    wanted = three_calls(tf.function, DRAWS[name])
    assert not np.array_equal(wanted[0], wanted[1])
    for got, want in zip(three_calls(mesh.function, DRAWS[name]), wanted):
        assert_close(got, want)


def test_setting_the_seed_again_starts_the_sequence_again(mesh):
    def numbers(function):
        found = []
        for _ in range(2):
            tf.random.set_seed(5)
            found += [function(), function()]
        return np.array(found)

    assert_close(numbers(mesh.function(DRAWS["uniform"])), numbers(tf.function(DRAWS["uniform"])))


def test_without_a_seed_nothing_repeats(mesh):
    draws = [mesh.function(DRAWS["uniform"]) for _ in range(2)]
    assert len({tuple(np.asarray(draw())) for draw in draws * 2}) == 4


def test_the_initializers_of_a_scope_follow_the_seed(mesh):
    def build():
        tf.random.set_seed(11)
        return [tf.Variable(lambda: tf.random.normal([50, 40])) for _ in range(2)]

    with mesh.scope("seeded") as scope:
        scope.track(weights=(weights := build()))
    for got, want in zip(weights, build()):
        assert_close(got.numpy(), want.numpy())


def test_a_function_that_draws_and_reads_writes_nothing(mesh):
    tf.random.set_seed(1)
    scale = tf.Variable(2.0)
    noisy = mesh.function(lambda: scale * tf.random.normal([]))
    assert noisy() != noisy()
    assert "write" not in str(noisy.explain())
    assert len(mesh.variables) == 1
