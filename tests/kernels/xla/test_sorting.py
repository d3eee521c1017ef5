import numpy as np
import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, case, integers, normal
from tests.kernels.xla.xla_inputs import long, scalars

DESCENDING = scalars(lambda a, b, c, d: a > b, tf.int32, tf.int32, tf.float32, tf.float32)
CASES = [
    case("XlaSort", normal(3, 5)),
    case(
        "XlaKeyValueSort",
        np.int32([[3, 1, 2], [7, 9, -1]]),
        normal(2, 3),
        skip={"scalar": "TensorFlow sorts a scalar"},
    ),
    case(
        "XlaVariadicSort",
        [integers(3, 6, 2), normal(6, 2)],
        0,
        comparator=DESCENDING,
        is_stable=True,
        skip={"invalid": "TensorFlow says UNKNOWN"},
    ),
    *long(
        case("XlaKeyValueSort", np.float32([0, np.nan, -0.0, -np.inf, -np.nan, 1]), np.arange(6)),
        case("XlaSort", normal(7, dtype=tf.bfloat16.as_numpy_dtype)),
    ),
]
test_matches_tensorflow = against_tensorflow(CASES)
