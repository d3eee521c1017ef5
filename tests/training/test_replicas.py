"""A scope with replicas gives what one worker, or plain Keras, gives on the whole batch."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from fnmesh.tensorflow.tracer import Tracer
from fnmesh_graph.passes.data_parallel import buckets
from tests.server.support import long_test, refused
from tests.training import models
from tests.training.support import assert_same_training, fit, gathers, on_mesh

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


@pytest.mark.parametrize(
    "kind",
    [
        models.dense,
        models.contrastive,
        pytest.param(models.transformer, marks=long_test),
        pytest.param(models.recurrent, marks=long_test),
    ],
)
def test_fit_evaluate_and_predict_agree_with_keras(mesh, kind):
    """The last batch has one row, which is fewer than the replicas."""
    (theirs, data), ours = models.build(kind), on_mesh(mesh, kind, replicas=2)
    assert_same_training(ours, theirs, data)
    options = {"batch_size": 7, "verbose": 0}
    np.testing.assert_allclose(
        ours.evaluate(*data[:2], **options), theirs.evaluate(*data[:2], **options), 1e-4
    )
    np.testing.assert_allclose(
        ours.predict(data[0], **options), theirs.predict(data[0], **options), atol=1e-5
    )
    assert all(len(own.info.copies) == 1 for name, own in mesh.variables.items() if "kernel" in name)
    if kind is not models.contrastive:
        assert not gathers(mesh, ours, data)


@pytest.mark.parametrize("steps_per_execution", [1, pytest.param(2, marks=long_test)])
def test_a_sharded_table_goes_with_replicated_layers(mesh, steps_per_execution):
    (theirs, data), ours = (
        models.build(models.recommender),
        on_mesh(mesh, models.recommender, shards=2, replicas=2),
    )
    ours.steps_per_execution = steps_per_execution
    assert_same_training(ours, theirs, data)
    table = mesh.variables["net/model/layers/0/embeddings"]
    assert len(table.shards) == 2 and not table.info.copies


@long_test
def test_a_synchronized_batch_norm_sees_the_whole_batch():
    with fnmesh.local(workers=3) as mesh:
        (theirs, data), ours = models.build(models.convnet), on_mesh(mesh, models.convnet, replicas=3)
        assert_same_training(ours, theirs, data)
        assert not gathers(mesh, ours, data)


def test_any_other_batch_norm_sees_its_replicas_rows(mesh):
    """As under MirroredStrategy, the gradients and the moving statistics are the means of the replicas'."""

    def kind():
        return models.convnet(synchronized=False)

    (x, y), halves = (part[:10] for part in models.build(kind)[1]), []
    for rows in (slice(5), slice(5, 10)):
        half, _ = models.build(kind)
        half.run_eagerly = True
        halves.append((half.train_on_batch(x[rows], y[rows])[0], half.get_weights()))
    ours = on_mesh(mesh, kind, replicas=2)
    assert ours.train_on_batch(x, y)[0] == pytest.approx((halves[0][0] + halves[1][0]) / 2, 1e-5)
    for got, first, second in zip(ours.get_weights(), halves[0][1], halves[1][1]):
        np.testing.assert_allclose(got, (first + second) / 2, atol=1e-5)


def test_unseeded_noise_differs_between_replicas_and_never_between_their_copies(mesh):
    tf.random.set_seed(None)
    with mesh.scope("net", replicas=2) as scope:
        scope.track(total=(total := tf.Variable(0.0)))

    @mesh.function
    def step(x):
        total.assign_add(tf.random.normal(()))
        return x + tf.random.normal(tf.shape(x)), x + total

    noise, totals = (result.numpy() for result in step(np.zeros(8, np.float32)))
    assert len(set(noise)) == 8 and set(totals) == {total.numpy()}
    total.assign(5.0)  # through one copy
    np.testing.assert_array_equal(mesh.function(lambda x: x + total)(np.zeros(4, np.float32)), [5] * 4)


