"""Masks and recurrent layers."""

import keras
import numpy as np
from keras import layers, ops

from tests.keras_front_end.guides.support import (
    PADDED,
    X,
    Y,
    compiled,
    exercise,
    fit,
    long_guide,
    predict,
    state,
)


@long_guide
def a_mask_reaches_recurrent_layers_the_loss_and_the_metrics(place):
    def make():
        table = layers.Embedding(9, 3, mask_zero=True)
        both = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
        return keras.Sequential(
            [keras.Input((None,), dtype="int32"), table, both, layers.Dense(3, "softmax")]
        )

    model = compiled(place.build(make), "sparse_categorical_crossentropy", metrics=["accuracy"])
    yield from exercise(model, PADDED, PADDED % 3)


@long_guide
def layers_that_make_and_use_masks(place):
    class Pooling(layers.Layer):
        def call(self, steps, mask=None):
            return ops.sum(steps * ops.cast(mask, "float32")[..., None], axis=1)

        def compute_mask(self, steps, mask=None):
            return None

    def make():
        steps = keras.Input((None, 1))
        wide = layers.Dense(2)(layers.Masking()(steps))
        return compiled(keras.Model(steps, Pooling()(layers.MultiHeadAttention(1, 2)(wide, wide))))

    yield from exercise(place.build(make), PADDED[..., None].astype(np.float32) / 9, X[:, :2])


@long_guide
def a_stateful_recurrent_layer(place):
    def make():
        return compiled(keras.Sequential([keras.Input((4, 1), 6), layers.GRU(1, stateful=True)]))

    model = place.build(make)
    yield fit(model, X[..., None], Y), predict(model, X[:6, :, None]), predict(model, X[:6, :, None])
    model.layers[0].reset_state()
    yield predict(model, X[:6, :, None]), state(model)


# Serialization and saving
