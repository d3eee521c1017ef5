"""What the user has dropped is freed, on the client and on the mesh."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals, versions
from tests.keras_front_end.support import batch, built_on
from tests.server.support import eventually


def test_a_dropped_function_takes_its_traces_off_the_mesh(mesh):
    def double(x):
        return tf.cond(x > 0, lambda: x * 2, lambda: x)

    dropped, kept = mesh.function(double), mesh.function(double)
    assert int(dropped(np.int32(1))) == int(dropped(np.float32(1))) == int(kept(np.float32(1))) == 2
    count = len(mesh.functions)
    del dropped
    gc.collect()
    eventually(lambda: len(mesh.functions) == count / 2)
    assert kept(np.float32(2)) == 4


def test_a_dropped_model_is_freed_with_its_scope(mesh):
    model, scope = built_on(mesh, shards=2)
    model.train_on_batch(*batch())
    watched = [weakref.ref(item) for item in (model, scope, model.layers[0])]
    del model, scope
    keras.backend.clear_session()
    eventually(lambda: gc.collect() is not None and not any(item() for item in watched), 10)
    eventually(lambda: not mesh.functions)


def test_a_scope_that_was_dropped_still_names_what_it_tracks(mesh):
    def build():
        with mesh.scope("a") as scope:
            holder = tf.Module()
            holder.early = tf.Variable(1.0)
            scope.track(holder=holder)
        mesh.scope("b").track(layer=layer)
        return holder.early

    layer = keras.layers.Dense(2)
    early = build()
    gc.collect()
    mesh.function(lambda x: layer(x) * early)(np.ones((1, 3), np.float32))
    assert set(mesh.variables) == {"a/holder/early", "b/layer/kernel", "b/layer/bias"}


def test_the_tested_versions_are_those_that_the_tests_run_with():
    assert tf.__version__.startswith(f"{tensorflow_internals.TESTED_VERSION}.")
    assert keras.__version__.startswith(f"{keras_internals.TESTED_VERSION}.")


def test_another_version_gets_a_warning_or_an_error_that_names_the_tested_one():
    with (
        pytest.warns(UserWarning, match="tested with 3.16, not 3.2.1"),
        versions.importing("Keras", "3.2.1", "3.16"),
    ):
        pass
    with (
        pytest.raises(ImportError, match=r"install Keras 3\.16"),
        versions.importing("Keras", "4.0.0", "3.16"),
    ):
        import keras.src.absent  # noqa: F401
