"""The workloads that are compared. TensorFlow and fnmesh both get the FunctionDefs that TensorFlow traces.

Each takes `variable(task, value)`, which makes a variable, and returns a function and its arguments.
"""

import keras
import numpy as np
import tensorflow as tf

from benchmarks.runtimes.data import integers, normal

ALL = {}


def workload(build):
    ALL[build.__name__] = build
    return build


def on(task):
    return tf.device(f"/job:worker/replica:0/task:{task}/device:CPU:0")


class Variables:
    """Makes the workloads' variables, and remembers which worker each is for."""

    def __init__(self, scope):
        self.scope = scope
        self.tasks = {}

    def __call__(self, task, value):
        with self.scope(task):
            variable = tf.Variable(value)
        self.tasks[id(variable)] = task
        return variable


@workload
def null_call(variable):
    """One add on one worker"""

    def f(x):
        with on(0):
            return x + 1

    return f, [normal()]


@workload
def remote_variable(variable):
    """A scalar variable on one worker, used on the other"""
    v = variable(1, np.float32(2))

    def f(x):
        with on(1):
            y = v + x
        with on(0):
            return 3 * y

    return f, [normal()]


@workload
def transfer_64mb(variable):
    """64 MiB from one worker to the other"""
    v = variable(1, normal(16 << 20))

    def f(x):
        with on(1):
            y = v + x
        with on(0):
            return tf.reduce_max(y)

    return f, [normal()]


@workload
def upload_64mb(variable):
    """64 MiB from the client to a worker"""

    def f(x):
        with on(0):
            return tf.reduce_max(x)

    return f, [normal(16 << 20)]


@workload
def mlp_train(variable):
    """An SGD step of a 784-512-512-10 network over two workers, batch 128"""
    sizes, tasks = [(784, 512), (512, 512), (512, 10)], [0, 1, 1]
    layers = [
        (task, variable(task, normal(*size, scale=0.05)), variable(task, normal(size[1], scale=0)))
        for task, size in zip(tasks, sizes)
    ]

    def f(x, labels):
        with tf.GradientTape() as tape:
            for depth, (task, w, b) in enumerate(layers):
                with on(task):
                    x = (tf.nn.relu(x) if depth else x) @ w + b
            with on(1):
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x))
        gradients = tape.gradient(loss, [layer[1:] for layer in layers])
        for (task, *weights), steps in zip(layers, gradients):
            with on(task):
                for weight, step in zip(weights, steps):
                    weight.assign_sub(0.01 * step)
        return loss

    return f, [normal(128, 784), integers(10, 128)]


@workload
def transformer(variable):
    """Four encoder blocks of width 256 over two workers, 4 x 128 tokens"""
    width, heads = 256, 4
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    blocks = [
        (task, [variable(task, normal(*shape, scale=0.05)) for shape in shapes]) for task in (0, 0, 1, 1)
    ]

    def normalize(x):
        mean, variance = tf.nn.moments(x, -1, keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5)

    def f(x):
        for task, (project, merge, widen, narrow) in blocks:
            with on(task):
                q, k, v = tf.unstack(tf.reshape(normalize(x) @ project, (4, 128, 3, heads, -1)), axis=2)
                attention = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 8)
                x += tf.reshape(tf.einsum("bhqk,bkhd->bqhd", attention, v), x.shape) @ merge
                x += tf.nn.gelu(normalize(x) @ widen) @ narrow
        with on(1):
            return tf.reduce_mean(x, 1)

    return f, [normal(4, 128, width)]


@workload
def loop_1000(variable):
    """A loop of 1,000 small steps on one worker"""
    w = variable(0, normal(32, 32, scale=0.1))

    def f(x):
        with on(0):
            for _ in tf.range(1000):
                x = tf.tanh(x @ w + 0.1)
            return tf.reduce_sum(x)

    return f, [normal(8, 32)]


@workload
def embedding_update(variable):
    """Read and update 1,024 rows of a 256 MiB table on the other worker"""
    table = variable(1, normal(1 << 20, 64))

    def f(ids):
        with on(1):
            rows = tf.gather(table, ids)
        with on(0):
            step = 0.01 * tf.tanh(rows)
            total = tf.reduce_sum(step)
        with on(1):
            table.scatter_sub(tf.IndexedSlices(step, ids))
        return total

    return f, [integers(1 << 20, 1024)]


DISTRIBUTED = list(ALL)


def _application(variable, build):
    keras.utils.set_random_seed(0)
    with variable.scope(0):
        model = build(weights=None, classifier_activation=None)

    def f(x):
        with on(0):
            return model(x, training=False)

    return f, [normal(4, 224, 224, 3)]


@workload
def mobilenet(variable):
    """MobileNetV2 on one worker, batch 4"""
    return _application(variable, keras.applications.MobileNetV2)


@workload
def resnet(variable):
    """ResNet50 on one worker, batch 4"""
    return _application(variable, keras.applications.ResNet50)


def _training(variable, build, tokens):
    keras.utils.set_random_seed(0)
    with variable.scope(0):
        ids = keras.Input(tokens.shape[1:], dtype="int64")
        model = keras.Model(ids, keras.layers.Dense(10)(build(ids)))
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.optimizer.build(model.trainable_variables)

    def f(x, labels):
        with on(0):
            return model.train_step((x, labels))["loss"]

    return f, [tokens, integers(10, len(tokens))]


@workload
def lstm_train(variable):
    """An Adam step of a Keras LSTM with 128 units on one worker, 32 x 64 tokens"""

    def build(ids):
        return keras.layers.LSTM(128)(keras.layers.Embedding(2000, 64)(ids))

    return _training(variable, build, integers(2000, 32, 64))


@workload
def transformer_train(variable):
    """An Adam step of two Keras encoder blocks of width 128 on one worker, 16 x 64 tokens"""
    layers = keras.layers

    def build(ids):
        x = layers.Embedding(2000, 128)(ids)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.MultiHeadAttention(4, 32)(x, x)))
            widened = layers.Dense(512, "gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(128)(widened)))
        return layers.GlobalAveragePooling1D()(x)

    return _training(variable, build, integers(2000, 16, 64))
