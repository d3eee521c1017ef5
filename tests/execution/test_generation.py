"""Decoding loops with a cache of fixed length, written as the transformers library writes them."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.execution.direct import Direct
from tests.kernels.oracle import integers, normal
from tests.traced import assert_close, assert_matches_tensorflow, building_nothing

NEW, WORDS, WIDTH = 5, 300, 32
PROMPTS = tf.TensorSpec([None, None], tf.int32, "prompts")


class Decoder(tf.Module):
    def __init__(self, choose):
        self.table, self.choose = tf.Variable(normal(WORDS, WIDTH)), choose

    def generate(self, prompts):
        rows, length = tf.shape(prompts)[0], tf.shape(prompts)[1]

        def step(at, tokens, cache):
            new = tf.gather(self.table, tokens[:, at])[:, None]
            filled = tf.cast(tf.reduce_max(tf.where(cache[0, :, 0] != 0)), tf.float32)
            keys = tf.concat([cache, new], 1)
            context = tf.nn.softmax(tf.matmul(new, keys, transpose_b=True) / WIDTH) @ keys
            chosen = self.choose(tf.matmul(tf.sin(context[:, 0] * filled), self.table, transpose_b=True), at)
            places = tf.stack([tf.range(rows), tf.fill([rows], at + 1)], 1)
            cache = xla.dynamic_update_slice(keys[:, :-1], keys[:, -1:], tf.constant([0, 1, 0]) * at)
            return at + 1, tf.tensor_scatter_nd_update(tokens, places, chosen), cache

        cache = tf.pad(tf.gather(self.table, prompts[:, :-1]), [[0, 0], [0, NEW], [0, 0]])
        start = length - 1, tf.pad(prompts, [[0, 0], [0, NEW]]), cache
        shapes = tuple(map(tf.TensorShape, ([], [None, None], [None, None, WIDTH])))
        return tf.while_loop(lambda at, *_: at < length + NEW - 1, step, start, shapes)[1]


def greedy(logits, step):
    return tf.argmax(logits, 1, tf.int32)


def sampled(logits, step):
    return tf.random.stateless_categorical(logits, 1, [7, step], tf.int32)[:, 0]


@pytest.mark.parametrize("choose", [greedy, sampled])
def test_a_served_decoder_builds_nothing_for_a_new_prompt_length(mesh, tmp_path, choose):
    decoder = Decoder(choose)
    generate = tf.function(decoder.generate, input_signature=[PROMPTS], autograph=False)
    tf.saved_model.save(decoder, tmp_path / "decoder", signatures=generate)
    served = mesh.load(tmp_path / "decoder").signatures["serving_default"]
    served(prompts=integers(WORDS, 1, 3))
    with building_nothing(mesh):
        for prompts in (integers(WORDS, 1, 4), integers(WORDS, 3, 9)):
            assert_close(served(prompts=prompts)["output_0"], generate(prompts))


def test_a_greedy_loop_is_one_session_that_writes_straight_into_the_carried_cache(engines):
    Direct(Decoder(greedy).generate, PROMPTS).check(integers(WORDS, 2, 4))
    (loop,) = (
        node for model in engines.models for node in model.message.graph.node if node.op_type == "Loop"
    )
    (update,) = (node for node in loop.attribute[0].g.node if node.op_type == "ScatterND")
    assert update.input[0] in [arg.name for arg in loop.attribute[0].g.input]


def test_xlas_own_loop_and_reduction_run_on_a_mesh(mesh):
    number, vector = tf.TensorSpec([], tf.int32), tf.TensorSpec([3])

    def traced(function, *specs):
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    @tf.function(jit_compile=True, autograph=False)
    def function(x):
        goes_on, step = (traced(f, number, vector) for f in (lambda i, x: i < 3, lambda i, x: (i + 1, x * 2)))
        _, x = xla.while_loop([0, x], goes_on, step)
        return xla.reduce(x, 0.0, [0], traced(tf.add, tf.TensorSpec([]), tf.TensorSpec([])))

    assert_matches_tensorflow(mesh, lambda x: function(x), [np.float32([1, 2, 3])])
