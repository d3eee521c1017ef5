"""Error, gamma, Bessel and other special functions, from SciPy and from JAX's copy of its interface."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import lax

from fnmesh_worker.kernels.numerics import require_same_shape, widened
from fnmesh_worker.kernels.registry import Array, Xp, host_kernel, kernel, onnx_form, xla_kernel
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import FLOAT32, Value, elementwise


def _special(xp: Xp) -> Any:
    return scipy.special if xp is np else jax.scipy.special


def _is_pole(xp: Xp, x: Array) -> Array:
    return (x <= 0) & (x == xp.floor(x))


def _in_both_libraries(op: str, name: str) -> None:
    kernel(op)(lambda xp, x: getattr(_special(xp), name)(widened(x)))


def _in_scipy_only(op: str, function: Callable[[Array], Array]) -> None:
    host_kernel(op)(lambda x: function(widened(x)))


def _infinite_below_zero(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Gives infinity below zero. TensorFlow gives the value at the pole where SciPy gives NaN."""
    return lambda x: function(np.maximum(x, 0))


_in_both_libraries("Erf", "erf")
_in_both_libraries("Erfc", "erfc")
_in_both_libraries("Erfinv", "erfinv")
_in_both_libraries("Ndtri", "ndtri")
_in_both_libraries("BesselI0", "i0")
_in_both_libraries("BesselI0e", "i0e")
_in_both_libraries("BesselI1", "i1")
_in_both_libraries("BesselI1e", "i1e")
_in_scipy_only("BesselJ0", scipy.special.j0)
_in_scipy_only("BesselJ1", scipy.special.j1)
_in_scipy_only("BesselK0", _infinite_below_zero(scipy.special.k0))
_in_scipy_only("BesselK0e", _infinite_below_zero(scipy.special.k0e))
_in_scipy_only("BesselK1", _infinite_below_zero(scipy.special.k1))
_in_scipy_only("BesselK1e", _infinite_below_zero(scipy.special.k1e))
_in_scipy_only("BesselY0", _infinite_below_zero(scipy.special.y0))
_in_scipy_only("BesselY1", _infinite_below_zero(scipy.special.y1))
_in_scipy_only("Dawsn", scipy.special.dawsn)
_in_scipy_only("Expint", lambda x: np.where(x < 0, np.nan, scipy.special.expi(x)))
_in_scipy_only("FresnelSin", lambda x: scipy.special.fresnel(x)[0])
_in_scipy_only("FresnelCos", lambda x: scipy.special.fresnel(x)[1])
_in_scipy_only("Spence", scipy.special.spence)


@kernel("Lgamma")
def log_gamma(xp: Xp, x: Array) -> Array:
    return xp.where(xp.isinf(x), np.inf, _special(xp).gammaln(widened(x)))


@kernel("Digamma")
def digamma(xp: Xp, x: Array) -> Array:
    return xp.where(x == 0, -np.inf, _special(xp).digamma(widened(x)))


@kernel("Zeta")
def hurwitz_zeta(xp: Xp, x: Array, q: Array) -> Array:
    # The two sides of a pole in q agree only for an even power.
    undefined = (x < 1) | (_is_pole(xp, q) & (x % 2 != 0))
    value = xp.where((q == np.inf) & (x > 1), 0, _special(xp).zeta(x, q))
    return xp.where(x == 1, np.inf, xp.where(undefined, np.nan, value))


@kernel("Polygamma")
def polygamma(xp: Xp, order: Array, x: Array) -> Array:
    if xp is np:
        power = order.astype(np.float64) + 1
        derivative = (-1) ** power * scipy.special.gamma(power) * scipy.special.zeta(power, x)
        value = np.where(order == 0, scipy.special.digamma(x), derivative)
    else:
        is_limit = (x == np.inf) & (order > 0) & (order % 1 == 0)
        value = xp.where(is_limit, 0, lax.polygamma(*xp.broadcast_arrays(order, x)))
    return xp.where((order < 0) | (_is_pole(xp, x) & (order % 2 == 0)), np.nan, value)


@kernel("Igamma")
def lower_incomplete_gamma(xp: Xp, a: Array, x: Array) -> Array:
    return xp.where((x == 0) | _has_no_mass(a, x), 0, xp.where(a > 0, _special(xp).gammainc(a, x), np.nan))


@kernel("Igammac")
def upper_incomplete_gamma(xp: Xp, a: Array, x: Array) -> Array:
    return xp.where(_has_no_mass(a, x), 1, xp.where(a > 0, _special(xp).gammaincc(a, x), np.nan))


def _has_no_mass(a: Array, x: Array) -> Array:
    """Returns where the gamma distribution lies wholly above x, for which JAX gives NaN."""
    return (a == np.inf) & (x >= 0) & (x < np.inf)


@xla_kernel("IgammaGradA")
def incomplete_gamma_gradient(a: Array, x: Array) -> Array:
    return jnp.where(x == 0, 0, lax.igamma_grad_a(*jnp.broadcast_arrays(a, x)))


@kernel("Betainc")
def incomplete_beta(xp: Xp, a: Array, b: Array, x: Array) -> Array:
    require_same_shape(**{name: value for name, value in zip("abx", (a, b, x)) if value.ndim})
    # Where a parameter is zero, TensorFlow keeps the limit up to both ends of the interval.
    result = xp.where((a == 0) & (b > 0) & (x == 0), 1, _special(xp).betainc(a, b, x))
    return xp.where((b == 0) & (a > 0) & (x == 1), 0, result)


onnx_form("Erf")(functools.partial(elementwise, "Erf"))


@functools.cache
def _erfc_correction() -> list[float]:
    """Returns a polynomial in t = 2 / (2 + x), highest power first, for which erfc(x) = t exp(polynomial - x
    * x).
    """
    t = np.linspace(0.14, 1, 200)  # below that, erfc is 0 in float32
    coefficients: list[float] = np.polyfit(t, np.log(scipy.special.erfcx(2 / t - 2) / t), 9).tolist()
    return coefficients


@onnx_form("Erfc")
def erfc_form(x: Value) -> Value:
    """Keeps the digits of a small result, which 1 - erf(x) would lose."""
    values.require(x.dtype == FLOAT32)
    t = 2 / (2 + abs(x))
    first, *rest = _erfc_correction()
    polynomial = functools.reduce(lambda total, term: total * t + term, rest, values.constant(first, x.dtype))
    upper_tail = t * elementwise("Exp", polynomial - x * x)
    return ox.where(x < 0, 2 - upper_tail, upper_tail)
