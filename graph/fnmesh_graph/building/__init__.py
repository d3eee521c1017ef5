"""Makes and inspects functions with no TensorFlow. `docs/writing-functions.md` is the manual."""

from fnmesh_graph.building.attributes import Placeholder, get_attr, set_attr
from fnmesh_graph.building.builder import BuiltFunction, GraphBuilder, op_function
from fnmesh_graph.building.conversion import graph_to_function
from fnmesh_graph.building.debug_strings import function_debug_string, graph_debug_string
from fnmesh_graph.building.inference import Operation, Output
from fnmesh_graph.building.stacks import Frame, function_debug_info, node_frames, split_debug_info

__all__ = [
    "BuiltFunction",
    "Frame",
    "GraphBuilder",
    "Operation",
    "Output",
    "Placeholder",
    "function_debug_info",
    "function_debug_string",
    "get_attr",
    "graph_debug_string",
    "graph_to_function",
    "node_frames",
    "op_function",
    "set_attr",
    "split_debug_info",
]
