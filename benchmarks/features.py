"""Click models with 13 numeric and 26 categorical features, beside TensorFlow running them in the client.

    python benchmarks/features.py

One is a Keras model with an input for each feature. The other is a wide and deep model of feature columns,
which takes serialized Examples as an Estimator's export does.
"""

import functools
import os
import tempfile
import time

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from turns import spread

import fnmesh

ROWS, ROUNDS, REQUESTS = (1, 32, 300), 5, 40
NUMERIC = [f"count_{i}" for i in range(13)]
HASHED, LISTED = [f"id_{i}" for i in range(9)], [f"kind_{i}" for i in range(17)]
VOCABULARY = [f"v{i}" for i in range(1000)]


def features(rng, rows):
    """A sixth of the categorical values are unknown."""
    words = np.array([b"v%d" % i for i in range(1200)], object)
    return {
        **{name: rng.random((rows, 1), np.float32) for name in NUMERIC},
        **{name: rng.choice(words, (rows, 1)) for name in HASHED + LISTED},
    }


def examples(rng, rows):
    columns = features(rng, rows)
    lists = {name: "float_list" if name in NUMERIC else "bytes_list" for name in columns}
    records = [
        {name: {lists[name]: {"value": values[row].tolist()}} for name, values in columns.items()}
        for row in range(rows)
    ]
    serialized = [tf.train.Example(features={"feature": own}).SerializeToString() for own in records]
    return {"examples": np.array(serialized, object)}


def export_keras(folder):
    dtypes = dict.fromkeys(NUMERIC, "float32") | dict.fromkeys(HASHED + LISTED, "string")
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
    ids = [layers.Hashing(1001)(inputs[name]) for name in HASHED]
    ids += [layers.StringLookup(vocabulary=VOCABULARY)(inputs[name]) for name in LISTED]
    parts = [layers.Normalization(mean=0.5, variance=0.1)(inputs[name]) for name in NUMERIC]
    parts += [layers.Flatten()(layers.Embedding(1001, 16)(own)) for own in ids]
    hidden = layers.Dense(64, "relu")(layers.Dense(256, "relu")(layers.Concatenate()(parts)))
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))
    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = {name: tf.TensorSpec([None, 1], dtype, name) for name, dtype in dtypes.items()}
    archive.add_endpoint("serving_default", lambda given: {"click": model(given)}, [specs])
    archive.write_out(folder, verbose=False)


def export_columns(folder):
    columns, v1 = tf.feature_column, tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        ids = [columns.categorical_column_with_hash_bucket(name, 1000) for name in HASHED]
        ids += [columns.categorical_column_with_vocabulary_list(name, VOCABULARY) for name in LISTED]
        deep = [*map(columns.numeric_column, NUMERIC), *(columns.embedding_column(c, 16) for c in ids[:22])]
        wide = ids[18:] + [columns.crossed_column([HASHED[0], other], 1000) for other in HASHED[1:3]]
        serialized = v1.placeholder(tf.string, [None])
        parsed = tf.io.parse_example(serialized, columns.make_parse_example_spec(deep + wide))
        x = v1.feature_column.input_layer(parsed, deep)
        for width in (256, 64, 1):
            x = tf.nn.relu(x) @ v1.Variable(tf.random.normal([x.shape[1], width], stddev=0.05))
        click = tf.sigmoid(x + v1.feature_column.linear_model(parsed, wide))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, folder, {"examples": serialized}, {"click": click}, v1.tables_initializer()
        )


def turn(signature, requests):
    """Returns the answers, and the mean time of a request in milliseconds."""
    began = time.perf_counter()
    answers = [np.asarray(signature(**request)["click"]) for request in requests]
    return answers, 1e3 * (time.perf_counter() - began) / len(requests)


def main():
    rng = np.random.default_rng(0)
    for name, export, request in (("keras", export_keras, features), ("columns", export_columns, examples)):
        with tempfile.TemporaryDirectory() as parent, fnmesh.local(workers=1) as mesh:
            export(folder := f"{parent}/{name}")
            loaded = tf.saved_model.load(folder)
            theirs, ours = (model.signatures["serving_default"] for model in (loaded, mesh.load(folder)))
            for rows in ROWS:
                arrays = [request(rng, rows) for _ in range(REQUESTS)]
                tensors = tf.nest.map_structure(tf.constant, arrays)
                turns = functools.partial(turn, theirs, tensors), functools.partial(turn, ours, arrays)
                np.testing.assert_allclose(*(take()[0] for take in turns), atol=1e-5)
                times = np.array([[take()[1] for take in turns] for _ in range(ROUNDS)])
                medians, ratio = np.median(times, axis=0), spread(times[:, 1] / times[:, 0])
                print(
                    f"{name}, {rows} rows: TensorFlow {medians[0]:.1f} ms, fnmesh {medians[1]:.1f}, {ratio}"
                )


if __name__ == "__main__":
    main()
