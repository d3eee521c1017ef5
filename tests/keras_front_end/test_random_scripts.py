"""Plays seeded scripts of what people do to a model, in plain Keras and on a mesh, and compares every number.

`FNMESH_KERAS_SCRIPTS=500` plays more, and `FNMESH_KERAS_SCRIPTS=100:200` those with the seeds 100 to 199.
"""

import contextlib
import os
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

SEEDS = range(*map(int, os.environ.get("FNMESH_KERAS_SCRIPTS", "2").split(":")))
ACTIONS = 8
ROWS = 12

_rng = np.random.default_rng(0)
X, Y = _rng.integers(0, 80, (ROWS, 2), np.int32), _rng.integers(0, 2, (ROWS, 1)).astype(np.float32)

# A large epsilon keeps a gradient that is all rounding from becoming a full step.
OPTIMIZERS = [
    lambda rate: keras.optimizers.SGD(rate),
    lambda rate: keras.optimizers.SGD(rate, momentum=0.9, clipnorm=0.5),
    lambda rate: keras.optimizers.Adam(rate, epsilon=1e-2),
    lambda rate: keras.optimizers.AdamW(rate, weight_decay=0.1, epsilon=1e-2, use_ema=True),
    lambda rate: keras.optimizers.RMSprop(rate, epsilon=1e-2, gradient_accumulation_steps=2),
    lambda rate: keras.optimizers.Adagrad(keras.optimizers.schedules.ExponentialDecay(rate, 2, 0.5)),
    lambda rate: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(rate), dynamic_growth_steps=2),
]
METRICS = [lambda: None, lambda: ["mae"], lambda: [keras.metrics.MeanSquaredError(), "binary_crossentropy"]]


class Script:
    """Each public method is an action. It draws its choices from the seed, and returns what it observed."""

    def __init__(self, seed, scope, folder):
        self._random = random.Random(seed)
        self._scope, self._file = scope, folder / f"{id(self)}.weights.h5"
        self._weight = tf.Variable(0.0)
        self._retired = []
        self.rebuild()

    def _block(self):
        return self._random.choice([self._entered, contextlib.nullcontext()])

    def _reseed(self):
        keras.utils.set_random_seed(self._random.randrange(1000))

    def _batch_size(self):
        return self._random.choice([ROWS // 2, ROWS // 2, 5])

    def rebuild(self):
        if hasattr(self, "model"):
            self._retired.append(self.model)
        self._reseed()
        self._entered = self._scope()
        with self._entered as scope:
            layers = [keras.layers.Embedding(80, 16), keras.layers.Flatten(), keras.layers.Dense(3, "tanh")]
            layers += self._random.choice(
                [[], [keras.layers.BatchNormalization()], [keras.layers.Dropout(0.3)]]
            )
            self.model = keras.Sequential(
                [keras.Input((2,), dtype="int32"), *layers, keras.layers.Dense(1, "sigmoid")]
            )
            is_sharded = self._random.random() < 0.3
            if scope is not None:
                scope.track(model=self.model)
                scope.shard(layers[0], 1 + is_sharded)
        self._is_sharded, self._saved = is_sharded, None
        self.compile()

    def compile(self):
        def weighted(y, predicted):
            return keras.losses.mean_squared_error(y, predicted) + self._weight * predicted[:, 0]

        if getattr(self.model, "optimizer", None) is not None:
            self._retired.append(self.model.optimizer)
        # Only a plain optimizer can update a table in shards with a norm or a mean over its rows.
        optimizer = self._random.choice(OPTIMIZERS[:3:2] if self._is_sharded else OPTIMIZERS)
        with self._block():
            self.model.compile(
                optimizer(self._random.choice([0.2, 0.01])),
                self._random.choice(["mse", "binary_crossentropy", weighted, weighted]),
                metrics=self._random.choice(METRICS)(),
                steps_per_execution=self._random.choice([1, 1, 2]),
                jit_compile=False,
            )

    def compile_with_the_same_optimizer(self):
        self.model.compile(
            self.model.optimizer, "mae", metrics=self._random.choice(METRICS)(), jit_compile=False
        )

    def freeze(self):
        for layer in self.model.layers[:-1]:
            layer.trainable = self._random.random() < 0.5
        self.compile()

    def replace_the_head(self):
        self._retired.append(self.model.layers[-1])
        self._reseed()
        with self._block():
            self.model.pop()
            self.model.add(keras.layers.Dense(1, "sigmoid"))
        self._saved = None
        self.compile()

    def fit(self):
        choose = self._random.choice
        callbacks = [
            keras.callbacks.LambdaCallback(
                on_train_batch_begin=lambda batch, logs: self._weight.assign_add(0.05)
            ),
            keras.callbacks.EarlyStopping("loss", min_delta=10, restore_best_weights=True),
        ]
        if self._has_a_plain_rate():
            callbacks.append(keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2))
            callbacks.append(keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=10))
        options = choose([{}, {"class_weight": {0: 1.0, 1: 3.0}}, {"validation_data": (X[:4], Y[:4])}])
        return self.model.fit(
            X, Y, self._batch_size(), 2, 0, [choose(callbacks)], shuffle=False, **options
        ).history

    def train_on_batch(self):
        return self.model.train_on_batch(X[:6], Y[:6])

    def evaluate(self):
        weights = self._random.choice([None, np.linspace(0, 1, ROWS)])
        return self.model.evaluate(X, Y, self._batch_size(), 0, sample_weight=weights)

    def predict(self):
        return self.model.predict(X, self._batch_size(), 0)

    def _has_a_plain_rate(self):
        return not isinstance(self.model.optimizer, keras.optimizers.Adagrad)

    def set_the_rate(self):
        if self._has_a_plain_rate():
            self.model.optimizer.learning_rate = self._random.choice([0.3, 0.003])

    def set_the_loss_weight(self):
        self._weight.assign(self._random.choice([0.0, 1.0]))

    def set_weights(self):
        layer = self._random.choice(self.model.layers)
        layer.set_weights([value * 0.5 for value in layer.get_weights()])

    def save_or_load_weights(self):
        if self._saved != (kind := (type(self.model.optimizer), len(self.model.optimizer.variables))):
            self.model.save_weights(self._file)
            self._saved = kind
        else:
            self.model.load_weights(self._file)

    def all_state(self):
        owners = [self.model, self.model.optimizer, *self._retired]
        return [[variable.numpy() for variable in owner.variables] for owner in owners]


NAMES = [name for name in vars(Script) if not name.startswith("_")] + ["fit"] * 3


def play(seed, scope, folder):
    script = Script(seed, scope, folder)
    for name in [*random.Random(seed).choices(NAMES, k=ACTIONS), "fit", "all_state"]:
        yield name, getattr(script, name)()


@pytest.mark.filterwarnings("error:.*(was written both|takes the values of)")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_gives_the_numbers_that_keras_gives(mesh, seed, tmp_path):
    tf.config.run_functions_eagerly(True)  # tracing takes plain Keras far longer than these small steps
    try:
        wanted = list(play(seed, contextlib.nullcontext, tmp_path))
    finally:
        tf.config.run_functions_eagerly(False)
    done = []
    for (name, got), (_, want) in zip(play(seed, lambda: mesh.scope("job", attach=False), tmp_path), wanted):
        done.append(name)
        keras.tree.assert_same_structure(got, want)
        for ours, theirs in zip(keras.tree.flatten(got), keras.tree.flatten(want)):
            if theirs is not None:
                np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-4, err_msg=" ".join(done))
