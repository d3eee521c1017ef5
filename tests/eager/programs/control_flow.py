"""Loops and branches."""

import tensorflow as tf

from tests.eager.programs.support import (
    compared,
    from_both_sides,
    long,
    normal,
)


@compared
def a_loop_across_tasks(on):
    with on(1):
        v = tf.Variable(1.0)

    @tf.function
    def f(x, steps):
        for i in tf.range(steps):
            with on(0):
                x = x * 0.5 + v
            for _ in tf.range(i % 3):
                with on(1):
                    v.assign_add(tf.sin(x))
        return x, v.read_value()

    return [from_both_sides(on, f, tf.constant(1.0), tf.constant(steps)) for steps in (0, 1, 25)]


@compared
def a_loop_on_one_task(on):
    with on(1):
        w, count = tf.Variable(normal(8, 8)), tf.Variable(0)

    @tf.function
    def f(x):
        with on(1):
            rows = tf.TensorArray(tf.float32, 20)
            for i in tf.range(20):
                x = tf.tanh(x @ w * 0.1 + 1)
                if i % 2 == 0:
                    count.assign_add(1)
                rows = rows.write(i, x)
            return rows.stack()[-3:], count.read_value()

    return from_both_sides(on, f, normal(2, 8))


@compared
def branches_across_tasks(on):
    with on(1):
        v = tf.Variable(1.0)

    def spin(x):
        for _ in tf.range(3):
            with on(0):
                x += 1
            with on(1):
                x *= v
        return x

    def bump(x):
        with on(1):
            return v.assign_add(x)

    def local_loop(x):
        with on(1):
            return tf.while_loop(lambda y: y < 50, lambda y: [y * 2 + 1], [x])[0]

    @tf.function
    def f(x, index):
        with on(0):
            is_odd = index % 2 == 1
        y = tf.cond(is_odd, lambda: spin(x), lambda: bump(x))
        return tf.switch_case(index, [lambda: local_loop(y), lambda: bump(y), lambda: -y])

    return [from_both_sides(on, f, tf.constant(2.0), tf.constant(index)) for index in (0, 1, 2, 7, -1)]


@long
@compared
def gradients_of_loops_and_branches(on):
    with on(1):
        w = tf.Variable(normal(3, 3))

    def forward(x):
        with on(1):
            for _ in tf.range(4):
                x = tf.tanh(x @ w)
            x = x * x if tf.reduce_sum(x) > -100 else x
        return tf.reduce_sum(x)

    def gradient(f, x):
        with tf.GradientTape() as tape:
            loss = f(x)
        return tape.gradient(loss, w)

    f, x = tf.function(forward), normal(2, 3)
    with on(0):  # from the client's device, TensorFlow's client crashes, also with its own servers
        taped = gradient(f, x)
    return [taped, from_both_sides(on, tf.function(gradient), f, x)]
