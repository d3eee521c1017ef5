import functools

import numpy as np
import tensorflow as tf

from tests.kernels import oracle
from tests.kernels.oracle import against_tensorflow, integers, normal
from tests.kernels.xla.xla_inputs import CRASHES, long, numbers, scalars

case = functools.partial(oracle.case, skip=CRASHES)


def first_largest(value, index, other, other_index):
    wins = (value > other) | ((value == other) & (index < other_index))
    return tf.where(wins, value, other), tf.where(wins, index, other_index)


def scatter(x, indices, updates, function, **fields):
    axes = numbers("Scatter", **fields)
    attrs = {"update_computation": function, "dimension_numbers": axes, "indices_are_sorted": False}
    return case("XlaScatter", x, indices, updates, **attrs)


def window(x, initial, sizes, strides, spread, dilations, padding, function):
    return case(
        "XlaReduceWindow", x, initial, sizes, strides, spread, dilations, padding, computation=function
    )


ADD, MAX, AT_LEAST = scalars(lambda a, b: a + b), scalars(tf.maximum), scalars(lambda a, b: a >= b)
SKEWED, SECOND = scalars(lambda a, b: 2 * a - b), scalars(lambda a, b: b)
ARGMAX = scalars(first_largest, tf.float32, tf.int32, tf.float32, tf.int32)
ROWS = {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
POSITIONS = np.tile(np.arange(5, dtype=np.int32), (3, 1))
CASES = [
    case("XlaReduce", normal(3, 4, 2), 0.0, dimensions_to_reduce=[0, 2], reducer=ADD),
    case("XlaVariadicReduce", [normal(3, 4)], [-np.inf], dimensions_to_reduce=[1], reducer=MAX),
    case(
        "XlaVariadicReduceV2", [normal(3, 5), POSITIONS], [-np.inf, 0], dimensions_to_reduce=[1],
        reducer=ARGMAX,
    ),
    window(normal(2, 7, 6), -np.inf, [1, 3, 2], [1, 2, 1], [1] * 3, [1, 1, 2], [[0, 0], [1, 1], [0, 2]], MAX),
    case(
        "XlaSelectAndScatter", normal(3, 6), [1, 3], [1, 2], [[0, 0], [1, 1]], normal(3, 3), 0.0,
        select=AT_LEAST, scatter=ADD,
    ),
    scatter(normal(5, 3), np.int32([[1], [7], [1], [-1]]), normal(4, 3), ADD, index_vector_dim=1, **ROWS),
    *long(
        case("XlaReduce", normal(3, 4), -np.inf, dimensions_to_reduce=[1], reducer=MAX),
        case(
            "XlaReduce", integers(9, 3, 4), 0, dimensions_to_reduce=[0],
            reducer=scalars(lambda a, b: tf.where(a > b, a, b), tf.int32, tf.int32),
        ),
        window(normal(2, 7), 0.0, [1, 3], [1, 2], [1, 1], [1, 1], [[0, 0], [2, 0]], ADD),
        window(normal(2, 7), 0.0, [2, 3], [1, 2], [1, 2], [1, 1], [[0, 0], [-1, 2]], ADD),
        window(normal(2), 0.0, [3], [1], [1], [1], [[0, 0]], ADD),
        scatter(normal(5, 3), np.int32([4, 0]), normal(2, 3), SKEWED, index_vector_dim=1, **ROWS),
        scatter(normal(5, 3), np.int32([[4, 0]]), normal(2, 3), SECOND, index_vector_dim=0, **ROWS),
    ),
]  # fmt: skip
test_matches_tensorflow = against_tensorflow(CASES)
