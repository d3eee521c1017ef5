"""Automatic differentiation, as passes from functions to functions. `docs/gradients.md` is the manual."""

from fnmesh_graph.gradients import rules  # noqa: F401
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.derivatives import gradient_outputs, jvp, value_and_gradient, vjp
from fnmesh_graph.gradients.functions import Functions
from fnmesh_graph.gradients.registry import Gradients, Site, Tangents, constant, gradient, tangent
from fnmesh_graph.gradients.rows import Rows
from fnmesh_graph.gradients.symbolic import Expander

__all__ = [
    "Expander",
    "Functions",
    "Gradients",
    "Rows",
    "Site",
    "Tangents",
    "Value",
    "constant",
    "gradient",
    "gradient_outputs",
    "jvp",
    "tangent",
    "value_and_gradient",
    "vjp",
]
