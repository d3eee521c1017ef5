"""Asynchronous steps overlap, read a consistent version that is not too old, and are each applied once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from tests.server.support import long_test, refused
from tests.training import models
from tests.training.support import assert_same_training, on_mesh

ROWS, STEPS = 20_000, 120


class Counters(tf.Module):
    """Every step adds 1 to a scalar on one worker, and to two rows of a table that is sharded over both."""

    def __init__(self):
        with tf.device("/job:worker/task:1"):
            self.count = tf.Variable(0.0)
        self.table = tf.Variable(lambda: tf.zeros([ROWS, 4]))

    def step(self, ids):
        with tf.GradientTape() as tape:
            rows, count = tf.gather(self.table, ids), self.count + 0 * tf.cast(ids[0], tf.float32)
            loss = tf.reduce_sum(rows**2) / 2 + count**2 / 2
        seen_rows, seen_count = tape.gradient(loss, [self.table, self.count])
        self.table.scatter_add(tf.IndexedSlices(1 + 0 * seen_rows.values, seen_rows.indices))
        return seen_rows.values, seen_count, self.count.assign(self.count + 1 + 0 * seen_count)


@pytest.mark.parametrize(("most", "padding"), [(1, 0), (3, 0), (3, 1 << 18)])
def test_each_step_reads_one_recent_version_and_is_applied_once(mesh, most, padding):
    """With padding, a step's order is so large that later messages can overtake it."""
    with mesh.scope("net", asynchronous=True, max_staleness=most) as scope:
        scope.track(counters=(counters := Counters()))
        scope.shard(counters.table, 2)
    padded, ids = mesh.function(lambda ids: counters.step(ids[:2])), np.array([0, ROWS - 1])

    def step(ids):
        return padded(np.pad(ids, (0, padding)))

    with ThreadPoolExecutor(6) as feeders:
        results = list(feeders.map(step, [ids] * STEPS))
        with refused("INVALID_ARGUMENT", str(ROWS)):
            list(feeders.map(step, [np.array([0, ROWS])] * 6))
    assert sorted(float(after) for *_, after in results) == list(range(1, STEPS + 1))
    assert all((rows.numpy() == seen).numpy().all() for rows, seen, _ in results)
    assert max(after - 1 - seen for _, seen, after in results) == most
    assert counters.count.numpy() == STEPS and (counters.table.sparse_read(ids).numpy() == STEPS).all()


@long_test
def test_one_feeder_trains_as_keras_does(mesh):
    (theirs, data), ours = models.build(models.dense), on_mesh(mesh, models.dense, asynchronous=True)
    assert_same_training(ours, theirs, data)


@pytest.mark.parametrize("kind", [models.dense, pytest.param(models.recurrent, marks=long_test)])
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_several_feeders_lose_no_update_of_an_optimizer_or_a_metric(mesh, kind):
    model, data = on_mesh(mesh, kind, asynchronous=True), models.build(kind)[1]
    step = mesh.function(model.train_step)
    first = float(step(data)["loss"])
    with ThreadPoolExecutor(3) as feeders:
        list(feeders.map(step, [data] * 59))
    assert int(model.optimizer.iterations.numpy()) == 60
    assert model.metrics[0].count.numpy() == 60 * models.ROWS
    assert float(model.metrics[0].result()) < first
