"""Small models of many kinds, each with its data. Every one is built with the same seed."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

ROWS = 21
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(ROWS, 5)).astype(np.float32)
IMAGES = RANDOM.normal(size=(ROWS, 8, 8, 2)).astype(np.float32)
CLASSES = RANDOM.integers(0, 3, ROWS)
WEIGHTS = RANDOM.uniform(0.1, 2, ROWS).astype(np.float32)
TOKENS = (RANDOM.integers(1, 40, (ROWS, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (ROWS, 1)))).astype(
    np.int32
)
LOSS = "sparse_categorical_crossentropy"


def sgd(**options):
    return keras.optimizers.SGD(0.1, momentum=0.5, **options)


def compiled(model, optimizer=None, loss=LOSS, **options):
    model.compile(optimizer or sgd(), loss, jit_compile=False, **options)
    return model


def dense():
    """It has sample weights, regularizers, clipping, loss scaling, dropout and weighted metrics."""
    hidden = layers.Dense(8, "gelu", kernel_regularizer="l2", activity_regularizer="l1")
    model = keras.Sequential([keras.Input((5,)), hidden, layers.Dropout(0.3), layers.Dense(3, "softmax")])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01, global_clipnorm=0.5))
    return compiled(model, optimizer, weighted_metrics=["accuracy"]), (FEATURES, CLASSES, WEIGHTS)


def convnet(synchronized=True):
    x = inputs = keras.Input((8, 8, 2))
    x = layers.Conv2D(4, 3, use_bias=False)(layers.ZeroPadding2D()(x))
    x = layers.ReLU()(layers.BatchNormalization(synchronized=synchronized, momentum=0.5)(x))
    x = layers.Concatenate()(
        [layers.MaxPooling2D()(x), layers.AveragePooling2D(2)(layers.DepthwiseConv2D(1)(x))]
    )
    x = layers.Concatenate()([layers.GlobalAveragePooling2D()(x), layers.Flatten()(x)])
    return compiled(keras.Model(inputs, layers.Dense(3, "softmax")(x)), metrics=["accuracy"]), (
        IMAGES,
        CLASSES,
    )


def transformer():
    """Its loss is masked, so each replica's share of it depends on the lengths in the whole batch."""
    inputs = keras.Input((6,), dtype="int32")
    x = layers.Embedding(40, 8, mask_zero=True)(inputs)
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x)]))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(x))
    return compiled(model, metrics=["accuracy"]), (TOKENS, TOKENS % 3)


def recurrent():
    stack = [
        layers.Embedding(40, 4, mask_zero=True),
        layers.Bidirectional(layers.GRU(3, return_sequences=True)),
        layers.LSTM(3),
    ]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *stack, layers.Dense(3, "softmax")])
    return compiled(model), (TOKENS, CLASSES)


def recommender():
    table = layers.Embedding(40, 4, name="table")
    stack = [table, layers.GlobalAveragePooling1D(), layers.Dense(4, "relu"), layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *stack])
    optimizer = keras.optimizers.Adagrad(0.1, global_clipnorm=1)
    return compiled(model, optimizer, "binary_crossentropy", metrics=["auc"]), (TOKENS, CLASSES % 2)


class Contrastive(keras.Model):
    """Its own step compares every row with every other, sums its loss, and updates the weights by hand."""

    def __init__(self):
        super().__init__()
        self.left, self.right = layers.Dense(4), layers.Dense(4, use_bias=False)
        self.mean = keras.metrics.Mean("loss")
        self(FEATURES)

    def call(self, x):
        return self.left(x) + self.right(x)

    def test_step(self, data):
        x, _ = data
        scores = tf.matmul(self.left(x), self.right(x[::-1]), transpose_b=True)
        loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(x)[0]), scores))
        self.last = loss + tf.reduce_max(scores)
        self.mean.update_state(self.last)
        return {"loss": self.mean.result()}

    def train_step(self, data):
        with tf.GradientTape() as tape:
            logs = self.test_step(data)
        for weight, gradient in zip(self.trainable_weights, tape.gradient(self.last, self.trainable_weights)):
            weight.assign_sub(0.01 * gradient)
        del self.last
        return logs


def contrastive():
    return compiled(Contrastive()), (FEATURES, CLASSES)


def build(kind, *args):
    keras.utils.set_random_seed(3)
    return kind(*args)
