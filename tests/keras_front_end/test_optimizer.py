"""The row-wise Adagrad and the lazy Adam, against NumPy and against Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh.tensorflow import LazyAdam, RowwiseAdagrad
from fnmesh_graph.rewrites import fused_ops
from tests.keras_front_end.support import assert_same_weights, batch, built_on, classifier
from tests.server.support import refused


@pytest.mark.parametrize("where", ["eager", "traced", "mesh", "compiled"])
@pytest.mark.parametrize("name", ["embeddings", "other"])
def test_rows_change_as_in_numpy(mesh, where, name):
    rng = np.random.default_rng(0)
    want = rng.standard_normal((9, 4), np.float32)
    table, optimizer = keras.Variable(want, name=name), RowwiseAdagrad(0.5)
    sums = np.full((9, 1 if name == "embeddings" else 4), 0.1)

    def apply(ids, values):
        optimizer.apply([tf.IndexedSlices(values, ids, table.shape)], [table])

    traced = tf.function(apply, jit_compile=where == "compiled")
    step = {"eager": apply, "traced": traced}.get(where) or mesh.function(traced)
    for ids in ([1, 5, 1, 1], [5, 0, 8, 8], []):
        ids, values = np.array(ids, np.int64), rng.standard_normal((len(ids), 4), np.float32)
        step(tf.constant(ids), tf.constant(values))
        gradient = np.zeros_like(want)
        np.add.at(gradient, ids, values)
        sums += (gradient**2).mean(1, keepdims=True) if name == "embeddings" else gradient**2
        want = want - 0.5 * gradient / np.sqrt(sums + 1e-7)
    if where in ("mesh", "compiled"):
        step.pull()
    np.testing.assert_allclose(table.numpy(), want, atol=1e-6)
    np.testing.assert_allclose(optimizer.variables[-1].numpy(), sums, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "name", "dtype", "count", "shards"),
    [
        (RowwiseAdagrad, "embeddings", "float32", 5000, 1),
        (RowwiseAdagrad, "other", "float64", 40, 2),
        (RowwiseAdagrad, "embeddings", "float16", 40, 2),
        (LazyAdam, "embeddings", "float64", 5000, 2),
        (LazyAdam, "embeddings", "float64", 40, 1),
    ],
)
def test_a_mesh_updates_rows_in_one_op_where_they_lie(mesh, kind, name, dtype, count, shards):
    rng = np.random.default_rng(0)
    start = rng.standard_normal((300, 8)).astype(dtype)

    def build(dtype):
        table, optimizer = keras.Variable(start.astype(dtype), dtype=dtype, name=name), kind(0.5)
        optimizer.build([table])
        return table, optimizer, lambda ids, values: optimizer.apply([tf.IndexedSlices(values, ids)], [table])

    theirs, _, eager_step = build("float64")
    with mesh.scope("net") as scope:
        ours, optimizer, step = build(dtype)
        scope.track(table=ours, optimizer=optimizer)
        scope.shard(ours, shards)
    step = mesh.function(step)
    for most in (300, 100):  # the second leaves a shard with no rows
        ids, values = rng.zipf(1.3, count) * 77 % most, rng.standard_normal((count, 8)).astype(dtype)
        step(ids, values)
        eager_step(tf.constant(ids), tf.constant(values.astype("float64")))
    with refused("INVALID_ARGUMENT", "300"):
        step(np.append(ids[1:], 300), values)
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=8 * np.finfo(dtype).resolution)
    plan = step.explain(ids, values)
    assert len({node.device for node in plan.nodes if node.op in fused_ops.ROW_UPDATES}) == shards
    assert not any(node.op == "ResourceGather" for node in plan.nodes)


def test_without_tables_it_is_keras_adagrad():
    optimizer = RowwiseAdagrad.from_config(RowwiseAdagrad(0.1, tables=()).get_config())
    ours, theirs = classifier(optimizer), classifier(keras.optimizers.Adagrad(0.1))
    for seed in range(2):
        for model in (ours, theirs):
            # No id twice in a batch: Keras would square each repeat's gradient, and not their sum.
            model.train_step((np.arange(24).reshape(8, 3) + seed, batch(seed)[1]))
    assert_same_weights(ours, theirs)


def test_a_dense_gradient_of_a_table_shares_its_accumulators():
    table, gradient = (
        keras.Variable(np.zeros((2, 2), "f"), name="embeddings"),
        np.array([[1, 3], [0, 0]], "f"),
    )
    RowwiseAdagrad(1.0).apply([tf.constant(gradient)], [table])
    np.testing.assert_allclose(table.numpy(), -gradient / np.sqrt(5.1), rtol=1e-6)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_lazy_adam_is_adam_on_the_rows_of_a_batch_and_leaves_the_others(amsgrad):
    rng = np.random.default_rng(0)
    ours, theirs = (keras.Variable(np.ones((6, 2), "f")) for _ in range(2))
    lazy, plain = (kind(0.1, beta_2=0.5, amsgrad=amsgrad) for kind in (LazyAdam, keras.optimizers.Adam))
    plain.build([theirs])
    for ids in ([1, 5, 1], [5, 0, 0, 0], [], [1, 5]):
        values = tf.constant(rng.standard_normal((len(ids), 2), np.float32))
        gradient = tf.IndexedSlices(values, tf.constant(ids, tf.int32), tf.constant(ours.shape))
        before = [(state, state.numpy()) for state in (theirs, *plain.variables[2:])]
        lazy.apply([gradient], [ours])
        plain.apply([tf.convert_to_tensor(gradient)], [theirs])
        for state, old in before:
            state.assign(np.where(np.isin(range(6), ids)[:, None], state.numpy(), old))
    for got, want in zip((ours, *lazy.variables), (theirs, *plain.variables), strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-6)


def test_lazy_adam_trains_a_sharded_table(mesh):
    theirs = classifier(LazyAdam(0.01))
    ours, _ = built_on(mesh, lambda: classifier(LazyAdam(0.01)), shards=2)
    for seed in (0, 0, 1):
        for model in (ours, theirs):
            model.train_on_batch(*batch(seed))
    assert_same_weights(ours, theirs)


def test_a_sharded_table_takes_a_regularizer_a_constraint_clipping_and_averaging(mesh):
    def build():
        keras.utils.set_random_seed(1)
        table = keras.layers.Embedding(
            300,
            3,
            embeddings_regularizer=keras.regularizers.L1L2(0.01, 0.01),
            embeddings_constraint=keras.constraints.MaxNorm(0.3),
        )
        model = keras.Sequential([keras.Input((3,), dtype="int32"), table, keras.layers.Flatten()])
        model.compile(keras.optimizers.SGD(0.5, global_clipnorm=0.2, use_ema=True, ema_momentum=0.5), "mse")
        return model

    theirs, (ours, _) = build(), built_on(mesh, build, shards=2)
    ids, targets = batch()[0], np.ones((8, 9), "f")
    got, want = (model.fit(ids, targets, epochs=3, shuffle=False, verbose=0) for model in (ours, theirs))
    np.testing.assert_allclose(got.history["loss"], want.history["loss"], rtol=1e-5)
    assert_same_weights(ours, theirs)
