"""The calls that are not inlined: those of a function with a GradientDef, and recursive ones."""

from dataclasses import replace

from fnmesh_graph.attrs import Callee
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.functions import CALL
from fnmesh_graph.gradients.registry import Gradients, Site, filled, gradient
from fnmesh_protos.errors import invalid, unimplemented


@gradient(CALL)
def call(op: Site, *gradients: Value | None) -> Gradients:
    callee = op.attrs["f"]
    if not (name := op.functions.gradient_of(callee.name)):
        raise unimplemented(
            f"{callee.name!r} is recursive; write it as a loop, or give it a gradient with `set_gradient`"
        )
    site = replace(op.node, name=f"{op.node.name}/grad", after=(), beside=())
    inputs = [*op.inputs, *filled(gradients, op.outputs)]
    found = op.functions.call(op.body, Callee(name, callee.attrs), inputs, site)
    if len(found) != len(op.inputs):
        raise invalid(
            f"the gradient {name!r} must return a value for each of the {len(op.inputs)} inputs "
            f"of {callee.name!r}, but returns {len(found)}"
        )
    return found
