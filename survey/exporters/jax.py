"""Models that JAX computes: Flax's layers by jax2tf and by Orbax, and Keras on JAX."""

import os
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import tensorflow as tf
from flax import linen
from jax.experimental import jax2tf
from orbax import export

from survey.exporters.common import Export, from_function, from_keras, ids, main, noise, requests


def flax_convnet(x: Any) -> Any:
    """The network of Flax's MNIST example."""
    for width in (32, 64):
        x = linen.avg_pool(linen.relu(linen.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
    return linen.Dense(10)(linen.relu(linen.Dense(256)(x.reshape(x.shape[0], -1))))


def flax_decoder(tokens: Any) -> Any:
    """A language model after Flax's LM1B example."""
    x = linen.Embed(1000, 256)(tokens)
    for _ in range(2):
        x += linen.MultiHeadAttention(4)(linen.LayerNorm()(x), mask=linen.make_causal_mask(tokens))
        x += linen.Dense(256)(linen.gelu(linen.Dense(1024)(linen.LayerNorm()(x))))
    return linen.Dense(1000)(x[:, -1])


def initialize(layers: Any, sample: Any) -> tuple[Any, Any]:
    """Gives the function of parameters and input, and the parameters."""

    class Network(linen.Module):  # type: ignore[misc]
        @linen.compact  # type: ignore[untyped-decorator]
        def __call__(self, x: Any) -> Any:
            return layers(x)

    return Network().apply, jax.jit(Network().init)(jax.random.key(0), sample)


def jax2tf_decoder() -> Export:
    apply, parameters = initialize(flax_decoder, ids(1, 8))
    variables = tf.nest.map_structure(tf.Variable, parameters)
    convert = jax2tf.convert(apply, polymorphic_shapes=[None, "rows, length"], with_gradient=False)
    convert = tf.function(convert, autograph=False)
    calls = requests(lambda *size: {"tokens": ids(*size)}, (1, 16), (4, 50), (2, 128))
    return from_function(lambda tokens: convert(variables, tokens), tf.nest.flatten(variables), calls)


def orbax_convnet() -> Export:
    apply, parameters = initialize(flax_convnet, noise(1, 28, 28, 1))
    module = export.JaxModule(parameters, apply, input_polymorphic_shape="rows, ...")
    config = export.ServingConfig("serving_default", [tf.TensorSpec([None, 28, 28, 1], name="image")])
    calls = requests(lambda rows: {"image": noise(rows, 28, 28, 1)}, (1,), (7,), (32,))
    return Export(export.ExportManager(module, [config]).save, calls)


def keras_mobilenet() -> Export:
    model = keras.applications.MobileNet((128, 128, 3), include_top=False, weights=None, pooling="avg")
    return from_keras(model, requests(lambda rows: {"image": noise(rows, 128, 128, 3)}, (1,), (2,), (3,)))


def keras_lstm() -> Export:
    layers = keras.layers.Embedding(1000, 64), keras.layers.LSTM(128), keras.layers.Dense(4)
    model = keras.Sequential([keras.Input((50,), dtype="int32"), *layers])
    return from_keras(model, requests(lambda rows: {"words": ids(rows, 50)}, (1,), (7,), (32,)))


if __name__ == "__main__":
    main({make.__name__: make for make in (jax2tf_decoder, keras_lstm, keras_mobilenet, orbax_convnet)})
