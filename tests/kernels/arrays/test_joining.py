import numpy as np
import pytest
import tensorflow as tf

from tests.execution.direct import checked
from tests.kernels.oracle import against_tensorflow, case, normal

CASES = [
    case("ConcatV2", [normal(2, 3), normal(2, 1), normal(2, 0)], -1),
    case("ConcatV2", [normal(2, 3), normal(3, 1)], 1),
    case("ConcatV2", [normal(2, 3), normal(2, 3)], 2),
    case("ConcatV2", [normal(2), normal(3)], [0]),
    case("ConcatV2", [normal(), normal()], 0),
    case("ConcatV2", [normal(0), normal(2, 3)], 0),
    case("ConcatV2", [["a"], ["b", "c"]], 0),
    case("Concat", 0, [normal(2, 3), normal(2, 3, seed=1)]),
    case("ConcatOffset", 1, [[2, 3, 4], [2, 1, 4], [2, 5, 4]]),
    case("ConcatOffset", -1, [[2, 3], [3, 3]]),
    case("Pack", [normal(2, 3), normal(2, 3, seed=1)], axis=-1),
    case("Pack", [1, 2, 3]),
    case("Pack", [normal(2), normal(3)]),
    case("Pack", [normal(2), normal(1)]),
    case("Pack", [normal(), normal(1)]),
    case("Pack", [normal(2)], axis=2),
    case("Pack", ["a", "b\0"]),
    case("Unpack", normal(2, 3), num=3, axis=-1),
    case("Unpack", ["a", "b\0"], num=2),
    case("Split", 1, normal(2, 6), num_split=3),
    case("Split", -2, normal(2, 6), num_split=1),
    case("Split", 1, normal(2, 6), num_split=4),
    case("SplitV", normal(2, 6), [1, -1, 2], -1, num_split=3),
    case("SplitV", normal(6), [0, 6], 0, num_split=2),
    case("SplitV", normal(6), [7, -1], 0, num_split=2),
    case("SplitV", normal(6), [1, 2], 0, num_split=2),
    case("SplitV", ["a", "b", "c"], [2, 1], 0, num_split=2),
    case("Tile", normal(3, 2), [2, 3]),
    case("Tile", normal(3, 2), [0, 1]),
    case("Tile", normal(3, 2), [-1, 1]),
    case("Tile", normal(), np.zeros(0, np.int32)),
    case("Tile", ["a", "b"], [2]),
]
ALSO_TESTED = {"ParallelConcat"}
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("x", [normal(2, 3), normal(0), np.float32(1)])
@pytest.mark.parametrize("count", [2, 30])
def test_a_parallel_stack_matches_tensorflow(x, count):
    """TensorFlow has this op only in graphs. The larger one is compiled."""
    checked(lambda x: tf.parallel_stack([x + i for i in range(count)]), x)
