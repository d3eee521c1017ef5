"""What TensorFlow makes of an export."""

import keras
import numpy as np
import tensorflow as tf

from fnmesh.tensorflow import export_checkpoint, export_saved_model, exporting
from tests.functions import fails
from tests.keras_front_end.support import assert_same_weights, batch, built_on, classifier


def test_training_goes_on_in_tensorflow_from_a_checkpoint(mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_FILE_BYTES", 5000)
    ours, _ = built_on(mesh, shards=2)
    step = mesh.function(ours.train_step)
    for seed in range(2):  # the second replaces the first
        step(batch(seed))
        export_checkpoint(mesh, tf.train.Checkpoint(model=ours), tmp_path / "a.b")
    theirs = classifier(seed=1)
    theirs.optimizer.build(theirs.trainable_variables)
    tf.train.Checkpoint(model=theirs).read(str(tmp_path / "a.b")).assert_existing_objects_matched()
    theirs.layers[3].seed_generator.state.assign(ours.layers[3].seed_generator.state)
    step(batch(2))
    theirs.train_step(batch(2))
    assert_same_weights(ours, theirs)
    assert all(path.name.startswith("a.b.") for path in tmp_path.iterdir())


def test_a_model_that_was_never_traced_is_exported(mesh, tmp_path):
    export_saved_model(mesh, built_on(mesh, shards=2)[0], tmp_path)
    ids = batch()[0]
    want = classifier()(ids)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(loaded.serve(ids), want, atol=1e-6)
    (got,) = mesh.load(tmp_path).signatures["serving_default"](ids=ids).values()
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_signatures_keep_their_tables_and_lose_their_devices(mesh, tmp_path):
    module, calls = tf.Module(), tf.Variable(0)
    with mesh.scope() as scope:
        module.words = keras.layers.StringLookup(vocabulary=["red", "green"])
        module.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
        with tf.device("/job:worker/task:1"):
            module.names = tf.Variable(["?", "rouge", "vert"])
            module.nothing = tf.Variable(tf.zeros([0, 3]))
        scope.track(module=module)

    @mesh.function
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def translate(words):
        with tf.device("/job:worker/task:1"):
            module.seen.insert(words, module.seen.lookup(words) + 1)
            names = tf.gather(module.names, module.words(words))
        return {
            "names": names,
            "seen": module.seen.lookup(words),
            "calls": calls.assign_add(1) + tf.size(module.nothing + 1),
        }

    translate(["red"])
    export_saved_model(mesh, {"translate": translate}, tmp_path / "model")
    assert b"/job:" not in (tmp_path / "model/saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path / "model")
    got = loaded.signatures["translate"](words=tf.constant(["green", "red"]))
    assert {key: value.numpy().tolist() for key, value in got.items()} == {
        "names": [b"vert", b"rouge"],
        "seen": [1, 2],
        "calls": 2,
    }


def test_tensorflows_own_checkpoints_work_on_whole_variables(mesh, tmp_path):
    ours, _ = built_on(mesh)
    path = tf.train.Checkpoint(model=ours).write(str(tmp_path / "first"))
    ours.set_weights(classifier(seed=1).get_weights())
    tf.train.Checkpoint(model=ours).read(path).assert_consumed()
    assert_same_weights(ours, classifier())


def test_a_failed_export_leaves_what_was_there(mesh, tmp_path):
    model, scope = built_on(mesh)
    (tmp_path / "notes").write_text("mine")
    with fails("ALREADY_EXISTS"):
        export_saved_model(mesh, model, tmp_path)
    with fails("INVALID_ARGUMENT", "input_signature"):
        export_saved_model(mesh, lambda x: model(x), tmp_path / "model")
    with fails("INVALID_ARGUMENT", "Checkpoint"):
        export_checkpoint(mesh, model, tmp_path / "checkpoint")
    scope.variables()["net/model/layers/2/bias"].delete()
    with fails("NOT_FOUND", "bias"):
        export_saved_model(mesh, model, tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
