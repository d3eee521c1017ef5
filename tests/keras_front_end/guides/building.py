"""Functional, sequential and subclassed models."""

import keras
from keras import layers, ops

from tests.keras_front_end.guides.support import (
    CLASSES,
    IMAGES,
    PADDED,
    WEIGHTS,
    X,
    Y,
    compiled,
    dense,
    exercise,
    fit,
    long_guide,
    predict,
    state,
)


@long_guide
def several_inputs_and_outputs_with_a_shared_layer(place):
    def make():
        inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in ("title", "body")}
        table, tags = layers.Embedding(9, 3), keras.Input((4,), name="tags")
        pooled = [layers.GlobalAveragePooling1D()(table(words)) for words in inputs.values()]
        joined = layers.concatenate([*pooled, tags])
        outputs = {"rank": layers.Dense(1, name="rank")(joined), "team": layers.Dense(3, name="team")(joined)}
        return keras.Model({**inputs, "tags": tags}, outputs)

    model = compiled(
        place.build(make),
        {"rank": "mse", "team": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
        loss_weights={"rank": 0.3, "team": 2.0},
        metrics={"rank": ["mae"], "team": ["accuracy"]},
    )
    x, y = {"title": PADDED[:, :2], "body": PADDED, "tags": X}, {"rank": Y, "team": CLASSES}
    yield from exercise(model, x, y, sample_weight={"rank": WEIGHTS, "team": WEIGHTS[::-1]})


@long_guide
def listed_outputs_of_which_one_has_no_loss(place):
    def make():
        image = keras.Input((6, 6, 1))
        block = layers.Conv2D(2, 3, padding="same", activation="relu")(image)
        block = layers.MaxPooling2D()(layers.add([block, layers.Conv2D(2, 3, padding="same")(block)]))
        flat = layers.Flatten()(block)
        return keras.Model(image, [layers.Dense(1, name="score")(flat), layers.Dense(1, name="idle")(flat)])

    yield from exercise(compiled(place.build(make), ["mse", None]), IMAGES, [Y, Y])


@long_guide
def the_parts_of_an_autoencoder_are_models_too(place):
    model = place.build(lambda: compiled(keras.Sequential([dense(outputs=2), dense(inputs=2, outputs=4)])))
    encoder, decoder = model.layers
    yield fit(model, X, X)
    yield predict(decoder, predict(encoder, X))
    yield fit(compiled(encoder), X, X[:, :2])
    yield predict(model, X)


@long_guide
def an_ensemble_of_models_that_were_trained_apart(place):
    members = [place.build(lambda: compiled(dense()), name) for name in ("first", "second")]
    yield [fit(member, X, Y) for member in members]

    def make():
        row = keras.Input((4,))
        return compiled(keras.Model(row, layers.average([member(row) for member in members])))

    yield from exercise(place.build(make), X, Y)
    yield [fit(member, X, Y) for member in members]


@long_guide
def features_are_extracted_from_a_trained_model(place):
    model = place.build(lambda: compiled(dense()))
    yield fit(model, X, Y)
    extractor = place.build(lambda: keras.Model(model.inputs[0], model.layers[0].output), "extractor")
    yield predict(extractor, X), extractor(X)
    yield fit(model, X, Y)
    yield predict(extractor, X)


# The Sequential model


@long_guide
def a_sequential_model_that_fit_builds(place):
    model = place.build(lambda: keras.Sequential([layers.Dense(5, "relu"), layers.Dropout(0.2)]))
    model.add(layers.Dense(1))
    yield from exercise(compiled(model), X, Y)


@long_guide
def a_sequential_model_that_an_eager_call_builds(place):
    model = place.build(lambda: keras.Sequential([layers.Dense(5, "relu"), layers.Dense(1)]))
    yield model(X)
    yield from exercise(compiled(model), X, Y)
    yield model(X), model.count_params()


# Subclassing


class Tallying(layers.Layer):
    """Has state that is not trained, a loss of its own, and noise in training only."""

    def __init__(self, units, **options):
        super().__init__(**options)
        self.units, self.seeds = units, keras.random.SeedGenerator(7)

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], self.units), "random_normal", regularizer="l2")
        self.total = self.add_weight((shape[-1],), "zeros", trainable=False)

    def call(self, rows, training=None):
        self.total.assign_add(ops.sum(rows, axis=0))
        self.add_loss(0.1 * ops.mean(rows**2))
        rows = keras.random.dropout(rows, 0.3, seed=self.seeds) if training else rows
        return (rows + 0.01 * self.total) @ self.kernel

    def get_config(self):
        return {**super().get_config(), "units": self.units}


class Stacked(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = [layers.Dense(5, "tanh", activity_regularizer="l1"), Tallying(1)]

    def call(self, rows):
        return self.blocks[1](self.blocks[0](rows))


@long_guide
def layers_with_state_losses_and_a_training_argument(place):
    model = place.build(lambda: compiled(Stacked()))
    yield from exercise(model, X, Y, batch_size=5)
    yield model(X, training=True), model.losses, state(model)


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = dense(outputs=4), dense(inputs=2, outputs=4)
        self.seeds = keras.random.SeedGenerator(3)

    def call(self, rows):
        mean, log_variance = ops.split(self.encoder(rows), 2, axis=1)
        self.add_loss(ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1) / 2)
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return self.decoder(mean + noise * ops.exp(log_variance / 2))


@long_guide
def a_variational_autoencoder(place):
    model = place.build(lambda: compiled(Autoencoder()))
    yield from exercise(model, X, X, batch_size=5)
    yield predict(model.decoder, X[:, :2])


@long_guide
def an_endpoint_layer_and_no_compiled_loss(place):
    class Endpoint(layers.Layer):
        def call(self, targets, logits):
            self.add_loss(ops.mean((targets - logits) ** 2))
            return ops.sigmoid(logits)

    def make():
        rows, targets = keras.Input((4,)), keras.Input((1,))
        return compiled(keras.Model([rows, targets], Endpoint()(targets, dense()(rows))), None)

    yield from exercise(place.build(make), [X, Y], None)


# Training with the built-in methods
