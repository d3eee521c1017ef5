"""Lets tables read their vocabularies from fed contents, since no kernel opens a file."""

from collections.abc import Set
from dataclasses import replace

from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.nodes import ImportedNode, origins
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_graph.table_ops import INITIALIZE_FROM_TEXT
from fnmesh_protos.errors import unimplemented

FILE_READERS = frozenset({"InitializeTableFromTextFile", "InitializeTableFromTextFileV2"})


def read_from_contents(cut: Cut, assets: Set[Ref]) -> Cut:
    """Rewrites the nodes that read asset files.

    `assets` are the arguments that hold a file's contents where the graph expects its path.
    """
    if not any(node.op in FILE_READERS for node in cut.nodes):
        return cut
    found = origins(cut.nodes)
    holds_asset: dict[Ref, bool] = {}
    for node in cut.nodes:
        if node.op == "AssignVariableOp":
            variable, value = (found.get(ref, ref) for ref in node.inputs)
            holds_asset[variable] = holds_asset.get(variable, True) and value in assets
    reads = (node for node in cut.nodes if node.op == "ReadVariableOp")
    contents = {
        *assets,
        *(read.output for read in reads if holds_asset.get(found.get(read.inputs[0], read.inputs[0]))),
    }

    def rewritten(node: ImportedNode) -> ImportedNode:
        if (path := found.get(node.inputs[1], node.inputs[1])) not in contents:
            raise unimplemented(
                f"the table reads the file named by {path.name!r}, which is not an asset, and a graph may "
                "not open files; export a SavedModel that has the file among its assets"
            ).at(node=node.name)
        return replace(node, op=INITIALIZE_FROM_TEXT)

    return cut._replace(nodes=[rewritten(node) if node.op in FILE_READERS else node for node in cut.nodes])
