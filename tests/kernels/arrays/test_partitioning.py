import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal

CASES = [
    case("DynamicPartition", normal(4, 3), [2, 0, 2, 0], num_partitions=3),
    case("DynamicPartition", normal(2, 3, 2), integers(2, 2, 3), num_partitions=2),
    case("DynamicPartition", ["a", "b"], 1, num_partitions=2),
    case("DynamicPartition", normal(2), [0, 2], num_partitions=2),
    case("DynamicStitch", [[0, 1, 2], [1]], [[4, 5, 6], [1]], skip={"empty": "leaves a row uninitialised"}),
    case("DynamicStitch", [3, [[0, 2], [1, 2]]], [normal(3), normal(2, 2, 3)]),
    case("DynamicStitch", [[2], [0]], [["a"], ["b"]]),
    case("DynamicStitch", [np.zeros(0, np.int32)], [normal(0, 2)]),
    case("DynamicStitch", [[0, -1]], [normal(2)]),
    case("ParallelDynamicStitch", [[2, 0], [1, 3]], [normal(2, 3), normal(2, 3, seed=1)]),
]
test_matches_tensorflow = against_tensorflow(CASES)
