"""Programs written with Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.kernels.oracle import integers, normal, uniform
from tests.traced import assert_matches_tensorflow

OPTIMIZERS = [
    "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion", "Muon", "Nadam",
    "RMSprop", "SGD",
]  # fmt: skip


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(1)


def test_wasserstein_gan_with_gradient_penalty(mesh):
    painter = keras.Sequential(
        [keras.Input((2, 2, 3)), layers.Conv2DTranspose(1, 3, 2, "same", activation="tanh")]
    )
    critic = keras.Sequential(
        [keras.Input((4, 4, 1)), layers.Conv2D(2, 3), layers.LeakyReLU(), layers.GroupNormalization(1),
         layers.AveragePooling2D(2), layers.Flatten(), layers.Dense(1)]
    )  # fmt: skip

    def step(noise, real):
        with tf.GradientTape() as tape:
            fake = painter(noise)
            mixed = (fake + real) / 2
            with tf.GradientTape() as inner:
                inner.watch(mixed)
                score = critic(mixed)
            penalty = (tf.norm(tf.reshape(inner.gradient(score, mixed), [3, -1]), axis=1) - 1) ** 2
            loss = tf.reduce_mean(critic(fake) - critic(real)) + tf.reduce_mean(penalty)
        return tape.gradient(loss, [critic.trainable_variables[0], painter.trainable_variables[0]])

    assert_matches_tensorflow(mesh, step, (normal(3, 2, 2, 3), normal(3, 4, 4, 1)), tolerance=1e-3)


def test_mixed_precision_with_loss_scaling(mesh):
    half = [layers.Dense(8, "silu", dtype="mixed_float16"), layers.LayerNormalization(dtype="mixed_bfloat16")]
    model = keras.Sequential([keras.Input((4,)), *half, layers.Dense(3)])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=64.0)
    optimizer.build(model.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
        return loss

    calls = [(normal(6, 4) * scale, integers(3, 6)) for scale in (1, 1e6, 1)]
    assert_matches_tensorflow(mesh, step, *calls, tolerance=5e-2)


def test_preprocessing_of_table_columns(mesh):
    normalize = layers.Normalization(axis=None, mean=3.0, variance=4.0)
    normalize.build((None,))
    bucket, hashed = layers.Discretization([0.0, 1.0]), layers.Hashing(8, salt=3)
    cross, encode = layers.HashedCrossing(5, output_mode="one_hot"), layers.CategoryEncoding(8, "count")

    def prepare(rows):
        age, city = tf.io.decode_csv(rows, [[0.5], ["none"]])
        return normalize(age), cross((bucket(age), city)), encode(hashed(city)[:, None])

    assert_matches_tensorflow(mesh, prepare, (["1.5,Oslo", ",Lima", "-2,"],))


def test_image_augmentation(mesh):
    pipeline = [
        layers.RandomFlip(seed=1), layers.RandomRotation(0.2, seed=2), layers.RandomZoom(0.2, seed=3),
        layers.RandomCrop(8, 8, seed=4), layers.RandomContrast(0.3, seed=5), layers.RandomHue(0.2, seed=6),
        layers.RandomSharpness(0.5, seed=7), layers.Resizing(6, 6, "lanczos3"), layers.Rescaling(1 / 255),
    ]  # fmt: skip

    def augment(images):
        for layer in pipeline:
            images = layer(images, training=True)
        return images, tf.image.ssim(images, images[::-1], 1.0, filter_size=3)

    images = uniform(2, 10, 10, 3, high=255)
    assert_matches_tensorflow(mesh, augment, (images,), (images,), tolerance=1e-3)


def test_streaming_metrics(mesh):
    metrics = [
        keras.metrics.AUC(curve="PR"), keras.metrics.PrecisionAtRecall(0.5), keras.metrics.BinaryIoU(),
        keras.metrics.F1Score(), keras.metrics.R2Score(), keras.metrics.TopKCategoricalAccuracy(2),
        keras.metrics.Recall(top_k=1), keras.metrics.PearsonCorrelation(), keras.metrics.KLDivergence(),
    ]  # fmt: skip

    def update(truth, scores):
        return [metric(truth, scores) for metric in metrics]

    calls = [(np.eye(3, dtype=np.float32)[integers(3, 8, seed=i)], uniform(8, 3, seed=i)) for i in range(2)]
    update(*calls[0])
    assert_matches_tensorflow(mesh, update, *calls)


def test_every_optimizer(mesh):
    schedule = keras.optimizers.schedules.CosineDecay(0.01, 5, warmup_target=0.1, warmup_steps=1)
    optimizers = [getattr(keras.optimizers, name)(schedule, clipnorm=1.0) for name in OPTIMIZERS]
    weights = [keras.Variable(normal(4, 3, seed=i)) for i in range(len(optimizers))]
    for optimizer, weight in zip(optimizers, weights):
        optimizer.build([weight])

    def step(ids):
        for optimizer, weight in zip(optimizers, weights):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(tf.gather(weight.value, ids)))
            optimizer.apply([tape.gradient(loss, weight.value)], [weight])
        return loss

    assert_matches_tensorflow(mesh, step, ([0, 2, 2],), ([1, 2, 3],), tolerance=1e-3)
