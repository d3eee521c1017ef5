"""Pipelines of `tf.data` that one call makes and uses up."""

import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_graph import ops
from fnmesh_graph.rewrites.datasets.lowering import CONSUMERS, MAKERS
from tests.kernels.oracle import assert_same, normal
from tests.models.support import command
from tests.server.support import refused
from tests.traced import library_of

Dataset = tf.data.Dataset
rows = Dataset.from_tensor_slices
SPEC = tf.TensorSpec([None, 2])


def positive(x):
    return rows(x).filter(lambda row: row[0] > 0)


PIPELINES = {
    "slices": lambda x: rows((x, {"a": x[:, 0]})).batch(3).prefetch(1),
    "map": lambda x: rows(x).map(lambda row: row * x[0], num_parallel_calls=2).batch(2, drop_remainder=True),
    "range": lambda x: Dataset.range(9, -4, -3, output_type=tf.float32).concatenate(rows(x[:, 0])),
    "zip": lambda x: Dataset.zip(rows(x).repeat(), Dataset.range(9), rows(x).skip(1).repeat(2)).shard(2, 1),
    "take": lambda x: rows(x).cache().repeat().batch(4, num_parallel_calls=2).take(3).enumerate(5),
    "filter": lambda x: positive(x).repeat().skip(1).batch(2).take(3),
    "two filters": lambda x: Dataset.zip(Dataset.range(2), positive(x), positive(-x)),
    "last batch": lambda x: positive(x).enumerate().batch(3).repeat(2),
    "scan": lambda x: rows(x).scan(0.0, lambda sum, row: (sum + row[0], sum)).take_while(lambda sum: sum < 1),
    "flat_map": lambda x: Dataset.range(4).flat_map(lambda count: rows(x).take(count)).batch(4).unbatch(),
    "strings": lambda x: rows(tf.as_string(x)).batch(2).map(tf.strings.length),
    "nested": lambda x: Dataset.from_tensors(x).map(lambda y: rows(y).reduce(x[0], tf.maximum)).take(-1),
    "skip all": lambda x: rows(x).repeat().skip(-1).concatenate(rows(x)),
    "window": lambda x: rows(x).window(3, 1, 2).flat_map(lambda window: window.batch(3)),
    "buffered window": lambda x: positive(x).repeat().window(2, 3).flat_map(lambda w: w.batch(2)).take(4),
    "padded_batch": lambda x: Dataset.range(5).map(lambda count: x[:count]).padded_batch(2, [None, 3], 9.0),
    "shuffle": lambda x: rows(x).shuffle(3, seed=1).batch(2).repeat(3),
    "buffered shuffle": lambda x: rows(x).repeat().shuffle(3, seed=1).take(20),
    "shuffle all": lambda x: positive(x).shuffle(tf.data.UNKNOWN_CARDINALITY, seed=1),
    "empty pass": lambda x: Dataset.range(4).shuffle(4, 5).take(1).filter(lambda i: i > 1).repeat(9),
    "interleave": lambda x: Dataset.range(6).interleave(lambda count: rows(x).take(count), 3, 2),
    "ragged": lambda x: rows(tf.ragged.range([2, 0, 3, 1])).batch(2).batch(2).map(lambda y: y.to_tensor()),
    "time series": lambda x: keras.utils.timeseries_dataset_from_array(
        normal(20, 2), np.arange(20), 4, sampling_rate=2, batch_size=1, shuffle=True, seed=3
    ),
}


def assert_as_in_tensorflow(mesh, function, *inputs):
    concrete = tf.function(function).get_concrete_function(SPEC)
    ours = mesh.register(library_of(concrete))
    for x in inputs:
        for found, wanted in zip(ours(x), tf.nest.flatten(concrete(x)), strict=True):
            assert_same(found, wanted)


def test_every_dataset_op_has_a_lowering():
    assert MAKERS.keys() | CONSUMERS.keys() == ops.DATASET_OPS


@pytest.mark.parametrize("name", PIPELINES)
def test_the_elements_and_their_shapes(mesh, name):
    def listed(x):
        def append(so_far, element):
            parts = [part for y in tf.nest.flatten(element) for part in (tf.shape(y), y)]
            return tf.concat([so_far, *(tf.cast(tf.reshape(y, [-1]), tf.float32) for y in parts)], 0)

        return PIPELINES[name](x).reduce(tf.zeros([0]), append)

    assert_as_in_tensorflow(mesh, listed, normal(7, 2), -np.ones((1, 2), np.float32))


