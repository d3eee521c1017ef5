"""What a task leaves to its client: datasets, queues and files."""

import tempfile

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from tests.eager.programs.support import (
    LARGE,
    compared,
    from_both_sides,
    normal,
)


@compared
def iterators(on):
    with on(0):
        dataset = tf.data.Dataset.range(9).map(lambda i: tf.cast(i, tf.float32) * 2).batch(2).prefetch(1)
        shuffled = iter(tf.data.Dataset.from_tensor_slices(normal(*LARGE)).shuffle(50, seed=1).batch(200))
        iterator, total = iter(dataset), tf.Variable(0.0)
        found = [next(iterator), tf.shape(next(shuffled))]
    step = tf.function(lambda iterator: total.assign_add(tf.reduce_sum(next(iterator))))

    @tf.function
    def use_up(iterator):
        for x in iterator:
            total.assign_add(tf.reduce_max(x))
        return total.read_value()

    found += from_both_sides(on, step, iterator)
    with on(0):
        found += [use_up(iterator).numpy(), tf.function(lambda: next(iter(dataset)))().numpy()]
        with pytest.raises(tf.errors.OutOfRangeError):
            step(iterator)
            context.async_wait()
        context.async_clear_error()
        iterator = iter(dataset)
    return [found, use_up(iterator)]


@compared
def the_clients_tables_and_queues(on):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [10, 20]), -1)
    queue = tf.queue.FIFOQueue(2, tf.int32, shapes=[])
    queue.enqueue_many([[2, 3]])
    return from_both_sides(on, tf.function(lambda: table.lookup(queue.dequeue() * 1) + 1))


@compared
def checkpoints(on):
    variables = []
    for task in range(2):
        with on(task):
            variables.append(tf.Variable(normal(*LARGE) + task))
    found = []
    for saved in (variables, variables[1:]):
        checkpoint = tf.train.Checkpoint(saved=list(saved))
        with tempfile.TemporaryDirectory() as folder:
            path = checkpoint.write(f"{folder}/checkpoint")
            saved[0].assign(saved[0] * 0)
            checkpoint.read(path).assert_consumed()
            found += [variable.numpy() for variable in saved]
    return found
