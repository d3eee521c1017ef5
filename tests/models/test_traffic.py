"""A loaded model under requests whose shapes vary."""

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from tests.models.support import wait_until
from tests.monitoring.support import Watched
from tests.traced import assert_close, building_nothing

ROWS = tf.TensorSpec([None, 2048], name="x")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Watched(tmp_path_factory.mktemp("traffic"), "--workers=1") as server:
        yield server


def test_a_model_is_ready_when_it_is_loaded_and_no_shape_costs_more(mesh, tmp_path):
    ids = keras.Input([None], dtype="int32", name="ids")
    words = keras.layers.Embedding(50, 8, mask_zero=True)(ids)
    states = keras.layers.Bidirectional(keras.layers.GRU(4, return_sequences=True))(words)
    network = keras.Model(ids, keras.layers.Dense(3, "softmax")(states))
    network.export(str(tmp_path), verbose=False)
    serve, rng = mesh.load(tmp_path).signatures["serving_default"], np.random.default_rng(0)
    with building_nothing(mesh):
        for shape in rng.integers(1, 20, (10, 2)):
            given = rng.integers(0, 50, shape, np.int32)
            assert_close(serve(ids=given)["output_0"], network(given))


def test_a_model_that_writes_builds_in_only_the_weights_that_nothing_writes(mesh, tmp_path):
    module = tf.Module()
    module.fixed, module.edited = (tf.Variable(np.eye(2048, 16, dtype=np.float32) * n) for n in (2, 3))
    module.calls = tf.Variable(0)

    def serve(x):
        return {"y": tf.tanh(x @ module.fixed) + x @ module.edited, "calls": module.calls.assign_add(1)}

    @tf.function
    def edit():
        for row in tf.range(2):  # so that the write is not in the signature's own function
            module.edited.scatter_add(tf.IndexedSlices(tf.ones([1, 16]), [row]))
        return {"calls": module.calls + 0}

    tf.saved_model.save(
        module,
        tmp_path,
        {"serving_default": tf.function(serve, [ROWS]), "edit": edit.get_concrete_function()},
    )
    ours, x = mesh.load(tmp_path).signatures, np.ones((3, 2048), np.float32)
    for _ in range(3):
        with building_nothing(mesh):
            assert_close(ours["serving_default"](x=x)["y"], serve(x)["y"])
        assert_close(ours["edit"]()["calls"], edit()["calls"])


def test_a_signature_sees_what_another_one_writes(mesh, tmp_path):
    module = tf.Module()
    module.weights = weights = tf.Variable(np.eye(2048, 4, dtype=np.float32))
    signatures = {
        "serving_default": tf.function(lambda x: {"y": tf.tanh(x @ weights)}).get_concrete_function(ROWS),
        "negate": tf.function(lambda: {"y": weights.assign(-weights)[0]}).get_concrete_function(),
    }
    tf.saved_model.save(module, tmp_path, signatures)
    model, x = mesh.load(tmp_path), np.ones((3, 2048), np.float32)
    before = model.signatures["serving_default"](x=x)["y"]
    model.signatures["negate"]()
    assert_close(model.signatures["serving_default"](x=x)["y"], -before)
    assert before.min() > 0.7


def test_more_signatures_hold_no_more_weights(server, tmp_path):
    module, megabytes = tf.Module(), 64
    module.weights = weights = tf.Variable(tf.random.normal([2048, 8192], seed=1))
    signatures = {
        f"times_{k}": tf.function(lambda x, k=k: {"y": tf.tanh(x @ weights) * k}).get_concrete_function(ROWS)
        for k in range(2, 10)
    }
    tf.saved_model.save(module, tmp_path, signatures)
    with server.connect() as mesh:
        worker = psutil.Process(mesh.workers()[0].pid)
        before = worker.memory_info().rss
        for signature in mesh.load(tmp_path).signatures.values():
            for rows in (1, 5):
                signature(x=np.ones((rows, 2048), np.float32))
        # The variable and one packed copy, where a copy for each signature would make nine.
        wait_until(lambda: worker.memory_info().rss - before < 3.5 * megabytes * 2**20)
        wait_until(lambda: server.metrics()("fnmesh_worker_sessions_total") == len(signatures))


def test_the_metrics_say_which_dimension_keeps_a_function_compiling(server):
    softmax = tf.function(tf.nn.softmax, jit_compile=True, input_signature=[tf.TensorSpec([None, None])])
    with server.connect() as mesh:
        function = mesh.function(softmax)
        for length in range(1, 8):
            function(np.ones((2, length), np.float32))
    wait_until(lambda: 'dimension="1"' in server.get("metrics").text)
    wait_until(lambda: server.metrics()("fnmesh_worker_recompiles_total", dimension="1") == 3)
    assert any("keeps compiling" in record["message"] for record in server.records())
