"""Special functions that SciPy computes on the host, out of JAX's sight."""

import math
from collections.abc import Callable

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.registry import Gradients, Site, gradient
from fnmesh_graph.gradients.rules.arithmetic import where

# The slope at x, where the function's value is y.
_SLOPES: dict[str, Callable[[Value, Value], Value]] = {
    "BesselJ0": lambda x, y: -x.apply("BesselJ1"),
    "BesselJ1": lambda x, y: where(x.apply("Equal", 0), 0.5, x.apply("BesselJ0") - y / x),
    "BesselK0": lambda x, y: -x.apply("BesselK1"),
    "BesselK0e": lambda x, y: y - x.apply("BesselK1e"),
    "BesselK1": lambda x, y: -x.apply("BesselK0") - y / x,
    "BesselK1e": lambda x, y: y - x.apply("BesselK0e") - y / x,
    "BesselY0": lambda x, y: -x.apply("BesselY1"),
    "BesselY1": lambda x, y: x.apply("BesselY0") - y / x,
    "Dawsn": lambda x, y: x * y * -2 + 1,
    "Expint": lambda x, y: x.apply("Exp") / x,
    "FresnelCos": lambda x, y: (x * x * (math.pi / 2)).apply("Cos"),
    "FresnelSin": lambda x, y: (x * x * (math.pi / 2)).apply("Sin"),
    "Spence": lambda x, y: where(x.apply("Equal", 1), -1, -x.apply("Log") / (x - 1)),
}


@gradient(*_SLOPES)
def special_function(op: Site, g: Value) -> Gradients:
    return [g * _SLOPES[op.node.op](op.inputs[0], op.output)]
