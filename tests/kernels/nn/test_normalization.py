import numpy as np

from fnmesh_protos.dtypes import BFLOAT16
from tests.kernels.oracle import against_tensorflow, case, normal, uniform

X, GRAD = normal(2, 3, 4, 3), normal(2, 3, 4, 3, seed=1)
SCALE, OFFSET, MEAN = (normal(3, seed=seed) for seed in range(3))
VARIANCE = uniform(3, low=0.5)
VECTORS = (SCALE, OFFSET, MEAN, VARIANCE)
NONE = np.zeros(0, np.float32)
MODES = [{}, {"is_training": False, "epsilon": 0.1}, {"data_format": "NCHW"}]
LRN = {"depth_radius": 1, "bias": 2.0, "alpha": 0.3, "beta": 0.75}


def filled(mode):
    """TensorFlow never writes its scratch space, and writes the reserves only when it trains on some data."""

    def view(outputs):
        count = 5 if mode.get("is_training", True) and outputs[0].size else 3
        return [*outputs[:count], *map(np.shape, outputs[count:])]

    return view


CASES = [
    *(case("FusedBatchNorm", X, *VECTORS, view=filled(mode), **mode) for mode in MODES),
    case("FusedBatchNorm", X, SCALE, OFFSET, NONE, NONE),
    case("FusedBatchNorm", X, *VECTORS, exponential_avg_factor=0.25),
    case("FusedBatchNorm", X, SCALE, OFFSET, NONE, NONE, is_training=False),
    *(
        case("FusedBatchNormV2", X.astype(dtype), *VECTORS, view=filled({}), tolerance=0.02)
        for dtype in (np.float16, BFLOAT16)
    ),
    *(case("FusedBatchNormV3", X, *VECTORS, view=filled(mode), **mode) for mode in MODES),
    case("FusedBatchNormV3", normal(2, 3, 2, 2, 4), *VECTORS, data_format="NCDHW", view=filled({})),
    *(case("FusedBatchNormGrad", GRAD, X, SCALE, MEAN, VARIANCE, **mode) for mode in MODES),
    case("FusedBatchNormGradV2", GRAD.astype(np.float16), X.astype(np.float16), SCALE, MEAN, VARIANCE),
    case("FusedBatchNormGradV3", GRAD, X, SCALE, MEAN, VARIANCE, 0.0),
    case("LRN", normal(2, 2, 2, 7), **LRN),
    case("LRN", X.astype(np.float16)),
    case("LRNGrad", GRAD, X, normal(*X.shape, seed=2), **LRN),
]
test_matches_tensorflow = against_tensorflow(CASES)
