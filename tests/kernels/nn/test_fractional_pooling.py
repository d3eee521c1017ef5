import itertools

import numpy as np
import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, case, integers, normal

IMAGES = normal(2, 11, 17, 2)
SEEDED = {"pooling_ratio": [1, 1.5, 2.6, 1], "deterministic": True, "seed": 5, "seed2": 9}


def gradients(overlapping):
    results = tf.raw_ops.FractionalMaxPool(value=IMAGES, **SEEDED, overlapping=overlapping)
    pooled, *edges = (result.numpy() for result in results)
    grad = normal(*pooled.shape)
    return [
        case("FractionalMaxPoolGrad", IMAGES, pooled, grad, *edges, overlapping=overlapping),
        case("FractionalAvgPoolGrad", np.int64(IMAGES.shape), grad, *edges, overlapping=overlapping),
    ]


CASES = [
    *(
        case(op, IMAGES, **SEEDED, pseudo_random=pseudo_random, overlapping=overlapping)
        for op in ("FractionalMaxPool", "FractionalAvgPool")
        for pseudo_random, overlapping in itertools.product([False, True], repeat=2)
    ),
    case("FractionalAvgPool", integers(50, 1, 11, 17, 1, low=-50), **SEEDED),
    case("FractionalMaxPool", normal(1, 4, 6, 1), pooling_ratio=[1, 2, 2, 1]),
    case("FractionalMaxPool", normal(1, 4, 6, 1), pooling_ratio=[1, 5, 2, 1]),
    *gradients(overlapping=False),
    *gradients(overlapping=True),
]
test_matches_tensorflow = against_tensorflow(CASES)
