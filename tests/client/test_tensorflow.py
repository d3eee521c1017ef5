"""`mesh.function`, against the same functions run by TensorFlow."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.functions import fails


def test_nested_arguments_and_results_keep_their_structure(mesh):
    offset = tf.constant([1.0, 2.0])

    @tf.function
    def f(batch, ragged, *, scale=1.0, unused=None):
        return {
            "sum": batch["x"] * scale + batch["y"][0] + offset,
            "rest": (ragged + 1, None, tf.strings.upper(batch["word"])),
        }

    ours = mesh.function(f)
    for size, scale in ((2, 2.0), (1, 2.0), (2, 3.0), (2, 2.0)):
        args = (
            {"x": np.ones(size, np.float32), "y": [tf.constant(5.0)], "word": np.array(b"a", object)},
            tf.ragged.constant([[1], [2, 3]]),
        )
        got, want = ours(*args, scale=scale), f(*args, scale=scale)
        tf.nest.assert_same_structure(got, want)
        assert tf.nest.map_structure(repr, got) == tf.nest.map_structure(repr, want)


def test_two_functions_share_a_variable_that_the_first_call_makes(mesh):
    module = tf.Module()

    @tf.function
    def add(x):
        if not hasattr(module, "total"):
            module.total = tf.Variable(10.0)
        with tf.device("/job:worker/task:1"):
            module.total.assign_add(x)

    adder, reader = mesh.function(add), mesh.function(lambda: module.total * 2)
    assert adder(np.float32(1)) is None
    assert (reader(), module.total.numpy()) == (22, 10)
    ((_, remote),) = mesh.variables.items()
    assert "task:1" in remote.device
    reader.pull()
    assert module.total.numpy() == 11
    module.total.assign(3.0)
    adder.push()
    assert reader() == 6


def test_equal_traces_have_one_name(mesh):
    for _ in range(2):
        assert mesh.function(lambda x: x + 1)(np.int32(1)) == 2
    assert len(mesh.functions) == 2  # the function, and the wrapper that flattens its arguments


def test_lookup_tables_are_captured(mesh):
    ids = keras.layers.StringLookup(vocabulary=["red", "green"])
    seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, 0.0])

    @mesh.function
    def count(words):
        seen.insert(ids(words), seen.lookup(ids(words)) + tf.constant([1.0, 2.0]))
        return seen.lookup(ids(words))

    count(np.array(["red"]))
    assert count(np.array(["red", "blue"])).numpy().tolist() == [[2, 4], [1, 2]]
    assert seen.size() == 0
    count.pull()
    assert seen.lookup(tf.constant(1, tf.int64)).numpy().tolist() == [2, 4]
    seen.remove(tf.constant([1], tf.int64))
    count.push()
    assert count(np.array(["red"])).numpy().tolist() == [[1, 2]]


def test_other_resources_are_refused(mesh):
    numbers = iter(tf.data.Dataset.range(3))
    with fails("UNIMPLEMENTED"):
        mesh.function(lambda: next(numbers))()


def test_an_error_shows_the_line_that_made_the_node(mesh):
    @mesh.function
    def pick(x, index):
        return tf.gather(x, index)

    with fails("INVALID_ARGUMENT", r'test_tensorflow.py", line \d+, in pick'):
        pick(np.zeros(2), np.int32(2))


def test_an_unchanged_keras_train_step_gives_tensorflows_losses_and_weights(mesh):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [
                keras.Input((6,)),
                keras.layers.Dense(16, "relu"),
                keras.layers.Dropout(0.3),
                keras.layers.Dense(3),
            ]
        )
        model.compile(
            keras.optimizers.Adam(0.01),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            jit_compile=False,
        )
        return model

    ours, theirs = build(), build()
    step, reference = mesh.function(ours.train_step), tf.function(theirs.train_step)
    rng = np.random.default_rng(0)
    for _ in range(4):
        batch = rng.standard_normal((8, 6), np.float32), rng.integers(0, 3, 8)
        assert float(step(batch)["loss"]) == pytest.approx(float(reference(batch)["loss"]), rel=1e-5)
    assert step.explain(batch).transfers == ()
    step.pull()
    for got, want in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_large_captured_tensor_stays_on_the_mesh(mesh):
    rows = tf.reshape(tf.range(40_000.0), [-1, 4])
    first, whole = mesh.function(lambda i: tf.gather(rows, i)), mesh.function(lambda: rows)
    assert first(np.int32(2)).numpy().tolist() == [8, 9, 10, 11]
    np.testing.assert_array_equal(whole(), rows)
    assert [variable.shape for variable in mesh.variables.values()] == [(10_000, 4)]


def test_python_values_are_data_under_an_input_signature(mesh):
    f = tf.function(lambda x: x["a"] * 2, input_signature=[{"a": tf.TensorSpec([None], tf.float64)}])
    ours = mesh.function(f)
    assert [ours({"a": [n, 1]}).numpy().tolist() for n in (2, 3)] == [[4, 2], [6, 2]]
    assert len(mesh.functions) == 2


def test_arguments_of_other_kinds(mesh):
    Pair = collections.namedtuple("Pair", "b a")
    weight, total = keras.Variable(2.0), tf.Variable(1.0)

    def f(pair, sparse, weight, total, number):
        # The raw op leaves no note of its variable in the trace.
        tf.raw_ops.AssignAddVariableOp(resource=total.handle, value=pair.b - pair.a["x"])
        return Pair(sparse * (weight + 0), 1 / tf.constant(number))

    sparse, ours = tf.SparseTensor([[1]], [3.0], [2]), mesh.function(f)
    for number, inverse in ((0.0, np.inf), (2.0, 0.5)):
        got = ours(
            Pair(np.float32(5), collections.OrderedDict(x=tf.constant(1.0))), sparse, weight, total, number
        )
        assert (tf.sparse.to_dense(got.b).numpy().tolist(), got.a) == ([0, 6], inverse)
    ours.pull()
    assert total.numpy() == 9


def test_one_mesh_function_calls_another(mesh):
    double = mesh.function(lambda x: x * 2)
    assert mesh.function(lambda x: double(x) + 1)(np.int32(3)) == 7
    with fails("FAILED_PRECONDITION", "outer function"):
        tf.function(double, autograph=False)(3)
