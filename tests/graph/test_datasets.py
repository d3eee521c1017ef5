"""Pipelines of `tf.data` that one call makes and uses up."""

import json

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_graph import ops
from fnmesh_graph.rewrites.datasets.lowering import MAKERS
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
}


def assert_as_in_tensorflow(mesh, function, *inputs):
    concrete = tf.function(function).get_concrete_function(SPEC)
    ours = mesh.register(library_of(concrete))
    for x in inputs:
        for found, wanted in zip(ours(x), tf.nest.flatten(concrete(x)), strict=True):
            assert_same(found, wanted)


def test_every_dataset_op_has_a_lowering():
    assert MAKERS.keys() == ops.DATASET_OPS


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


@pytest.mark.parametrize("function", [loop_with_break, epochs, iterators])
def test_loops_and_iterators(mesh, function):
    assert_as_in_tensorflow(mesh, function, normal(7, 2), normal(1, 2))


def test_an_empty_dataset_leaves_the_first_state(mesh):
    assert_as_in_tensorflow(mesh, epochs, normal(0, 2))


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


NEVER_RUN = {
    "ShuffleDataset": lambda x: next(iter(rows(x).shuffle(3))),
    "in a file": lambda x: next(iter(rows(x).cache("a"))),
    "cannot be cached": lambda x: next(iter(rows(x).map(lambda row: tf.random.normal([])).cache())),
    "may never end": lambda x: next(iter(positive(x).repeat())),
    "repeat its numbers": lambda x: (
        rows(x).concatenate(rows(x)).reduce(0.0, lambda y, _: y + tf.random.normal([], seed=1))
    ),
    "cannot be a result": rows,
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
