"""Random `tf.data` pipelines give TensorFlow's elements, in TensorFlow's order.

FNMESH_PIPELINES sets how many are tried. Each follows from its number alone, which a failure shows.
"""

import os
import random
import re

import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from tests.traced import library_of

Dataset = tf.data.Dataset
PER_TEST = 12
TESTS = int(os.environ.get("FNMESH_PIPELINES", "12")) // PER_TEST
SPECS = [tf.TensorSpec([None, 2], tf.int64), tf.TensorSpec([None], tf.string)]


def dense_parts(element):
    return tf.nest.flatten(element, expand_composites=True)


def key(*element):
    """A small number that follows from all of an element."""
    parts = [tf.strings.length(x) if x.dtype == tf.string else x for x in dense_parts(element)]
    return tf.add_n([tf.reduce_sum(tf.cast(x, tf.int64)) for x in parts]) % 11


def described(element):
    parts = [tf.as_string(y) for x in dense_parts(element) for y in (tf.shape(x), x)]
    return tf.strings.join([tf.strings.reduce_join(x, separator=",") for x in parts], ";")


class Generator:
    """Each step takes a finite dataset and gives one. A step that does not suit its input gives None."""

    def __init__(self, number, numbers, words):
        self.random, self.numbers, self.words, self.log = random.Random(number), numbers, words, []

    def pick(self, *choices):
        chosen = self.random.choice(choices)
        self.log.append(getattr(chosen, "__name__", chosen))
        return chosen

    def size(self):
        """A positive size, which may be known only when the function runs."""
        size = self.pick(1, 2, 2, 3, 4, 7, None)
        return size or tf.size(self.words, tf.int64) % 3 + 1

    def flag(self):
        return self.pick(False, True)

    def pipeline(self, steps):
        dataset = self.pick(self.rows, self.nested, self.counted, self.whole, self.ragged)()
        while steps:
            start = len(self.log)
            if (made := self.pick(*STEPS)(self, dataset)) is None:
                del self.log[start:]
            else:
                dataset, steps = made, steps - 1
        return dataset

    def rows(self):
        return Dataset.from_tensor_slices(self.numbers)

    def nested(self):
        return Dataset.from_tensor_slices((self.words, {"a": self.numbers[:, 0], "b": self.numbers > 4}))

    def counted(self):
        return Dataset.range(*self.pick((0,), (1,), (13,), (9, -4, -3), (5, 2)))

    def whole(self):
        return Dataset.from_tensors(self.words).repeat(3)

    def ragged(self):
        letters = tf.strings.bytes_split(self.words)
        return Dataset.from_tensor_slices(letters if self.flag() else tf.ragged.range(self.numbers[:, 0] % 4))


def specs(dataset):
    return tf.nest.flatten(dataset.element_spec)


def is_dense(dataset):
    return all(isinstance(spec, tf.TensorSpec) for spec in specs(dataset))


def mapped(g, dataset):
    def pair(*x):
        return {"key": key(x), "old": x}

    def tokens(*x):
        return tf.range(key(x) % 4), tf.as_string(key(x))

    def matrix(*x):
        return tf.fill([key(x) % 2, key(x) % 3], tf.as_string(key(x)))

    return dataset.map(g.pick(key, pair, tokens, matrix), num_parallel_calls=g.pick(None, 2))


def filtered(g, dataset):
    divisor = g.pick(1, 2, 3)
    return dataset.filter(lambda *x: key(x) % divisor != 0)


def scanned(g, dataset):
    return dataset.scan(np.int64(0), lambda total, x: (total + key(x), (total, x)))


def cut(g, dataset):
    if g.flag():
        return dataset.take_while(lambda *x: key(x) != 3)
    return g.pick(Dataset.take, Dataset.skip)(dataset, g.pick(-1, 0, 1, 2, 5, 9))


def sharded(g, dataset):
    return dataset.shard(3, g.pick(0, 1, 2))


def repeated(g, dataset):
    return dataset.repeat(g.pick(0, 1, 2, 3))


def endless(g, dataset):
    step = g.pick(batched, padded, windowed, shuffled, sharded, enumerated, mapped, zipped)
    made = step(g, dataset.repeat())
    return None if made is None else made.take(g.pick(0, 3, 8))


def enumerated(g, dataset):
    return dataset.enumerate(g.pick(0, 5))


def unchanged(g, dataset):
    return dataset.cache() if g.flag() else dataset.prefetch(2)


def zipped(g, dataset):
    other = g.pipeline(g.pick(0, 1))
    return Dataset.zip(dataset, other) if g.flag() else Dataset.zip(other, dataset)


def concatenated(g, dataset):
    if g.flag():
        return dataset.concatenate(dataset.skip(1))
    return g.pipeline(g.pick(0, 1)).map(key).concatenate(dataset.map(key))


