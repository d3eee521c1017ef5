"""Custom training steps and loops."""

import keras
import tensorflow as tf
from keras import layers, ops

from tests.keras_front_end.guides.building import Tallying
from tests.keras_front_end.guides.support import (
    ROWS,
    WEIGHTS,
    OnMesh,
    X,
    Y,
    adam,
    compiled,
    dense,
    evaluate,
    exercise,
    fit,
    guide,
    long_guide,
    predict,
    state,
)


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
