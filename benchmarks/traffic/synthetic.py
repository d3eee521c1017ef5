"""Five kinds of model that people serve, with random weights, and requests whose shapes vary."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

WORDS = 30_000


def sentences(rng, count):
    """Word ids, padded with zeros. Most sentences have 10 to 60 words."""
    lengths = rng.lognormal(3.2, 0.6, count).clip(4, 128).astype(int)
    ids = rng.integers(1, WORDS, (count, lengths.max()), np.int32)
    return np.where(np.arange(lengths.max()) < lengths[:, None], ids, 0)


def encoder():
    """A transformer of six layers and width 384, on 1 to 4 sentences."""
    ids = keras.Input([None], dtype="int32", name="ids")
    is_word = ops.not_equal(ids, 0)
    positions = ops.cumsum(ops.cast(is_word, "int32"), axis=1)
    state = layers.Embedding(WORDS, 384)(ids) + layers.Embedding(256, 384)(positions)
    for _ in range(6):
        attended = layers.MultiHeadAttention(12, 32)(state, state, attention_mask=is_word[:, None])
        state = layers.LayerNormalization()(state + attended)
        widened = layers.Dense(1536, "gelu")(state)
        state = layers.LayerNormalization()(state + layers.Dense(384)(widened))
    pooled = layers.GlobalAveragePooling1D()(state, mask=is_word)
    return keras.Model({"ids": ids}, pooled), lambda rng: {
        "ids": sentences(rng, rng.choice([1, 1, 1, 2, 3, 4]))
    }


def tagger():
    """A bidirectional LSTM of 128 units, on one sentence."""
    ids = keras.Input([None], dtype="int32", name="ids")
    words = layers.Embedding(WORDS, 128)(ids)
    tags = layers.Dense(17, "softmax")(layers.Bidirectional(layers.LSTM(128, return_sequences=True))(words))
    return keras.Model({"ids": ids}, tags), lambda rng: {"ids": sentences(rng, 1)}


def ranker():
    """Hashed embeddings, cross layers and dense layers, on 1 to 300 candidates."""
    inputs = {"ids": keras.Input([12], dtype="int64", name="ids"), "counts": keras.Input([13], name="counts")}
    embedded = [
        layers.Embedding(50_000, 32)(column % 50_000) for column in ops.unstack(inputs["ids"], axis=1)
    ]
    state = features = ops.concatenate([*embedded, ops.log1p(inputs["counts"])], axis=1)
    for _ in range(2):
        state += features * layers.Dense(features.shape[1])(state)
    for units in (1024, 512, 256):
        state = layers.BatchNormalization()(layers.Dense(units, "relu")(state))

    def request(rng):
        count = rng.integers(1, 301)
        return {"ids": rng.integers(1 << 40, size=(count, 12)), "counts": rng.random((count, 13), np.float32)}

    return keras.Model(inputs, layers.Dense(1, "sigmoid")(state)), request


def photos():
    """MobileNetV2, on a photograph whose longer side has 224 to 400 pixels."""

    def request(rng):
        return {"image": rng.random((1, *rng.permutation([224, rng.integers(224, 401)]), 3), np.float32)}

    return _image_features(keras.applications.MobileNetV2, None), request


def resnet():
    """Keras's ResNet50, on one image of a fixed size."""
    model = _image_features(keras.applications.ResNet50, 224)
    return model, lambda rng: {"image": rng.random((1, 224, 224, 3), np.float32)}


def _image_features(application, side):
    network = application(include_top=False, weights=None, input_shape=(side, side, 3), pooling="avg")
    # With their initial statistics the normalizations let the features vanish, and any answer would agree.
    for layer in network.layers:
        if hasattr(layer, "momentum"):
            layer.momentum = 0.0
    network(np.random.default_rng(1).random((2, 224, 224, 3)), training=True)
    image = keras.Input([side, side, 3], name="image")
    return keras.Model({"image": image}, network(image))


MODELS = {build.__name__: build for build in (encoder, tagger, ranker, photos, resnet)}


def export(name, folder, count):
    """Writes a model to a folder, and gives that many requests for it."""
    keras.utils.set_random_seed(1)
    model, request = MODELS[name]()
    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = {key: tf.TensorSpec(x.shape, x.dtype, key) for key, x in model.input.items()}
    archive.add_endpoint("serving_default", lambda inputs: {"output": model(inputs)}, [specs])
    archive.write_out(str(folder), verbose=False)
    rng = np.random.default_rng(1)
    return [request(rng) for _ in range(count)]
