import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.errors import Error
from fnmesh_worker.kernels.sparse.ragged_variants import from_variant, to_variant, to_variant_gradient
from fnmesh_worker.values.opaque import from_portable, to_portable
from tests.kernels.oracle import assert_same, normal

ALSO_TESTED = {"RaggedTensorToVariant", "RaggedTensorFromVariant", "RaggedTensorToVariantGradient"}

SPLITS = [np.array([0, 2, 2, 5]), np.array([0, 1, 4, 4, 6, 7])]
VALUES = normal(7, 2)


def encode_both(splits, batched):
    theirs = tf.raw_ops.RaggedTensorToVariant(
        rt_nested_splits=splits, rt_dense_values=VALUES, batched_input=batched
    )
    return from_portable(to_portable(to_variant(splits, VALUES, batched_input=batched))), theirs


def assert_same_decoding(ours, theirs, rank):
    ranks = {"input_ragged_rank": -1, "output_ragged_rank": rank}
    got = from_variant(ours, Tvalues=VALUES.dtype, **ranks)
    want = tf.raw_ops.RaggedTensorFromVariant(encoded_ragged=theirs, Tvalues=tf.float32, **ranks)
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
        assert_same(a, b)


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("batched", [False, True])
def test_encoding_and_decoding_match_tensorflow(rank, batched):
    ours, theirs = encode_both(SPLITS[2 - rank :], batched)
    assert_same_decoding(ours, theirs, rank)
    if batched:
        for at, item in enumerate(ours.items):
            assert_same_decoding(item, theirs[at], max(rank - 1, 0))


def test_the_gradient_matches_tensorflow():
    ours, theirs = encode_both(SPLITS, batched=True)
    shape = np.array(VALUES.shape, np.int32)
    want = tf.raw_ops.RaggedTensorToVariantGradient(
        encoded_ragged_grad=theirs,
        row_splits=SPLITS[0],
        dense_values_shape=shape,
        Tvalues=tf.float32,
    )
    assert_same(to_variant_gradient(ours + ours.zeros_like(), SPLITS[0], shape, Tvalues=VALUES.dtype), want)


def test_a_variant_of_another_rank_is_refused():
    encoded = to_variant(SPLITS, VALUES, batched_input=False)
    with pytest.raises(Error, match="must have ragged rank 1"):
        from_variant(encoded, input_ragged_rank=-1, output_ragged_rank=1, Tvalues=VALUES.dtype)
