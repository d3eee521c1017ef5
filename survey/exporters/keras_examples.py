"""Designs from the code examples at keras.io, each named after its example. The code is written anew."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from survey.arrays import Tensors
from survey.exporters.common import (
    SENTENCES,
    Export,
    from_keras,
    ids,
    main,
    mask,
    noise,
    pixels,
    requests,
    rng,
    sentence_requests,
)

BATCHES = (1,), (7,), (32,)
LENGTHS = (1, 40), (8, 100), (32, 61)


def chain(x: Any, *steps: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def conv(filters: int, size: int = 3, strides: int = 1) -> Any:
    return layers.Conv2D(filters, size, strides, "same", activation="relu")


def on_noise(x: Any, y: Any, *sizes: tuple[int, ...]) -> Export:
    """A size has the open dimensions, which come first."""
    fixed = [size for size in x.shape if size]
    return from_keras(keras.Model(x, y), requests(lambda *size: {"x": noise(*size, *fixed)}, *sizes))


def mnist_convnet() -> Export:
    x = keras.Input((28, 28, 1))
    y = chain(x, conv(32), layers.MaxPool2D(), conv(64), layers.MaxPool2D(), layers.Flatten())
    return on_noise(x, chain(y, layers.Dropout(0.5), layers.Dense(10, "softmax")), *BATCHES)


def oxford_pets_segmentation() -> Export:
    x = keras.Input((None, None, 3))
    y = conv(32, strides=2)(x)
    for width in (64, 128):
        down = layers.SeparableConv2D(width, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()
        y = chain(y, *down, layers.MaxPool2D(3, 2, "same")) + conv(width, 1, 2)(y)
    for width in (128, 64, 32):
        up = layers.Conv2DTranspose(width, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()
        y = chain(y, *up, layers.UpSampling2D()) + chain(y, layers.UpSampling2D(), conv(width, 1))
    return on_noise(x, layers.Conv2D(3, 3, activation="softmax")(y), (1, 64, 64), (1, 160, 160), (3, 48, 96))


def dcgan_generator() -> Export:
    x = keras.Input((128,))
    y = chain(x, layers.Dense(8 * 8 * 64), layers.Reshape((8, 8, 64)))
    for width in (64, 128, 128):
        y = chain(y, layers.Conv2DTranspose(width, 4, 2, "same"), layers.LeakyReLU(0.2))
    return on_noise(x, layers.Conv2D(3, 5, padding="same", activation="tanh")(y), (1,), (2,), (5,))


def super_resolution() -> Export:
    x = keras.Input((None, None, 1))
    y = chain(x, conv(64, 5), conv(64), conv(32), conv(9))
    shuffle = layers.Lambda(lambda z: tf.nn.depth_to_space(z, 3))
    return on_noise(x, shuffle(y), (1, 50, 50), (1, 100, 100), (2, 33, 71))


def ct_scan_3d() -> Export:
    x = y = keras.Input((None, None, None, 1))
    for width in (16, 32, 64):
        y = chain(
            y, layers.Conv3D(width, 3, activation="relu"), layers.MaxPool3D(), layers.BatchNormalization()
        )
    y = chain(y, layers.GlobalAveragePooling3D(), layers.Dense(4))
    return on_noise(x, y, (1, 32, 32, 32), (1, 48, 48, 24), (2, 40, 33, 31))


def conv_lstm_next_frame() -> Export:
    x = y = keras.Input((None, 32, 32, 1))
    for size in (5, 3):
        y = chain(
            y, layers.ConvLSTM2D(16, size, padding="same", return_sequences=True), layers.BatchNormalization()
        )
    return on_noise(x, layers.Conv3D(1, 3, padding="same", activation="sigmoid")(y), (1, 4), (1, 10), (3, 6))


def captcha_ocr() -> Export:
    x = keras.Input((200, 48, 1))
    y = chain(x, conv(32), layers.MaxPool2D(), conv(64), layers.MaxPool2D(), layers.Reshape((50, -1)))
    for width in (128, 64):
        y = layers.Bidirectional(layers.LSTM(width, return_sequences=True))(y)
    model = keras.Model(x, layers.Dense(21)(y))

    def read(image: Any) -> Any:
        logits = model(image)
        return logits, ops.ctc_decode(logits, ops.full(ops.shape(logits)[:1], 50, "int32"))

    return from_keras(model, requests(lambda n: {"image": pixels(n, 200, 48, 1)}, (1,), (3,), (8,)), read)


def mlp_mixer() -> Export:
    x = keras.Input((64, 64, 3))
    y = layers.Dense(128)(ops.reshape(ops.image.extract_patches(x, 8), (-1, 64, 192)))
    for _ in range(4):
        across = layers.Permute((2, 1)), layers.Dense(64, "gelu"), layers.Dense(64), layers.Permute((2, 1))
        y += chain(y, layers.LayerNormalization(), *across)
        y += chain(y, layers.LayerNormalization(), layers.Dense(256, "gelu"), layers.Dense(128))
    return on_noise(x, chain(y, layers.GlobalAveragePooling1D(), layers.Dense(100)), *BATCHES)


def diffusion_unet() -> Export:
    x = keras.Input((32, 32, 3))
    skip = chain(x, conv(64), layers.GroupNormalization(8), layers.Activation("swish"))
    y = chain(skip, layers.AveragePooling2D(2), conv(128, strides=2), layers.GroupNormalization(8))
    y += layers.MultiHeadAttention(4, 32, attention_axes=(1, 2))(y, y)
    y = layers.Concatenate()([layers.UpSampling2D(4, interpolation="bilinear")(y), skip])
    return on_noise(x, chain(y, conv(64), layers.Conv2D(3, 1)), (1,), (3,), (8,))


def pointnet() -> Export:
    x = keras.Input((None, 3))
    turn = chain(x, layers.Conv1D(64, 1), layers.GlobalMaxPool1D(), layers.Dense(9), layers.Reshape((3, 3)))
    y = layers.Dot((2, 1))([x, turn])
    for width in (32, 64, 512):
        y = chain(y, layers.Conv1D(width, 1), layers.BatchNormalization(), layers.ReLU())
    return on_noise(x, chain(y, layers.GlobalMaxPool1D(), layers.Dense(10)), (1, 512), (1, 2048), (5, 700))


def ctc_speech_recognition() -> Export:
    x = keras.Input((None,))
    y = layers.MelSpectrogram(384, 160, 256, num_mel_bins=64)(x)
    y = chain(
        y, layers.Permute((2, 1)), layers.Conv1D(128, 11, 2), layers.BatchNormalization(), layers.ReLU()
    )
    y = chain(y, layers.Bidirectional(layers.GRU(128, return_sequences=True)), layers.Dense(32))
    return on_noise(x, y, (1, 8000), (1, 48000), (4, 16001))


def timeseries_anomaly_autoencoder() -> Export:
    x = keras.Input((None, 1))
    down = (layers.Conv1D(width, 7, 2, "same", activation="relu") for width in (32, 16))
    up = (layers.Conv1DTranspose(width, 7, 2, "same", activation="relu") for width in (16, 32))
    y = chain(x, *down, *up, layers.Conv1DTranspose(1, 7, padding="same"))
    return on_noise(x, y, (1, 288), (32, 288), (5, 1000))


def bidirectional_lstm_imdb() -> Export:
    first, second = (layers.Bidirectional(layers.LSTM(64, return_sequences=more)) for more in (True, False))
    x = keras.Input((None,), dtype="int32")
    model = keras.Model(
        x, chain(x, layers.Embedding(1000, 128, mask_zero=True), first, second, layers.Dense(2))
    )
    return from_keras(model, requests(lambda *size: {"words": ids(*size) * mask(*size)}, *LENGTHS))


def lstm_seq2seq() -> Export:
    x = {name: keras.Input((None,), dtype="int32", name=name) for name in ("source", "target")}
    _, *state = layers.LSTM(256, return_state=True)(layers.Embedding(1000, 64)(x["source"]))
    y = layers.LSTM(256, return_sequences=True)(layers.Embedding(1000, 64)(x["target"]), initial_state=state)
    calls = requests(lambda rows, n: {"source": ids(rows, n), "target": ids(rows, n // 2)}, *LENGTHS)
    return from_keras(keras.Model(x, layers.Dense(90)(y)), calls)


def text_classification_from_scratch() -> Export:
    vectorize = layers.TextVectorization(output_sequence_length=200)
    vectorize.adapt(list(SENTENCES[:-1]))
    x = keras.Input((), dtype="string")
    filters = (layers.Conv1D(128, 7, 3, activation="relu") for _ in range(2))
    y = chain(x, vectorize, layers.Embedding(100, 128), *filters, layers.GlobalMaxPool1D(), layers.Dense(4))
    return from_keras(keras.Model(x, y), sentence_requests())


def structured_data_feature_space() -> Export:
    def rows(count: int) -> Tensors:
        kinds = rng.choice(np.array([b"fixed", b"normal", b"reversible"], object), count)
        return {"age": noise(count), "pulse": noise(count), "grade": ids(count, below=9), "kind": kinds}

    features = {
        "age": "float_discretized",
        "pulse": "float_normalized",
        "grade": "integer_categorical",
        "kind": "string_categorical",
    }
    space = keras.utils.FeatureSpace(features, crosses=[("grade", "age"), ("kind", "grade")])
    space.adapt(tf.data.Dataset.from_tensor_slices(rows(100)).batch(50))
    model = keras.Model(
        space.get_inputs(), chain(space.get_encoded_features(), layers.Dense(32, "relu"), layers.Dense(2))
    )
    calls = requests(lambda count: {name: x[:, None] for name, x in rows(count).items()}, (1,), (32,), (500,))
    return from_keras(model, calls)


MODELS = (
    bidirectional_lstm_imdb,
    captcha_ocr,
    conv_lstm_next_frame,
    ct_scan_3d,
    ctc_speech_recognition,
    dcgan_generator,
    diffusion_unet,
    lstm_seq2seq,
    mlp_mixer,
    mnist_convnet,
    oxford_pets_segmentation,
    pointnet,
    structured_data_feature_space,
    super_resolution,
    text_classification_from_scratch,
    timeseries_anomaly_autoencoder,
)

if __name__ == "__main__":
    main({make.__name__: make for make in MODELS})
