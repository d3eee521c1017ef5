"""Attention scores are masked by a minimum where that gives TensorFlow's answers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.execution.direct import Direct

TOKENS, MASK = tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, None], tf.bool)
PADDED = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]], bool)
MASKINGS = {
    "kept": lambda scores, mask: tf.where(mask, scores, -1e9),
    "filled": lambda scores, mask: tf.where(~mask, -np.inf, scores / 2),
    "broadcast": lambda scores, mask: tf.where(tf.ones_like(scores, tf.bool) & mask, scores * 0.5, -2e38),
    "mildly": lambda scores, mask: tf.where(mask, scores, -5.0),
    "twice": lambda scores, mask: tf.where(mask, scores + tf.math.log(tf.cast(mask, tf.float32)), -1e9),
}


def attention(masking):
    def weights(x, mask):
        return tf.nn.softmax(MASKINGS[masking](tf.matmul(x, x, transpose_b=True), mask[:, None]))

    return Direct(weights, TOKENS, MASK)


def tokens(*shape):
    return 4 * np.random.default_rng(shape).standard_normal((*shape, 4), np.float32)


@pytest.mark.parametrize("masking", MASKINGS)
def test_ordinary_scores_stay_in_the_session(engines, masking):
    direct = attention(masking)
    direct.check(tokens(3, 3), PADDED)
    direct.check(tokens(3, 3), PADDED[1:2])
    direct.check(tokens(1, 3), PADDED)
    direct.check(tokens(0, 3), PADDED[:0])
    engines.assert_one_session()
    assert engines.onnx_ops["Min"] == (masking not in ("mildly", "twice"))


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("masked", [np.nan, np.inf, -1e12])
def test_a_mask_hides_any_score(masking, masked):
    x = tokens(3, 3)
    x[1:, 2] = masked
    attention(masking).check(x, PADDED)


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_that_does_not_fit_is_refused(masking):
    attention(masking).check(tokens(3, 4), PADDED)
    attention(masking).check(tokens(2, 3), PADDED)


def test_the_layers_of_a_keras_model_share_a_small_mask(engines):
    layers = [keras.layers.MultiHeadAttention(2, 2) for _ in range(2)]

    def encode(x, mask):
        for layer in layers:
            x = layer(x, x, attention_mask=mask[:, None])
        return x

    encode(tf.constant(tokens(3, 3)), tf.constant(PADDED))
    Direct(encode, TOKENS, MASK).check(tokens(3, 3), PADDED)
    engines.assert_one_session()
    assert engines.onnx_ops["Min"] == 2
