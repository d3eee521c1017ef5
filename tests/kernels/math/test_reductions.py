import numpy as np

from fnmesh_protos.dtypes import BFLOAT16
from tests.kernels.oracle import against_tensorflow, case, integers, normal

REDUCTIONS = ["Sum", "Prod", "Mean", "EuclideanNorm", "Max", "Min"]
SCANS = ["Cumsum", "Cumprod", "CumulativeLogsumexp"]
NO_AXES = np.zeros(0, np.int32)
WITH_NAN = [[1, np.nan, 3, 3], [np.nan] * 4, [np.nan, 2, -1, -1]]

CASES = [
    *(case(op, normal(2, 3), [0], keep_dims=True) for op in REDUCTIONS),
    *(case(op, normal(2, 3, 4, dtype=np.float16), [-1, 0]) for op in REDUCTIONS),
    *(case(op, normal(3), NO_AXES) for op in REDUCTIONS),
    *(case(op, integers(9, 4, 3, low=-9), 1) for op in REDUCTIONS),
    *(case(op, np.zeros((0, 2), dtype), 0) for op in REDUCTIONS for dtype in [np.int32, BFLOAT16]),
    *(case(op, WITH_NAN, 1) for op in ["Max", "Min", "ArgMax", "ArgMin"]),
    *(case(op, np.int8([100, 100, 101]), 0) for op in ["Sum", "Prod", "Mean"]),
    *(case(op, normal(3, dtype=np.complex64), 0) for op in ["Sum", "Mean", "EuclideanNorm"]),
    *(case(op, np.ones(5000, BFLOAT16), 0) for op in ["Sum", "Mean"]),
    case("Mean", np.uint8([255, 254]), 0),
    case("Sum", normal(2, 3), [1, -1]),
    case("Sum", normal(2, 3), 2),
    *(case(op, normal(4, 2) > 0, axes) for op in ["All", "Any"] for axes in [[1], [0, 1], NO_AXES]),
    *(case(op, integers(3, 4, 5), -2, output_type=np.int32) for op in ["ArgMax", "ArgMin"]),
    *(case(op, x, 0) for op in ["ArgMax", "ArgMin"] for x in [[False, True], normal(5, dtype=BFLOAT16), []]),
    *(
        case(op, normal(3, 4), axis, exclusive=exclusive, reverse=reverse)
        for op in SCANS
        for axis, exclusive, reverse in [(0, True, False), (1, False, False), (-1, True, True)]
    ),
    case("Cumsum", np.int8([100, 100, 100]), 0, reverse=True),
    case("Cumsum", normal(6, dtype=BFLOAT16), 0),
    case("CumulativeLogsumexp", [-np.inf, -np.inf, 1000, 1000], 0),
]
test_matches_tensorflow = against_tensorflow(CASES)
