"""JAX's derivatives of the math kernels are TensorFlow's, at kinks and masked values too."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.registry import KERNELS
from tests.kernels.oracle import assert_same

X, Y = np.float32([-2, 0, 0, 1, 3]), np.float32([2, 0, 2, 1, -1])
BINARY = ["Maximum", "Minimum", "RealDiv", "DivNoNan", "MulNoNan", "Xdivy"]
POINTS = [
    *((op, [X, Y + 2 * (op == "RealDiv")], {}) for op in BINARY),
    *((op, [X], {}) for op in ["Abs", "Sigmoid"]),
    ("Pow", [X, np.float32([2, 2, 1, 0.5, -1])], {}),
    ("Xlogy", [X, Y + 2], {}),
    ("SqrtGrad", [X + 3, Y], {}),
    ("FakeQuantWithMinMaxVars", [X, np.float32(-1), np.float32(2)], {"num_bits": 4, "narrow_range": False}),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), POINTS, ids=[point[0] for point in POINTS])
def test_derivative_matches_tensorflow(op, inputs, attrs):
    raw_op, tensors = getattr(tf.raw_ops, op), [tf.constant(value) for value in inputs]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        result = raw_op(**dict(zip(inspect.signature(raw_op).parameters, tensors)), **attrs)

    def total(inputs):
        with checks.tracing(checks.new_entropy()):
            return KERNELS[op].function(jnp, *inputs, **attrs).sum()

    for got, want in zip(jax.jit(jax.grad(total))(inputs), tape.gradient(result, tensors), strict=True):
        assert_same(got, want)
