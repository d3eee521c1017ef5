"""Canned Estimators and a graph of TensorFlow Transform, which take serialized Examples."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_transform as tft
from tensorflow import feature_column as columns
from tensorflow_transform import beam

from survey.arrays import Tensors
from survey.exporters.common import SENTENCES, Export, from_function, main, requests, rng

JOBS = ["clerk", "farmer", "nurse", "pilot", "teacher"]


def person() -> dict[str, list[Any]]:
    """The features of a census, and what the person has watched and for how long."""
    films = [f"film {number}" for number in rng.integers(300, size=rng.integers(6))]
    return {
        "age": [rng.uniform(18, 80)],
        "children": [int(rng.integers(4))],
        "films": films,
        "hours": rng.uniform(0.1, 3, len(films)).tolist(),
        "job": [str(rng.choice([*JOBS, "other"]))],
        "review": [str(rng.choice(SENTENCES))],
        "town": [f"town {rng.integers(200)}"],
    }


def serialized(features: dict[str, list[Any]]) -> bytes:
    example = tf.train.Example()
    for name, values in features.items():
        feature = example.features.feature[name]
        for value in values:
            if isinstance(value, str):
                feature.bytes_list.value.append(value.encode())
            else:
                (feature.float_list if isinstance(value, float) else feature.int64_list).value.append(value)
    return bytes(example.SerializeToString(deterministic=True))


def people(rows: int) -> Tensors:
    return {"inputs": np.array([serialized(person()) for _ in range(rows)], object)}


def estimator(make: Callable[..., Any], features: list[Any]) -> Export:
    """Trains an Estimator on one batch, and exports it."""
    spec = columns.make_parse_example_spec(features)

    def batch() -> tuple[Any, Any]:
        rows = [person() for _ in range(256)]
        labels = [int(row["age"][0] + 10 * len(row["films"]) > 75) for row in rows]
        return tf.io.parse_example(list(map(serialized, rows)), spec), tf.constant(labels)

    def write(path: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            trained = make(model_dir=folder).train(batch, steps=30)
            receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
            shutil.move(trained.export_saved_model(folder, receiver).decode(), path)

    return Export(write, requests(people, (16,), (1,), (300,)), "trained on random rows")


def census_columns() -> tuple[Any, ...]:
    age = columns.numeric_column("age", normalizer_fn=lambda years: years / 50)
    job = columns.categorical_column_with_vocabulary_list("job", JOBS)
    town = columns.categorical_column_with_hash_bucket("town", 1000)
    children = columns.categorical_column_with_identity("children", 4)
    return age, job, town, children


def wide_and_deep() -> Export:
    """The census model of Cheng et al. (2016)."""
    age, job, town, children = census_columns()
    decade = columns.bucketized_column(age, [0.4, 0.6, 0.8, 1.0, 1.2])
    wide = [job, town, decade, columns.crossed_column([job, "town"], 1000)]
    wide.append(columns.crossed_column([decade, job, children], 1000))
    deep = [age, *map(columns.indicator_column, (job, children)), columns.embedding_column(town, 8)]
    make = partial(
        tf.estimator.DNNLinearCombinedClassifier,
        linear_feature_columns=wide, linear_optimizer="Adam",
        dnn_feature_columns=deep, dnn_optimizer="Adam", dnn_hidden_units=[100, 75, 50, 25],
    )  # fmt: skip
    return estimator(make, wide + deep)


def watch_history(shards: int) -> Export:
    """A weighted mean of the embeddings of what was watched, as in Covington et al. (2016)."""
    age, job, town, _ = census_columns()
    films = columns.categorical_column_with_hash_bucket("films", 5000)
    deep = [
        age,
        columns.embedding_column(job, 4, max_norm=1.0),
        columns.embedding_column(town, 16),
        columns.embedding_column(columns.weighted_categorical_column(films, "hours"), 32),
    ]
    if shards == 1:
        return estimator(partial(tf.estimator.DNNClassifier, [256, 128], deep, optimizer="Adam"), deep)
    partitioner = tf.compat.v1.fixed_size_partitioner(shards)
    make = partial(
        tf.compat.v1.estimator.DNNClassifier, [256, 128], deep, input_layer_partitioner=partitioner
    )
    return estimator(make, deep)


def recurrent() -> Export:
    films = columns.sequence_categorical_column_with_hash_bucket("films", 1000)
    sequence, context = [columns.embedding_column(films, 16)], [census_columns()[0]]
    make = partial(
        tf.estimator.experimental.RNNClassifier, sequence, context, [32, 16], "lstm", optimizer="Adam"
    )
    return estimator(make, sequence + context)


def transform() -> Export:
    """The preprocessing that TFX puts in front of a model."""

    def preprocess(given: dict[str, Any]) -> dict[str, Any]:
        words = tft.compute_and_apply_vocabulary(
            tft.ngrams(tf.compat.v1.string_split(given["review"]), (1, 2), " "), top_k=50, num_oov_buckets=1
        )
        terms, weights = tft.tfidf(words, 51)
        return {
            "age": tft.scale_to_z_score(given["age"]),
            "decile": tft.bucketize(given["age"], 10),
            "gaussian": tft.scale_to_gaussian(given["age"]),
            "by_job": tft.scale_to_0_1_per_key(given["age"], given["job"]),
            "films": tft.compute_and_apply_vocabulary(given["films"], num_oov_buckets=3),
            "town": tft.hash_strings(given["town"], 100),
            "terms": terms,
            "weights": weights,
        }

    spec = {name: tf.io.FixedLenFeature([], tf.string) for name in ("job", "review", "town")}
    spec |= {"age": tf.io.FixedLenFeature([], tf.float32), "films": tf.io.VarLenFeature(tf.string)}
    sample = [person() for _ in range(500)]
    rows = [{name: row[name] if name == "films" else row[name][0] for name in spec} for row in sample]
    calls = requests(people, (16,), (1,), (300,))

    def write(path: str) -> None:
        with tempfile.TemporaryDirectory() as folder, beam.Context(temp_dir=str(Path(folder, "work"))):
            fitted = (rows, tft.DatasetMetadata.from_feature_spec(spec)) | beam.AnalyzeDataset(preprocess)
            _ = fitted | beam.WriteTransformFn(folder)
            layer = tft.TFTransformOutput(folder).transform_features_layer()
            from_function(lambda inputs: layer(tf.io.parse_example(inputs, spec)), layer, calls).write(path)

    return Export(write, calls, "fitted to random rows")


MODELS = {
    "recurrent": recurrent,
    "transform": transform,
    "watch_history": partial(watch_history, 1),
    "watch_history_partitioned": partial(watch_history, 4),
    "wide_and_deep": wide_and_deep,
}

if __name__ == "__main__":
    main(MODELS)
