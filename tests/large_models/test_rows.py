"""Searches, running sums, splits and broadcasts down the rows give what they give on a whole variable."""

import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from tests.large_models.conftest import MIB
from tests.large_models.support import (
    IDS,
    ROWS,
    WIDTH,
    assert_as_in_tensorflow,
    descend,
    register,
    table_values,
)
from tests.traced import library_of, trace

QUERIES = table_values(2, (2, WIDTH))


def test_searches_find_the_first_of_equal_rows(mesh):
    table, cube = (tf.Variable(np.round(table_values(1, (ROWS, *rest)) * 3)) for rest in ([WIDTH], [2, 3]))
    counts = tf.Variable(np.arange(ROWS) % 9)

    def search(count):
        return [
            *(find(value) for find in (tf.argmax, tf.argmin) for value in (table, cube, counts)),
            tf.argmax(tf.transpose(cube, [2, 0, 1]), -2, tf.int32),
            tf.argmax(table > 3),
            tf.math.top_k(counts, count),
            tf.math.top_k(tf.transpose(table), count, index_type=tf.int64),
            tf.math.top_k(tf.transpose(cube), 2),
            tf.argsort(counts, stable=True),
        ]

    for count in (0, 3, ROWS):
        assert_as_in_tensorflow(mesh, search, count)
    function, _, remote = register(mesh, search, [0], 3)
    with pytest.raises(fnmesh.Error, match=str(ROWS)):
        function(ROWS + 1, *remote)


def test_searches_treat_nan_as_tensorflow_does(mesh):
    values = table_values()
    values[0, 0] = values[8, 1] = values[:8, 2] = values[:, 3] = np.nan
    values[:, 4] = -np.inf
    table = tf.Variable(values)
    assert_as_in_tensorflow(mesh, lambda: [tf.argmax(table), tf.argmin(table)])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
def test_running_totals_and_their_gradients(mesh, exclusive, reverse):
    table, vector = tf.Variable(table_values()), tf.Variable(table_values(1, [ROWS]))

    def outputs():
        totals = [tf.cumsum(table, 0, exclusive, reverse), tf.math.cumprod(vector, -1, exclusive, reverse)]
        return [tf.gather(total, np.arange(ROWS)) / ROWS for total in totals]

    assert_as_in_tensorflow(mesh, lambda: descend([table, vector], outputs))


def test_a_running_sum_of_halves_is_rounded_as_without_shards(mesh):
    table = tf.Variable(table_values().astype(np.float16))
    sums = []
    for shards in (1, 3):
        function, _, remote = register(mesh, lambda: tf.gather(tf.cumsum(table), IDS), [], shards)
        sums.append(function(*remote))
    np.testing.assert_array_equal(*sums)


def test_pieces_and_padded_tables_and_their_gradients(mesh):
    table, vector = tf.Variable(table_values()), tf.Variable(table_values(1, [ROWS]))

    def outputs():
        first, none, users, items = tf.split(table, [1, 0, 9, -1])
        padded = tf.pad(table, [[1, 2], [0, 1]], constant_values=2.0)
        return [
            tf.concat([none, first + QUERIES], 0),
            tf.gather(users, [8, 0]),
            tf.matmul(users, items, transpose_b=True),
            *tf.split(vector, [20, 3]),
            *tf.split(tf.pad(table, [[0, 1], [0, 0]]), 4),
            tf.gather(padded, [0, 1, 8, 9, ROWS, ROWS + 2]),
        ]

    assert_as_in_tensorflow(mesh, lambda: descend([table, vector], outputs))


def test_distances_to_every_row_and_their_gradients(mesh):
    table, ids = tf.Variable(table_values()), IDS[0]

    def outputs(queries):
        distances = tf.reduce_sum(tf.square(queries[:, None] - table), -1)
        return [
            distances,
            tf.gather(table, tf.argmin(distances, 1)),
            tf.math.top_k(-tf.norm(tf.gather(table, ids)[:, None] + 1 - table, axis=2), 3).values,
            tf.reduce_max(tf.expand_dims(table, 0) * tf.expand_dims(queries, 1), 1),
            tf.reduce_mean(table * tf.ones([2, 3, 1, 1]), [1, 2]),
        ]

    assert_as_in_tensorflow(mesh, lambda x: descend([table], lambda: outputs(x)), QUERIES)


def test_an_operand_with_more_axes_than_can_be_told_needs_them_stated(mesh):
    table = tf.Variable(table_values())

    def scores(state):
        return tf.reduce_sum(state(tf.roll(QUERIES[:, None], 1, 0)) * table, -1)

    function, _, remote = register(mesh, lambda: scores(tf.identity), [], 3)
    with pytest.raises(fnmesh.Error, match="state their number"):
        function(*remote)
    assert_as_in_tensorflow(mesh, lambda: scores(lambda x: tf.ensure_shape(x, [None] * 3)))


def test_a_vector_comes_together_where_an_op_needs_it_whole(mesh):
    vector, table = tf.Variable(table_values(1, [ROWS])), tf.Variable(table_values())

    def outputs():
        shares = tf.nn.softmax(vector)
        return [
            shares,
            vector * 2,
            tf.reduce_prod(vector),
            tf.boolean_mask(table, vector > 1),
            tf.stack([vector, shares], 1),
            tf.gather(vector, tf.searchsorted(tf.cumsum(vector), [3.0, 9.0])),
        ]

    assert_as_in_tensorflow(mesh, lambda: descend([vector, table], outputs))


def test_gradients_of_a_vector_that_is_broadcast(mesh):
    table, vector = tf.Variable(table_values(0, [ROWS, ROWS])), tf.Variable(table_values(1, [ROWS]))

    def outputs():
        scaled = (table - tf.reduce_mean(table, 0)) * vector
        return [
            tf.reduce_sum(tf.reduce_max(table, 0, keepdims=True) * vector, 0),
            tf.gather(tf.reduce_mean(table * 2, 0, keepdims=True), [0, 0]),
            tf.reduce_sum(tf.concat([scaled, table_values(2, [ROWS, 2])], 1), 0),
        ]

    assert_as_in_tensorflow(mesh, lambda: descend([table, vector], outputs))


def test_a_gradient_whose_axes_cannot_be_told_needs_the_vector_whole(mesh):
    vector = tf.Variable(table_values(1, [ROWS]))

    def step(read):
        return descend([vector], lambda: [tf.gather(table_values(0, [ROWS, ROWS]) * read() * read(), IDS)])

    function, _, remote = register(mesh, lambda: step(lambda: vector), [], 3)
    with pytest.raises(fnmesh.Error, match=r"write `variable\[:\]`"):
        function(*remote)
    assert_as_in_tensorflow(mesh, lambda: step(lambda: vector[:]))


def test_a_table_that_no_worker_could_hold_is_searched_and_split(mesh):
    values = table_values(shape=(50 * MIB // 256, 64))
    table = mesh.variable("large", values, shards=12)

    def use(handle):
        rows = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
        return tf.argmax(rows), tf.gather(tf.split(rows, [100, -1], num=2)[1], [0, 150_000])

    function = mesh.register(library_of(trace(use, tf.TensorSpec([], tf.resource))))
    best, rows = function(table)
    np.testing.assert_array_equal(best, values.argmax(0))
    np.testing.assert_array_equal(rows, values[[100, 150_100]])
