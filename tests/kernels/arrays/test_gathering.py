import numpy as np

from tests.kernels.oracle import Var, against_tensorflow, case, integers, normal

CASES = [
    case("Gather", normal(4, 3), [[3, 0], [1, 1]]),
    case("GatherV2", normal(4, 3, 2), [2, 0], 1),
    case("GatherV2", normal(4, 3), np.int64(2), -1),
    case("GatherV2", normal(4, 3), [-1], 0),
    case("GatherV2", normal(4, 3), [4], 0),
    case("GatherV2", normal(4, 0), [9], 0),
    case("GatherV2", ["a", "b\0"], 1, 0),
    case("GatherV2", normal(2, 3, 4, 5), integers(4, 2, 6, 2), 2, batch_dims=1),
    case("GatherV2", normal(2, 3, 4), integers(4, 2, 3, 5), 2, batch_dims=-1),
    case("GatherV2", normal(2, 3), [2, 0], 1, batch_dims=1),
    case("GatherV2", normal(2, 3), [[3], [0]], 1, batch_dims=1),
    case("GatherV2", normal(2, 3), [[1]], 1, batch_dims=1),
    case("GatherV2", normal(2, 3), [[1], [0]], 0, batch_dims=1),
    case("GatherNd", normal(4, 3, 2), [[3, 0], [1, 2]]),
    case("GatherNd", normal(4, 3), [1, 2]),
    case("GatherNd", normal(4, 3), np.zeros((2, 0), np.int32)),
    case("GatherNd", normal(4, 3), np.zeros((0, 1), np.int32)),
    case("GatherNd", normal(4, 3), [[0, 3]]),
    case("GatherNd", normal(4, 3), [[-1]]),
    case("GatherNd", normal(4, 3), [[0, 3], [1, 1], [-1, 0]], bad_indices_policy="IGNORE"),
    case("GatherNd", [["a", "b"], ["c", "d"]], [[[1, 0]], [[0, 1]]]),
    case("ResourceGatherNd", Var(normal(4, 3)), [[3], [1]], dtype=np.float32),
    case("OneHot", [0, 2, -1, 3], 3, 1.0, 0.0),
    case("OneHot", integers(3, 2, 4, dtype=np.uint8), 300, True, False, axis=1),
    case("OneHot", [1, 0], 2, "on", "off", axis=0),
    case("OneHot", [1, 0], 0, 1, 0),
    case("OneHot", [1, 0], -1, 1, 0),
    case("OneHot", [1, 0], 2, 1, 0, axis=-2),
]
test_matches_tensorflow = against_tensorflow(CASES)
