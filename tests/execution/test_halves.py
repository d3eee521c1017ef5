"""A small model's batch is halved between two threads, if that can change no result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos import machine
from fnmesh_protos.errors import Error
from fnmesh_worker.execution.routine import Control
from fnmesh_worker.onnx import runtime
from tests.execution.direct import Direct
from tests.execution.test_padding import APART, MIXED, ROWS, noise

WIDE, HIDDEN, NARROW = noise(6, 512) / 3, noise(512, 512) / 23, noise(512, 6) / 23
# Padding may add copies of a row to these, but no row may be left out.
EXTREMES = {
    "less the largest row": lambda x: x - tf.reduce_max(x, 0),
    "less the least value": lambda x: x - tf.reduce_min(x),
}


def network(x):
    return tf.nn.relu(tf.nn.relu(x @ WIDE) @ HIDDEN) @ NARROW


def is_halved(runs, rows):
    return len(runs) == 2 and sum(runs) == rows and max(runs) < 0.6 * rows


@pytest.fixture
def runs(monkeypatch):
    """The most rows among the inputs of each run of a session, on a machine of two cores."""
    seen, run = [], runtime.Session.run

    def spy(self, inputs, options):
        seen.append(max(len(x) for x in inputs.values() if x.ndim))
        return run(self, inputs, options)

    monkeypatch.setattr(runtime.Session, "run", spy)
    monkeypatch.setattr(machine, "cores", lambda: 2)
    return seen


@pytest.mark.parametrize("name", [*APART, *sorted(MIXED.keys() - {"rows of a constant"}), *EXTREMES])
def test_a_batch_is_halved_only_if_its_rows_are_apart(runs, name):
    step = {**APART, **MIXED, **EXTREMES}[name]
    Direct(lambda x: step(network(x)) + 1, ROWS).check(noise(201, 6))
    assert is_halved(runs, 201) if name in APART else min(runs) >= 201


@pytest.mark.parametrize(("rows", "count"), [(0, 1), (5, 1), (3001, 4)])
def test_a_small_batch_stays_whole_and_a_large_one_runs_in_parts(runs, rows, count):
    Direct(network, ROWS).check(noise(rows, 6))
    assert (len(runs), sum(runs)) == (count, rows)


@pytest.mark.parametrize("other_rows", [1, 100, 200])
def test_inputs_may_differ_in_their_rows_as_tensorflow_allows(runs, other_rows):
    Direct(lambda x, y: network(x * y), ROWS, ROWS).check(noise(200, 6), noise(other_rows, 6))
    assert is_halved(runs, 200) if other_rows == 200 else runs == [200]


@pytest.mark.parametrize("row", [0, 199])
@pytest.mark.parametrize("bad", [-1, 512])
def test_a_bad_id_in_either_half_is_tensorflows_error(runs, row, bad):
    direct = Direct(lambda ids: network(tf.gather(NARROW, ids)), tf.TensorSpec([None], tf.int32))
    ids = np.arange(200, dtype=np.int32)
    direct.check(ids)
    assert is_halved(runs, 200)
    ids[row] = bad
    direct.check(ids)


def test_calls_at_once_give_the_bits_of_calls_alone(runs):
    direct = Direct(network, ROWS)
    batches = [noise(rows, 6) for rows in range(60, 400, 7)]
    alone = [direct(x)[0] for x in batches]
    with ThreadPoolExecutor(6) as threads:
        for (found,), wanted in zip(threads.map(direct, batches), alone, strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_a_cancel_stops_both_halves(runs, monkeypatch):
    direct, control, run = Direct(network, ROWS), Control(), runtime.Session.run

    def stop_and_run(*args):
        control.stop()
        return run(*args)

    monkeypatch.setattr(runtime.Session, "run", stop_and_run)
    with pytest.raises(Error, match="stopped"):
        direct(noise(40_000, 6), control=control)
    assert 1 <= len(runs) <= 2
