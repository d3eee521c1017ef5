"""What may run on the event loop. The deadline here is far off, so only unforeseeable work is refused."""

import time

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker import inline_budget
from fnmesh_worker.execution import cost_estimate
from fnmesh_worker.kernels.tokenizers import flat_models
from fnmesh_worker.plans.contention import Contention
from tests.execution.direct import Direct

IDS = tf.TensorSpec([None], tf.int32)
TEXTS = tf.TensorSpec([None], tf.string)
COUNT = tf.TensorSpec([], tf.int32)


def run_inline(direct, *args, seconds=1000):
    """The results, or None if the work was refused."""
    token = inline_budget.DEADLINE.set(time.perf_counter() + seconds)
    try:
        return direct(*args)
    except inline_budget.OverBudgetError:
        return None
    finally:
        inline_budget.DEADLINE.reset(token)


def test_a_gather_may_grow_a_little_but_not_a_lot():
    table = tf.Variable(np.arange(20_000, dtype=np.float32).reshape(-1, 2))
    direct = Direct(table.sparse_read, IDS, budgeted=True)
    assert run_inline(direct, np.arange(10, dtype=np.int32)) is None
    direct(np.arange(10, dtype=np.int32))
    for count in (10, 13, 8):
        ids = np.arange(count, dtype=np.int32)
        np.testing.assert_array_equal(run_inline(direct, ids)[0], table.numpy()[ids])
    assert run_inline(direct, np.arange(5000, dtype=np.int32)) is None
    assert run_inline(direct, np.arange(8, dtype=np.int32), seconds=0) is None


def test_a_small_run_does_not_make_a_step_forget_a_large_one():
    table = tf.Variable(np.zeros((1000, 2), np.float32))
    direct = Direct(table.sparse_read, IDS, budgeted=True)
    direct(np.arange(1000, dtype=np.int32))
    for count in (1, 900, 2, 1000):
        assert run_inline(direct, np.arange(count, dtype=np.int32))[0].shape == (count, 2)


def test_growth_that_only_the_data_shows_is_refused():
    table = tf.Variable(np.zeros((1000, 8), np.float32))
    direct = Direct(lambda ids: table.sparse_read(tf.unique(ids).y), IDS, budgeted=True)
    direct(np.zeros(1000, np.int32))
    assert run_inline(direct, np.ones(1000, np.int32))[0].shape == (1, 8)
    assert run_inline(direct, np.arange(1000, dtype=np.int32)) is None


def test_a_new_value_for_a_shape_is_refused():
    direct = Direct(lambda n: tf.fill([n], 1.0), COUNT, budgeted=True)
    direct(3)
    assert run_inline(direct, 3)[0].shape == (3,)
    assert run_inline(direct, 1 << 20) is None


def test_text_runs_inline_only_while_it_is_short():
    direct = Direct(lambda x: tf.strings.to_hash_bucket_fast(tf.strings.lower(x), 9), TEXTS, budgeted=True)
    assert cost_estimate.is_foreseeable(direct.inlined)
    direct(["A" * 100])
    np.testing.assert_array_equal(run_inline(direct, ["b" * 200, "C"]), direct(["B" * 200, "c"]))
    assert run_inline(direct, ["a" * 8000]) is None
    for texts in (["a" * 9000], [""] * 9000):
        direct(texts)
        assert run_inline(direct, texts) is None


def test_no_tokenizer_is_read_inline():
    cache, model = flat_models.ModelCache("test", lambda fields: "read"), np.zeros(16, np.uint8)

    def read():
        with cache.open(model) as found:
            return found

    assert run_inline(read) is None
    read()
    assert run_inline(read) == "read"


def test_calls_are_alone_until_one_meets_another():
    contention = Contention()

    def is_alone(began, seconds):
        answer = contention.on_begin(began)
        contention.on_end(began + seconds)
        return answer

    assert is_alone(0, 0.005)
    assert is_alone(0.006, 0.005)
    assert not is_alone(0.011, 0.005)  # it was waiting for the last
    assert not is_alone(0.017, 0.005)
    assert contention.on_begin(1)
    assert not is_alone(2, 0.005)
    contention.on_end(3)
    assert is_alone(4, 0.005)


def test_nothing_is_compiled_inline():
    direct = Direct(lambda x: x @ tf.transpose(x), tf.TensorSpec([None, 200]), budgeted=True, engine="xla")
    direct(np.ones((200, 200), np.float32))
    assert run_inline(direct, np.ones((200, 200), np.float32)) is not None
    assert run_inline(direct, np.ones((199, 200), np.float32)) is None


def test_a_compiled_loop_gives_up_when_its_time_is_over():
    def count(n):
        return tf.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, tf.sin(x) + 1), (0, 0.0))[0]

    direct = Direct(count, COUNT, budgeted=True)
    direct(100)
    assert run_inline(direct, 300) == [300]
    assert run_inline(direct, 2**31 - 1, seconds=0.05) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda n: tf.strings.regex_full_match("11", tf.as_string(n)),
        lambda n: tf.cond(n > 0, lambda: n + 1, lambda: n),
        lambda n: tf.zeros([2 ** tf.size(tf.range(n))]),
    ],
)
def test_some_stages_are_never_tried(function):
    assert not cost_estimate.is_foreseeable(Direct(function, COUNT).inlined)