def loop_with_break(x):
    total, kept = 0.0, tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[2])
    for position, row in rows(x).enumerate():
        if position > 3:
            break
        total, kept = total + row[0], kept.write(tf.cast(position, tf.int32), row)
    return total, kept.stack()


def epochs(x):
    batches, total = rows(x).batch(2), tf.zeros([2])
    for epoch in tf.range(3):
        if epoch != 1:
            for batch in batches:
                total = total / 2 + tf.reduce_sum(batch, 0)
    return total, batches.cardinality(), batches.repeat().cardinality()


def iterators(x):
    items = iter(rows(x).map(tf.tanh))
    total = next(items)
    for row in items:
        total = total / 2 + row
    return total, next(iter(positive(tf.abs(x)))), rows(x).batch(99).get_single_element()


def shuffled_epochs(x):
    batches, total = rows(x).shuffle(5, seed=2).batch(2), tf.zeros([2])
    for _ in tf.range(batches.cardinality()):
        for batch in batches:
            total = total / 2 + batch[0]
    return total


def loop_over_windows(x):
    total = tf.zeros([2])
    for window in rows(x).window(3, 2):
        for row in window:
            total = total / 2 + row
    return total


@pytest.mark.parametrize("function", [loop_with_break, epochs, iterators, shuffled_epochs, loop_over_windows])
def test_loops_and_iterators(mesh, function):
    assert_as_in_tensorflow(mesh, function, normal(7, 2), normal(1, 2))


def test_an_empty_dataset_leaves_the_first_state(mesh):
    assert_as_in_tensorflow(mesh, epochs, normal(0, 2))


def test_next_past_the_end_is_out_of_range(mesh):
    def three(x):
        items, total = iter(rows(x)), tf.zeros([2])
        for _ in tf.range(3):
            total += next(items)
        return total

    concrete = tf.function(three).get_concrete_function(SPEC)
    with pytest.raises(tf.errors.OutOfRangeError):
        concrete(normal(2, 2))
    with refused("OUT_OF_RANGE", "End of sequence"):
        mesh.register(library_of(concrete))(normal(2, 2))
    assert_as_in_tensorflow(mesh, three, normal(3, 2))


@pytest.mark.parametrize("reshuffles", [True, False])
def test_a_shuffle_without_a_seed_gives_every_order(mesh, reshuffles):
    def passes():
        batches = Dataset.range(3).shuffle(3, reshuffle_each_iteration=reshuffles).batch(3).repeat(2)
        return batches.batch(2).get_single_element()

    # A global seed that another test left would seed the shuffle.
    tf.random.set_seed(None)
    ours = mesh.function(passes)
    orders = [[tuple(row) for row in np.asarray(ours())] for _ in range(150)]
    assert {first for first, _ in orders} == set(itertools.permutations(range(3)))
    assert any(first != second for first, second in orders) == reshuffles


def test_a_function_that_captures_a_dataset_has_its_effects(mesh):
    count = tf.Variable(0)

    def counted():
        count.assign(0)
        stamps = Dataset.range(2).map(lambda _: count.assign_add(1))
        sums = Dataset.range(3).map(lambda _: stamps.reduce(0, tf.add))
        return sums.skip(2).get_single_element()

    assert int(mesh.function(counted)()) == int(tf.function(counted)())


def test_elements_that_are_dropped_still_have_their_effects(mesh):
    count = tf.Variable(0)

    def counted(x):
        count.assign(0)
        stamped = rows(x).map(lambda row: count.assign_add(1)).skip(2).batch(2, drop_remainder=True)
        return stamped.reduce(0, lambda total, batch: total + tf.reduce_sum(batch)), count.read_value()

    assert [int(y) for y in mesh.function(counted)(normal(7, 2))] == [3 + 4 + 5 + 6, 7]


