"""For its gradient a loop records its weights at every step, which must take the memory of one step."""

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.values.tensor_lists import TensorList
from tests.execution.direct import Direct, checked
from tests.kernels.oracle import normal

STEPS = tf.TensorSpec([], tf.int32)


def recurrent_gradient(weights):
    def gradient(x, steps):
        with tf.GradientTape() as tape:
            for _ in tf.range(steps):
                x = tf.tanh(x @ (2 * weights[:, :3])) + (x @ weights)[:, 1:]
        return x, tape.gradient(x, weights)

    return gradient


@pytest.mark.parametrize("steps", [0, 1, 2, 70])
def test_gradients_match_tensorflow(steps):
    direct = checked(recurrent_gradient(tf.Variable(normal(3, 4) / 4)), normal(2, 3), steps)
    assert direct.loops == [steps > 0] * 2


def test_no_list_has_a_copy_of_the_weights_for_each_step(monkeypatch):
    buffers, padded = set(), TensorList.padded

    def noted(items, element, capacity):
        buffers.add(element)
        return padded(items, element, capacity)

    monkeypatch.setattr(TensorList, "padded", noted)
    checked(recurrent_gradient(tf.Variable(normal(3, 4) / 4)), normal(2, 3), 9)
    assert (2, 3) in buffers
    assert not buffers & {(3, 4), (3, 3)}


def filled(x, steps, limit=-1, start=None):
    items = tf.raw_ops.EmptyTensorList(element_shape=[3], max_num_elements=limit, element_dtype=tf.float32)
    if start is not None:
        items = tf.raw_ops.TensorListPushBack(input_handle=items, tensor=start)
    for _ in tf.range(steps):
        items = tf.raw_ops.TensorListPushBack(input_handle=items, tensor=tf.sin(x))
    return items


def stacked(items):
    return tf.raw_ops.TensorListStack(input_handle=items, element_shape=[3], element_dtype=tf.float32)


def overwritten(x, steps):
    items = filled(x, steps)
    for i in tf.range(0, steps, 2):
        items = tf.raw_ops.TensorListSetItem(input_handle=items, index=i, item=x * tf.cast(i, x.dtype))
    return stacked(items)


def extended(x, steps):
    items = filled(x, steps)
    for _ in tf.range(steps):
        items = tf.raw_ops.TensorListPushBack(input_handle=items, tensor=x)
    return stacked(items)


def swapped(x, steps):
    first, second = (
        filled(x, steps),
        tf.raw_ops.TensorListFromTensor(
            tensor=x * tf.range(tf.cast(steps, x.dtype))[:, None], element_shape=[3]
        ),
    )
    for _ in tf.range(3):
        first, second = second, tf.add_n([first, first])
    return stacked(first), stacked(second)


def limited(x, steps):
    return stacked(filled(x, steps, limit=4))


def after_another_item(x, steps):
    return stacked(filled(x, steps, start=x))


@pytest.mark.parametrize("function", [overwritten, extended, swapped, limited, after_another_item])
def test_a_list_of_equal_items_behaves_like_any_other(function):
    direct = Direct(function, tf.TensorSpec([3]), STEPS)
    for steps in (0, 1, 4, 5):
        direct.check(np.array([1, np.nan, -2], np.float32), steps)
