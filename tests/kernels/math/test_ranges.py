import numpy as np

from tests.kernels.oracle import against_tensorflow, case

CASES = [
    case("Range", 3, 18, 4),
    case("Range", 5, -2, -3),
    case("Range", 2, 2, 1),
    case("Range", 0, 5, -1),
    case("Range", 5, 0, 1),
    case("Range", 0, 5, 0),
    case("Range", [0], [5], [2]),
    case("Range", -(2**31), 2**31 - 1, 2**30),
    case("Range", *np.int64([2**60, 2**60 + 5, 2])),
    case("Range", *np.int64([0, -(2**63), -1])),
    case("Range", *np.int64([0, 2**62 + 5, 2**62])),
    case("Range", 0.0, 0.3, 0.1),
    case("Range", 1.0, -1.0, -0.01),
    case("Range", *np.float64([0, 1, 0.1])),
    case("Range", 0.0, np.inf, 1.0),
    case("LinSpace", 1.0, -2.0, 7),
    case("LinSpace", -np.inf, 2.0, 2),
    case("LinSpace", 1.0, 2.0, 1),
    case("LinSpace", 1.0, 2.0, 0),
    case("SobolSample", 5, 9, 0),
    case("SobolSample", 300, 3, 1000, dtype=np.float64),
    case("SobolSample", 0, 3, 0),
    case("SobolSample", 2, 3, -1),
]
test_matches_tensorflow = against_tensorflow(CASES)
