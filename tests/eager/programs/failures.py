"""Errors and cancellation."""

import threading

import pytest
import tensorflow as tf
from tensorflow.python.eager import cancellation, context, executor

from tests.eager.programs.support import (
    from_both_sides,
    handle_named,
    on_cluster,
)


@on_cluster
def errors_have_tensorflows_codes(on):
    with on(1):
        v, unset = tf.Variable([1.0, 2.0]), handle_named("unset")

    @tf.function
    def pick(index):
        with on(1):
            x = tf.gather(v, index)
        with on(0):
            tf.debugging.assert_less(x, 2.0, "too large")
            return x + 1

    failures = [
        (tf.errors.InvalidArgumentError, lambda: tf.matmul(tf.ones([2, 3]), tf.ones([2, 3]))),
        (
            tf.errors.FailedPreconditionError,
            lambda: tf.raw_ops.ReadVariableOp(resource=unset, dtype=tf.int32),
        ),
        (tf.errors.InvalidArgumentError, lambda: pick(tf.constant(5))),
        (tf.errors.InvalidArgumentError, lambda: pick(tf.constant(1))),
    ]
    for kind, fail in failures:
        for scope in (tf.device(None), on(0)):
            with pytest.raises(kind), scope:
                fail()
                context.async_wait()
            context.async_clear_error()
            assert from_both_sides(on, pick, tf.constant(0)) == [2, 2]


@on_cluster
def cancellation_stops_a_loop(on):
    with on(1):
        steps = tf.Variable(0)

    def spin(tasks):
        x = tf.constant(1.0)
        while x > 0:
            for task in tasks:
                with on(task):
                    x = tf.abs(tf.sin(x)) + 1
                    steps.assign_add(1)
        return x

    # The client can cancel only what it does not stream.
    unstreamed = executor.new_executor(enable_async=False, enable_streaming_enqueue=False)
    queue = tf.queue.FIFOQueue(1, tf.int32)
    dequeue = tf.function(queue.dequeue).get_concrete_function()
    alone, across = (tf.function(spin).get_concrete_function(tasks) for tasks in ([1], [0, 1]))
    for scope, endless in ((on(0), alone), (tf.device(None), across), (on(1), dequeue)):
        manager = cancellation.CancellationManager()
        function = manager.get_cancelable_function(endless)
        threading.Timer(0.5, manager.start_cancel).start()
        with pytest.raises(tf.errors.CancelledError), context.executor_scope(unstreamed), scope:
            function()
        assert steps.assign(-5).numpy() == -5
