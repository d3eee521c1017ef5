"""What a warm call moves between the host and a GPU. TensorFlow is the oracle for its results."""

import json

import numpy as np
import pytest

import fnmesh
from tests.devices import transfers as plugin
from tests.devices.support import probed_mesh

# A machine with a GPU may have only JAX.
tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")

GPU = "/task:0/device:GPU:0"
WORDS = 3000


@pytest.fixture(scope="module")
def gpu_mesh(hardware):
    environment, _, gpus = hardware
    environment = environment | {"TF_CPP_MIN_LOG_LEVEL": "1"}
    with probed_mesh(environment, plugin, workers=1, gpus=gpus, allow_tf32=False) as mesh:
        yield mesh


@fnmesh.trace
def _report():
    with fnmesh.device("/device:CPU:0"):
        return fnmesh.op.TestTransfers()


def warm(mesh, call):
    """The result of a second call, and its transfers."""
    call()
    _report.on(mesh)()
    return call(), json.loads(_report.on(mesh)().item())


def sentences(*shape):
    return np.random.default_rng(shape).integers(0, WORDS, shape, np.int32)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tagger(mask_zero=False):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input([None], dtype="int32", name="ids"),
            layers.Embedding(WORDS, 16, mask_zero=mask_zero),
            layers.Bidirectional(layers.LSTM(8, return_sequences=True)),
            layers.LSTM(8),
            layers.Dense(3, "softmax"),
        ]
    )


@pytest.mark.parametrize("mask_zero", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_served_embedding_and_lstm_model_takes_two_transfers(mesh, tmp_path, mask_zero):
    model, ids = tagger(mask_zero), sentences(5, 20)
    ids[0, 12:] = 0
    wanted = model(ids)
    model.export(tmp_path, verbose=False)
    served = mesh.load(tmp_path).signatures["serving_default"]
    answer, moved = warm(mesh, lambda: served(ids=ids))
    np.testing.assert_allclose(answer["output_0"], wanted, atol=1e-5)
    # The batch is padded to six rows, and one byte says that all indices were in range.
    assert moved == {"uploads": 1, "between_devices": 0, "downloads": [6 * 3 * 4 + 1]}
    ids[3, 4] = WORDS
    with pytest.raises(fnmesh.Error, match=rf"indices\[3, 4\] = {WORDS} is not in"):
        served(ids=ids)


def test_the_gradient_of_an_lstm_moves_only_its_argument_and_results(mesh):
    layer, x = keras.layers.LSTM(8), noise(4, 10, 6)
    layer.build(x.shape)

    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x) ** 2)
        return tape.gradient(loss, layer.trainable_variables)

    wanted, on_mesh = gradients(x), mesh.function(gradients)
    found, moved = warm(mesh, lambda: on_mesh(x))
    for own, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own, theirs, atol=1e-5)
    assert (moved["uploads"], len(moved["downloads"])) == (1, 1)


def test_a_lookup_in_a_table_that_is_being_trained_takes_two_transfers(mesh):
    table, ids = mesh.variable("table", noise(WORDS, 16), device=GPU), sentences(4, 7)
    fnmesh.trace(lambda table: table.scatter_update(ids[0, :1], np.ones((1, 16), np.float32)))(table)
    pooled = fnmesh.trace(lambda ids, table: fnmesh.op.Sum(table.gather(ids), 1))
    found, moved = warm(mesh, lambda: pooled(ids, table))
    np.testing.assert_allclose(found, table.read()[ids].sum(1), atol=1e-5)
    assert moved == {"uploads": 1, "between_devices": 0, "downloads": [found.nbytes + 1]}


def test_only_scalars_leave_a_loop_whose_length_depends_on_data(mesh):
    @tf.function
    def smoothed(x, count):
        rows, states = tf.TensorArray(tf.float32, 9).unstack(x * 2), tf.TensorArray(tf.float32, 9)
        state = x[0]
        for step in tf.range(count):
            state = tf.tanh(state + rows.read(step))
            states = states.write(step, state)
        return tf.reduce_sum(states.stack(), 0)

    args, on_mesh = (noise(9, 64), np.int32(7)), mesh.function(smoothed)
    found, moved = warm(mesh, lambda: on_mesh(*map(tf.constant, args)))
    np.testing.assert_allclose(found, smoothed(*map(tf.constant, args)), atol=1e-5)
    assert [size for size in moved["downloads"] if size > 8] == [64 * 4]


def test_tensors_and_lists_go_straight_from_one_gpu_to_another(mesh):
    if "GPU:1" not in mesh.workers()[0].devices[1]:
        pytest.skip("needs two GPUs")
    op = fnmesh.op

    @fnmesh.trace
    def relay(x):
        with fnmesh.device("/device:GPU:0"):
            doubled = x + x
            rows = op.TensorListFromTensor(doubled + x, np.int32([64]))
        with fnmesh.device("/device:GPU:1"):
            stacked = op.TensorListStack(rows, np.int32([64]), element_dtype=np.float32, num_elements=8)
            return op.Sum(doubled + stacked, 0)

    found, moved = warm(mesh, lambda: relay.on(mesh)(noise(8, 64)))
    np.testing.assert_allclose(found, 5 * noise(8, 64).sum(0), atol=1e-4)
    assert moved == {"uploads": 1, "between_devices": 2, "downloads": [found.nbytes]}
