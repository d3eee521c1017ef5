import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal

CASES = [
    case(
        "IsotonicRegression",
        normal(3, 9),
        skip={"scalar": "TensorFlow reads a dimension that a scalar lacks"},
    ),
    case("IsotonicRegression", integers(3, 2, 4, 6), output_dtype=np.float64),
]
test_matches_tensorflow = against_tensorflow(CASES)
