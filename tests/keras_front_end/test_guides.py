"""Does what Keras's developer guides do, in plain Keras and on a mesh, and compares every number.

A guide is a generator that takes a place, builds its models there, and yields all that it observes.
"""

import contextlib
import copy
import pickle
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import fnmesh
from fnmesh.tensorflow import MeshFunction
from tests.keras_front_end.support import another_client
from tests.server.support import long_test

pytestmark = pytest.mark.filterwarnings("error:.*(was written both|takes the values of)")

ROWS = 12
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, 4)).astype(np.float32)
Y = _rng.normal(size=(ROWS, 1)).astype(np.float32)
CLASSES = _rng.integers(0, 3, ROWS)
WEIGHTS = _rng.uniform(0.2, 2, ROWS).astype(np.float32)
IMAGES = _rng.uniform(size=(ROWS, 6, 6, 1)).astype(np.float32)
PADDED = keras.utils.pad_sequences([_rng.integers(1, 9, 1 + row % 5) for row in range(ROWS)], padding="post")


class InKeras:
    function = staticmethod(tf.function)

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def scope(self, name="guide"):
        return contextlib.nullcontext(mock.Mock())

    def build(self, make, name="guide"):
        with self.scope(name) as scope:
            model = make()
            scope.track(model=model)
        return model


class OnMesh(InKeras):
    def __init__(self, folder, mesh):
        super().__init__(folder)
        self.function, self._mesh = mesh.function, mesh

    def scope(self, name="guide"):
        return self._mesh.scope(name)


GUIDES = []


def guide(play):
    GUIDES.append(pytest.param(play, id=play.__name__))


def long_guide(play):
    GUIDES.append(pytest.param(play, id=play.__name__, marks=long_test))


def adam(rate=0.02):
    """A large epsilon keeps a gradient that is all rounding from becoming a full step."""
    return keras.optimizers.Adam(rate, epsilon=1e-2)


def dense(*middle, inputs=4, outputs=1):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(5, "tanh"), *middle, layers.Dense(outputs)])


def compiled(model, loss="mse", optimizer=None, **options):
    model.compile(optimizer or adam(), loss, **options)
    return model


def fit(model, *data, **options):
    batching = {"batch_size": 6} if isinstance(data[0], np.ndarray | dict | list) else {}
    return model.fit(*data, **{"epochs": 2, "shuffle": False, "verbose": 0, **batching, **options}).history


def evaluate(model, *data, **options):
    return model.evaluate(*data, verbose=0, return_dict=True, **options)


def predict(model, data):
    return model.predict(data, verbose=0)


def state(*owners):
    return [[variable.numpy() for variable in owner.variables] for owner in owners]


def exercise(model, x, y, **options):
    yield fit(model, x, y, **options)
    yield evaluate(model, x, y)
    yield predict(model, x)
    yield state(model, model.optimizer)


# The Functional API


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


class Hedged(keras.losses.Loss):
    def call(self, wanted, got):
        return ops.mean((ops.one_hot(ops.cast(wanted, "int32"), 3) - got) ** 2 + 0.1 * (got - 0.5) ** 2, -1)


class Hits(keras.metrics.Metric):
    def __init__(self, name="hits", **options):
        super().__init__(name=name, **options)
        self.hits = self.add_variable((), "zeros")

    def update_state(self, wanted, got, sample_weight=None):
        hits = ops.cast(ops.argmax(got, -1) == ops.cast(ops.reshape(wanted, [-1]), "int32"), "float32")
        self.hits.assign_add(ops.sum(hits if sample_weight is None else hits * sample_weight))

    def result(self):
        return self.hits

    def reset_state(self):
        self.hits.assign(0)


@long_guide
def custom_losses_and_metrics_with_weights_and_a_split(place):
    model = place.build(lambda: dense(outputs=3))
    compiled(model, Hedged(), metrics=[Hits()], weighted_metrics=[Hits("weighted")])
    yield fit(model, X, CLASSES, batch_size=4, sample_weight=WEIGHTS, validation_split=1 / 3)
    yield fit(model, X, CLASSES, batch_size=4, class_weight={0: 1.0, 1: 4.0, 2: 0.5}, shuffle=True)
    yield model.test_on_batch(X[:4], CLASSES[:4], WEIGHTS[:4]), state(model)


