"""Retrieval and ranking models of TensorFlow Recommenders."""

import os
from functools import partial
from typing import Any

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs

from survey.arrays import Tensors
from survey.exporters.common import Export, from_function, ids, main, noise, perturb, requests, rng

USERS = np.array([b"user %d" % number for number in range(1000)], object)


def retrieval(kind: Any) -> Export:
    tower = tf.keras.Sequential(
        [tf.keras.layers.StringLookup(vocabulary=list(USERS)), tf.keras.layers.Embedding(len(USERS) + 1, 64)]
    )
    titles = tf.constant([f"film {number}" for number in range(10000)])
    index = kind(tower).index_from_dataset(
        tf.data.Dataset.from_tensor_slices((titles, noise(10000, 64))).batch(1000)
    )
    index(tf.constant(USERS[:1]))
    calls = requests(lambda rows: {"user": rng.choice(USERS, rows)}, (1,), (8,), (64,))
    return from_function(lambda user: index(user), index, calls)


def ranking(interaction: Any) -> Export:
    table = tf.keras.layers.Embedding(1000, 32)
    bottom, top = tfrs.layers.blocks.MLP([256, 32]), tfrs.layers.blocks.MLP([512, 256, 4])

    def serve(dense: Any, sparse: Any) -> Any:
        features = [bottom(dense), *tf.unstack(table(sparse), axis=1)]
        together = features if interaction.name == "dot" else tf.concat(features, 1)
        return top(tf.concat([features[0], interaction(together)], 1))

    def make(rows: int) -> Tensors:
        return {"dense": noise(rows, 13), "sparse": ids(rows, 26)}

    serve(**make(1))
    perturb([*bottom.weights, *top.weights, *interaction.weights])
    return from_function(serve, [table, bottom, top, interaction], requests(make, (1,), (32,), (500,)))


MODELS = {
    "brute_force": partial(retrieval, tfrs.layers.factorized_top_k.BruteForce),
    "deep_and_cross": lambda: ranking(tfrs.layers.dcn.Cross(projection_dim=64)),
    "dlrm": lambda: ranking(tfrs.layers.feature_interaction.DotInteraction(name="dot")),
    "streaming": partial(retrieval, tfrs.layers.factorized_top_k.Streaming),
}

if __name__ == "__main__":
    main(MODELS)
