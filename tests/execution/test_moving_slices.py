"""A slice whose position changes from step to step, or from call to call, compiles once."""

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.errors import Error
from tests.execution.direct import Direct

SHAPE = (12, 12, 3)
BLOCK, POSITION = tf.TensorSpec(SHAPE), tf.TensorSpec([], tf.int32)

SLICES = {
    "row": lambda x, i: x[i],
    "column": lambda x, i: x[:, i],
    "two positions": lambda x, i: x[i, None, ..., i % 3],
    "row and range": lambda x, i: x[i, :5],
    "window": lambda x, i: x[:, i : i + 2],
    "reversed window": lambda x, i: x[i + 2 : i : -1],
    "block": lambda x, i: tf.slice(x, [i, 1, 0], [2, 4, 3]),
    "block to the end": lambda x, i: tf.slice(x, [i, 0, 0], [2, -1, -1]),
    "range of indices": lambda x, i: tf.gather(x, tf.range(i, i + 2)),
    "update": lambda x, i: tf.raw_ops.TensorStridedSliceUpdate(
        input=x, begin=[i], end=[i + 1], strides=[1], value=tf.ones(SHAPE[1:]), shrink_axis_mask=1
    ),
}


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_gradient(pick, x, i):
    with tf.GradientTape() as tape:
        tape.watch(x)
        part = pick(tf.tanh(x), i)
        total = tf.reduce_sum(part**2)
    return part, tape.gradient(total, x)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("name", SLICES)
def test_a_loop_around_a_loop_compiles_nothing_after_its_first_step(engines, name, on_gpu):
    def nested(x, count):
        total = 0.0
        for i in tf.range(count):
            part, gradient = with_gradient(SLICES[name], x, i)
            for _ in tf.range(2):
                part = tf.sin(part)
            for _ in range(12):  # too many nodes for NumPy
                part = tf.sin(part + 1)
            total += tf.reduce_sum(part) + tf.reduce_sum(gradient * x)
        return total

    direct = Direct(nested, BLOCK, POSITION, on_gpu=on_gpu, engine="xla")
    direct.check(noise(*SHAPE), 1)
    compiles = engines.compiles
    direct.check(noise(*SHAPE), 10)
    assert engines.compiles == compiles > 0


@pytest.mark.parametrize("on_gpu", [False, True])
def test_an_inner_loop_compiles_once_for_every_index_of_the_outer_one(engines, on_gpu):
    def pairs(x):
        total = tf.zeros([3])
        for i in tf.range(12):
            for j in tf.range(i):
                total = tf.tanh(total + x[i, j] * x[i, 0])
        return total

    Direct(pairs, BLOCK, on_gpu=on_gpu).check(noise(*SHAPE))
    assert engines.loop_compiles == 1


def prefixes(x, i):
    return tf.scan(lambda state, row: tf.tanh(state + row), x[: i + 2])[-1]


def inner_window(x, i):
    return tf.foldl(lambda state, row: tf.tanh(state + row * tf.reduce_sum(x[i : 2 * i], 0)), x)


@pytest.mark.parametrize("step", [prefixes, inner_window])
def test_an_outer_loop_whose_counter_decides_shapes_compiles_nothing_on_a_cpu(engines, step):
    def nested(x):
        total = tf.zeros(SHAPE[1:])
        for i in tf.range(12):
            total += step(x, i)
        return total

    Direct(nested, BLOCK).check(noise(*SHAPE))
    assert (engines.compiles, engines.failed_runs) == (0, 0)
    assert engines.sessions


@pytest.mark.parametrize("name", SLICES)
def test_a_position_past_either_end_means_what_it_does_in_tensorflow(name):
    direct = Direct(
        lambda x, i: with_gradient(SLICES[name], x, i), BLOCK, POSITION, on_gpu=True, engine="xla"
    )
    for position in (-13, -12, -2, -1, 0, 10, 11, 12, 1 << 30):
        direct.check(noise(*SHAPE), position)


def test_a_position_that_is_no_vector_is_refused():
    direct = Direct(
        lambda x, at: tf.slice(x, at, [2]),
        tf.TensorSpec([5]),
        tf.TensorSpec(None, tf.int32),
        on_gpu=True,
        engine="xla",
    )
    for position in ([1], [[1]]):
        direct.check(noise(5), position)


@pytest.mark.parametrize("rows", [0, 4])
def test_the_error_names_the_position(rows):
    direct = Direct(lambda x, i: tf.tanh(x)[i], tf.TensorSpec([rows, 2]), POSITION, on_gpu=True, engine="xla")
    with pytest.raises(Error, match=f"slice index 9 of dimension 0 is out of bounds for the size {rows}"):
        direct(noise(rows, 2), 9)
