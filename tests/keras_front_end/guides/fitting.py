"""The options of `fit`: losses, metrics, datasets and callbacks."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.keras_front_end.guides.support import (
    CLASSES,
    PADDED,
    ROWS,
    WEIGHTS,
    X,
    Y,
    compiled,
    dense,
    evaluate,
    exercise,
    fit,
    long_guide,
    predict,
    state,
)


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
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # whose timing would decide the later shuffles
    data = data.with_options(options)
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
