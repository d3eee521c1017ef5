"""Compares a function on sharded variables with the same function in TensorFlow."""

import uuid

import numpy as np
import tensorflow as tf

from tests import traced

ROWS, WIDTH = 23, 5
IDS = np.array([[22, 0, 7], [8, 7, 15]])


def table_values(seed=0, shape=(ROWS, WIDTH)):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32)


def descend(weights, outputs):
    """Takes a step of gradient descent on some outputs, and returns them."""
    with tf.GradientTape() as tape:
        results = outputs()
        loss = tf.add_n([tf.reduce_mean(tf.sin(result)) for result in results])
    for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
        weight.assign_sub(0.01 * tf.convert_to_tensor(gradient))
    return results


def register(mesh, function, args, shards):
    """The function with its captured variables on the mesh, those with the table's rows in shards."""
    concrete = traced.trace(function, *map(tf.TensorSpec.from_tensor, map(tf.constant, args)))
    by_handle = {id(variable.handle): variable for variable in concrete.variables}
    local = [by_handle[id(tensor)] for tensor in concrete.captured_inputs]
    remote = [
        mesh.variable(uuid.uuid4().hex, v.numpy(), shards=shards if v.shape[:1] == [ROWS] else 1)
        for v in local
    ]
    return mesh.register(traced.library_of(concrete)), local, remote


def assert_as_in_tensorflow(mesh, function, *args, shards=3):
    ours, local, remote = register(mesh, function, args, shards)
    for _ in range(2):
        wanted = [t for t in tf.nest.flatten(tf.function(function)(*map(tf.constant, args))) if t is not None]
        for got, want in zip(ours(*args, *remote), wanted, strict=True):
            traced.assert_close(got, want)
    for theirs, mine in zip(local, remote):
        traced.assert_close(mine.read(), theirs.numpy())
