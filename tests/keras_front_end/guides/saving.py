"""Saving, loading, copying and exporting."""

import copy
import pickle

import keras
import tensorflow as tf
from keras import layers

from tests.keras_front_end.guides.building import Stacked
from tests.keras_front_end.guides.support import (
    X,
    Y,
    compiled,
    dense,
    exercise,
    fit,
    guide,
    long_guide,
    state,
)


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
