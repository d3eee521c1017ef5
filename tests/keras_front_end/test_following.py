"""The mesh follows a model as it is now: its optimizer, its layers, and the client's own variables."""

import gc
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh.tensorflow import remote_resources
from tests.keras_front_end.support import another_client, assert_same_weights, batch, built_on, classifier

pytestmark = pytest.mark.filterwarnings("error:.*(was written both|takes the values of)")

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
RATE = "net/model/optimizer/learning_rate"


def train(model, steps=2):
    return [float(model.train_on_batch(*batch(seed), return_dict=True)["loss"]) for seed in range(steps)]


def state(optimizer):
    return float(optimizer.learning_rate.numpy()), int(optimizer.iterations.numpy())


@pytest.mark.parametrize("shards", [1, 2])
def test_compile_starts_a_new_optimizer_and_the_old_one_keeps_its_state(mesh, shards, monkeypatch):
    monkeypatch.setattr(remote_resources, "PREVIEW_BYTES", 10_000)  # the table's slots stay on the mesh

    def run(model):
        first, losses = model.optimizer, train(model, 3)
        model.compile(keras.optimizers.Adam(0.002), LOSS, jit_compile=False)
        losses += train(model)
        states = [*state(model.optimizer), *state(first)]
        model.compile(first, LOSS, jit_compile=False)
        return [*losses, *states, *train(model), *state(first)]

    ours, theirs = built_on(mesh, shards=shards)[0], classifier()
    np.testing.assert_allclose(run(ours), run(theirs), rtol=1e-4)
    assert_same_weights(ours, theirs)
    assert mesh.variables[RATE].read() == np.float32(0.002)


def test_a_new_process_takes_the_weights_but_not_the_optimizer_that_it_replaced(mesh):
    trained, _ = built_on(mesh)
    train(trained)
    with another_client(mesh) as other:
        with other.scope("net", attach=True) as scope:
            model = classifier(seed=1)
            scope.track(model=model)
        assert_same_weights(model, trained)
        held = mesh.variables[RATE]
        model.compile(keras.optimizers.Adam(0.5), LOSS)
        train(model, 1)
        assert state(model.optimizer) == (0.5, 1)
        assert held.read() == 0.5  # another process that shares the variable is not cut off


def test_a_layer_that_takes_anothers_place_has_its_own_weights(mesh):
    def run(model):
        losses, old = train(model), model.layers[-1]
        for units in (3, 5):
            model.pop()
            model.add(keras.layers.Dense(units, kernel_initializer=keras.initializers.Constant(0.1)))
            model.compile(keras.optimizers.SGD(0.1), LOSS, jit_compile=False)
            losses += train(model)
        return [*losses, *old.bias.numpy()]

    np.testing.assert_allclose(run(built_on(mesh)[0]), run(classifier()), atol=1e-5)


def fold(mesh, seed, **options):
    with mesh.scope("fold", **options) as scope:
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        scope.track(model=model)
    return model


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_second_model_under_a_name_is_warned_of(mesh, is_kept):
    first = fold(mesh, 1)
    weights = first.get_weights()
    if not is_kept:
        del first
        gc.collect()
    with pytest.warns(UserWarning, match="'fold/model/layers/0/kernel'.*attach=False"):
        np.testing.assert_equal(fold(mesh, 2).get_weights(), weights)
    np.testing.assert_equal(fold(mesh, 3, attach=True).get_weights(), weights)


@pytest.mark.parametrize("is_used_at_once", [False, True])
def test_models_that_do_not_attach_keep_their_own_weights(mesh, is_used_at_once):
    x, models, wanted = np.ones((1, 2), np.float32), [], []
    for seed in range(3):
        models.append(fold(mesh, seed, attach=False))
        if is_used_at_once:
            models[-1].predict_on_batch(x)
        keras.utils.set_random_seed(seed)
        wanted.append(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])(x))
    np.testing.assert_allclose(mesh.function(lambda x: [model(x) for model in models])(x), wanted, rtol=1e-5)
    np.testing.assert_allclose([model.predict_on_batch(x) for model in models], wanted, rtol=1e-5)


def test_two_models_that_arrive_together_under_a_name_are_warned_of(mesh):
    models = [fold(mesh, seed) for seed in range(2)]
    with pytest.warns(UserWarning, match="takes the values of"):
        mesh.function(lambda x: [model(x) for model in models])(np.ones((1, 2), np.float32))


WRITES = {
    "assign": lambda v: v.assign(v + 1),
    "assign_add": lambda v: v.assign_add(tf.ones_like(v)),
    "scatter": lambda v: v.scatter_add(tf.IndexedSlices(tf.ones([1], v.dtype), [0])),
    "slice": lambda v: v[:1].assign(v[:1] + 2),
    "function": lambda v: tf.function(lambda: v.assign_sub(tf.ones_like(v)))(),
    "compiled": lambda v: tf.function(lambda: v.assign(v * 2 + 1), jit_compile=True)(),
    "optimizer": lambda v: tf.raw_ops.ResourceApplyGradientDescent(
        var=v.handle, alpha=tf.ones([], v.dtype), delta=tf.ones_like(v)
    ),
}


