"""`tf.nn.safe_embedding_lookup_sparse` is one op, and whatever only resembles it keeps its meaning."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.execution.split import simplified
from fnmesh_worker.kernels.sparse.embeddings import SPARSE_LOOKUP
from tests.execution.direct import Direct
from tests.kernels.oracle import normal

TABLE = normal(9, 4)


def traced(lookup, rank=2, dtype=tf.int64):
    specs = (
        tf.TensorSpec([None, rank], tf.int64),
        tf.TensorSpec([None], dtype),
        tf.TensorSpec([rank], tf.int64),
    )
    return Direct(lambda *parts: lookup(tf.SparseTensor(*parts)), *specs)


def ops_of(direct):
    return [
        node.op for node in simplified(direct.graph).nodes if node.op not in ("Const", "Identity", "NoOp")
    ]


def random_ids(rng, rank=2, dtype=np.int64):
    """Rows are empty, full or in between, some ids are negative, and the entries may be out of order."""
    shape = rng.integers(1, 5, rank)
    indices = np.argwhere(rng.random(shape) < rng.choice([0, 0.3, 0.7, 1]))
    indices = rng.permutation(indices) if rng.random() < 0.3 else indices
    return indices, rng.integers(rng.choice([-3, 0]), len(TABLE), len(indices)).astype(dtype), shape


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize(("rank", "dtype"), [(2, np.int64), (3, np.int32)])
@pytest.mark.parametrize("reader", ["ResourceGather", "GatherV2", "ReadVariableOp"])
def test_a_lookup_is_one_op_that_agrees_with_tensorflow(combiner, rank, dtype, reader):
    variable = tf.Variable(TABLE)

    def lookup(ids):
        table = variable if reader == "ResourceGather" else variable.value()
        # For a table on another device, TensorFlow first gathers the rows of the distinct ids.
        with tf.device(table.device if reader == "ReadVariableOp" else "/job:localhost/device:CPU:0"):
            return tf.nn.safe_embedding_lookup_sparse(table, ids, combiner=combiner)

    direct = traced(lookup, rank, dtype)
    assert any(node.op == "Unique" for node in direct.graph.nodes) == (reader != "ReadVariableOp")
    assert set(ops_of(direct)) <= {SPARSE_LOOKUP, "ReadVariableOp", "DisableCopyOnRead"}
    rng = np.random.default_rng(0)
    for _ in range(30):
        direct.check(*random_ids(rng, rank, dtype))


@pytest.mark.parametrize(
    ("indices", "ids", "shape"),
    [
        ([], [], [0, 0]),
        ([], [], [3, 0]),
        ([[0, 0]], [9], [1, 1]),
        ([[1, 0]], [2], [1, 1]),
        ([[-1, 0]], [2], [1, 1]),
        ([[0, 0], [0, 1], [5, 0]], [2, 3, 4], [2, 2]),
        ([[0, 0], [5, 0]], [2, -1], [2, 2]),
        ([[0, 7]], [2], [1, 1]),
        ([[0, 0]], [2, 3], [1, 2]),
        ([[0, 0]], [2, -1], [1, 2]),
        ([[0, 0], [1, 0]], [2], [2, 1]),
        ([], [], [-1, 1]),
    ],
)
def test_odd_ids_give_tensorflows_result_or_error(indices, ids, shape):
    table = tf.Variable(TABLE)
    direct = traced(lambda ids: tf.nn.safe_embedding_lookup_sparse(table, ids))
    assert SPARSE_LOOKUP in ops_of(direct)
    direct.check(np.int64(indices).reshape(-1, 2), np.int64(ids), np.int64(shape))


@pytest.mark.parametrize("rank", [2, 3])
def test_the_column_of_a_linear_model_is_one_op_too(rank):
    table = tf.Variable(TABLE)

    def lookup(ids):
        flat = tf.sparse.reshape(ids, [tf.shape(ids)[0], -1])
        return tf.nn.safe_embedding_lookup_sparse(table, flat, combiner="sum")

    direct = traced(lookup, rank)
    assert ops_of(direct) == [SPARSE_LOOKUP]
    rng = np.random.default_rng(2)
    for _ in range(30):
        direct.check(*random_ids(rng, rank))
    for shape in ([0, 2, 2], [2, 0, 2], [0, 0, 0]):
        direct.check(np.zeros((0, rank), np.int64), np.int64([]), np.int64(shape[:rank]))


def weighted(lookup, dtype=tf.int64, floats=tf.float32):
    """Traces a function of sparse ids and their weights, which are its last argument."""
    specs = [tf.TensorSpec(*spec) for spec in (([None, 2], tf.int64), ([None], dtype), ([2], tf.int64))]
    return Direct(
        lambda indices, ids, shape, weights: lookup(
            tf.SparseTensor(indices, ids, shape), tf.SparseTensor(indices, weights, shape)
        ),
        *specs,
        tf.TensorSpec([None], floats),
    )


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize(
    ("has_weights", "max_norm", "shards", "dtype", "floats"),
    [
        (True, None, 1, np.int64, np.float32),
        (False, 1.5, 1, np.int32, np.float32),
        (False, None, 3, np.int32, np.float32),
        (True, 1.3, 4, np.int64, np.float64),
    ],
)
def test_weights_a_largest_norm_and_shards_are_part_of_the_op(
    combiner, has_weights, max_norm, shards, dtype, floats
):
    values = TABLE.astype(floats)
    values[3], values[7, 1] = 0, np.inf
    table = [tf.Variable(part) for part in np.array_split(values, shards)]
    direct = weighted(
        lambda ids, weights: tf.nn.safe_embedding_lookup_sparse(
            table, ids, weights if has_weights else None, combiner, max_norm=max_norm
        ),
        dtype,
        floats,
    )
    assert set(ops_of(direct)) <= {SPARSE_LOOKUP, "ReadVariableOp"}
    rng = np.random.default_rng(3)
    for _ in range(30):
        indices, ids, shape = random_ids(rng, dtype=dtype)
        ids += rng.random() < 0.2  # which may be too large
        weights = rng.choice([2, 0.5, 1.25, 3, 0, -1, np.nan, np.inf, 1e-30], len(ids))
        direct.check(indices, ids, shape, weights.astype(floats))


def test_counts_of_ids_and_weights_that_differ_give_tensorflows_result_or_error():
    table = tf.Variable(TABLE)
    direct = weighted(lambda ids, weights: tf.nn.safe_embedding_lookup_sparse(table, ids, weights))
    assert SPARSE_LOOKUP in ops_of(direct)
    for ids, weights in itertools.product([[], [2], [-1], [2, -1], [-1, 2], [2, 3, 4]], range(4)):
        indices = np.int64([[0, 0], [1, 0], [1, 1]])[: len(ids)]
        direct.check(indices, np.int64(ids), np.int64([2, 2]), np.ones(weights, np.float32))


def test_shards_of_unusual_sizes_are_read_as_tensorflow_reads_them():
    table = [tf.Variable(TABLE[:2]), tf.Variable(TABLE[2:])]
    direct = traced(lambda ids: tf.nn.safe_embedding_lookup_sparse(table, ids))
    assert ops_of(direct) == [SPARSE_LOOKUP]
    for only in range(len(TABLE) + 1):
        direct.check(np.int64([[0, 0]]), np.int64([only]), np.int64([1, 1]))


def with_gradient(table, ids):
    with tf.GradientTape() as tape:
        combined = tf.nn.safe_embedding_lookup_sparse(table, ids)
    return combined, tf.convert_to_tensor(tape.gradient(combined, table))


OTHERS = {
    "weights": lambda table, ids: tf.nn.safe_embedding_lookup_sparse(
        table, ids, ids.with_values(tf.cast(ids.values, tf.float32) - 1)
    ),
    "max_norm": lambda table, ids: tf.nn.safe_embedding_lookup_sparse(table, ids, max_norm=0.5),
    "partitioned": lambda table, ids: tf.nn.safe_embedding_lookup_sparse([table[:5], table[5:]], ids),
    "default_id": lambda table, ids: tf.nn.safe_embedding_lookup_sparse(table, ids, default_id=0),
    "varying_norm": lambda table, ids: tf.nn.safe_embedding_lookup_sparse(
        table, ids, max_norm=tf.cast(ids.dense_shape[0], tf.float32) / 2
    ),
    "interleaved_shards": lambda table, ids: tf.compat.v1.nn.safe_embedding_lookup_sparse(
        [table[:5], table[5:]], ids, partition_strategy="mod"
    ),
    "gradient": with_gradient,
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_lookups_agree_with_tensorflow(name):
    table = tf.Variable(TABLE)
    direct = traced(lambda ids: OTHERS[name](table, ids))
    rng = np.random.default_rng(1)
    for _ in range(10):
        direct.check(*random_ids(rng))
