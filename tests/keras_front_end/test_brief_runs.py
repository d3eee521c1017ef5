"""Steps that are too few and too small to repay XLA's compilation run without it."""

import contextlib
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh.tensorflow.traces import compiling
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary
from tests.keras_front_end.support import assert_same_weights, built_on, classifier

RNG = np.random.default_rng(0)
IDS, LABELS = RNG.integers(0, 300, (24, 3), np.int32), RNG.integers(0, 3, 24)


@pytest.fixture
def builds(mesh, tmp_path):
    """Opens a block, and gives a list that afterwards says what its calls have built."""

    @contextlib.contextmanager
    def watching():
        kinds = []
        with mesh.profile(tmp_path / "trace.json"):
            yield kinds
        for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
            if event.get("cat") == "compile":
                kinds.append("session" if "session" in event["name"] else "code")

    return watching


def fit(*models, **options):
    for model in models:
        model.fit(IDS, LABELS, batch_size=8, shuffle=False, verbose=0, **options)


def test_only_a_long_fit_is_compiled_and_both_train_as_keras_does(mesh, builds, monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_STEPS", 6)
    ours, theirs = built_on(mesh)[0], classifier()
    with builds() as built:
        fit(ours, theirs, epochs=2, validation_data=(IDS, LABELS))
        predictions = ours.predict(IDS, verbose=0)
    assert set(built) == {"session"}
    np.testing.assert_allclose(predictions, theirs.predict(IDS, verbose=0), atol=1e-5)
    with builds() as built:
        fit(ours, theirs, epochs=3)
        fit(ours, theirs, epochs=1)
    assert set(built) == {"code"}
    assert_same_weights(ours, theirs)


def test_a_large_model_is_compiled_only_for_training(mesh, builds, monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_WORK", 10)
    ours, theirs = built_on(mesh)[0], classifier()
    with builds() as built:
        fit(ours, theirs)
    assert set(built) == {"code"}
    with builds() as built:
        losses = [model.evaluate(IDS, LABELS, verbose=0) for model in (ours, theirs)]
    assert set(built) == {"session"}
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.parametrize(("name", "trains"), [("gradient_tape/a", True), ("gradients/a", True), ("a", False)])
def test_a_backward_pass_is_known_by_either_of_its_names(name, trains):
    library = FunctionDefLibrary(function=[{"node_def": [{"name": name, "op": "MatMul"}]}])
    assert (compiling.uncompiled_steps(library, [np.zeros(1 << 17, np.uint8)], []) == 0) == trains


@pytest.mark.parametrize(
    "layer",
    [
        lambda: keras.layers.Conv1D(2, 2),
        lambda: keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(3, 4)),
    ],
    ids=["convolution", "seeded noise"],
)
def test_some_steps_are_always_compiled(mesh, builds, layer):
    def build():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(300, 4), layer(), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([3], dtype="int32"), *layers])
        model.compile("adam", "mse", jit_compile=False)
        return model

    model = built_on(mesh, build)[0]
    with builds() as built:
        fit(model)
    assert set(built) == {"code"}


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(),
        lambda: keras.optimizers.AdamW(weight_decay=0.1, amsgrad=True, clipnorm=0.5, use_ema=True),
        lambda: keras.optimizers.RMSprop(momentum=0.5, centered=True),
    ],
    ids=["Adam", "AdamW", "RMSprop"],
)
def test_the_update_of_a_large_table_compiles_once_for_batches_of_any_length(mesh, builds, optimizer):
    def build():
        keras.utils.set_random_seed(0)
        table = keras.layers.Embedding(33_000, 32, embeddings_regularizer=keras.regularizers.L2(1e-4))
        layers = [table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
        model.compile(optimizer(), "mse", jit_compile=False)
        return model

    def batches(lengths):
        made = [(RNG.integers(0, 33_000, (4, length), np.int32), np.ones((4, 1))) for length in lengths]
        specs = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, 1])
        return tf.data.Dataset.from_generator(lambda: made, output_signature=specs)

    ours, theirs = built_on(mesh, build)[0], build()
    for lengths, kinds in (([3, 9, 2], {"session", "code"}), ([40, 1, 1500], set())):
        data = batches(lengths)
        with builds() as built:
            ours.fit(data, verbose=0, shuffle=False)
        theirs.fit(data, verbose=0, shuffle=False)
        assert set(built) == kinds
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("rows", [18, 22])
def test_the_batches_that_executions_leave_over_are_not_compiled(mesh, builds, monkeypatch, rows):
    monkeypatch.setattr(compiling, "_MOST_STEPS", 0)
    ours, theirs = built_on(mesh)[0], classifier()
    with builds() as built:
        for model in (ours, theirs):
            model.steps_per_execution = 2
            model.fit(IDS[:rows], LABELS[:rows], batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert built.count("code") == 1 and "session" in built
    assert_same_weights(ours, theirs)