@long_guide
def metrics_with_thresholds_and_vectors(place):
    metrics = [keras.metrics.AUC(8, name="auc"), keras.metrics.Precision([0.3, 0.6], name="precision")]
    metrics += [keras.metrics.F1Score(threshold=0.5), keras.metrics.R2Score()]
    model = place.build(lambda: keras.Sequential([keras.Input((4,)), layers.Dense(2, "sigmoid")]))
    yield from exercise(compiled(model, "bce", metrics=metrics), X, (X[:, :2] > 0).astype(np.float32))


@long_guide
def datasets_that_go_on_across_epochs(place):
    model = place.build(lambda: compiled(dense(), metrics=["mae"]))
    data = tf.data.Dataset.from_tensor_slices((X, Y, WEIGHTS)).shuffle(ROWS, seed=1).batch(5)
    yield fit(model, data, validation_data=data, validation_steps=2)
    yield fit(model, data.repeat(), steps_per_epoch=2, epochs=4, validation_data=data, validation_freq=2)
    yield fit(model, data.filter(lambda *_: True), initial_epoch=1, epochs=3)
    yield evaluate(model, data, steps=1), predict(model, data), state(model)


@long_guide
def python_datasets_and_generators(place):
    class Batches(keras.utils.PyDataset):
        scale = 1

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return X[5 * index : 5 * index + 5] * self.scale, Y[5 * index : 5 * index + 5]

        def on_epoch_end(self):
            self.scale /= 2

    model = place.build(lambda: compiled(dense()))
    yield fit(model, Batches(), validation_data=Batches())
    yield fit(model, Batches(workers=2), epochs=1)
    yield fit(model, ((X[: 2 + size], Y[: 2 + size]) for size in range(8)), steps_per_epoch=3)
    yield evaluate(model, Batches()), predict(model, Batches()), state(model)


@long_guide
def a_schedule_and_the_best_checkpoint(place):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.3, 3, 0.5, staircase=True)
    model = place.build(lambda: compiled(dense(), optimizer=keras.optimizers.RMSprop(schedule, epsilon=1e-2)))
    saving = keras.callbacks.ModelCheckpoint(place.folder / "{epoch}.keras", save_best_only=True)
    often = keras.callbacks.ModelCheckpoint(
        place.folder / "w.weights.h5", save_weights_only=True, save_freq=4
    )
    yield fit(model, X, Y, epochs=3, validation_split=0.5, batch_size=2, callbacks=[saving, often])
    yield model.optimizer.learning_rate
    for file in sorted(place.folder.glob("*.keras")):
        loaded = keras.saving.load_model(file)
        yield int(file.stem), state(loaded, loaded.optimizer)
    model.load_weights(place.folder / "w.weights.h5")
    yield from exercise(model, X, Y)


@long_guide
def an_interrupted_fit_goes_on_from_its_backup(place):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def run(name, *callbacks):
        model = place.build(lambda: compiled(dense()), name)
        backup = keras.callbacks.BackupAndRestore(str(place.folder / "backup"))
        return fit(model, X, Y, epochs=4, callbacks=[backup, *callbacks]), state(model, model.optimizer)

    with pytest.raises(InterruptedError):
        run("first", keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    yield run("second")


@long_guide
def preprocessing_layers_that_adapt(place):
    texts = tf.constant([" ".join("abcdefghi"[word] for word in row if word) for row in PADDED])

    def make():
        words, scaling = layers.TextVectorization(output_sequence_length=5), layers.Normalization()
        words.adapt(texts)
        scaling.adapt(X)
        text, row = keras.Input((), dtype="string"), keras.Input((4,))
        joined = layers.concatenate([layers.Flatten()(layers.Embedding(11, 2)(words(text))), scaling(row)])
        return compiled(keras.Model([text, row], layers.Dense(1)(joined)))

    yield from exercise(place.build(make), [texts, tf.constant(X)], Y)


@long_guide
def constraints_clipping_and_a_table_that_is_saved_from_shards(place):
    with place.scope() as scope:
        table, head = (
            layers.Embedding(9, 3),
            layers.Dense(1, kernel_constraint=keras.constraints.MaxNorm(0.5)),
        )
        model = keras.Sequential([keras.Input((5,), dtype="int32"), table, layers.Flatten(), head])
        scope.track(model=model)
        scope.shard(table, 2)
    yield fit(compiled(model, optimizer=keras.optimizers.SGD(0.1, 0.5, global_clipnorm=0.3)), PADDED, Y)
    model.save(place.folder / "model.keras")
    yield from exercise(keras.saving.load_model(place.folder / "model.keras"), PADDED, Y)


@long_guide
def mixed_precision_with_a_loss_scale_that_grows(place):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 8.0, dynamic_growth_steps=2)
    model = place.build(lambda: dense(layers.Identity(dtype="mixed_float16")))
    yield fit(compiled(model, optimizer=optimizer), X, Y, epochs=4), optimizer.dynamic_scale


