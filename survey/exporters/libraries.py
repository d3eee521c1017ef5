"""Models from tensorflow-text and YDF, and quantized ones."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_text
import ydf
from huggingface_hub import hf_hub_download

from survey.arrays import Tensors
from survey.exporters.common import (
    Export,
    from_function,
    from_keras,
    main,
    noise,
    requests,
    rng,
    sentence_requests,
)


def sentence_encoder(tokenizer: Any, tokenize: Any, words: int) -> Export:
    """A deep averaging network (Iyyer et al., 2015), as in the Universal Sentence Encoder."""
    table = tf.Variable(noise(words, 128))
    dense = [tf.Variable(noise(*shape) / shape[0] ** 0.5) for shape in ((128, 512), (512, 512), (512, 512))]

    def encode(text: Any) -> Any:
        tokens = tokenize(text)
        y = tf.reduce_mean(tf.gather(table, tokens), axis=1)
        for kernel in dense:
            y = tf.tanh(y @ kernel)
        return tokens, tf.math.l2_normalize(y, 1)

    return from_function(encode, [tokenizer, table, *dense], sentence_requests())


def text_wordpiece_encoder() -> Export:
    vocabulary = hf_hub_download("google-bert/bert-base-uncased", "vocab.txt")
    tokenizer = tensorflow_text.BertTokenizer(vocabulary, lower_case=True)
    return sentence_encoder(tokenizer, lambda text: tokenizer.tokenize(text).merge_dims(1, 2), 30522)


def text_sentencepiece_encoder() -> Export:
    pieces = Path(hf_hub_download("google-t5/t5-small", "spiece.model")).read_bytes()
    tokenizer = tensorflow_text.SentencepieceTokenizer(pieces)
    return sentence_encoder(tokenizer, tokenizer.tokenize, 32000)


def table_rows(count: int) -> Tensors:
    colours = rng.choice(np.array([b"red", b"green", b"blue"], object), count)
    return {f"x{column}": noise(count) for column in range(8)} | {"colour": colours}


def forest(learner: Any) -> Export:
    rows = table_rows(2000)
    score = rows["x0"] * rows["x1"] + rows["x2"] + (rows["colour"] == b"red") + noise(2000)
    labelled = rows | {"colour": rows["colour"].astype("S"), "y": np.digitize(score, [0, 1])}
    model = learner(label="y", num_trees=100).train(labelled, verbose=0)
    calls = requests(table_rows, (1,), (32,), (1000,))
    return Export(partial(model.to_tensorflow_saved_model, mode="tf"), calls, "trained on random rows")


def keras_quantized(mode: str) -> Export:
    layers = [keras.layers.Dense(width, "relu") for width in (512, 512)]
    model = keras.Sequential([keras.Input((784,)), *layers, keras.layers.Dense(10)])
    model.quantize(mode)
    return from_keras(model, requests(lambda rows: {"x": noise(rows, 784)}, (1,), (7,), (64,)))


def fake_quantized_convnet() -> Export:
    """What quantization-aware training leaves (Jacob et al., 2018): weights and activations in 255 steps."""
    kernels = [
        tf.Variable(noise(3, 3, *shape) / (4 * shape[0]) ** 0.5) for shape in ((3, 32), (32, 64), (64, 64))
    ]

    def serve(image: Any) -> Any:
        for kernel in kernels:
            bound = tf.reduce_max(tf.abs(kernel), (0, 1, 2))
            rounded = tf.quantization.fake_quant_with_min_max_vars_per_channel(
                kernel, -bound, bound, narrow_range=True
            )
            image = tf.nn.relu6(tf.nn.conv2d(image, rounded, 2, "SAME"))
            image = tf.quantization.fake_quant_with_min_max_vars(image, 0.0, 6.0)
        return tf.reduce_mean(image, (1, 2))

    sizes = (1, 96, 96), (1, 224, 224), (4, 75, 131)
    return from_function(serve, kernels, requests(lambda *size: {"image": noise(*size, 3)}, *sizes))


MODELS = {
    "fake_quantized_convnet": fake_quantized_convnet,
    "keras_int4": partial(keras_quantized, "int4"),
    "keras_int8": partial(keras_quantized, "int8"),
    "text_sentencepiece_encoder": text_sentencepiece_encoder,
    "text_wordpiece_encoder": text_wordpiece_encoder,
    "ydf_boosted_trees": partial(forest, ydf.GradientBoostedTreesLearner),
    "ydf_random_forest": partial(forest, ydf.RandomForestLearner),
}

if __name__ == "__main__":
    main(MODELS)