@pytest.mark.parametrize("size", [2, 5000])
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_a_copy_follows_every_kind_of_write(mesh, size, dtype):
    variable = tf.Variable(tf.zeros([size], dtype))
    read = mesh.function(lambda: tf.identity(variable))
    read()
    for name, write in [*WRITES.items()] * 2:
        write(variable)
        assert np.array_equal(read(), variable.numpy()), name
        tf.gather(variable, [0])


@pytest.mark.parametrize(("first", "second"), [("a", "b"), (True, False), (0.0, -0.0), (1, 2), (1j, 2j)])
def test_a_copy_of_any_dtype_follows(mesh, first, second):
    variable = tf.Variable(first)
    read = mesh.function(lambda: tf.identity(variable))
    read()
    variable.assign(second)
    assert repr(read().numpy()) == repr(variable.numpy())


def test_where_both_sides_wrote_a_warning_says_so_and_nothing_is_lost(mesh):
    total = tf.Variable(0.0)
    add = mesh.function(lambda: total.assign_add(1.0))
    with another_client(mesh) as other:
        assert [add(), other.function(lambda: total + 0)(), add()] == [1, 0, 2]
    total.assign(0.0)  # the value that it already has
    with pytest.warns(UserWarning, match="was written both on the mesh and on the client"):
        assert add() == 3
    assert (add(), total) == (4, 0)
    add.pull()
    total.assign_add(10.0)
    assert add() == 15
    total.assign(0.0)
    add.push()
    assert add() == 1


def test_a_gather_on_the_client_is_not_a_write(mesh):
    table = tf.Variable([1.0, np.nan])
    double = mesh.function(lambda: table.assign(table * 2)[0])
    assert double() == 2
    tf.gather(table, [0])
    assert double() == 4


def test_a_mutable_table_follows(mesh):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    find = mesh.function(lambda: table.lookup(tf.constant("a")))
    found = [find()]
    key = tf.constant("a")
    for write in (lambda: table.insert(key, 1), lambda: table.insert(key, 2), lambda: table.remove(key)):
        write()
        found.append(find())
    assert found == [-1, 1, 2, -1]

    @mesh.function
    def insert():
        table.insert("a", tf.constant(7, tf.int64))

    insert()
    table.insert("b", 1)
    with pytest.warns(UserWarning, match="was written both"):
        assert find() == 7


def test_callbacks_read_and_write_a_variable_that_the_step_writes(mesh):
    seen, history = tf.Variable(0), []

    class Counting(keras.Sequential):
        def train_step(self, data):
            seen.assign_add(tf.shape(data[0])[0])
            return super().train_step(data)

    def build():
        model = Counting([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: seen.assign(0),
        on_train_batch_end=lambda batch, logs: history.append(int(seen)),
    )
    x = np.ones((4, 1))
    built_on(mesh, build)[0].fit(x, x, batch_size=2, epochs=2, callbacks=[callback], verbose=0)
    assert history == [2, 4, 2, 4]


def test_a_model_that_runs_eagerly_reads_python_values_anew(mesh):
    def build():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), keras.layers.Rescaling(1.0)])
        model.compile(run_eagerly=True)
        return model

    model, x = built_on(mesh, build)[0], np.ones((1, 1), np.float32)
    before = model.predict_on_batch(x)
    model.layers[1].scale = 3.0
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(model.predict_on_batch(x), 3 * before, rtol=1e-6)


class Drifting(keras.layers.Layer):
    calls = 0

    def call(self, x, training=False):
        self.calls += bool(training)
        return x * self.calls + tf.random.normal(tf.shape(x))


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_step_that_runs_eagerly_runs_its_python_once_and_draws_new_noise(mesh, replicas):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), Drifting()])
        model.compile(keras.optimizers.ScheduleFreeAdamW(0.1), "mse", run_eagerly=True)
        return model

    def losses(model):
        tf.random.set_seed(1)
        return [model.train_on_batch(np.ones((2, 1)), np.ones((2, 1))) for _ in range(3)]

    with mesh.scope("net", replicas=replicas) as scope:
        scope.track(model=(ours := build()))
    np.testing.assert_allclose(losses(ours), losses(build()), rtol=1e-4)


def test_a_step_that_runs_eagerly_says_why_its_tensors_have_no_values(mesh):
    model = built_on(mesh, lambda: keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))[0]
    model.compile("sgd", "mse", metrics=[lambda _, y: y.numpy()], run_eagerly=True)
    with pytest.raises(AttributeError, match="run_eagerly traces each step"):
        model.test_on_batch(np.ones((2, 1)), np.ones((2, 1)))


def test_a_copy_follows_a_write_that_changes_its_shape(mesh):
    seen = tf.Variable([1.0], shape=[None])
    append = mesh.function(lambda x: tf.identity(seen.assign(tf.concat([seen, x], 0))))
    assert append(np.float32([2])).numpy().tolist() == [1, 2]
    append.pull()
    seen.assign([])
    assert append(np.float32([3])).numpy().tolist() == [3]
