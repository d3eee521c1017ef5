"""Transfer learning and fine-tuning."""

import keras
import tensorflow as tf
from keras import layers

from tests.keras_front_end.guides.support import (
    IMAGES,
    X,
    Y,
    adam,
    compiled,
    dense,
    exercise,
    fit,
    guide,
    long_guide,
    predict,
    state,
)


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