def batched(g, dataset):
    if all(isinstance(x, tf.RaggedTensorSpec) or x.shape.is_fully_defined() for x in specs(dataset)):
        return dataset.batch(g.size(), g.flag())
    if all(x.shape.rank == 1 or x.shape.is_fully_defined() for x in specs(dataset)):
        return dataset.ragged_batch(g.size(), g.flag())
    return None


def padded(g, dataset):
    if not is_dense(dataset):
        return None
    if g.flag():
        return dataset.padded_batch(g.size(), drop_remainder=g.flag())
    tokens = dataset.map(lambda *x: (tf.range(key(x) % 4), tf.fill([key(x) % 3, 1], "a")))
    return tokens.padded_batch(g.size(), ([5], [None, 2]), (np.int64(-1), "pad"), g.flag())


def unbatched(g, dataset):
    return dataset.unbatch() if len(specs(dataset)) == 1 and specs(dataset)[0].shape.rank else None


def windowed(g, dataset):
    def flat(*windows):
        together = Dataset.zip(windows)
        return (batched(g, together) or together) if is_batched else together

    def folded(*windows):
        return tf.nest.flatten(windows)[-1].reduce(np.int64(0), lambda total, x: 2 * total + key(x))

    is_batched = g.flag()
    windows = dataset.window(g.size(), g.size(), g.pick(1, 1, 2), g.flag())
    windows = windows.skip(g.pick(0, 1))
    return windows.flat_map(flat) if g.pick(True, True, False) else windows.map(folded)


def expanded(g, dataset):
    def counted(*x):
        return Dataset.range(key(x), key(x) + key(x) % 5)

    def copies(*x):
        return Dataset.from_tensors(x).repeat(2)

    def captured(*x):
        return g.rows().take(key(x) % 3)

    function = g.pick(counted, copies, captured)
    if g.pick(True, False, False):
        return dataset.flat_map(function)
    return dataset.interleave(function, cycle := g.pick(1, 2, 3, 20), g.size(), g.pick(None, min(cycle, 2)))


def shuffled(g, dataset):
    return dataset.shuffle(g.pick(g.size(), 100), g.pick(0, 1, 77), g.pick(True, True, False))


STEPS = [
    *(mapped, filtered, scanned, cut, sharded, repeated, endless, enumerated, unchanged, zipped),
    *(concatenated, batched, batched, padded, unbatched, windowed, windowed, expanded, shuffled, shuffled),
]


def appended(texts, element):
    return tf.concat([texts, [described(element)]], 0)


def reduced(dataset):
    return dataset.reduce(tf.zeros([0], tf.string), appended)


def in_epochs(dataset):
    def first(count):
        return dataset.enumerate().take_while(lambda position, _: position < count)

    texts = tf.zeros([0], tf.string)
    for epoch in tf.range(3, dtype=tf.int64):
        tf.autograph.experimental.set_loop_options(shape_invariants=[(texts, tf.TensorShape([None]))])
        texts = tf.concat([texts, reduced(first(9 * epoch))], 0)
    return texts


def iterated(dataset):
    texts, items = tf.zeros([0], tf.string), iter(dataset)
    for element in items:
        tf.autograph.experimental.set_loop_options(shape_invariants=[(texts, tf.TensorShape([None]))])
        texts = appended(texts, element)
    return texts


def agrees(mesh, number):
    """Returns False if either side refuses the pipeline, and fails if it gives other elements."""
    log = []

    @tf.autograph.experimental.do_not_convert
    def build(numbers, words):
        g = Generator(number, numbers, words)
        made = g.pick(reduced, reduced, in_epochs, iterated), g.pipeline(g.pick(1, 2, 3, 4))
        log.extend(g.log)
        return made

    def function(numbers, words):
        consume, dataset = build(numbers, words)
        return consume(dataset)

    concrete = tf.function(function).get_concrete_function(*SPECS)
    draws = np.random.default_rng(number)
    try:
        ours = mesh.register(library_of(concrete))
        for length in (0, 1, draws.integers(2, 12)):
            numbers = draws.integers(0, 10, (length, 2))
            words = np.array([b"word"[: row[1] % 5] for row in numbers], object)
            wanted = concrete(numbers, tf.constant(words, tf.string)).numpy()
            assert np.ravel(ours(numbers, words)).tolist() == wanted.tolist(), (number, length, log)
    except fnmesh.Error as error:
        assert error.code.name == "UNIMPLEMENTED", (number, log)
        return False
    except tf.errors.InvalidArgumentError as error:
        # Only running shows that ragged batches differ in size. And TensorFlow fails on a shuffle that is
        # repeated zero times, once it has fused the two.
        assert re.search("different shapes|count must be greater", error.message), (number, log)
        return False
    return True


@pytest.mark.parametrize("first", range(0, TESTS * PER_TEST, PER_TEST))
def test_random_pipelines(mesh, first):
    assert sum(agrees(mesh, number) for number in range(first, first + PER_TEST)) >= PER_TEST // 2
