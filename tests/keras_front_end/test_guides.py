"""Follows Keras's developer guides, in plain Keras and on a mesh, and compares every number."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import fnmesh
from fnmesh.tensorflow import MeshFunction
from tests.keras_front_end.guides import building, custom_steps, fitting, saving, sequences, transfer  # noqa: F401
from tests.keras_front_end.guides.support import (
    GUIDES,
    InKeras,
    OnMesh,
    X,
    Y,
    compiled,
    dense,
    fit,
    predict,
)
from tests.keras_front_end.support import another_client

pytestmark = pytest.mark.filterwarnings("error:.*(was written both|takes the values of)")


def observations(play, place):
    keras.utils.clear_session(free_memory=False)  # the names of layers and metrics hold counters
    keras.utils.set_random_seed(0)
    return [keras.tree.map_structure(np.array, observed) for observed in play(place)]


@pytest.mark.long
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


def test_whatever_holds_a_variable_follows_it_to_the_mesh(mesh, tmp_path):
    def play(place):
        base = dense()
        kernel = base.layers[0].kernel.value
        tied = layers.Lambda(lambda x: x @ kernel[:1, :1])
        model = place.build(
            lambda: compiled(keras.Sequential([base, tied, layers.Dense(1)]), optimizer="sgd")
        )
        fit(model, X, Y)
        yield kernel.numpy()

    wanted = observations(play, InKeras(tmp_path / "keras"))
    np.testing.assert_allclose(observations(play, OnMesh(tmp_path / "mesh", mesh)), wanted, atol=1e-5)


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
