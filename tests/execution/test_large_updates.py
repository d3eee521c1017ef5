"""Where shapes vary, XLA still takes the elementwise updates of large variables."""

import numpy as np
import pytest
import tensorflow as tf

from tests.execution.direct import Direct
from tests.traced import assert_close

LARGE, SMALL = (1 << 17) + 1, 1 << 17  # rows of eight


def momentum(weights, velocity, gradient):
    velocity.assign(0.9 * velocity - 0.1 * gradient)
    weights.assign_add(velocity / (1 + tf.abs(velocity)))


def plain(weights, velocity, gradient):
    weights.assign_sub(0.1 * gradient)


@pytest.mark.parametrize(
    ("rows", "update", "compiles"), [(LARGE, momentum, 1), (SMALL, momentum, 0), (LARGE, plain, 0)]
)
def test_only_a_long_update_of_a_large_variable_is_compiled_and_only_once(engines, rows, update, compiles):
    rng = np.random.default_rng(0)
    initial = rng.standard_normal((2, rows, 8), np.float32)
    weights, velocity = map(tf.Variable, initial)

    def step(x):
        scores = tf.matmul(x, weights, transpose_b=True)
        update(weights, velocity, tf.matmul(tf.tanh(scores), x, transpose_a=True))
        return scores, weights.read_value(), velocity.read_value()

    direct = Direct(step, tf.TensorSpec([None, 8]))
    for count in (1, 3, 2):
        weights.assign(initial[0])
        velocity.assign(initial[1])
        for got, want in zip(direct(x := rng.random((count, 8), np.float32)), step(x), strict=True):
            assert_close(got, want)
    assert (engines.compiles, engines.failed_runs) == (compiles, 0)
