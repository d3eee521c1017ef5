"""Small SavedModels that only read, exported by TensorFlow."""

import shutil

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

v1 = tf.compat.v1


def half_plus(path, offset):
    """`y = x / 2 + offset` in TensorFlow 1, with a signature for each of Serving's methods."""
    with tf.Graph().as_default(), v1.Session() as session:
        examples = v1.placeholder(tf.string, name="examples")
        parsed = tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([1], tf.float32)})
        x = tf.identity(parsed["x"], "x")
        y = tf.add(x * v1.Variable(0.5), v1.Variable(float(offset)), "y")
        labels = tf.fill(tf.shape(y), "only")
        ids = v1.placeholder(tf.int32, [None], "ids")
        heads = {"double": ids * 2, "row": tf.gather(v1.Variable([10.0, 20.0]), ids)}
        session.run(v1.global_variables_initializer())
        signatures = {
            "serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y}),
            "classify": v1.saved_model.classification_signature_def(examples, labels, y),
            "regress": v1.saved_model.regression_signature_def(examples, y),
            "heads": v1.saved_model.predict_signature_def({"ids": ids}, heads),
        }
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return path


def assorted(path):
    """Signatures for many kinds of tensor, and one that says which batch it ran in."""
    module = tf.Module()
    module.weights = tf.Variable([1.0, 2.0, 3.0])
    vocabulary = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
    module.table = tf.lookup.StaticHashTable(vocabulary, -1)

    def signature(function, **specs):
        named = [tf.TensorSpec(shape, dtype, name) for name, (shape, dtype) in specs.items()]
        return tf.function(function, input_signature=named)

    def spin(steps):
        value = module.weights[0]
        for _ in tf.range(steps):
            value = tf.sin(value) + 1
        return {"value": value}

    def batched(ids):
        rows = tf.shape(ids)[0]
        return {"weight": tf.gather(module.weights, ids), "rows": tf.fill([rows], rows)}

    signatures = {
        "serving_default": signature(lambda x: {"y": x * 1}, x=(None, tf.float32)),
        "pair": signature(
            lambda text, count: {"text": text, "text_bytes": text, "id": module.table.lookup(text) * count},
            text=([None], tf.string),
            count=([None], tf.int32),
        ),
        "batched": signature(batched, ids=([None, None], tf.int32)),
        "spin": signature(spin, steps=([], tf.int64)),
    }
    tf.saved_model.save(module, str(path), signatures)
    return path


def with_vocabulary(path, words):
    module, index = tf.Module(), tf.lookup.TextFileIndex
    file = tf.lookup.TextFileInitializer(str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    module.table = tf.lookup.StaticHashTable(file, -1)
    spec = tf.TensorSpec([None], tf.string, "word")
    tf.saved_model.save(
        module, str(path), tf.function(lambda word: {"id": module.table.lookup(word)}, input_signature=[spec])
    )
    return path


def weighty(path, value, rows=1024):
    """A model of 4 KiB a row, which answers with `value`."""
    module = tf.Module()
    module.matrix = tf.Variable(np.full((rows, 1024), value, np.float32))
    spec = tf.TensorSpec([None], tf.float32, "x")
    serve = tf.function(
        lambda x: {"y": (tf.one_hot([0], rows) * x[0] @ module.matrix)[0, :1]}, input_signature=[spec]
    )
    tf.saved_model.save(module, str(path), serve)
    return path


def write_warm_up(path, *requests):
    (path / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path / "assets.extra/tf_serving_warmup_requests")) as writer:
        for kind, request in requests:
            writer.write(prediction_log_pb2.PredictionLog(**{kind: {"request": request}}).SerializeToString())


def publish(source, target):
    """Puts a version in place in one step."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copytree(source, target.with_name("incoming")).rename(target)
