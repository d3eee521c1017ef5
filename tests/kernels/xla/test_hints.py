import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal
from tests.kernels.xla.xla_inputs import long

CASES = [
    case("XlaSharding", normal(2, 3)),
    case("XlaOptimizationBarrier", [normal(2, 3), integers(9, 4)]),
    case("XlaSetBound", 3, 5, compiled=True),
    case("XlaSetDynamicDimensionSize", normal(2, 5), 1, 3, compiled=True),
    case("XlaBroadcastHelper", normal(2, 3, 4), normal(3), [1]),
    case("XlaReducePrecision", normal(2, 3) * 100, exponent_bits=4, mantissa_bits=3, tolerance=0),
    *long(
        case("XlaBroadcastHelper", normal(2, 4), normal(2, 3, 4), [0, 2]),
        case("XlaBroadcastHelper", normal(2, 4), 1.0, np.int32([])),
        case("XlaBroadcastHelper", normal(2, 4), normal(4), [2]),
    ),
]
test_matches_tensorflow = against_tensorflow(CASES)
