"""Click models of DeepCTR, and a model of TF Ranking."""

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_ranking as tfr
from deepctr import models
from deepctr.feature_column import DenseFeat, SparseFeat, VarLenSparseFeat
from tensorflow_serving.apis import input_pb2

from survey.arrays import Tensors
from survey.exporters.common import Export, from_unbuilt, main, noise, requests, rng

COLUMNS = [*(SparseFeat(f"c{i}", 1000, 8, use_hash=i < 4) for i in range(12)), DenseFeat("counts", 13)]
HISTORY = VarLenSparseFeat(
    SparseFeat("hist_c11", 1000, 8, embedding_name="c11"), 50, length_name="seq_length"
)
SIGNALS = 136


def clicks(make: Any, *columns: Any) -> Export:
    model = make(*columns)
    for weight in model.trainable_weights:
        if "embedding" in weight.name:  # they start so near zero that the ids would hardly matter
            weight.assign(0.3 * noise(*weight.shape))

    def rows(count: int) -> Tensors:
        drawn = {
            name: rng.integers(1, 50, (count, *x.shape[1:])).astype(x.dtype.as_numpy_dtype)
            for name, x in zip(model.input_names, model.inputs)
        }
        return drawn | {"counts": drawn["counts"] / 50}

    return from_unbuilt(lambda **given: model(given), model, requests(rows, (4,), (32,), (300,)))


def lists(count: int, documents: int) -> Tensors:
    queries = [input_pb2.ExampleListWithContext() for _ in range(count)]
    for query in queries:
        query.context.features.feature["query"].int64_list.value.extend(rng.integers(1, 999, 3).tolist())
        for _ in range(documents - rng.integers(count)):
            features = query.examples.add().features.feature
            features["signals"].float_list.value.extend(noise(SIGNALS).tolist())
            features["words"].int64_list.value.extend(rng.integers(1, 999, rng.integers(1, 9)).tolist())
    return {"lists": np.array([query.SerializeToString() for query in queries], object)}


def list_ranker() -> Export:
    """Scores a query's documents with attention among them (Pasumarthi et al., 2019), and ranks them."""
    held, layers = tf.Module(), tfr.keras.layers
    held.table = tf.keras.layers.Embedding(1000, 20)
    held.attention = layers.DocumentInteractionAttention(num_heads=2, head_size=32, dropout=0)
    held.tower = layers.create_tower([64, 32, 16], 1, activation=tf.nn.relu)
    parse = partial(
        tfr.data.parse_from_example_list,
        context_feature_spec={"query": tf.io.RaggedFeature(tf.int64)},
        example_feature_spec={
            "signals": tf.io.FixedLenFeature([SIGNALS], tf.float32, [0.0] * SIGNALS),
            "words": tf.io.VarLenFeature(tf.int64),
        },
        mask_feature_name="mask",
    )

    def serve(lists: Any) -> Any:
        parsed = parse(lists)
        mask, text = parsed["mask"], tf.reduce_mean(held.table(tf.sparse.to_dense(parsed["words"])), 2)
        documents = held.attention((tf.concat([parsed["signals"], text], 2), mask))
        query = {"query": tf.reduce_mean(held.table(parsed["query"]), 1)}
        context, flat = layers.FlattenList()((query, {"documents": documents}, mask))
        scores = held.tower(tf.concat([context["query"], flat["documents"]], 1))
        scores = layers.RestoreList()((scores, mask))
        return scores, tfr.utils.sorted_ranks(scores, shuffle_ties=False)

    return from_unbuilt(serve, held, requests(lists, (1, 10), (1, 200), (8, 50)))


MODELS = {
    **{
        make.__name__: partial(clicks, make, COLUMNS, COLUMNS)
        for make in (models.AutoInt, models.DeepFM, models.FiBiNET, models.xDeepFM)
    },
    **{
        make.__name__: partial(clicks, make, [*COLUMNS, HISTORY], ["c11"])
        for make in (models.BST, models.DIN)
    },
    "MMOE": partial(clicks, models.MMOE, COLUMNS),
    "list_ranker": list_ranker,
}

if __name__ == "__main__":
    main(MODELS)
