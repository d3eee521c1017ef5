"""Elementwise arithmetic on two or more operands.

Where a function has a kink, the JAX path is spelled so that its derivative there is TensorFlow's.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from fnmesh_protos.dtypes import is_float
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.numerics import (
    conjugate,
    exact_quotient,
    is_integer,
    require_same_shape,
    truncated_quotient,
    widened,
)
from fnmesh_worker.kernels.registry import Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.builder import NoFormError
from fnmesh_worker.onnx.few_channels import by_rows
from fnmesh_worker.onnx.lists import SymbolicList
from fnmesh_worker.onnx.values import Value, elementwise
from fnmesh_worker.values.opaque import Opaque

_BINARY: dict[str, Callable[[Xp, Array, Array], Array]] = {
    "Add": lambda xp, x, y: x + y,
    "AddV2": lambda xp, x, y: x + y,
    "Sub": lambda xp, x, y: x - y,
    "Mul": lambda xp, x, y: x * y,
    "Atan2": lambda xp, y, x: xp.arctan2(y, x),
    "NextAfter": lambda xp, x, y: xp.nextafter(x, y),
    "MulNoNan": lambda xp, x, y: _zero_where(xp, y == 0, operator.mul, y, x),
    "DivNoNan": lambda xp, x, y: _zero_where(xp, y == 0, functools.partial(exact_quotient, xp), x, y),
    "Xdivy": lambda xp, x, y: _zero_where(xp, x == 0, functools.partial(exact_quotient, xp), x, y),
    "Xlogy": lambda xp, x, y: _times_logarithm(xp, x, y, xp.log),
    "Xlog1py": lambda xp, x, y: _times_logarithm(xp, x, y, xp.log1p),
}
for _op, _function in _BINARY.items():
    kernel(_op)(_function)


def _zero_where(xp: Xp, mask: Array, function: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    if xp is not np:
        # A NaN that is merely masked would still reach the gradient.
        y = xp.where(mask, 1, y)
    return xp.where(mask, 0, function(x, y))


def _times_logarithm(xp: Xp, x: Array, y: Array, log: Callable[[Array], Array]) -> Array:
    # Where the logarithm is finite, it remains the derivative at x = 0.
    return _zero_where(xp, (x == 0) & ~xp.isfinite(log(y)), lambda x, y: x * log(y), x, y)


def _zero_where_form(mask: Value, result: Value) -> Value:
    return ox.where(mask, 0, result)


_BINARY_FORMS: dict[str, Callable[[Value, Value], Value]] = {
    "Add": functools.partial(by_rows, operator.add),
    "AddV2": functools.partial(by_rows, operator.add),
    "Sub": functools.partial(by_rows, operator.sub),
    "Mul": functools.partial(by_rows, operator.mul),
    "Maximum": functools.partial(elementwise, "Max"),
    "Minimum": functools.partial(elementwise, "Min"),
    "SquaredDifference": lambda x, y: (x - y) * (x - y),
    "MulNoNan": lambda x, y: _zero_where_form(ox.equal(y, 0), x * y),
    "DivNoNan": lambda x, y: _zero_where_form(ox.equal(y, 0), x / y),
    "Xdivy": lambda x, y: _zero_where_form(ox.equal(x, 0), x / y),
    "Xlogy": lambda x, y: _zero_where_form(ox.equal(x, 0), x * elementwise("Log", y)),
}
for _op, _form in _BINARY_FORMS.items():
    onnx_form(_op)(_form)


@kernel("SquaredDifference")
def squared_difference(xp: Xp, x: Array, y: Array) -> Array:
    difference = x - y
    return conjugate(difference) * difference


def _require_divisor(x: Array, y: Array) -> None:
    if is_integer(y) and x.size:
        require(y != 0, "Integer division by zero; mask the zeros in the divisor, or divide floats")


@kernel("Div", "RealDiv")
def divide(xp: Xp, x: Array, y: Array) -> Array:
    return truncate_divide(xp, x, y) if is_integer(x) else exact_quotient(xp, x, y)


@kernel("TruncateDiv")
def truncate_divide(xp: Xp, x: Array, y: Array) -> Array:
    _require_divisor(x, y)
    return truncated_quotient(xp, x, y) if is_integer(x) else xp.trunc(exact_quotient(xp, x, y))


@kernel("FloorDiv")
def floor_divide(xp: Xp, x: Array, y: Array) -> Array:
    _require_divisor(x, y)
    # For floats this is the floor of the rounded quotient, so 1 // 0.1 is 10 where Python has 9.
    return x // y if is_integer(x) else xp.floor(exact_quotient(xp, x, y))


@kernel("Mod", "TruncateMod")
def truncate_mod(xp: Xp, x: Array, y: Array) -> Array:
    _require_divisor(x, y)
    return xp.fmod(x, y)


@kernel("FloorMod")
def floor_mod(xp: Xp, x: Array, y: Array) -> Array:
    _require_divisor(x, y)
    return x % y


def _safe_divisor(y: Value) -> Value:
    """Returns a divisor that cannot trap.

    Dividing by 0, or the lowest integer by -1, would stop the process.
    """
    is_safe = ~ox.equal(y, 0) if y.dtype.kind == "u" else (y > 0) | (y < -1)
    if y.known is not None:
        values.require(bool(((y.known > 0) | (y.known < -1)).all()))
        return y
    values.require(is_safe)
    return ox.where(is_safe, y, 1)


@onnx_form("Div", "RealDiv")
def divide_form(x: Value, y: Value) -> Value:
    return x / _safe_divisor(y) if is_integer(x) else by_rows(operator.truediv, x, y)


@onnx_form("FloorDiv")
def floor_divide_form(x: Value, y: Value) -> Value:
    if not is_integer(x):
        return elementwise("Floor", x / y)
    quotient = divide_form(x, y)
    return quotient - ox.cast(~ox.equal(x - quotient * y, floor_mod_form(x, y)), x.dtype)


@onnx_form("Mod", "TruncateMod")
def truncate_mod_form(x: Value, y: Value) -> Value:
    return x - divide_form(x, y) * y if is_integer(x) else elementwise("Mod", x, y, fmod=1)


@onnx_form("FloorMod")
def floor_mod_form(x: Value, y: Value) -> Value:
    if is_integer(x):
        return elementwise("Mod", x, _safe_divisor(y))
    rest = truncate_mod_form(x, y)
    return ox.where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


@kernel("Pow")
def power(xp: Xp, x: Array, y: Array) -> Array:
    if is_integer(y) and x.size:
        require(y >= 0, "Integers to negative integer powers are not allowed; cast the base to a float")
    elif xp is not np and is_float(x.dtype):
        y = xp.where(x > 0, y, lax.stop_gradient(y))
    elif is_float(x.dtype) and np.any(is_root := y == 0.5):
        # NumPy would take the square root of -inf, which is NaN.
        x = np.where(is_root & (x == -np.inf), -x, x)
    return xp.power(x, y)


@onnx_form("Pow")
def power_form(x: Value, y: Value) -> Value:
    if is_integer(x):
        raise NoFormError("ONNX Runtime rounds large integer powers")
    return elementwise("Pow", x, y)


@kernel("Maximum")
def maximum(xp: Xp, x: Array, y: Array) -> Array:
    return np.maximum(x, y) if xp is np else xp.where((x >= y) | xp.isnan(x), x, y)


@kernel("Minimum")
def minimum(xp: Xp, x: Array, y: Array) -> Array:
    return np.minimum(x, y) if xp is np else xp.where((x <= y) | xp.isnan(x), x, y)


@kernel("ClipByValue")
def clip_by_value(xp: Xp, x: Array, low: Array, high: Array) -> Array:
    for bound in (low, high):
        if bound.ndim:
            require_same_shape(t=x, bounds=bound)
    if x.dtype.kind == "c":
        real = clip_by_value(xp, x.real, low.real, high.real)
        return real + 1j * clip_by_value(xp, x.imag, low.imag, high.imag)
    return maximum(xp, minimum(xp, x, high), low)


@onnx_form("ClipByValue")
def clip_form(x: Value, low: Value, high: Value) -> Value:
    for bound in (low, high):
        if bound.ndim:
            values.require_equal(bound.shape, x.shape)
    return elementwise("Max", elementwise("Min", x, high), low)


@kernel("AddN", "AccumulateNV2", ignores=["shape"])
def add_n(xp: Xp, inputs: list[Array]) -> Array:
    if isinstance(inputs[0], Opaque):
        return functools.reduce(operator.add, inputs)
    if any(x.shape != inputs[0].shape for x in inputs):
        raise invalid(f"inputs must have the same shape, but have {[list(x.shape) for x in inputs]}")
    return functools.reduce(operator.add, map(widened, inputs))


@onnx_form("AddN", "AccumulateNV2")
def add_n_form(inputs: list[Any]) -> Any:
    if isinstance(inputs[0], SymbolicList):
        return functools.reduce(SymbolicList.plus, inputs)
    for x in inputs:
        values.require_equal(x.shape, inputs[0].shape)
    return functools.reduce(operator.add, inputs)
