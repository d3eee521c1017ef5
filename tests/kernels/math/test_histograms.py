import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal

NO_WEIGHTS = np.int32([])

CASES = [
    case("Bincount", [1, 1, 7, 0, 3], 5, normal(5)),
    case("Bincount", integers(4, 2, 3), 4, NO_WEIGHTS),
    case("Bincount", [1], 0, NO_WEIGHTS),
    case("Bincount", [-1], 2, NO_WEIGHTS),
    case("Bincount", [1], -2, NO_WEIGHTS),
    case("DenseBincount", integers(6, 3, 5), 4, normal(3, 5)),
    case("DenseBincount", integers(6, 3, 5), 4, NO_WEIGHTS, binary_output=True),
    case("DenseBincount", np.int64([2, 2, 0]), np.int64(4), NO_WEIGHTS),
    case("DenseBincount", [[1, -1]], 4, NO_WEIGHTS),
    case("HistogramFixedWidth", normal(5, 9), [-1.0, 1.5], 5),
    case("HistogramFixedWidth", np.arange(-12, 13, dtype=np.float32) / 10, [-0.7, 0.9], 16),
    case("HistogramFixedWidth", np.arange(-3, 60, dtype=np.int32), [1, 50], 7, dtype=np.int64),
    case("HistogramFixedWidth", [np.inf, -np.inf], [0.0, 1.0], 2),
    case("HistogramFixedWidth", [np.nan], [0.0, 1.0], 2),
    case("HistogramFixedWidth", [0.5], [1.0, 1.0], 2),
    case("HistogramFixedWidth", [0.5], [-np.inf, 1.0], 2),
    case("Bucketize", [[-5, 0.1, 0.2], [10, np.inf, np.nan]], boundaries=[0, 0.1, 10]),
    case("Bucketize", np.float64([0.1, 0.2]), boundaries=[0.1]),
    case("Bucketize", [0, 1, 2], boundaries=[0.5, 2]),
    case("Bucketize", [1.0], boundaries=[]),
    case("Bucketize", [1.0], boundaries=[2, 1]),
]
test_matches_tensorflow = against_tensorflow(CASES)
