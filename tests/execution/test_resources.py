"""Variables and tables that functions make, and rows that they update, on a mesh."""

import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from tests.kernels.oracle import normal
from tests.traced import assert_matches_tensorflow, on, register

ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
FLOAT, FLAG = tf.TensorSpec([]), tf.TensorSpec([], tf.bool)
raw = tf.raw_ops


def handle(name, container=""):
    return raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name=name, container=container)


def read(variable):
    return raw.ReadVariableOp(resource=variable, dtype=tf.float32)


def remote(mesh, function, *specs):
    def without_operations(*args):
        result = function(*args)
        return None if isinstance(result, tf.Operation) else result

    return register(mesh, without_operations, *specs)[0]


def code_of(call, *args):
    with pytest.raises(fnmesh.Error) as raised:
        call(*args)
    return raised.value.code.name


@pytest.mark.parametrize("name", ["counter", ""])
def test_a_named_variable_is_shared_between_functions_from_assignment_to_destruction(mesh, name):
    get = remote(mesh, lambda: read(handle(name)))
    exists = remote(mesh, lambda: raw.VarIsInitializedOp(resource=handle(name)))
    assign = remote(mesh, lambda x: raw.AssignVariableOp(resource=handle(name), value=x), FLOAT)
    add = remote(mesh, lambda x: raw.AssignAddVariableOp(resource=handle(name), value=x), FLOAT)
    destroy = remote(mesh, lambda: raw.DestroyResourceOp(resource=handle(name), ignore_lookup_error=False))
    for _ in range(2):
        assert exists() == [False]
        assert (code_of(get), code_of(add, 1), code_of(destroy)) == (
            "FAILED_PRECONDITION",
            *["NOT_FOUND"] * 2,
        )
        assign(2)
        add(3)
        assert (exists(), get()) == ([True], [5])
        destroy()


def test_containers_keep_equal_names_apart(mesh):
    remote(mesh, lambda: raw.AssignVariableOp(resource=handle("v", "a"), value=1.0))()
    assert remote(mesh, lambda: read(handle("v", "a")))() == [1]
    assert code_of(remote(mesh, lambda: read(handle("v", "b")))) == "FAILED_PRECONDITION"


def test_an_anonymous_variable_is_new_at_each_execution(mesh):
    def use(x):
        first, second = handle(ANONYMOUS), handle(ANONYMOUS)
        was_set = raw.VarIsInitializedOp(resource=first)
        raw.AssignVariableOp(resource=first, value=x)
        raw.AssignVariableOp(resource=second, value=-x)
        for _ in tf.range(3):
            inner = handle(ANONYMOUS)
            was_set |= raw.VarIsInitializedOp(resource=inner)
            raw.AssignVariableOp(resource=inner, value=x)
            raw.AssignAddVariableOp(resource=first, value=read(inner))
        return was_set, read(first), read(second)

    function = remote(mesh, use, FLOAT)
    assert [function(x) for x in (1, 2)] == [[False, 4, -1], [False, 8, -2]]
    assert not mesh.variables
    assert code_of(remote(mesh, lambda: read(handle(ANONYMOUS)))) == "FAILED_PRECONDITION"


def test_a_table_lives_where_it_is_placed_and_forgets_a_failed_call(mesh):
    def table():
        return raw.MutableHashTableV2(key_dtype=tf.string, value_dtype=tf.int64, shared_name="ids")

    def find(keys):
        return raw.LookupTableFindV2(table_handle=table(), keys=keys, default_value=np.int64(-1))

    def insert(keys, succeeds):
        with on(1):
            ids = table()
        values = tf.range(tf.size(keys, tf.int64)) + raw.LookupTableSizeV2(table_handle=ids)
        raw.LookupTableInsertV2(table_handle=ids, keys=keys, values=values)
        with on(0):
            tf.Assert(succeeds & (raw.LookupTableSizeV2(table_handle=ids) > 0), ["refused"])

    keys = tf.TensorSpec([None], tf.string)
    insert, find = remote(mesh, insert, keys, FLAG), remote(mesh, find, keys)
    insert(["a", "b"], True)
    assert code_of(insert, ["a", "c"], False) == "INVALID_ARGUMENT"
    insert(["d"], True)
    assert find(["a", "b", "c", "d"])[0].tolist() == [0, 1, -1, 2]
    assert "/task:1/" in mesh.variables["ids"].device


@pytest.mark.parametrize("rows", [4, 4096])
def test_updating_rows_leaves_earlier_reads_alone_and_a_failure_leaves_the_rows(mesh, rows):
    table, snapshot = (tf.Variable(normal(rows, 8, seed=seed)) for seed in (0, 1))
    table.task = snapshot.task = 0

    def update(ids, keeps):
        before = tf.gather(table, ids)
        if keeps:
            snapshot.assign(table)
        table.scatter_add(tf.IndexedSlices(tf.ones([3, 8]), ids))
        return before, tf.gather(table, ids), tf.gather(snapshot, ids)

    calls = [([0, 2, 2], False), ([1, 2, 3], True), ([1, 1, rows], False), ([3, 2, 1], False)]
    assert_matches_tensorflow(mesh, update, *calls)


def test_a_whole_read_is_a_snapshot_and_a_late_failure_undoes_a_scatter(mesh):
    table = tf.Variable(np.zeros((4096, 8), np.float32))

    def update(succeeds):
        before = table.read_value()
        table.scatter_add(tf.IndexedSlices(tf.ones([1, 8]), [5]))
        tf.Assert(succeeds & (tf.gather(table, 5)[0] > 0), ["refused"])
        return before

    function, (variable,), _ = register(mesh, update, FLAG)
    reads = [function(True, variable)[0] for _ in range(3)]
    assert code_of(function, False, variable) == "INVALID_ARGUMENT"
    assert [values.sum() for values in [*reads, variable.read()]] == [0, 8, 16, 24]


def test_a_loop_updates_the_rows_of_a_large_variable(mesh):
    table = tf.Variable(normal(4096, 8))

    def update(ids):
        for i in tf.range(len(ids)):
            table.scatter_update(tf.IndexedSlices(tf.gather(table, ids[i] // 2) + 1, ids[i]))
        table.scatter_sub(tf.IndexedSlices(tf.ones([4, 8]), ids))
        return tf.gather(table, ids)

    assert_matches_tensorflow(mesh, update, ([2, 4, 8, 4],), ([8, 16, 4096, 1],), ([8, 16, 0, 1],))
