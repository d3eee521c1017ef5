"""Ragged reductions, assertions and one-hot codes stay inside one session."""

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.errors import Error
from tests.execution.direct import Direct

ROWS = tf.TensorSpec([None, 3])
INTEGERS = tf.TensorSpec([None], tf.int64)
TEXTS = tf.TensorSpec([None], tf.string)


def rows(count):
    return np.random.default_rng(count).standard_normal((count, 3), np.float32)


def ragged(reduce, validate):
    return lambda x, splits: reduce(tf.RaggedTensor.from_row_splits(x, splits, validate=validate), 1)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_mean_of_ragged_rows_is_one_session_without_branches_for_its_checks(engines, dtype):
    direct = Direct(ragged(tf.reduce_mean, validate=True), ROWS, tf.TensorSpec([None], dtype))
    for splits in ([0, 2, 5], [0, 0, 3, 3, 3, 4, 4], [0, 0], [0, 70]):
        direct.check(rows(splits[-1]), np.array(splits, dtype))
    engines.assert_one_session()
    assert not engines.onnx_ops["If"]
    for splits in ([1, 4], [0, 3], [0, 5], [0, 3, 2, 4], [0, 1 << 30], [0], []):
        direct.check(rows(4), np.array(splits, dtype))


@pytest.mark.parametrize("reduce", [tf.reduce_sum, tf.reduce_max])
def test_row_splits_that_nothing_checks_mean_what_they_do_in_tensorflow(reduce):
    direct = Direct(ragged(reduce, validate=False), ROWS, INTEGERS)
    for splits in ([0, 1, 4], [2, 3, 6], [-4, -1, 0], [0, 3, 2, 3], [0, 3, 2, 4], [0, 3], [0, 5], [0], []):
        direct.check(rows(4), np.int64(splits))


def test_a_repeat_that_only_resembles_row_ids_keeps_its_meaning():
    def sums(x, splits):
        count = tf.shape(splits, tf.int64)[-1] - 1
        ids = tf.repeat(tf.range(count), splits[1:] - splits[:-1], axis=0)
        others = tf.repeat(tf.range(count), splits[1:] - (splits // 2 * 2)[:-1], axis=0)
        return ids, [tf.math.unsorted_segment_sum(x[: len(y)], y, count) for y in (ids, others)]

    Direct(sums, ROWS, INTEGERS).check(rows(9), np.int64([0, 1, 3, 6]))


def test_a_failed_assertion_shows_its_data():
    def checked(x):
        tf.Assert(tf.reduce_all(x < 5), ["too large:", x])
        return x + 1

    direct = Direct(checked, INTEGERS)
    direct.check(np.int64([1, 2]))
    with pytest.raises(Error, match=r"too large:.*1 7"):
        direct(np.int64([1, 7]))


def test_a_branch_that_asserts_something_else_than_its_condition_stays_a_branch():
    def checked(x):
        small, some = tf.reduce_all(x < 5), tf.size(x) > 1

        def otherwise():
            with tf.control_dependencies([tf.raw_ops.Assert(condition=some, data=[x])]):
                return tf.identity(x)

        return tf.cond(small, lambda: x, otherwise)

    direct = Direct(checked, INTEGERS)
    for x in ([1], [7, 8], [7]):
        direct.check(np.int64(x))


def test_codes_of_features_that_the_host_prepares_in_turns_share_one_session(engines):
    def encode(words, numbers):
        first = tf.strings.to_hash_bucket_fast(words, 4)
        second = tf.strings.to_hash_bucket_fast(tf.as_string(numbers + 1), 6)
        codes = [
            tf.math.bincount(ids[:, None], minlength=size, maxlength=size, axis=-1, dtype=tf.float32)
            for ids, size in ((first, 4), (second, 6), (numbers, 3))
        ]
        return tf.concat(codes, 1) @ rows(13)

    direct = Direct(encode, TEXTS, INTEGERS)
    for count in (1, 5):
        direct.check([b"a" * size for size in range(count)], np.arange(count))
    engines.assert_one_session()
    direct.check([b"a"], np.int64([-1]))


@pytest.mark.parametrize(("least", "most"), [(2, 5), (4, 4), (0, 0)])
def test_a_count_has_as_many_bins_as_its_bounds_allow(least, most):
    direct = Direct(lambda x: tf.math.bincount(x, minlength=least, maxlength=most, axis=-1), INTEGERS)
    for x in ([0], [3, 3, 1], [9, 0], []):
        direct.check(np.int64(x))


@pytest.mark.parametrize("width", [8, 33, 4096, 1 << 16])
def test_rows_with_one_id_are_all_added_however_many_there_are(engines, width):
    def sums(x, ids):
        by_position = tf.tensor_scatter_nd_add(tf.ones([2, width]), ids[:, None], x[2:])
        return tf.math.unsorted_segment_sum(x[2:], ids, 2), by_position

    direct = Direct(sums, tf.TensorSpec([None, width]), INTEGERS)
    most = (1 << 17) // width  # the rows that ScatterND takes, whose threads would lose some of more
    for count in (0, 1, most, most + 1, 5 * most + 3):
        x, ids = np.ones((count + 2, width), np.float32), np.ones(count, np.int64)
        for _ in range(10):
            assert [set(np.unique(own[1])) for own in direct(x, ids)] == [{count}, {count + 1}]
        direct.check(x, np.arange(count) % 2)
    engines.assert_one_session()


@pytest.mark.parametrize(
    ("rows", "segments", "leaves"), [(None, 99, False), (None, 9999, True), (9999, 9, True)]
)
def test_a_sum_of_many_rows_leaves_the_session(engines, rows, segments, leaves):
    def sums(x, ids):
        return tf.math.unsorted_segment_sum(tf.tanh(x @ np.eye(16, dtype="f")), ids, segments)

    direct = Direct(sums, tf.TensorSpec([rows, 16]), tf.TensorSpec([rows], tf.int64), engine="onnx")
    rng = np.random.default_rng(0)
    for ids in (rng.integers(-1, segments, 9999), np.full(9999, segments)):
        direct.check(rng.random((9999, 16), np.float32), ids)
    assert any("many rows" in reason for reason in engines.refusals.values()) == leaves


@pytest.mark.parametrize("places", [None, 3])
def test_sums_of_wide_rows_agree_on_empty_mismatched_and_wrong_ids(engines, places):
    rng, wide = np.random.default_rng(0), tf.TensorSpec([None, 2, 4])
    directs = [
        Direct(function, tf.TensorSpec([places, 2, 4]), wide, INTEGERS)
        for function in (
            lambda x, new, ids: tf.math.unsorted_segment_sum(-abs(-new), ids, tf.shape(x)[0]) * 2 + x,
            lambda x, new, ids: tf.tensor_scatter_nd_add(x, ids[:, None], -abs(-new)) * 2 + x,
        )
    ]
    for _ in range(150):
        slots, count = places or rng.integers(4), rng.integers(4)
        x, new = (rng.random((n, 2, 4), np.float32) for n in (slots, count + (rng.random() < 0.2)))
        ids = rng.choice([0, 0, 0, 1, 1, 2, -1, 1 << 40], count)
        for direct in directs:
            direct.check(x, new, ids)
    assert any("many rows" in reason for reason in engines.refusals.values()) == (places is None)
