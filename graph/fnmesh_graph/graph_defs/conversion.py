"""The passes that take a cut to modern functions, in their order."""

from collections.abc import Mapping

from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs import assets, calls, refs, selection, upgrades
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.collector import FunctionCollector
from fnmesh_graph.graph_defs.control_flow.arrays import lower_arrays
from fnmesh_graph.graph_defs.control_flow.branches import lower_branches
from fnmesh_graph.graph_defs.control_flow.loops import lower_loops
from fnmesh_graph.graph_defs.control_flow.regions import assign_regions
from fnmesh_graph.graph_defs.control_flow.stacks import lower_stacks
from fnmesh_graph.graph_defs.nodes import ENTERS, SWITCHES
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tf.graph_pb2 import FunctionDef

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
# A function that holds none of these is modern already.
_OLD_OPS = SWITCHES | ENTERS | refs.VARIABLES | upgrades.OPS | {"TensorArrayV3", "StackV2"}


def convert(
    name: str, cut: Cut, catalog: Catalog, contents: Mapping[Ref, str] | None = None
) -> list[FunctionDef]:
    """Returns the branches and loop bodies, and then the function.

    `contents` are the arguments that hold assets, with the names of their files.
    """
    if unfed := [node.name for node in cut.nodes if node.op in PLACEHOLDERS]:
        listed = ", ".join(map(repr, unfed[:20])) + (", ..." if unfed[20:] else "")
        raise invalid(f"the results need a value for the placeholder {listed}; add it to the inputs")
    cut = calls.inline(cut, catalog, assets.FILE_READERS)
    cut = upgrades.upgrade(cut, catalog)
    cut = refs.lower_refs(cut, catalog)
    cut = lower_stacks(cut, catalog)
    cut = assets.read_from_contents(cut, contents or {})
    cut, loops = assign_regions(cut, catalog)
    cut = selection.prune(lower_arrays(cut, catalog))
    collector = FunctionCollector(name, catalog)
    for node in (*cut.args, *cut.nodes):
        collector.declare(node)
    nodes = lower_branches(lower_loops(cut.nodes, loops, collector), collector)
    function = collector.function(name, [arg.output for arg in cut.args], nodes, cut.results, cut.targets)
    for position, arg in enumerate(cut.args):
        if "shape" in arg.attrs:
            function.arg_attr[position].attr["_output_shapes"].list.shape.append(arg.attrs["shape"].shape)
    return [*collector.bodies, function]


def modernize(function: FunctionDef, catalog: Catalog) -> list[FunctionDef]:
    """Converts a library function, which holds old ops if it wraps a TensorFlow 1 graph."""
    if not calls.is_plain(function) or not any(node.op in _OLD_OPS for node in function.node_def):
        return [function]
    name = function.signature.name
    try:
        *bodies, modern = convert(name, calls.read(function, catalog), catalog)
    except Error as error:
        raise error.at(function=name) from None
    # A direct call refers to the outputs by name.
    results = [modern.ret.pop(output.name) for output in modern.signature.output_arg]
    for output, original, text in zip(modern.signature.output_arg, function.signature.output_arg, results):
        output.name = original.name
        modern.ret[output.name] = text
    modern.MergeFrom(FunctionDef(attr=function.attr, arg_attr=function.arg_attr))
    return [*bodies, modern]
