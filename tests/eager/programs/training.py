"""Keras models whose layers are on two tasks."""

import keras
import tensorflow as tf

from tests.eager.programs.support import (
    compared,
    from_both_sides,
    long,
    normal,
)


def train(on, build, x, call):
    keras.utils.set_random_seed(0)
    first, second = build()
    with on(0):
        hidden = first(x)
    with on(1):
        second(hidden)
    weights, optimizer = first.trainable_weights + second.trainable_weights, keras.optimizers.Adam(0.01)
    labels = tf.range(len(x)) % 3

    def step(x):
        with tf.GradientTape() as tape:
            with on(0):
                hidden = first(x, training=True)
            with on(1):
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, second(hidden)))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    optimizer.build(weights)
    losses = [call(step, x)]
    assert on(0)._device_name is None or "task:1" in second.weights[0].value.device
    return [losses, [weight.numpy() for weight in weights]]


def in_every_way(on):
    def call(step, x):
        traced = tf.function(step)
        return [step(x), from_both_sides(on, traced, x), from_both_sides(on, traced, x)]

    return call


@compared
def keras_dense_layers(on):
    def build():
        return keras.layers.Dense(16, activation="relu"), keras.layers.Dense(3)

    return train(on, build, normal(8, 5), in_every_way(on))


@long
@compared
def keras_convolutions(on):
    def build():
        layers = keras.layers
        first = [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(), layers.MaxPool2D()]
        second = [layers.Conv2D(4, 2, activation="relu"), layers.LayerNormalization(), layers.Flatten()]
        return keras.Sequential(first), keras.Sequential([*second, layers.Dense(3)])

    return train(on, build, normal(6, 10, 10, 2), in_every_way(on))


@long
@compared
def keras_recurrent_layers(on):
    def build():
        first = keras.Sequential([keras.layers.Embedding(20, 4), keras.layers.LSTM(5)])
        return first, keras.layers.Dense(3)

    return train(on, build, tf.reshape(tf.range(24) % 20, [4, 6]), in_every_way(on))
