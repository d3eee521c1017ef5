"""NumPy works out what follows from a function's constants once, and all else in every run."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.kernels.registry import BoundKernel
from tests.execution.direct import Direct


@pytest.fixture
def runs(monkeypatch):
    """How often each op's kernel has run."""
    counts, run = Counter(), BoundKernel.__call__

    def counted(self, *args):
        counts[self._kernel.op] += 1
        return run(self, *args)

    monkeypatch.setattr(BoundKernel, "__call__", counted)
    return counts


@pytest.mark.parametrize(("size", "times"), [(8, 1), (10_000, 3)])
def test_a_constant_is_kept_only_if_it_is_small(runs, size, times):
    direct = Direct(lambda x: x + tf.reduce_max(tf.sin(tf.range(float(size)))), tf.TensorSpec([2]))
    for step in range(3):
        direct.check(np.float32([step, 1]))
    assert (runs["Sin"], runs["Max"], runs["AddV2"]) == (times, 1, 3)


def test_random_numbers_and_errors_come_again():
    noise = Direct(lambda: tf.random.uniform([4]) * 2)
    assert (noise()[0] != noise()[0]).any()
    failing = Direct(lambda x: x + tf.raw_ops.FloorDiv(x=1, y=0), tf.TensorSpec([], tf.int32))
    for _ in range(2):
        failing.check(1)
