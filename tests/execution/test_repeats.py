"""Stages with ops that only NumPy has: work that they repeat, and branches that the host drives."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.kernels.registry import BoundKernel
from tests.execution.direct import Direct

TEXTS = tf.TensorSpec([None], tf.string)
INTEGERS = tf.TensorSpec([None], tf.int64)


@pytest.fixture
def runs(monkeypatch):
    """How often each op's kernel has run."""
    counts, call = collections.Counter(), BoundKernel.__call__

    def counting(self, *args):
        counts[self._kernel.op] += 1
        return call(self, *args)

    monkeypatch.setattr(BoundKernel, "__call__", counting)
    return counts


def test_a_chain_that_is_written_twice_runs_once(runs):
    def words(x):
        return tf.strings.split(tf.strings.regex_replace(x, "b+", " "), " ")

    Direct(lambda x: (words(x), words(x)), TEXTS).check([b"abba c", b"", b"cab"])
    assert runs["StaticRegexReplace"] == runs["StringSplitV2"] == 1


def test_nodes_that_differ_in_an_attribute_a_constant_or_an_output_stay_apart():
    def variants(x):
        values, places = tf.unique(tf.strings.length(x))
        return (
            [tf.strings.regex_replace(x, "a", rewrite) for rewrite in ("b", "c")],
            [tf.strings.join([x, suffix]) for suffix in ("b", "b\0", "c")],
            [tf.cast(tf.strings.length(x), dtype) for dtype in (tf.int8, tf.int64)],
            [tf.where(integers > least) for integers in (values, places) for least in (0, 1)],
        )

    Direct(variants, TEXTS).check([b"aa", b"a", b"", b"aa"])


def test_each_random_op_draws_its_own_numbers():
    def draws(x):
        return [tf.random.uniform(tf.shape(tf.where(x)), 0, 1 << 40, tf.int64) for _ in range(2)]

    first, second = Direct(draws, INTEGERS)(np.ones(4, np.int64))
    assert (first != second).all()


def test_a_second_read_sees_the_write_before_it():
    variable = tf.Variable([1, 0, 0])

    def before_and_after(x):
        before = tf.where(variable)
        variable.assign(x)
        return before, tf.where(variable)

    before, after = Direct(before_and_after, tf.TensorSpec([None], tf.int32))([0, 1, 1])
    assert (before.tolist(), after.tolist()) == ([[0]], [[1], [2]])


def test_a_branch_takes_row_splits_of_every_length_in_the_same_sessions(engines):
    def row_of_each_word(x, splits):
        def labelled():
            return tf.strings.join([x, tf.as_string(tf.ragged.row_splits_to_segment_ids(splits))])

        return tf.cond(tf.size(x) > 0, labelled, lambda: x)

    direct = Direct(row_of_each_word, TEXTS, INTEGERS)
    built = set()
    for rows in range(1, 6):
        direct.check([b"a"] * 2 * rows, 2 * np.arange(rows + 1))
        built.add(engines.sessions)
    assert len(built) == 1
