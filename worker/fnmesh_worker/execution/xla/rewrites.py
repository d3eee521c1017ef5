"""Keeps XLA's algebra from seeing through one op into the next.

XLA turns `log(exp(x))` into `x` and `sqrt(x * x)` into `abs(x)`, reorders sums with constants, fuses a
product with a sum, and turns a product with a mask into a selection. Each hides an overflow or a NaN that
TensorFlow shows, and no flag turns only these off. So zero is subtracted from each result. That changes no
value, but the zero comes from an argument, and the compiler cannot know it.
"""

from collections.abc import Container, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnmesh_protos import dtypes
from fnmesh_worker.kernels import checks

# The ops that end in an operation that one of XLA's patterns starts from.
_OPAQUE_RESULTS = frozenset({
    "Mul", "MulNoNan", "Square", "SquaredDifference", "Div", "RealDiv", "DivNoNan", "Xdivy", "Xlogy",
    "Xlog1py", "Reciprocal", "Inv", "Pow", "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Rsqrt", "Sigmoid",
    "Softmax", "Softsign", "Mean", "Prod", "EuclideanNorm", "L2Loss", "TanhGrad", "SigmoidGrad", "SqrtGrad",
    "RsqrtGrad", "ReciprocalGrad", "InvGrad", "Cast",
})  # fmt: skip
# The ops whose constant operands it would move, combine or drop.
_OPAQUE_CONSTANTS = frozenset({"Add", "AddV2", "AddN", "Sub", "BiasAdd", "Mul"})


def guard_inputs(op: str, inputs: Sequence[Any], static: Container[int]) -> list[Any]:
    return [x if i in static or checks.is_traced(x) else _guard_constant(op, x) for i, x in enumerate(inputs)]


def guard_outputs(op: str, outputs: list[Any]) -> list[Any]:
    return [*map(_opaque, outputs)] if op in _OPAQUE_RESULTS else outputs


def _guard_constant(op: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and dtypes.is_float(value.dtype) and np.isnan(value).any():
        # LLVM folds all arithmetic on a known NaN, and makes an arbitrary number of its exponential.
        bits = np.asarray(value).view(f"u{value.dtype.itemsize}")
        return lax.bitcast_convert_type(checks.unknown_zero(bits.dtype) | bits, value.dtype)
    return _opaque(value) if op in _OPAQUE_CONSTANTS else value


def _opaque(value: Any) -> Any:
    if not hasattr(value, "dtype") or not dtypes.is_float(value.dtype):
        return value
    return lax.sub(jnp.asarray(value), checks.unknown_zero(value.dtype))
