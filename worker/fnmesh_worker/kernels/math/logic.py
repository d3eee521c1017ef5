"""Comparisons, selection, and logic on bools and on bits."""

from collections.abc import Callable

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.numerics import require_same_shape
from fnmesh_worker.kernels.registry import Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Value, elementwise

_OPERATORS: dict[str, Callable[..., Array]] = {
    "Less": lambda xp, x, y: x < y,
    "LessEqual": lambda xp, x, y: x <= y,
    "Greater": lambda xp, x, y: x > y,
    "GreaterEqual": lambda xp, x, y: x >= y,
    "LogicalAnd": lambda xp, x, y: x & y,
    "LogicalOr": lambda xp, x, y: x | y,
    "LogicalNot": lambda xp, x: ~x,
    "BitwiseAnd": lambda xp, x, y: x & y,
    "BitwiseOr": lambda xp, x, y: x | y,
    "BitwiseXor": lambda xp, x, y: x ^ y,
    "Invert": lambda xp, x: ~x,
    "LeftShift": lambda xp, x, y: x << _shift_count(xp, y),
    "RightShift": lambda xp, x, y: x >> _shift_count(xp, y),
    # Unsigned, or a negative number would count the bits of its magnitude.
    "PopulationCount": lambda xp, x: xp.bitwise_count(x.astype(f"u{x.dtype.itemsize}")),
    "SelectV2": lambda xp, condition, x, y: xp.where(condition, x, y),
}
for _op, _function in _OPERATORS.items():
    kernel(_op)(_function)


def _shift_count(xp: Xp, count: Array) -> Array:
    return xp.clip(count, 0, 8 * count.dtype.itemsize - 1)


def _broadcastable(x: Array, y: Array) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(x.shape), reversed(y.shape)))


@kernel("Equal")
def equal(xp: Xp, x: Array, y: Array, *, incompatible_shape_error: bool) -> Array:
    return xp.equal(x, y) if incompatible_shape_error or _broadcastable(x, y) else False


@kernel("NotEqual")
def not_equal(xp: Xp, x: Array, y: Array, *, incompatible_shape_error: bool) -> Array:
    return xp.not_equal(x, y) if incompatible_shape_error or _broadcastable(x, y) else True


@kernel("ApproximateEqual")
def approximate_equal(xp: Xp, x: Array, y: Array, *, tolerance: float) -> Array:
    require_same_shape(x=x, y=y)
    return xp.abs(x - y) <= np.asarray(tolerance, x.dtype)


@kernel("Select")
def select(xp: Xp, condition: Array, x: Array, y: Array) -> Array:
    require_same_shape(t=x, e=y)
    if condition.shape not in ((), x.shape[:1], x.shape):
        raise invalid(
            f"a condition of shape {list(condition.shape)} cannot select from shape {list(x.shape)}; "
            "give a scalar, one bool for each row, or one for each element"
        )
    return xp.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


_OPERATOR_FORMS: dict[str, Callable[..., Value]] = {
    "Less": lambda x, y: x < y,
    "LessEqual": lambda x, y: x <= y,
    "Greater": lambda x, y: x > y,
    "GreaterEqual": lambda x, y: x >= y,
    "Equal": lambda x, y: ox.equal(x, y),
    "NotEqual": lambda x, y: ~ox.equal(x, y),
    "LogicalOr": lambda x, y: x | y,
    "LogicalNot": lambda x: ~x,
    "BitwiseAnd": lambda x, y: elementwise("BitwiseAnd", x, y),
    "BitwiseOr": lambda x, y: elementwise("BitwiseOr", x, y),
    "BitwiseXor": lambda x, y: elementwise("BitwiseXor", x, y),
    "SelectV2": ox.where,
}
for _op, _form in _OPERATOR_FORMS.items():
    onnx_form(_op)(_form)


@onnx_form("LogicalAnd")
def logical_and_form(x: Value, y: Value) -> Value:
    """Keras broadcasts a mask in this way, and later passes must be able to see the mask."""
    for ones, mask in ((x, y), (y, x)):
        if ones.node is not None and ones.node.op == "Expand":
            fill, shape = ones.node.inputs
            if fill.dims == () and fill.known:
                return values.emit("Expand", [mask, shape], values.broadcast_shapes([x.dims, y.dims]))
    return x & y


@onnx_form("Select")
def select_form(condition: Value, x: Value, y: Value) -> Value:
    values.require_equal(x.shape, y.shape)
    values.require_equal(condition.shape, x.shape if condition.ndim > 1 else x.shape[: condition.ndim])
    return ox.where(ox.reshape(condition, condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)
