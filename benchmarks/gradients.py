"""Times a value-and-gradient call against the same step differentiated by TensorFlow before registration."""

import argparse
import statistics
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import fnmesh


def transformer(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    return layers.GlobalAveragePooling1D()(x)


def chain(*stack):
    return lambda x: keras.Sequential(list(stack))(x)


MODELS = {
    "mlp": ((128, 256), lambda: chain(layers.Dense(512, "relu"), layers.Dense(512, "relu"))),
    "convnet": (
        (32, 28, 28, 3),
        lambda: chain(
            layers.Conv2D(16, 3, activation="relu"),
            layers.MaxPool2D(),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Flatten(),
        ),
    ),
    "transformer": ((16, 64, 64), lambda: transformer),
    "lstm": ((32, 40, 32), lambda: layers.LSTM(64)),
}


def register(mesh, step, x, remote):
    """The registered step, and the variables that it captured."""
    concrete = tf.function(step).get_concrete_function(tf.TensorSpec(x.shape))
    library = concrete.graph.as_graph_def().library
    library.function.append(concrete.function_def)
    return mesh.register(library), [remote[id(handle)] for handle in concrete.captured_inputs]


def compare(mesh, name, rounds):
    shape, make = MODELS[name]
    x, inputs = np.random.default_rng(0).standard_normal(shape, np.float32), keras.Input(shape[1:])
    model = keras.Model(inputs, layers.Dense(10)(make()(inputs)))
    weights = [weight.value for weight in model.trainable_weights]
    remote = {id(w.handle): mesh.variable(f"{name}/{i}", w.numpy()) for i, w in enumerate(weights)}

    def loss(x):
        return tf.reduce_mean(tf.square(model(x)))

    def taped(x):
        with tf.GradientTape() as tape:
            value = loss(x)
        return value, tape.gradient(value, weights)

    forward, our_args = register(mesh, loss, x, remote)
    theirs, their_args = register(mesh, taped, x, remote)
    ours = forward.value_and_grad(list(remote.values()))
    for got, want in zip(ours(x, *our_args)[1], theirs(x, *their_args)[1:], strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-2, atol=1e-4)
    seconds = {ours: [], theirs: []}
    # In turns, so that both meet the same load on the machine.
    for _ in range(rounds):
        for function, args in ((ours, our_args), (theirs, their_args)):
            began = time.perf_counter()
            function(x, *args)
            seconds[function].append(time.perf_counter() - began)
    derived, traced = (statistics.median(times) * 1000 for times in seconds.values())
    print(f"{name:12} {derived:10.2f} {traced:10.2f} {derived / traced:6.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--model", action="append", choices=MODELS)
    options = parser.parse_args()
    print(f"{'model':12} {'derived ms':>10} {'traced ms':>10} {'ratio':>6}")
    with fnmesh.local(workers=1) as mesh:
        for name in options.model or MODELS:
            compare(mesh, name, options.rounds)


if __name__ == "__main__":
    main()
