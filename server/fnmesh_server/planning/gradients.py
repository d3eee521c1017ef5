"""Derives functions from the functions of a library."""

from fnmesh_graph import definitions, gradients
from fnmesh_graph.attrs import Callee
from fnmesh_graph.definitions import Lookup
from fnmesh_graph.library import Entry, Library
from fnmesh_protos.errors import invalid
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary
from fnmesh_protos.v1.mesh_pb2 import DifferentiateRequest


def derive(library: Library, request: DifferentiateRequest) -> FunctionDefLibrary:
    """Returns the derivative as the last function, after the bodies of its loops and branches."""
    functions, callee = _expander(library.find, library).functions, Callee(request.function)
    if request.mode == DifferentiateRequest.VALUE_AND_GRADIENT:
        main = gradients.value_and_gradient(functions, callee, list(request.wrt))
    elif request.mode not in (DifferentiateRequest.VJP, DifferentiateRequest.JVP):
        raise invalid(f"{request.mode} is not a mode; use VJP, JVP or VALUE_AND_GRADIENT")
    elif request.wrt:
        raise invalid("VJP and JVP cover every argument; to choose some, use VALUE_AND_GRADIENT")
    else:
        main = (gradients.vjp if request.mode == DifferentiateRequest.VJP else gradients.jvp)(
            functions, callee
        )
    used = {main.name}
    kept = []
    for name, definition in reversed(functions.made.items()):
        if name in used:
            used.update(other for node in definition.node_def for other in definitions.callees(node))
            kept.append(definition)
    return FunctionDefLibrary(function=reversed(kept))


def expand(definition: FunctionDef, lookup: Lookup, library: Library) -> FunctionDef:
    """Replaces SymbolicGradient nodes. `library`, this plan's own copy, gets the functions that they call."""
    expander = _expander(lookup, library)
    expanded = expander.expand(definition)
    library.apply({name: Entry(made) for name, made in expander.functions.made.items()})
    return expanded


def _expander(lookup: Lookup, library: Library) -> gradients.Expander:
    return gradients.Expander(
        lookup, lambda name: library.entries[name].gradient if name in library.entries else ""
    )
