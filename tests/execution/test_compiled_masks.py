"""Functions with `jit_compile=True` whose shapes depend on data, which TensorFlow's XLA accepts."""

import numpy as np
import pytest
import tensorflow as tf

from tests.execution.direct import Direct


def in_a_loop(x):
    def step(bound, total):
        return bound + 1, total + tf.reduce_sum(x[x > bound])

    return tf.while_loop(lambda bound, _: bound < 3, step, [0.0, 0.0])[1]


FUNCTIONS = {
    "mask": lambda x: tf.reduce_mean(x[x > 0]),
    "unique": tf.unique,
    "loop": in_a_loop,
    "suppression": lambda x: tf.image.non_max_suppression(
        tf.stack([x, x, x + 2, x + 2], 1), tf.range(5.0), 3
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_gives_what_tensorflow_does(name):
    compiled = tf.function(FUNCTIONS[name], jit_compile=True, autograph=False)
    Direct(lambda x: compiled(x), tf.TensorSpec([5])).check(np.float32([2, -1, 6, -3, 2]))
