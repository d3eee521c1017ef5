import numpy as np
import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, case, check, integers

CASES = [
    case("Where", integers(2, 3, 4).astype(bool)),
    case("Where", [0.0, np.nan, -0.0, 2.0]),
    case("Where", False),
    case("Unique", [4, 1, 4, 7, 1, 0]),
    case("Unique", [np.nan, -0.0, 1.0, np.nan, 0.0], out_idx=tf.int64),
    case("Unique", ["b", "a", "b", ""]),
    case("UniqueWithCounts", integers(9, 40)),
    case("UniqueV2", integers(2, 9, 2), [0]),
    case("UniqueV2", [True, False, True], np.zeros(0, np.int32)),
    case("UniqueWithCountsV2", integers(2, 2, 9), [-1]),
    case("UniqueWithCountsV2", [["a", "b"], ["c", "d"], ["a", "b"]], [0]),
    case("ListDiff", [5, 1, 5, 3, 2], [3, 9, 1]),
    case("ListDiff", ["a", "b", "c"], ["b"]),
    case("UnravelIndex", [2, 5, 23], [4, 6]),
    case("UnravelIndex", 17, [2, 3, 4]),
    case("UnravelIndex", -5, [2, 3, 4]),
    case("UnravelIndex", [24], [4, 6]),
    case("UnravelIndex", [0], [4, 0]),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_unique_matches_tensorflow_on_short_and_long_vectors():
    rng = np.random.default_rng(0)
    for dtype in (np.int8, np.int32, np.int64, np.uint16):
        limits = np.iinfo(dtype)
        for size in (0, 1, 30, 200, 201):
            values = rng.choice(rng.integers(limits.min, limits.max, 40, dtype), size)
            assert check(case("Unique", values))[0]