# Customizing fit


@long_guide
def steps_that_compute_their_own_loss_and_metrics(place):
    class ByHand(keras.Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.mean, self.error = keras.metrics.Mean("loss"), keras.metrics.MeanAbsoluteError("error")

        @property
        def metrics(self):
            return [self.mean, self.error]

        def measure(self, x, y, weights=None):
            got = self(x)
            loss = keras.losses.Huber()(y, got, weights)
            self.mean.update_state(loss)
            self.error.update_state(y, got, weights)
            return loss, {metric.name: metric.result() for metric in self.metrics}

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss, logs = self.measure(*data)
            self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
            return logs

        def test_step(self, data):
            return self.measure(*data)[1]

        def predict_step(self, data):
            return {"sign": self(data) > 0, "rows": data}

    def make():
        row = keras.Input((4,))
        return compiled(ByHand(row, layers.Dense(1)(row)), None)

    yield from exercise(place.build(make), X, Y, sample_weight=WEIGHTS, validation_data=(X[:3], Y[:3]))


class Adversaries(keras.Model):
    def __init__(self, maker, judge, noise=None):
        super().__init__()
        self.maker, self.judge, self.seeds = maker, judge, keras.random.SeedGenerator(5)
        self.noise = noise or (lambda shape: keras.random.normal(shape, seed=self.seeds))
        self.means = {name: keras.metrics.Mean(name) for name in ("maker", "judge")}

    def compile(self, **optimizers):
        super().compile()
        self.optimizers = optimizers

    def train_step(self, real):
        def error(label, rows):
            verdicts = self.judge(rows)
            return keras.losses.BinaryCrossentropy(True)(ops.full_like(verdicts, label), verdicts)

        def fake():
            return self.maker(self.noise((tf.shape(real)[0], 2)))

        for name, compute in {
            "judge": lambda: error(1, real) + error(0, fake()),
            "maker": lambda: error(1, fake()),
        }.items():
            with tf.GradientTape() as tape:
                loss = compute()
            weights = getattr(self, name).trainable_weights
            self.optimizers[name].apply(tape.gradient(loss, weights), weights)
            self.means[name].update_state(loss)
        return {name: mean.result() for name, mean in self.means.items()}


def train_adversaries(model):
    model.compile(maker=adam(0.05), judge=keras.optimizers.SGD(0.1, momentum=0.5))
    samples = []
    sampling = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: samples.append(model.maker(X[:, :2])))
    yield fit(model, X, batch_size=5, callbacks=[sampling]), samples
    model.optimizers["judge"].learning_rate = 0.5
    yield fit(model, X, batch_size=5)
    yield state(model, *model.optimizers.values())


@long_guide
def a_gan_with_two_optimizers(place):
    yield from train_adversaries(place.build(lambda: Adversaries(dense(inputs=2, outputs=4), dense())))


@long_guide
def a_gan_with_tensorflows_own_noise_that_is_compiled_again(place):
    model = place.build(lambda: Adversaries(dense(inputs=2, outputs=4), dense(), tf.random.normal))
    yield from train_adversaries(model)
    yield from train_adversaries(model)


@long_guide
def a_gan_whose_parts_were_built_before_the_scope(place):
    parts = dense(inputs=2, outputs=4), dense()
    yield from train_adversaries(place.build(lambda: Adversaries(*parts)))
    yield predict(parts[0], X[:, :2])


# A training loop of one's own


