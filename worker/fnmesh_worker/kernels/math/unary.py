"""Elementwise functions of one operand, and the ops that give their gradients from their results."""

import functools
from collections.abc import Callable

import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.numerics import conjugate, is_integer, widened
from fnmesh_worker.kernels.registry import Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Value, elementwise

_UNARY: dict[str, Callable[[Xp, Array], Array]] = {
    # JAX's own derivative at 0 is 1, and TensorFlow's is 0.
    "Abs": lambda xp, x: np.abs(x) if xp is np else xp.where(x == 0, 0, xp.abs(x)),
    "Acos": lambda xp, x: xp.arccos(x),
    "Acosh": lambda xp, x: xp.arccosh(x),
    "Asin": lambda xp, x: xp.arcsin(x),
    "Asinh": lambda xp, x: xp.arcsinh(x),
    "Atan": lambda xp, x: xp.arctan(x),
    "Atanh": lambda xp, x: xp.arctanh(x),
    "Ceil": lambda xp, x: xp.ceil(x),
    "Cos": lambda xp, x: xp.cos(x),
    "Cosh": lambda xp, x: xp.cosh(x),
    "Exp": lambda xp, x: xp.exp(x),
    "Expm1": lambda xp, x: xp.expm1(x),
    "Floor": lambda xp, x: xp.floor(x),
    "Inv": lambda xp, x: 1 / x,
    "IsFinite": lambda xp, x: xp.isfinite(x),
    "IsInf": lambda xp, x: xp.isinf(x),
    "IsNan": lambda xp, x: xp.isnan(x),
    "Log": lambda xp, x: xp.log(x),
    "Log1p": lambda xp, x: xp.log1p(x),
    "Neg": lambda xp, x: -x,
    "Reciprocal": lambda xp, x: 1 / x,
    "Rint": lambda xp, x: xp.rint(x),
    "Round": lambda xp, x: x if is_integer(x) else xp.rint(x),
    "Rsqrt": lambda xp, x: 1 / np.sqrt(widened(x)) if xp is np else lax.rsqrt(x),
    "Sigmoid": lambda xp, x: 1 / (1 + np.exp(-widened(x))) if xp is np else lax.logistic(widened(x)),
    "Sign": lambda xp, x: xp.sign(x),
    "Sin": lambda xp, x: xp.sin(x),
    "Sinh": lambda xp, x: xp.sinh(x),
    "Sqrt": lambda xp, x: xp.sqrt(x),
    "Square": lambda xp, x: x * x,
    "Tan": lambda xp, x: xp.tan(x),
    "Tanh": lambda xp, x: xp.tanh(x),
}
for _op, _function in _UNARY.items():
    kernel(_op)(_function)


def log1p_form(x: Value) -> Value:
    """Scales the logarithm by the error with which 1 + x was rounded."""
    rounded = 1 + x
    logarithm, excess = elementwise("Log", rounded), rounded - 1
    return ox.where(ox.equal(excess, 0) | ox.equal(x, np.inf), x, logarithm * (x / excess))


def _expm1_form(x: Value) -> Value:
    half = elementwise("Tanh", x * 0.5)
    small = ox.where(abs(x) < 1e-20, x, (half + half) / (1 - half))  # half of a tiny number is zero
    return ox.where(abs(x) < 0.5, small, elementwise("Exp", x) - 1)


_UNARY_FORMS: dict[str, Callable[[Value], Value]] = {
    **{
        op: functools.partial(elementwise, op)
        for op in (
            "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Floor",
            "Log", "Neg", "Reciprocal", "Sign", "Sin", "Sinh", "Sqrt", "Tan",
        )
    },
    "Expm1": _expm1_form,
    "Inv": lambda x: elementwise("Reciprocal", x),
    "IsFinite": lambda x: abs(x) < np.inf,
    "IsInf": lambda x: ox.equal(abs(x), np.inf),
    "IsNan": ox.is_nan,
    "Log1p": log1p_form,
    "Rint": lambda x: elementwise("Round", x),
    "Round": lambda x: x if is_integer(x) else elementwise("Round", x),
    "Rsqrt": lambda x: 1 / elementwise("Sqrt", x),
    # ONNX Runtime's own is right only to within 1e-7, and so gives 0 for every small probability.
    "Sigmoid": lambda x: 1 / (1 + elementwise("Exp", -x)),
    "Square": lambda x: x * x,
    # ONNX Runtime's own can pass 1, which would make a NaN of sqrt(1 - y * y).
    "Tanh": lambda x: elementwise("Clip", elementwise("Tanh", x), -1, 1),
}  # fmt: skip
for _op, _form in _UNARY_FORMS.items():
    onnx_form(_op)(_form)


def _gradient(*ops: str, formula: Callable[[Array, Array], Array], has_pole: bool = False) -> None:
    @kernel(*ops)
    def from_result(xp: Xp, y: Array, dy: Array) -> Array:
        if y.size != dy.size:
            raise invalid(f"y and dy must have the same number of elements, but have {y.size} and {dy.size}")
        dy = dy.reshape(y.shape)
        dx = formula(y, dy)
        # A zero gradient stays zero at the pole. Only NaN is replaced, to keep the second derivative.
        return xp.where((dy == 0) & xp.isnan(dx), 0, dx) if has_pole else dx

    @onnx_form(*ops)
    def from_result_form(y: Value, dy: Value) -> Value:
        values.require_equal(y.shape, dy.shape)
        dx = formula(y, dy)
        return ox.where(ox.equal(dy, 0) & ox.is_nan(dx), 0, dx) if has_pole else dx


_gradient("TanhGrad", formula=lambda y, dy: dy * (1 - y * y))
_gradient("SigmoidGrad", formula=lambda y, dy: dy * y * (1 - y))
_gradient("SqrtGrad", formula=lambda y, dy: 0.5 * dy / conjugate(y), has_pole=True)
_gradient("RsqrtGrad", formula=lambda y, dy: -0.5 * (dy * conjugate(y)) * conjugate(y * y), has_pole=True)
_gradient("ReciprocalGrad", "InvGrad", formula=lambda y, dy: -dy * conjugate(y) * conjugate(y), has_pole=True)


@kernel("CheckNumerics")
def check_numerics(xp: Xp, x: Array, *, message: str) -> Array:
    require(xp.isfinite(x), lambda: _report(message, {"Inf": np.isinf(x), "NaN": np.isnan(x)}))
    return x


@kernel("CheckNumericsV2")
def check_numerics_with_signs(xp: Xp, x: Array, *, message: str) -> Array:
    require(
        xp.isfinite(x),
        lambda: _report(message, {"-Inf": x == -np.inf, "+Inf": x == np.inf, "NaN": np.isnan(x)}),
    )
    return x


@onnx_form("CheckNumerics", "CheckNumericsV2")
def check_numerics_form(x: Value) -> Value:
    values.require(abs(x) < np.inf)
    return x


def _report(message: str, masks: dict[str, Array]) -> str:
    found = [name for name, mask in masks.items() if mask.any()]
    listed = " and ".join(found) if len(found) < 3 else f"{', '.join(found[:-1])}, and {found[-1]}"
    return f"{message} : Tensor had {listed} values"
