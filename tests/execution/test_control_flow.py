"""Loops and branches, and their gradients."""

import numpy as np
import pytest
import tensorflow as tf

from tests.execution.direct import Direct, checked
from tests.kernels.oracle import normal

STEPS = tf.TensorSpec([], tf.int32)


def with_gradient(function):
    def both(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x, *rest)
        return y, tf.convert_to_tensor(tape.gradient(y, x))

    return both


def plain_loop(x, n):
    y = x
    for _ in tf.range(n):
        y = tf.sin(y) * 0.5 + x * y * 0.1
    return y


def branch(x, n):
    return tf.cond(n > 1, lambda: tf.exp(x) * x, lambda: -x)


def case(x, n):
    return tf.switch_case(n, [lambda: x * x, lambda: tf.tanh(x) * x, lambda: 2 * x])


def branch_in_loop(x, n):
    for i in tf.range(n):
        x = tf.sin(x) * x if i % 2 == 0 else tf.cos(x)
    return x


def loop_in_branch(x, n):
    return plain_loop(x, n) if n > 1 else x * x


def nested_loops(x, n):
    for i in tf.range(tf.minimum(n, 4)):
        x = plain_loop(x, i)
    return x


def early_exit(x, n):
    for i in tf.range(n):
        if i > 3:
            break
        x = tf.tanh(x * 2)
    return x


def growing(x, n):
    for _ in tf.range(n):
        tf.autograph.experimental.set_loop_options(shape_invariants=[(x, tf.TensorShape([None]))])
        x = tf.concat([x, tf.sin(x[-1:])], 0)
    return x


def appending(x, n):
    items = tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=x.shape).write(0, x)
    for i in tf.range(n):
        items = items.write(i + 1, tf.cos(items.read(i)) * x)
    return items.stack()


def gathering(x, n):
    y = 0.0
    for i in tf.range(n):
        y = tf.sin(y + tf.gather(x, i % 3))
    return y


def second_derivative(x, n):
    return with_gradient(plain_loop)(x, n)[1]


def second_derivative_of_branch(x, n):
    return with_gradient(branch)(x, n)[1]


def ragged_rows(x, n):
    rows = tf.RaggedTensor.from_row_lengths(x, [tf.minimum(n, 3), 3 - tf.minimum(n, 3)])
    spec = tf.RaggedTensorSpec([None], ragged_rank=0)
    return tf.map_fn(lambda row: tf.cumsum(row) * row, rows, fn_output_signature=spec).flat_values


@pytest.mark.parametrize(
    "function",
    [
        plain_loop, branch, case, branch_in_loop, loop_in_branch, nested_loops, early_exit, growing,
        appending, gathering, second_derivative, second_derivative_of_branch, ragged_rows,
    ],
)  # fmt: skip
def test_values_and_gradients_match_tensorflow(function):
    direct = Direct(with_gradient(function), tf.TensorSpec([3]), STEPS)
    # The last outgrows the room that a compiled loop first gives its lists.
    for steps in (0, 1, 70):
        direct.check(normal(3), steps)


def test_the_jacobian_of_a_loop_matches_tensorflow():
    def jacobian(x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = plain_loop(x, n)
        return tape.jacobian(y, x)

    checked(jacobian, normal(3), 4)


def test_a_vectorized_loop_matches_tensorflow():
    checked(
        lambda x, n: tf.vectorized_map(lambda pair: tf.function(plain_loop)(*pair), (x, n)),
        normal(3, 2),
        [2, 0, 3],
    )
    checked(lambda x: tf.vectorized_map(lambda row: tf.scan(tf.add, row), x), normal(3, 4))


@pytest.mark.parametrize(
    "predicate",
    [True, False, 0, -2, 0.0, 0.5, np.nan, "", "no", [False], np.zeros(0, bool), np.zeros((2, 0)), [""]],
    ids=repr,
)
def test_any_tensor_can_be_a_predicate(predicate):
    def choose(x):
        yes, no = (tf.function(lambda v=v: tf.constant(v)).get_concrete_function() for v in (1, 0))
        return tf.raw_ops.If(cond=x, input=[], Tout=[tf.int32], then_branch=yes, else_branch=no)

    Direct(choose, tf.TensorSpec(None, tf.constant(predicate).dtype)).check(predicate)


def test_an_index_out_of_range_takes_the_last_branch_also_in_a_compiled_loop():
    def walk(x):
        for i in tf.range(-2, 5):
            x = case(x, i)
        return x

    assert checked(walk, normal(3)).loops == [True]


def test_an_assertion_stops_a_compiled_loop_at_its_step():
    def count(n):
        for i in tf.range(n):
            tf.Assert(i < 40, ["reached", i])
        return n

    direct = Direct(count, STEPS)
    direct.check(40)
    with pytest.raises(Exception, match=r"\[reached\] \[40\]"):
        direct(100)


@pytest.mark.parametrize("in_branch", [False, True])
def test_stateful_random_numbers_differ_between_steps_nodes_and_calls(in_branch):
    def pair():
        return tf.random.uniform([], dtype=tf.float64), tf.random.uniform([], dtype=tf.float64)

    def draw(n):
        items = tf.TensorArray(tf.float64, n)
        for i in tf.range(n):
            inner = tf.cond(i % 2 == 0, pair, pair) if in_branch else pair()
            items = items.write(i, tf.stack([*pair(), *inner]))
        return items.stack()

    tf.random.set_seed(None)
    direct = Direct(draw, STEPS, engine="xla")
    numbers = np.concatenate([*direct(100), *direct(100)])
    assert direct.loops == [True]
    assert len(np.unique(numbers)) == 800
    assert 0.4 < numbers.mean() < 0.6
