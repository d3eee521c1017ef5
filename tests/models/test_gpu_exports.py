"""Keras's LSTM and GRU as a machine with a GPU traces them. The plain layers are the judge."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn

from tests.kernels.oracle import assert_same, integers, normal
from tests.traced import library_of

SPEC = tf.TensorSpec([None, None], tf.int32, name="ids")


@contextlib.contextmanager
def traced_on(build):
    """Keras orders the gates for TensorFlow's build."""
    info = {"is_cuda_build": build == "cuda", "is_rocm_build": build == "rocm"}
    with (
        mock.patch.object(rnn, "_is_gpu_available", return_value=True),
        mock.patch.object(tf.sysconfig, "get_build_info", return_value=info),
    ):
        yield


@pytest.fixture(scope="module")
def tagger():
    layers = keras.layers
    model = keras.Sequential([
        keras.Input((None,), dtype="int32", name="ids"),
        layers.Embedding(9, 3, mask_zero=True),
        layers.Bidirectional(layers.LSTM(4, return_sequences=True)),
        layers.Bidirectional(layers.GRU(5)),
    ])  # fmt: skip
    model.set_weights([normal(*x.shape, seed=seed) / 2 for seed, x in enumerate(model.weights)])
    return model


def sentences(*lengths):
    is_word = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return integers(9, len(lengths), max(lengths), low=1) * is_word


@pytest.mark.parametrize("build", ["cuda", pytest.param("rocm", marks=pytest.mark.long)])
def test_an_export_serves_every_length_from_one_session(mesh, tagger, tmp_path, build):
    with traced_on(build):
        tagger.export(str(tmp_path), verbose=False)
    assert b"CudnnRNNV3" in (tmp_path / "saved_model.pb").read_bytes()
    serve = mesh.load(tmp_path).signatures["serving_default"]
    for ids in (sentences(4, 1, 3), sentences(7), sentences(2, 2)):
        assert_same(serve(ids=ids)["output_0"], tagger(ids))
    assert [piece.engine for piece in serve.explain().pieces] == ["ONNX Runtime"]


@pytest.mark.long
@pytest.mark.parametrize("build", ["cuda", "rocm"])
def test_tensorflows_gradient_and_the_meshs_own(mesh, tagger, build):
    def outputs(ids, *weights):
        return tagger.stateless_call(weights, tagger.non_trainable_variables, ids)[0]

    def gradients(forward, ids, *weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            y = forward(ids, *weights)
        return [*map(tf.convert_to_tensor, tape.gradient(y, weights))]

    ids, weights = sentences(4, 1, 3), [tf.constant(x.numpy()) for x in tagger.trainable_variables]
    wanted = gradients(outputs, ids, *weights)
    specs = [SPEC, *map(tf.TensorSpec.from_tensor, weights)]
    with traced_on(build):
        forward = tf.function(outputs).get_concrete_function(*specs)
        backward = tf.function(lambda *args: gradients(forward, *args)).get_concrete_function(*specs)
    args = [ids, *(x.numpy() for x in weights)]
    by_tensorflow = mesh.register(library_of(backward))(*args)
    by_mesh = mesh.register(library_of(forward)).vjp()(*args, np.ones((3, 10), np.float32))[1:]
    for found in (by_tensorflow, by_mesh):
        for ours, theirs in zip(found, wanted, strict=True):
            assert_same(ours, theirs, 1e-4)


def test_a_function_that_batches_its_requests_runs_each_by_itself(mesh, tmp_path):
    module = tf.Module()
    module.scale = tf.Variable([2.0, 3.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="x")])
    def serve(x):
        batched = tf.nondifferentiable_batch_function(1, 8, 100, allowed_batch_sizes=[4, 8])
        return dict(zip("yz", batched(lambda rows: (rows * module.scale, tf.argmax(rows, 1)))(x)))

    tf.saved_model.save(module, str(tmp_path), serve)
    found, wanted = mesh.load(tmp_path).signatures["serving_default"](x=normal(3, 2)), serve(normal(3, 2))
    for name in "yz":
        assert_same(found[name], wanted[name])
