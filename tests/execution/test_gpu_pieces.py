"""Branches and masks that a GPU computes with the ops around them. The CPU stands in for it."""

import numpy as np
import pytest
import tensorflow as tf

from tests.execution.direct import Direct

IMAGE = tf.TensorSpec([None, None])


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def in_windows(x):
    """Pads, shifts and divides the columns where their number calls for it, as a Swin transformer does."""
    x = tf.tanh(x)
    width = tf.shape(x)[1]
    size = tf.cond(width < 4, lambda: width, lambda: 4)
    missing = -width % size
    x = tf.cond(missing > 0, lambda: tf.pad(x, [[0, 0], [0, missing]]), lambda: x)
    x = tf.cond(width > size, lambda: tf.roll(x, -size // 2, 1), lambda: x)
    return tf.nn.softmax(tf.reshape(x, [-1, size]))


def test_branches_that_shapes_choose_cut_no_piece(engines):
    direct, widths = Direct(in_windows, IMAGE, on_gpu=True), (3, 8, 10)
    for width in widths:
        direct.check(noise(2, width))
    assert engines.compiles == len(widths)
    direct.check(noise(2, 0))


def test_only_the_branch_that_is_taken_can_fail_or_write():
    count = tf.Variable(5.0)

    def function(x, rows):
        with tf.control_dependencies([tf.debugging.assert_less(tf.shape(x)[0], 5)]):
            x = tf.exp(x)
        is_square = tf.shape(x)[0] == tf.shape(x)[1]
        return tf.cond(is_square, lambda: tf.gather(x @ x, rows) + count.assign_add(1.0), lambda: x * count)

    direct = Direct(function, IMAGE, tf.TensorSpec([2], tf.int32), on_gpu=True)
    for shape, rows in [((2, 3), [9, 9]), ((3, 3), [2, 0]), ((3, 3), [3, 0]), ((5, 2), [0, 0])]:
        count.assign(5.0)
        direct.check(noise(*shape), rows)


BEYOND_XLA = {
    "strings": lambda x: tf.strings.to_number(tf.as_string(x)),
    "a size from the data": lambda x: tf.boolean_mask(x, x[:, 0] > 0),
    "a range from the data": lambda x: x[: tf.argmax(x[0], output_type=tf.int32)],
    "a loop": lambda x: tf.scan(tf.add, x),
}


@pytest.mark.parametrize("name", BEYOND_XLA)
def test_the_host_still_starts_a_branch_that_xla_cannot_hold(name):
    def function(x):
        return 2 * tf.cond(tf.shape(x)[0] > 2, lambda: BEYOND_XLA[name](tf.tanh(x)), lambda: x)

    direct = Direct(function, IMAGE, on_gpu=True)
    for rows in (2, 5):
        direct.check(noise(rows, 4))


def test_a_triangle_is_picked_within_one_piece():
    weights = tf.Variable(noise(3, 5))

    def interactions(x):
        products = tf.matmul(x @ weights, x @ weights, transpose_b=True)
        ones = tf.ones_like(products)
        return tf.boolean_mask(products, ones - tf.linalg.band_part(ones, 0, -1) > tf.zeros_like(products))

    direct = Direct(interactions, tf.TensorSpec([None, 3]), on_gpu=True)
    for rows in (4, 1, 0):
        direct.check(noise(rows, 3))
    assert len(direct.pieces) == 1


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("shape", [(), (6,), (3, 5, 2), (0, 2)])
@pytest.mark.parametrize("engine", [None, "xla"])
def test_the_bounds_of_the_true_elements_are_tensorflows(shape, axis, engine):
    def bounds(x):
        found = tf.where(tf.nn.relu(x))
        return tf.reduce_min(found, axis), tf.reduce_max(found, axis, keepdims=True)

    direct = Direct(bounds, tf.TensorSpec(shape or None), on_gpu=True, engine=engine)
    for shift in (-9, -1, 0, np.nan):
        direct.check(noise(*shape) + np.float32(shift))


def test_a_loop_that_looks_for_the_last_filled_place_is_compiled_whole():
    """The decoder of T5 finds its position in this way."""

    def fill(cache):
        while cache[-1] == 0:
            last = tf.reduce_max(tf.where(cache != 0))
            cache = tf.tensor_scatter_nd_update(cache, [[last + 1]], [tf.gather(cache, last) * 2])
        return cache

    direct = Direct(fill, tf.TensorSpec([7]), on_gpu=True, engine="xla")
    direct.check(np.float32([1, 3, 0, 0, 0, 0, 0]))
    assert direct.loops == [True]
