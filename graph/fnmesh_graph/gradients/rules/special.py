"""Special functions that run on the host, or that JAX differentiates wrongly at some points or not at all."""

import math
from collections.abc import Callable

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.registry import Gradients, Site, gradient
from fnmesh_graph.gradients.rules.arithmetic import unbroadcast, where

# The slope at x, where the function's value is y.
_SLOPES: dict[str, Callable[[Value, Value], Value]] = {
    "Acosh": lambda x, y: y.apply("Sinh").apply("Reciprocal"),
    "BesselI0": lambda x, y: x.apply("BesselI1"),
    "BesselI1": lambda x, y: where(x.apply("Equal", 0), 0.5, x.apply("BesselI0") - y / x),
    "BesselJ0": lambda x, y: -x.apply("BesselJ1"),
    "BesselJ1": lambda x, y: where(x.apply("Equal", 0), 0.5, x.apply("BesselJ0") - y / x),
    "BesselK0": lambda x, y: -x.apply("BesselK1"),
    "BesselK0e": lambda x, y: y - x.apply("BesselK1e"),
    "BesselK1": lambda x, y: -x.apply("BesselK0") - y / x,
    "BesselK1e": lambda x, y: y - x.apply("BesselK0e") - y / x,
    "BesselY0": lambda x, y: -x.apply("BesselY1"),
    "BesselY1": lambda x, y: x.apply("BesselY0") - y / x,
    "Dawsn": lambda x, y: x * y * -2 + 1,
    "Digamma": lambda x, y: x.body.constant(1, x.dtype).apply("Polygamma", x),
    "Expint": lambda x, y: x.apply("Exp") / x,
    "FresnelCos": lambda x, y: (x * x * (math.pi / 2)).apply("Cos"),
    "FresnelSin": lambda x, y: (x * x * (math.pi / 2)).apply("Sin"),
    "Lgamma": lambda x, y: x.apply("Digamma"),
    "Ndtri": lambda x, y: (y * y / 2).apply("Exp") * math.sqrt(2 * math.pi),
    "Spence": lambda x, y: where(x.apply("Equal", 1), -1, -x.apply("Log") / (x - 1)),
}


@gradient(*_SLOPES)
def special_function(op: Site, g: Value) -> Gradients:
    return [g * _SLOPES[op.node.op](op.inputs[0], op.output).conj()]


@gradient("Polygamma")
def polygamma(op: Site, g: Value) -> Gradients:
    """Differentiates Polygamma. The order is a whole number, although its dtype is a float."""
    order, x = op.inputs
    return [None, unbroadcast(g * (order + 1).apply("Polygamma", x), x)]


@gradient("Betainc")
def incomplete_beta(op: Site, g: Value) -> Gradients:
    """Differentiates Betainc. As in TensorFlow, the two parameters count as constants."""
    a, b, x = op.inputs
    log_beta = a.apply("Lgamma") + b.apply("Lgamma") - (a + b).apply("Lgamma")
    log_density = (a - 1).apply("Xlogy", x) + (b - 1).apply("Xlog1py", -x) - log_beta
    return [None, None, unbroadcast(g * log_density.apply("Exp"), x)]


@gradient("Zeta")
def zeta(op: Site, g: Value) -> Gradients:
    """Differentiates Zeta. As in TensorFlow, the exponent counts as a constant."""
    exponent, q = op.inputs
    return [None, unbroadcast(g * -exponent * (exponent + 1).apply("Zeta", q), q)]
