import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.dtypes import BFLOAT16
from fnmesh_worker.kernels.nn import activations
from tests.kernels.oracle import against_tensorflow, assert_same, case, integers, normal, uniform

ACTIVATIONS = ["Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign"]
EDGES = np.float32([0, 6, -6, 1e-8, 100, -100, np.inf, -np.inf, np.nan])
MASKED = np.float32([[0, -np.inf, 1], [1000, 0, -1000], [-np.inf] * 3])
SAMPLES = [4 * normal(2, 5), *(normal(2, 5, dtype=dtype) for dtype in (np.float16, BFLOAT16, np.float64))]

CASES = [
    *(case(op, x) for op in ACTIVATIONS for x in [*SAMPLES, EDGES, EDGES.astype(np.float64)]),
    *(case(f"{op}Grad", x[::-1], x) for op in ACTIVATIONS for x in [*SAMPLES[:3], EDGES]),
    *(case(op, integers(9, 8, low=-9, dtype=np.int8)) for op in ("Relu", "Relu6")),
    case("LeakyRelu", normal(6), alpha=2.5),
    case("LeakyReluGrad", normal(6), normal(6, seed=1), alpha=-0.5),
    *(
        case(op, x)
        for op in ("Softmax", "LogSoftmax")
        for x in [*SAMPLES, MASKED, normal(2, 3, 4), normal(2, 0)]
    ),
    *(case("SoftmaxCrossEntropyWithLogits", x, uniform(2, 5, dtype=x.dtype)) for x in SAMPLES),
    case("SoftmaxCrossEntropyWithLogits", normal(2, 5), uniform(1, 5)),
    case("SoftmaxCrossEntropyWithLogits", MASKED, np.eye(3, dtype=np.float32)),
    *(case("SparseSoftmaxCrossEntropyWithLogits", x, [4, 0]) for x in SAMPLES),
    case("SparseSoftmaxCrossEntropyWithLogits", MASKED, np.int64([0, 2, 1])),
    case("SparseSoftmaxCrossEntropyWithLogits", normal(2, 5), [5, 0]),
    case("SparseSoftmaxCrossEntropyWithLogits", normal(2, 5), [-1, 0]),
    *(case("L2Loss", x) for x in SAMPLES),
    *(case("BiasAdd", x, x[0]) for x in SAMPLES),
    case("BiasAdd", normal(2, 3, 4), normal(3), data_format="NCHW"),
    case("BiasAdd", normal(2, 3), normal(1)),
    case("BiasAddV1", integers(9, 2, 3, 4), integers(9, 4)),
    *(case("BiasAddGrad", x) for x in SAMPLES),
    case("BiasAddGrad", normal(2, 3, 4, 5), data_format="NCHW"),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("name", ["relu", "relu6", "elu", "selu", "softplus", "softsign"])
def test_derivative_matches_tensorflow_at_corners_and_far_out(name):
    x = tf.constant([0, 6, -1, 2, 200, -200], tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = getattr(tf.nn, name)(x)
    ours = jax.jit(jax.grad(lambda x: getattr(activations, name)(jnp, x).sum()))(x.numpy())
    assert_same(ours, tape.gradient(y, x))
