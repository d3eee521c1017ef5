"""Models whose saver does not restore what their signatures use. Python's loader is the judge."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.models import exports
from tests.server.support import refused

v1 = tf.compat.v1


def assert_as_in_python(mesh, folder, calls):
    ours, theirs = mesh.load(folder), tf.saved_model.load(str(folder))
    for key, x in calls:
        want = theirs.signatures[key](x=tf.constant(x))["y"]
        np.testing.assert_allclose(ours.signatures[key](x=x)["y"], want, atol=1e-5)


def test_a_keras_model_saved_by_tensorflow(mesh, tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec([None, 1], tf.string, name="x")]
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
    layers = [keras.layers.Embedding(3, 4), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    module.model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, *layers])
    module.table, module.plain = lookup.lookup_table, tf.Variable(3.0)
    signatures = {
        "infer": tf.function(lambda x: {"y": module.model(x) * module.plain}, input_signature=spec),
        "train": tf.function(lambda x: {"y": module.model(x, training=True)}, input_signature=spec),
    }
    tf.saved_model.save(module, str(tmp_path), signatures)
    x = np.array([[b"a"], [b"b"], [b"c"]], object)
    assert_as_in_python(mesh, tmp_path, [("infer", x), ("train", x), ("infer", x)])


def test_a_model_without_a_saver(mesh, tmp_path):
    module = tf.Module()
    module.scale = tf.Variable(2.0)
    module.tables = [
        tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0),
        tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, -1.0, -1, -2, initial_num_buckets=8),
    ]
    for value, table in enumerate(module.tables, 5):
        table.insert(tf.constant([1], tf.int64), [float(value)])

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64, name="x")])
    def serve(x):
        return {"y": module.tables[0].lookup(x) * module.scale + module.tables[1].lookup(x)}

    options = tf.saved_model.SaveOptions(experimental_skip_saver=True)
    tf.saved_model.save(module, str(tmp_path), serve, options=options)
    assert_as_in_python(mesh, tmp_path, [("serving_default", np.array([1, 2]))])


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_variable_that_nothing_restores_fails_the_load(mesh, tmp_path, use_resource):
    def build():
        x = v1.placeholder(tf.float32, [])
        saved = v1.Variable(2.0, name="saved", use_resource=use_resource)
        forgotten = v1.Variable(3.0, name="forgotten", collections=[], use_resource=use_resource)
        return {"x": x}, {"y": tf.cond(x > 0, lambda: x * saved * forgotten, lambda: x)}

    folder = exports.version_one(tmp_path / "model", build)
    with refused("FAILED_PRECONDITION", "reads the variable 'forgotten', which neither"):
        mesh.load(folder)
    assert not mesh.models


def test_a_variable_that_a_signature_assigns_needs_no_restore(mesh, tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [])
        scratch = v1.Variable(3.0, collections=[], use_resource=True)
        return {"x": x}, {"y": scratch.assign(x) * 2}

    model = mesh.load(exports.version_one(tmp_path / "model", build))
    assert model.signatures["serving_default"](x=4)["y"] == 8
