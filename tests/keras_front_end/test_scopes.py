"""Models that are built straight onto a mesh, against the same models in TensorFlow."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh.tensorflow import RowwiseAdagrad, paths
from tests.functions import fails
from tests.keras_front_end.support import another_client, assert_same_weights, batch, built_on, classifier

TABLE = "net/model/layers/0/embeddings"


@pytest.mark.parametrize(
    ("optimizer", "shards", "slot"),
    [
        (keras.optimizers.Adam, 1, "momentum"),
        (keras.optimizers.Adam, 2, "velocity"),
        (RowwiseAdagrad, 2, "accumulator"),
    ],
)
def test_training_gives_tensorflows_losses_and_weights(mesh, optimizer, shards, slot):
    ours, _ = built_on(mesh, lambda: classifier(optimizer(0.01)), shards)
    theirs = classifier(optimizer(0.01))
    assert not mesh.variables
    step, reference = mesh.function(ours.train_step), tf.function(theirs.train_step)
    for seed in range(3):
        got, want = step(batch(seed)), reference(batch(seed))
        assert tf.nest.map_structure(float, got) == pytest.approx(
            tf.nest.map_structure(float, want), rel=1e-5
        )
    assert_same_weights(ours, theirs)
    table, follower = (
        mesh.variables[TABLE],
        mesh.variables[f"net/model/optimizer/model/layers/0/embeddings/{slot}"],
    )
    assert (follower.device, follower.shards) == (table.device, table.shards)
    assert len({device for _, device in table.shards} | {table.device}) == shards


def test_a_model_far_larger_than_memory_is_built_and_summarized(mesh, capsys):
    model, _ = built_on(mesh, lambda: classifier(rows=2**30))
    model.summary()
    assert "64.00 GB" in capsys.readouterr().out
    assert not mesh.variables


def test_devices_are_kept_and_slots_follow(mesh):
    with mesh.scope() as scope:
        x = inputs = keras.Input((4,))
        for task in (1, 0):
            with tf.device("/job:worker"), tf.device(f"/task:{task}"):
                x = keras.layers.BatchNormalization()(keras.layers.Dense(300)(x))
        model = keras.Model(inputs, x)
        with tf.device("/job:worker/task:1"):
            model.compile(keras.optimizers.SGD(momentum=0.9), "mse", jit_compile=False)
        scope.track(model=model)
    mesh.function(model.train_step)((np.ones((2, 4), np.float32), np.ones((2, 300), np.float32)))
    for layer, task in ((1, 1), (2, 1), (3, 0), (4, 0)):
        found = [v.device for name, v in mesh.variables.items() if f"layers/{layer}/" in name]
        assert len(found) >= 4 and all(f"task:{task}" in device for device in found)
    assert "task:1" in mesh.variables["model/optimizer/iterations"].device
    with pytest.raises(tf.errors.InvalidArgumentError), tf.device("/job:worker/task:1"):
        tf.constant(1) + 1


def test_a_later_client_attaches_whatever_keras_calls_its_layers(mesh):
    first, _ = built_on(mesh)
    mesh.function(first.train_step)(batch())
    names = set(mesh.variables)
    with another_client(mesh) as other:
        second, _ = built_on(other, lambda: classifier(seed=1))
        assert second.weights[0].path != first.weights[0].path
        assert_same_weights(second, first)
        other.function(second.train_step)(batch())
    assert set(mesh.variables) == names
    assert first.optimizer.iterations.numpy() == 2


def test_a_shape_that_disagrees_is_an_error_and_changes_nothing(mesh):
    names = set(built_on(mesh)[1].variables())
    with another_client(mesh) as other, fails("INVALID_ARGUMENT", f"{TABLE}.*300"):
        other.function(built_on(other, lambda: classifier(rows=301))[0].train_step)(batch())
    assert (set(mesh.variables), len(mesh.functions)) == (names, 0)


def test_racing_clients_share_variables_and_tables(mesh):
    together = threading.Barrier(3)

    def run(_):
        with another_client(mesh) as other:
            with other.scope() as scope:
                module = tf.Module()
                module.total = tf.Variable(lambda: tf.zeros([2000]))
                module.seen = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)
                module.seen.insert(7, 10)
                module.words = keras.layers.StringLookup(vocabulary=["a", "b", "c"])
                scope.track(module=module)

            @other.function
            def count():
                module.total.assign_add(tf.ones([2000]))
                module.seen.insert(7, module.seen.lookup(7) + 1)
                return module.total[0], module.seen.lookup(7), module.words(tf.constant("b"))

            together.wait()
            return tuple(map(int, count()))

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(run, range(3))) == [(1, 11, 2), (2, 12, 2), (3, 13, 2)]
    assert len(mesh.variables) == 3


class Lazy(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = keras.layers.Embedding(300, 8)
        self.heads = {"a/b": keras.layers.Dense(2)}

    def call(self, ids):
        return self.heads["a/b"](self.table(ids))


def test_a_model_that_its_first_call_builds_is_built_on_the_mesh(mesh):
    scope, model, other = mesh.scope(), Lazy(), tf.Module()
    scope.track(model=model)
    scope.shard(model.table, 2)

    @mesh.function
    def predict(ids):
        if not hasattr(other, "scale"):
            other.scale = tf.Variable(lambda: tf.fill([2000], 2.0))
        return model(ids) * other.scale[0]

    scores = predict(np.arange(3))
    variables = scope.variables()
    assert set(variables) == {"model/table/embeddings", "model/heads/a%2Fb/kernel", "model/heads/a%2Fb/bias"}
    rows = variables["model/table/embeddings"].read_rows([0, 1, 2])
    np.testing.assert_allclose(scores, rows @ model.heads["a/b"].kernel.numpy() * 2, atol=1e-6)
    # What no scope tracks stays an ordinary variable.
    other.scale.assign(tf.zeros([2000]))
    assert not predict(np.arange(3)).numpy().any()


def test_eager_code_reads_and_writes_the_mesh(mesh):
    (ours, scope), theirs = built_on(mesh), classifier()
    ids = batch()[0]
    np.testing.assert_allclose(ours(ids), theirs(ids), atol=1e-6)
    for model in (ours, theirs):
        model.layers[2].set_weights([np.ones((48, 32)), np.zeros(32)])
        table = model.weights[0].value
        table.assign_add(tf.ones_like(table))
        table.scatter_sub(tf.IndexedSlices(tf.ones([2, 16]), [4, 4]))
        table[7, :2].assign([5.0, 6.0])
        table.batch_scatter_update(tf.IndexedSlices(tf.ones([300, 1]), [[9]] * 300))
        model.optimizer.learning_rate = 0.5
    assert_same_weights(ours, theirs)
    np.testing.assert_allclose(tf.gather(ours.weights[0].value, [[7]]), tf.gather(table, [[7]]), atol=1e-6)
    assert scope.variables()["net/model/optimizer/learning_rate"].read() == 0.5


@pytest.mark.parametrize("is_tracked", [True, False])
@pytest.mark.parametrize("gather", [tf.gather, tf.gather_nd])
def test_an_eager_gather_has_its_gradient(mesh, gather, is_tracked):
    def gradient(table):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(gather(table, [[2], [0], [2]]) ** 2)
        return tf.convert_to_tensor(tape.gradient(loss, table))

    value = np.arange(8, dtype=np.float32).reshape(4, 2)
    with mesh.scope("net") as scope:
        table = tf.Variable(value)
        scope.track(**{"table": table} if is_tracked else {})
    np.testing.assert_array_equal(gradient(table), gradient(tf.Variable(value)))


@pytest.mark.filterwarnings("error:no gradient flows")
def test_a_gradient_that_ends_at_a_call_is_warned_of(mesh):
    with mesh.scope("net") as scope:
        scope.track(weight=(weight := tf.Variable(2.0)))
    scaled = mesh.function(lambda x: weight * x)
    with tf.GradientTape(persistent=True) as tape:
        loss = scaled(tf.constant(3.0)) * weight
        stopped = tf.stop_gradient(scaled(tf.constant(3.0))) * weight
    assert tape.gradient(stopped, weight) == 6
    with pytest.warns(UserWarning, match="inside the mesh.function"):
        tape.gradient(loss, weight)


def test_the_predictions_of_one_execution_are_joined_as_in_keras(mesh):
    class Summarizing(keras.Sequential):
        def predict_step(self, x):
            return tf.reduce_mean(self(x)), tf.sparse.from_dense(self(x))

    def predictions(model):
        model.compile(steps_per_execution=2)
        means, sparse = model.predict(np.arange(8.0)[:, None], batch_size=2, verbose=0)
        return [*means, *tf.sparse.to_dense(sparse).numpy().ravel()]

    def build():
        return Summarizing([keras.Input((1,)), keras.layers.Dense(2, kernel_initializer="ones")])

    assert predictions(built_on(mesh, build)[0]) == predictions(build())


def test_values_set_before_tracking_are_only_initial(mesh):
    def build(value):
        return keras.Sequential(
            [keras.Input((1,)), keras.layers.Embedding(2, 1, weights=[np.full((2, 1), value)])]
        )

    assert built_on(mesh, lambda: build(1))[0].get_weights()[0].tolist() == [[1], [1]]
    assert built_on(mesh, lambda: build(2))[0].get_weights()[0].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    "initializer",
    [
        lambda shape, dtype: np.arange(np.prod(shape), dtype=dtype).reshape(shape),
        lambda shape, dtype: tf.fill(shape, tf.constant(3.0).numpy()),
        lambda shape, dtype: keras.random.normal(shape, seed=keras.random.SeedGenerator(1)),
        keras.initializers.Orthogonal(seed=1),
    ],
)
def test_any_initializer_gives_its_value(mesh, initializer):
    def build():
        return keras.Sequential([keras.Input((40,)), keras.layers.Dense(50, kernel_initializer=initializer)])

    assert_same_weights(built_on(mesh, build)[0], build())


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_fit_evaluate_and_predict_run_on_the_mesh(mesh, steps_per_execution):
    # Eager code may not fetch a sharded table, so none of this can have run on the client.
    (ours, _), theirs = built_on(mesh, classifier, 2), classifier()
    ours.steps_per_execution = steps_per_execution
    got, want = (
        model.fit(*batch(), 2, epochs=2, shuffle=False, validation_data=batch(1), verbose=0).history
        for model in (ours, theirs)
    )
    assert got == {name: pytest.approx(values, rel=1e-5) for name, values in want.items()}
    got, want = (model.predict(batch(2)[0], 2, verbose=0) for model in (ours, theirs))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


def test_the_steps_of_one_execution_are_one_call(mesh, monkeypatch):
    class Counting(keras.Model):
        def __init__(self):
            super().__init__()
            self.total = self.add_weight((), "zeros")

        def call(self, x):
            return x

        def train_step(self, x):
            return {"total": self.total.assign(2 * self.total + tf.reduce_sum(x))}

    def totals(model):
        seen = []
        model.compile("sgd", steps_per_execution=3)
        watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
        model.fit(np.arange(11.0), batch_size=2, shuffle=False, verbose=0, callbacks=[watch])
        return seen

    (ours, _), calls, call = built_on(mesh, Counting), [], mesh.call
    monkeypatch.setattr(mesh, "call", lambda name, *args, attrs: calls.append(args) or call(name, *args))
    assert totals(ours) == totals(Counting())
    # Three batches, two in a stack of the same size, and the short one.
    assert [args[0].shape for args in calls] == [(3, 2), (3, 2), (1,)]


def test_fit_follows_an_optimizer_and_metrics_that_were_made_outside_the_scope(mesh):
    def history(model):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        metric = keras.metrics.SparseTopKCategoricalAccuracy(2)
        model.compile(keras.optimizers.SGD(1.0), loss, metrics=[metric], jit_compile=False)
        slowing = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 4)
        return model.fit(*batch(), 4, epochs=2, shuffle=False, callbacks=[slowing], verbose=0).history

    got, want = history(built_on(mesh)[0]), history(classifier())
    assert got == {name: pytest.approx(values, rel=1e-5) for name, values in want.items()}


def test_metrics_and_the_learning_rate_do_not_place_the_weights(mesh):
    model, _ = built_on(mesh)
    model.reset_metrics()
    model.optimizer.learning_rate = 0.5
    assert mesh.variables["net/model/optimizer/learning_rate"].read() == 0.5
    assert TABLE not in mesh.variables


def test_mistakes_say_what_to_do(mesh):
    with mesh.scope():
        stray, large = tf.Variable(1.0, name="stray"), tf.Variable(lambda: tf.zeros([2**23]))
    with fails("FAILED_PRECONDITION", r"stray.*scope\.track"):
        mesh.function(lambda: stray + 1)()
    with pytest.raises(tf.errors.FailedPreconditionError, match="too large"):
        large.numpy()
    assert not mesh.functions

    model, scope = built_on(mesh, shards=2)
    with pytest.raises(tf.errors.FailedPreconditionError, match=f"{TABLE}.*mesh.function"):
        model(batch()[0])
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"mesh\.function"):
        tf.function(model)(batch()[0])
    with fails("FAILED_PRECONDITION", "before its first use"):
        scope.shard(model.layers[2], 2)
    with fails("INVALID_ARGUMENT", "positive"):
        scope.shard(model, 0)
    with fails("INVALID_ARGUMENT", "another object"):
        scope.track(model=tf.Module())
    with another_client(mesh) as other, fails("INVALID_ARGUMENT", "another Mesh"):
        other.function(model)(batch()[0])


def test_assigning_to_an_untracked_variable_names_nothing_until_something_leads_to_it(mesh):
    with mesh.scope("pair") as scope:
        scope.track(holder=(holder := tf.Module()))
        layer = keras.layers.Dense(2)
        layer.build((None, 1))
    with mock.patch.object(paths, "walk", wraps=paths.walk) as walk:
        layer.set_weights([np.ones((1, 2)), np.ones(2)])
    assert (walk.call_count, list(mesh.variables)) == (0, [])
    holder.parts = {"late": [(keras.Sequential([layer]),)]}
    layer.bias.assign([2, 3])
    assert sorted(variable.read().sum() for variable in mesh.variables.values()) == [2, 5]
