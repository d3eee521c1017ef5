"""Programs for TensorFlow's own client. Each takes `on`, which gives the device scope of a task.

A program that is `compared` runs on a cluster and then in the client alone, and both runs must agree.
"""

import numpy as np
import tensorflow as tf

PROGRAMS = {}
LONG = set()
LARGE = (300, 100)  # too large for the coordinator to hold


def on_cluster(program):
    PROGRAMS[program.__name__] = program
    return program


def compared(program):
    def compare(on):
        found, wanted = (tf.nest.flatten(program(scope)) for scope in (on, lambda task: tf.device(None)))
        assert len(found) == len(wanted) > 0
        for ours, theirs in zip(map(np.asarray, found), map(np.asarray, wanted)):
            if theirs.dtype.kind in "fc":
                np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)

    PROGRAMS[program.__name__] = compare
    return program


def long(program):
    LONG.add(program.__name__)
    return program


def normal(*shape):
    return tf.constant(np.random.default_rng(shape).standard_normal(shape), tf.float32)


def handle_named(name):
    return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=name)


def from_both_sides(on, function, *args):
    """Calls a function that the client cuts into components, and then one that a task gets whole."""
    cut = function(*args)
    with on(0):
        return [tf.nest.map_structure(np.array, cut), tf.nest.map_structure(np.array, function(*args))]
