import numpy as np
import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, case, check, normal

OUTER, INNER = np.array([0, 2, 2, 5]), np.array([0, 1, 4, 4, 6, 7])
WORDS = list("abcde")
BY_SPLITS = {"row_partition_types": ["ROW_SPLITS", "ROW_SPLITS"]}
BY_IDS = {"row_partition_types": ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]}

CASES = [
    case("RaggedRange", [0, 5, 8, 3], [3, 3, 1, 9], [1, 1, -3, 4]),
    case("RaggedRange", 0.5, [2.0, 0.0, 900.0], 0.1, Tsplits=tf.int32),
    case("RaggedRange", 0, 3, 0),
    case("RaggedRange", 7, 2, -2),
    case("RaggedRange", 1, 9, [2, -1, 3]),
    case("RaggedRange", 1.0, 2.0, [0.3, -1.0, 0.7]),
    case("RaggedRange", np.zeros(0, np.int32), 3, 0),
    case("RaggedRange", [0, 2**31 - 9, -(2**31)], [40, 2**31 - 1, -(2**30)], [1, 3, 2**29]),
    case("RaggedRange", np.array([0, -(2**62)]), np.array([40, 0]), np.array([1, 2**61])),
    case(
        "RaggedGather",
        [OUTER, INNER],
        normal(7, 2),
        [2, 0, 1, 2],
        OUTPUT_RAGGED_RANK=2,
        skip={"invalid": "aborts"},
    ),
    case("RaggedGather", [OUTER], WORDS, [[[2], [0]], [[1], [2]]], OUTPUT_RAGGED_RANK=3),
    case("RaggedGather", [OUTER], WORDS, [3], OUTPUT_RAGGED_RANK=1),
    case("RaggedTensorToSparse", [OUTER, INNER], normal(7, 2)),
    case("RaggedTensorToSparse", [OUTER], WORDS),
    case("RaggedTensorToSparse", [np.array([0])], normal(0)),
    case("RaggedTensorToTensor", -1, normal(7, 2), 9.0, [OUTER, INNER], **BY_SPLITS),
    case("RaggedTensorToTensor", [4, 2, -1, 2], normal(7, 2), normal(2), [OUTER, INNER], **BY_SPLITS),
    case("RaggedTensorToTensor", [4, 2, -1, 3], normal(7, 2), 0.0, [OUTER, INNER], **BY_SPLITS),
    case("RaggedTensorToTensor", -1, WORDS, "none", [5, [0, 0, 2, 3, 3]], **BY_IDS),
    case("RaggedTensorToTensor", [3, 1], WORDS, "", [5, [0, 0, 2, 3, 3]], **BY_IDS),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_random_rows_are_padded_and_cut_as_in_tensorflow():
    rng = np.random.default_rng(0)
    for _ in range(60):
        lengths = rng.integers(4, size=rng.integers(1, 5))
        partitions, types = [np.append(0, lengths.cumsum())], {"row_partition_types": ["ROW_SPLITS"]}
        if rng.random() < 0.5:
            partitions, types = [np.int64(len(lengths)), np.arange(len(lengths)).repeat(lengths)], BY_IDS
        shape, values = rng.choice([-1, -1, 1, 2, 5], 2), normal(lengths.sum())
        assert check(case("RaggedTensorToTensor", shape, values, 9.0, partitions, **types))[0]
