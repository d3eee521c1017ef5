"""Slices of a sharded variable are read, assigned and differentiated as those of a whole one."""

import numpy as np
import pytest
import tensorflow as tf

from tests import traced
from tests.large_models.conftest import MIB
from tests.large_models.support import ROWS, WIDTH, assert_as_in_tensorflow, register, table_values
from tests.server.support import refused

# The shards begin at the rows 0, 8 and 16.
KEYS = np.s_[
    0, -1, :9, 7:17, -20::7, ::-3, 17:5:-1, 5:5, 9:2, -99:99, :, ...,
    (3, 1), np.s_[6:10, ::-2], np.s_[:, 1], np.s_[:, 1:], np.s_[..., 2], np.s_[..., 9, 1, 2],
    np.s_[None, 20, ..., None], np.s_[None, :, 0], np.s_[:, None, :0],
]  # fmt: skip
SHAPE = (ROWS, 2, 3)


def numbered(like):
    return tf.reshape(tf.range(tf.size(like), dtype=tf.float32), tf.shape(like))


def test_reading(mesh):
    table, words = tf.Variable(table_values(shape=SHAPE)), tf.Variable([str(n) for n in range(ROWS)])

    def read():
        blocks = [tf.slice(table, *own) for own in [([7, 1, 0], [10, 1, -1]), ([0, 0, 1], [-1, 2, 1])]]
        return [table[key] for key in KEYS], blocks, (table * 2)[6:9], words[::-5], words[8]

    assert_as_in_tensorflow(mesh, read)


def test_assigning(mesh):
    tables = [tf.Variable(table_values(shape=SHAPE)) for _ in KEYS]

    def assign():
        for table, key in zip(tables, KEYS):
            table[key].assign(numbered(tf.zeros(table[key].shape)) - table[key])

    assert_as_in_tensorflow(mesh, assign)


def test_an_assigned_value_is_broadcast(mesh):
    table = tf.Variable(table_values())

    def assign(row):
        table[6:18:2].assign(row)
        table[1:, 0].assign(7.0)
        table[:, 3:].assign(row[:2])
        table[15:17].assign(row[:2, None])

    assert_as_in_tensorflow(mesh, assign, table_values(1, WIDTH))


def test_gradients(mesh):
    table = tf.Variable(table_values(shape=SHAPE))

    def step():
        with tf.GradientTape() as tape:
            parts = [table[key] for key in KEYS] + [tf.slice(table, [7, 1, 0], [10, 1, -1])]
            loss = tf.add_n([tf.reduce_sum(tf.sin(part) * part) for part in parts])
        table.assign_sub(0.01 * tape.gradient(loss, table))
        return loss

    assert_as_in_tensorflow(mesh, step)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_bounds_that_are_arguments(mesh, dtype):
    table = tf.Variable(table_values())

    def step(at, start, stop, stride):
        with tf.GradientTape() as tape:
            parts = [table[at], table[start:stop:stride], table[start::stride, at % 2], table[:stop:stride]]
            loss = tf.add_n([tf.reduce_sum(part * numbered(part)) for part in parts])
        table.assign_sub(1e-3 * tape.gradient(loss, table))
        table[start:stop:stride].assign(numbered(parts[1]))
        table[at, 1:].assign(parts[0][:-1])
        return parts

    ours, _, (remote,) = register(mesh, step, np.ones(4, dtype), 3)
    theirs, most = tf.function(step), np.iinfo(dtype).max
    for args in np.array(
        [
            [0, 7, 17, 1],
            [-1, -2, 3, -3],
            [8, 9, 2, 1],
            [-23, -most, most, 5],
            [22, most, -24, -1],
            [5, 2, 9, -1],
        ],
        dtype,
    ):
        for got, want in zip(ours(*args, remote), theirs(*map(tf.constant, args)), strict=True):
            traced.assert_close(got, want)
    for args in np.array([[ROWS, 0, 5, 1], [-ROWS - 1, 0, 5, 1], [0, 0, 5, 0]], dtype):
        with refused("INVALID_ARGUMENT"):
            ours(*args, remote)
    traced.assert_close(remote.read(), table.numpy())


def test_a_block_must_lie_within_the_table(mesh):
    table = tf.Variable(table_values())
    args = np.array([[3, 1], [-1, 2]])
    ours, _, remote = register(mesh, lambda begin, size: tf.slice(table, begin, size), args, 3)
    traced.assert_close(ours(*args, *remote)[0], tf.slice(table, *args))
    for start, count in [(20, 4), (-1, 1), (ROWS + 1, 0), (0, -2)]:
        with refused("INVALID_ARGUMENT", f"within the {ROWS} rows"):
            ours(np.array([start, 0]), np.array([count, 1]), *remote)


def test_slices_in_loops_and_branches(mesh):
    table = tf.Variable(table_values())

    def shift(count):
        columns = table[:, :2]
        for at in tf.range(count):
            table[at + 6].assign(tf.reduce_sum(table[at : at + 8], 0) * tf.reduce_max(tf.cumsum(columns)))
        return table[:, 1:3] if count > 2 else tf.ones([ROWS, 2])

    assert_as_in_tensorflow(mesh, shift, 4)


def test_no_worker_needs_room_for_the_table(mesh):
    table = tf.Variable(table_values(shape=(ROWS, 52 * MIB // 4 // ROWS)))

    def step(count):
        table[7:9].assign(table[:count] + table[-1])
        table[1:, 2].assign(1.0)
        return table[:, :3], table[5:, 0]

    assert_as_in_tensorflow(mesh, step, 2)


def test_each_shard_makes_its_own_rows_of_a_gradient(mesh):
    table = tf.Variable(table_values(shape=(ROWS, 1000)))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(table[7:9]))
        table.assign_sub(tape.gradient(loss, table))

    function, _, remote = register(mesh, step, [], 3)
    assert max(transfer.bytes or 0 for transfer in function.explain(*remote).transfers) <= 2 * 4000


def test_eager_code_slices_a_sharded_variable(mesh):
    theirs, scope = tf.Variable(table_values()), mesh.scope()
    with scope:
        ours = tf.Variable(table_values())
    scope.track(table=ours)
    scope.shard(ours, 3)

    def use(table):
        table[0].assign(tf.ones(WIDTH))
        table[tf.constant(6) : 18 : 5, 1:].assign(-1.0)
        with tf.GradientTape() as tape:
            parts = [table[::-4], table[:, 1], tf.gather_nd(table, [[22, 0], [6, 1]])]
            loss = tf.add_n([tf.reduce_sum(tf.square(part)) for part in parts])
        return [*parts, tape.gradient(loss, table), table]

    for got, want in zip(use(ours), use(theirs), strict=True):
        traced.assert_close(got.numpy(), want.numpy())
    assert len(scope.variables()["table"].shards) == 3