@pytest.mark.parametrize(
    "rows_of",
    [
        lambda x: x.shape.as_list()[0],
        lambda x: x.shape.dims[0].value,
        lambda x: tf.keras.backend.int_shape(x)[0],
    ],
)
def test_a_step_that_reads_the_batchs_size_is_split_and_traced_for_each(mesh, rows_of):
    with mesh.scope("net", replicas=2) as scope:
        scope.track(total=(total := tf.Variable(0.0)))
    step = mesh.function(lambda x: total.assign_add(tf.reduce_sum(x) / (rows_of(x) or 1)))
    assert step(x := np.arange(5, dtype=np.float32)) == 2
    assert len({node.device for node in step.explain(x).nodes if node.op == "Sum"}) == 2
    with pytest.warns(UserWarning, match="traced and compiled for each shape"):
        assert step(x[:3]) == 3


def test_a_built_model_is_traced_once_for_its_replicas(mesh):
    with mesh.scope("net", replicas=2) as scope:
        scope.track(model=(model := keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])))
        model.compile("adam", "mse")
    with mock.patch.object(Tracer, "_trace", autospec=True, side_effect=Tracer._trace) as traces:
        fit(model, (np.ones((25, 2)), np.ones(25)))
    assert traces.call_count == 1


def test_a_failure_on_one_replica_undoes_the_step_on_all(mesh):
    with mesh.scope("net", replicas=2) as scope:
        scope.track(total=(total := tf.Variable(0.0)), table=(table := tf.Variable([1.0, 2.0])))
    step = mesh.function(
        lambda ids: total.assign_add(tf.reduce_sum(tf.gather(table, ids))) + 0 * tf.cast(ids, "float32")
    )
    step(np.array([0, 1]))
    with refused("INVALID_ARGUMENT", "7"):
        step(np.array([0, 7]))
    np.testing.assert_array_equal(step(np.array([1, 1])), [7, 7])


def test_full_buckets_leave_before_the_backward_pass_ends(mesh, tmp_path):
    width = int((buckets.BUCKET_BYTES / 4) ** 0.5) + 1

    def kind():
        stack = [keras.layers.Dense(width, "tanh", use_bias=False) for _ in range(3)]
        data = (models.FEATURES, models.CLASSES)
        return models.compiled(
            keras.Sequential([keras.Input((5,)), *stack]), keras.optimizers.SGD(), "mse"
        ), data

    (theirs, data), ours = models.build(kind), on_mesh(mesh, kind, replicas=2)
    batch = data[0], data[1][:, None]
    assert ours.train_on_batch(*batch) == pytest.approx(theirs.train_on_batch(*batch), 1e-5)
    for got, want in zip(ours.get_weights(), theirs.get_weights()):
        np.testing.assert_allclose(got, want, atol=1e-6)
    plan = mesh.function(ours.train_step).explain(batch)
    ops = {node.name: node.op for node in plan.nodes}
    own = [piece for piece in plan.pieces if "/task:0/" in piece.device]
    assert sum("MatMul" in map(ops.get, piece.nodes) for piece in own) >= 3


@pytest.mark.parametrize(
    "options",
    [{"replicas": 0}, {"replicas": 1.5}, {"replicas": 2, "asynchronous": True}, {"max_staleness": 2}],
)
def test_a_scope_refuses_what_it_cannot_do(mesh, options):
    with refused("INVALID_ARGUMENT", next(iter(options))):
        mesh.scope("net", **options)


def test_a_light_loop_that_cannot_be_split_is_run_whole_without_an_exchange_in_each_step(mesh):
    def transcriber():
        model = keras.Sequential([keras.Input((8, 3)), keras.layers.Dense(5)])
        model.compile("sgd", keras.losses.CTC())
        rng = np.random.default_rng(0)
        return model, (rng.standard_normal((21, 8, 3), np.float32), rng.integers(1, 5, (21, 3), np.int32))

    (theirs, data), ours = models.build(transcriber), on_mesh(mesh, transcriber, replicas=2)
    assert_same_training(ours, theirs, data)
    gathered = gathers(mesh, ours, data)
    assert gathered and not [name for name in gathered if "body" in name]