@long_guide
def a_loop_with_metrics_and_the_models_losses(place):
    with place.scope() as scope:
        model = dense(layers.BatchNormalization(), Tallying(3))
        optimizer, error = adam(), keras.metrics.MeanAbsoluteError()
        scope.track(model=model, optimizer=optimizer, error=error)

    @place.function
    def train(x, y):
        with tf.GradientTape() as tape:
            got = model(x, training=True)
            loss = keras.losses.MeanSquaredError()(y, got) + sum(model.losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        error.update_state(y, got)
        return loss

    validate = place.function(lambda x, y: error.update_state(y, model(x, training=False)))
    for _ in range(2):
        yield [train(x, y) for x, y in tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)], error.result()
        error.reset_state()
        validate(X, Y)
        yield error.result()
        error.reset_state()
        optimizer.learning_rate = optimizer.learning_rate / 2
    yield state(model, optimizer)


@long_guide
def a_loop_whose_optimizer_and_metric_are_the_clients(place):
    model, optimizer, mean = place.build(dense), adam(), keras.metrics.Mean()

    @place.function
    def train(x, y):
        with tf.GradientTape() as tape:
            loss = ops.mean((model(x) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        mean.update_state(loss)

    for _ in range(2):
        train(X, Y)
        train(X, Y)
        if isinstance(place, OnMesh):
            train.pull()
        yield mean.result(), state(model, optimizer)
        mean.reset_state()


@guide
def a_step_that_makes_its_variable_when_it_is_first_traced(place):
    module = place.build(tf.Module)

    @tf.function
    def next_count():
        if not hasattr(module, "count"):
            module.count = tf.Variable(0)
            return tf.constant(-1)
        return module.count.assign_add(1)

    step = place.function(lambda: 2 * next_count())
    yield [step() for _ in range(3)], module.count


@long_guide
def an_eager_loop_and_then_fit(place):
    model = place.build(lambda: compiled(dense(layers.BatchNormalization())))
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = ops.mean((model(X, training=True) - Y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        yield loss
    yield from exercise(model, X, Y)


@guide
def a_loop_and_fit_take_turns_with_state_that_was_made_on_the_client(place):
    base = dense(outputs=2)
    model = compiled(place.build(lambda: keras.Sequential([keras.Input((4,)), base, layers.Dense(1)])))
    step = place.function(model.train_step)
    yield [step((X, Y)) for _ in range(3)]
    yield evaluate(model, X, Y)
    yield fit(model, X, Y, batch_size=ROWS)
    yield [step((X[:rows], Y[:rows])) for rows in (ROWS, 5)]
    yield state(model, model.optimizer)


# Callbacks


@long_guide
def callbacks_that_stop_restore_and_change_the_rate(place):
    seen = []

    class Meddling(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate) * 0.7
            self.epoch = epoch

        def on_train_batch_end(self, batch, logs=None):
            seen.append((batch, dict(logs)))
            self.model.stop_training = self.epoch == 2

        def on_test_batch_end(self, batch, logs=None):
            seen.append((batch, dict(logs)))

        def on_predict_batch_end(self, batch, logs=None):
            seen.append(logs["outputs"])

        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0:
                self.kept = self.model.get_weights()
            else:
                self.model.set_weights(self.kept)
            logs["first"] = self.model.predict(X[:6], verbose=0, callbacks=[self])[0, 0]

    model = place.build(lambda: compiled(dense(), metrics=["mae"]))
    yield fit(model, X, Y, epochs=5, validation_data=(X, Y), callbacks=[Meddling()])
    yield seen, state(model, model.optimizer)


@long_guide
def built_in_callbacks_that_swap_weights_log_and_stop(place):
    optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
    model = place.build(lambda: compiled(dense(), optimizer=optimizer))
    callbacks = [keras.callbacks.SwapEMAWeights(True), keras.callbacks.CSVLogger(place.folder / "log.csv")]
    yield fit(model, X, Y, validation_data=(X, Y), callbacks=callbacks, verbose=1), state(model, optimizer)
    yield np.loadtxt(place.folder / "log.csv", delimiter=",", skiprows=1)
    yield fit(model, X, Y * np.nan, callbacks=[keras.callbacks.TerminateOnNaN()])


# Transfer learning and fine-tuning


def fine_tune(place, base):
    def make():
        row = keras.Input((4,))
        return keras.Model(row, layers.Dense(1)(layers.Dropout(0.2)(base(row, training=False))))

    base.trainable = False
    model = place.build(make, "tuned")
    yield fit(compiled(model), X, Y), state(model)
    base.trainable = True
    yield fit(compiled(model, optimizer=adam(0.05)), X, Y), state(model)


@long_guide
def fine_tuning_a_base_that_was_trained_on_the_mesh(place):
    base = place.build(lambda: compiled(dense(layers.BatchNormalization())))
    yield fit(base, X, -Y)
    yield from fine_tune(place, base)
    yield from exercise(base, X, -Y)


@guide
def fine_tuning_a_base_that_was_trained_on_the_client(place):
    base = compiled(dense(layers.BatchNormalization()), optimizer=keras.optimizers.SGD(0.1, momentum=0.5))
    yield fit(base, X, -Y), predict(base, X)
    yield from fine_tune(place, base)
    yield predict(base, X)
    yield fit(base, X, -Y), state(base, base.optimizer)


@long_guide
def a_subclass_around_a_base_from_the_client(place):
    class Headed(keras.Model):
        def __init__(self, base):
            super().__init__()
            self.base, self.head = base, layers.Dense(1)

        def call(self, rows):
            return self.head(self.base(rows))

    base = dense(outputs=3)
    yield from exercise(place.build(lambda: compiled(Headed(base))), X, Y)


@long_guide
def augmentation_in_the_model_and_in_the_dataset(place):
    def make():
        stack = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.Rescaling(2, -1), layers.Flatten()]
        return compiled(keras.Sequential([keras.Input((6, 6, 1)), *stack, layers.Dense(1)]))

    flip = layers.RandomFlip(seed=1)
    data = tf.data.Dataset.from_tensor_slices((IMAGES, Y)).batch(6).map(lambda x, y: (flip(x), y))
    model = place.build(make)
    yield fit(model, data), predict(model, IMAGES), state(model)


@long_guide
def low_rank_adaptation_and_quantization(place):
    model = place.build(lambda: compiled(dense()))
    yield fit(model, X, Y)
    model.layers[0].enable_lora(2)
    yield from exercise(compiled(model), X, Y)
    plain = place.build(dense, "quantized")
    yield predict(plain, X)
    plain.quantize("int8")
    yield predict(plain, X), state(plain)


@long_guide
def a_head_that_is_added_to_a_tracked_model_is_a_model_too(place):
    model, head = place.build(lambda: dense(outputs=4)), dense()
    yield predict(head, X)
    model.add(head)
    yield fit(compiled(model), X, Y), predict(head, X)


# Masking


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


@guide
def training_goes_on_from_a_saved_model(place):
    model, file = place.build(lambda: compiled(dense(), metrics=["mae"])), place.folder / "model.keras"
    yield fit(model, X, Y)
    model.save(file)
    yield state(keras.saving.load_model(file).optimizer)
    loaded = place.build(lambda: keras.saving.load_model(file), "loaded")
    yield fit(loaded, X, Y), state(loaded, loaded.optimizer, model)


@long_guide
def a_subclass_with_custom_objects_is_saved_and_loaded(place):
    model, file = place.build(lambda: compiled(Stacked())), place.folder / "model.keras"
    yield fit(model, X, Y)
    model.save(file)
    with keras.saving.custom_object_scope({"Stacked": Stacked}):
        yield from exercise(keras.saving.load_model(file), X, Y)
        yield from exercise(place.build(lambda: keras.saving.load_model(file), "loaded"), X, Y)


@long_guide
def clones_and_copies_have_weights_of_their_own(place):
    model = place.build(lambda: compiled(dense()))
    yield fit(model, X, Y)
    makers = {
        "clone": lambda: keras.models.clone_model(model),
        "json": lambda: keras.models.model_from_json(model.to_json()),
        "pickled": lambda: pickle.loads(pickle.dumps(model)),
        "copied": lambda: copy.deepcopy(model),
    }
    for name, make in makers.items():
        other = place.build(make, name)
        yield state(other)
        other.set_weights(model.get_weights())
        yield fit(compiled(other), X, Y), state(other, model)
    yield from exercise(compiled(keras.models.clone_model(model)), X, Y)


@long_guide
def weights_move_through_files_and_state_trees(place):
    model = place.build(lambda: compiled(dense(layers.BatchNormalization())))
    yield fit(model, X, Y)
    for name in ("model.weights.h5", "model.keras", "model.h5"):
        (model.save_weights if "weights" in name else model.save)(place.folder / name)
        other = place.build(lambda: compiled(dense(layers.BatchNormalization())), name)
        other.load_weights(place.folder / name)
        yield fit(other, X, Y), state(other)
    tree = model.get_state_tree("numpy_array")
    yield fit(model, X, Y)
    model.set_state_tree(tree)
    yield fit(model, X, Y), state(model, model.optimizer)


@long_guide
def a_model_is_exported_for_serving(place):
    model = place.build(lambda: compiled(dense()))
    yield fit(model, X, Y)
    model.export(place.folder / "served", verbose=False)
    served = tf.saved_model.load(place.folder / "served")
    yield served.serve(X)
    yield fit(model, X, Y)


def observations(play, place):
    keras.utils.clear_session(free_memory=False)  # the names of layers and metrics hold counters
    keras.utils.set_random_seed(0)
    return [keras.tree.map_structure(np.array, observed) for observed in play(place)]


@pytest.mark.parametrize("play", GUIDES)
def test_a_guide_gives_the_numbers_that_keras_gives(mesh, play, tmp_path):
    wanted = observations(play, InKeras(tmp_path / "keras"))
    with mock.patch.object(
        MeshFunction, "_prepare", autospec=True, side_effect=MeshFunction._prepare
    ) as step:
        got = observations(play, OnMesh(tmp_path / "mesh", mesh))
    assert step.called
    keras.tree.assert_same_structure(got, wanted)
    for (path, ours), theirs in zip(keras.tree.flatten_with_path(got), keras.tree.flatten(wanted)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=2e-5, strict=True, err_msg=f"at {path}")


def test_what_was_traced_on_the_client_refuses_weights_that_have_moved_to_the_mesh(mesh, tmp_path):
    base = dense()
    extractor, traced = keras.Model(base.inputs[0], base.layers[0].output), tf.function(base)
    before, _ = predict(extractor, X), traced(X)
    place = OnMesh(tmp_path / "mesh", mesh)
    fit(place.build(lambda: compiled(keras.Sequential([base, layers.Dense(1)]), optimizer="sgd")), X, Y)
    for stale in (lambda: predict(extractor, X), lambda: traced(X)):
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"mesh\.function.*scope\.track"):
            stale()

    place.build(lambda: extractor, "extractor")
    kernel, bias = base.layers[0].get_weights()
    np.testing.assert_allclose(predict(extractor, X), np.tanh(X @ kernel + bias), atol=1e-5)
    np.testing.assert_allclose(mesh.function(traced)(X), base(X), atol=1e-5)
    assert not np.allclose(before, predict(extractor, X), atol=1e-4)


def test_a_tracked_model_that_is_all_on_the_client_runs_there(mesh):
    model = dense()
    mesh.scope("guide").track(model=model)
    np.testing.assert_allclose(predict(model, X), model(X), atol=1e-6)
    assert not mesh.variables


@pytest.mark.parametrize("adapts_first", [True, False])
def test_a_model_that_attaches_normalizes_as_the_one_that_adapted(mesh, adapts_first):
    def make():
        return keras.Sequential([keras.Input((4,)), layers.Normalization(), layers.Dense(1)])

    with mesh.scope("guide") as scope:
        first = make()
        steps = [lambda: first.layers[0].adapt(3 * X + 1), lambda: scope.track(model=first)]
        for step in steps if adapts_first else reversed(steps):
            step()
    plain = make()
    plain.layers[0].adapt(3 * X + 1)
    plain.layers[1].set_weights(first.layers[1].get_weights())
    with another_client(mesh) as other:
        with other.scope("guide", attach=True) as scope:
            scope.track(model=(second := make()))
        np.testing.assert_allclose([second(X), predict(second, X)], [plain(X)] * 2, atol=1e-5)


def test_what_cannot_run_on_the_mesh_says_what_to_do(mesh, tmp_path):
    class Looping(keras.Sequential):
        def make_predict_function(self, force=False):
            self.predict_function = lambda batches: -self(batches[0])

    model = OnMesh(tmp_path / "mesh", mesh).build(lambda: Looping([dense(), layers.GaussianNoise(0.1)]))
    with pytest.raises(fnmesh.Error, match=r"Looping overrides make_predict_function.*predict_step"):
        predict(model, X)
    noisy = tf.data.Dataset.from_tensors(X).map(lambda rows: model.layers[1](rows, training=True))
    with pytest.raises(tf.errors.FailedPreconditionError, match="give the dataset a layer of its own"):
        list(noisy)