def test_a_saved_retrieval_that_streams_its_candidates(mesh, tmp_path):
    module = tf.Module()
    module.tower, module.seen = tf.Variable(normal(3, 2)), tf.Variable(0)
    module.candidates = rows(normal(50, 3)).batch(8).map(tf.tanh)
    module.names = rows([f"item {number}" for number in range(50)]).batch(8)

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="queries")])
    def serve(queries):
        def top(scores, names):
            scores, places = tf.math.top_k(scores, tf.minimum(10, tf.shape(scores)[1]))
            return scores, tf.gather(names, places, batch_dims=names.shape.rank - 1)

        def score(names, candidates):
            module.seen.assign_add(tf.shape(names)[0])
            return top(tf.matmul(queries, candidates @ module.tower, transpose_b=True), names)

        def merge(best, new):
            return top(*(tf.concat(pair, 1) for pair in zip(best, new)))

        nothing = tuple(tf.zeros([tf.shape(queries)[0], 0], dtype) for dtype in (tf.float32, tf.string))
        scores, names = Dataset.zip(module.names, module.candidates).map(score).reduce(nothing, merge)
        return {"scores": scores, "names": names, "seen": module.seen.read_value()}

    tf.saved_model.save(module, str(tmp_path), serve)
    ours = mesh.load(tmp_path).signatures["serving_default"]
    for queries in (normal(3, 2), normal(1, 2)):
        found = ours(queries=queries)
        for name, wanted in serve(queries).items():
            assert_same(found[name], wanted.numpy())


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (lambda x: rows((x, x[1:])), "of the same size"),
        (lambda x: rows(x).batch(tf.size(x, tf.int64) * 0), "greater than zero|by zero"),
        (lambda x: Dataset.range(1, 3).map(lambda count: x[:count]).batch(2), "shape"),
        (lambda x: rows(x).window(tf.size(x, tf.int64) * 0).flat_map(lambda w: w), "greater than zero"),
        (lambda x: rows(x).shuffle(tf.size(x, tf.int64) * 0), "greater than zero"),
        (lambda x: rows(x).interleave(rows, 2, tf.size(x, tf.int64) * 0), "greater than zero"),
    ],
)
def test_a_bad_pipeline_fails_as_in_tensorflow(mesh, pipeline, message):
    def total(x):
        return pipeline(x).reduce(0.0, lambda sum, y: sum + tf.reduce_sum(tf.nest.flatten(y)[0]))

    concrete = tf.function(total).get_concrete_function(SPEC)
    with pytest.raises(tf.errors.InvalidArgumentError):
        concrete(normal(3, 2))
    with refused("INVALID_ARGUMENT", message):
        mesh.register(library_of(concrete))(normal(3, 2))


def test_an_element_that_is_larger_than_its_padded_shape(mesh):
    def padded(x):
        return next(iter(Dataset.from_tensors(x).padded_batch(1, [2, 2])))

    concrete = tf.function(padded).get_concrete_function(SPEC)
    with pytest.raises(tf.errors.DataLossError):
        concrete(normal(3, 2))
    with refused("DATA_LOSS", "cannot be padded"):
        mesh.register(library_of(concrete))(normal(3, 2))


def test_ragged_tensors_cannot_be_batched_three_times(mesh):
    def values(x):
        return next(iter(rows(tf.RaggedTensor.from_tensor(x)).batch(1).batch(1).batch(2))).flat_values

    with refused("UNIMPLEMENTED", "three times"):
        mesh.register(library_of(tf.function(values).get_concrete_function(SPEC)))(normal(3, 2))


NEVER_RUN = {
    "UniqueDataset": lambda x: next(iter(Dataset.range(3).unique())),
    "in a file": lambda x: next(iter(rows(x).cache("a"))),
    "cannot be cached": lambda x: next(iter(rows(x).map(lambda row: tf.random.normal([])).cache())),
    "may never end": lambda x: next(iter(positive(x).repeat())),
    "repeat its numbers": lambda x: (
        rows(x).concatenate(rows(x)).reduce(0.0, lambda y, _: y + tf.random.normal([], seed=1))
    ),
    "cannot be a result": rows,
    "cache it first": lambda x: next(iter(rows(x).shuffle(3).cache())),
    "machine's cores": lambda x: next(iter(rows(x).interleave(rows))),
    "use flat_map": lambda x: next(iter(rows(x).interleave(lambda row: rows(row).repeat(), 2))),
    "kept for later": lambda x: next(iter(rows(x).window(2).batch(2).flat_map(lambda _: rows(x)))),
    "TensorFlow's order": lambda x: next(iter(rows(x).shuffle(3, seed=1).repeat(2).repeat(2))),
}


@pytest.mark.parametrize("reason", NEVER_RUN)
def test_registration_refuses_what_cannot_become_a_loop(mesh, reason):
    with refused("UNIMPLEMENTED", reason):
        mesh.register(library_of(tf.function(NEVER_RUN[reason]).get_concrete_function(SPEC)))


@pytest.mark.long
def test_check_refuses_a_dataset_that_comes_from_outside(tmp_path):
    total = tf.function(lambda numbers: numbers.reduce(np.int64(0), tf.add))
    (tmp_path / "f.pb").write_bytes(
        library_of(total.get_concrete_function(Dataset.range(3))).SerializeToString()
    )
    assert "from outside" in str(json.loads(command("check", tmp_path / "f.pb", "--json").stdout)["missing"])
