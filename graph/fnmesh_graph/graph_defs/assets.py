"""Lets tables and decision forests read their assets from fed contents, since no kernel opens a file."""

from collections.abc import Mapping
from dataclasses import replace

from fnmesh_graph import asset_ops, attrs
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.nodes import ImportedNode, origins
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos.errors import Error, not_found, unimplemented
from fnmesh_protos.tf.graph_pb2 import AttrValue

_LOAD_FOREST = "SimpleMLLoadModelFromPathWithHandle"
FILE_READERS = frozenset({"InitializeTableFromTextFile", "InitializeTableFromTextFileV2", _LOAD_FOREST})


def read_from_contents(cut: Cut, assets: Mapping[Ref, str]) -> Cut:
    """Rewrites the nodes that read asset files.

    `assets` are the arguments that hold a file's contents where the graph expects its path, with the names
    of those files.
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
    # A forest finds its folder by cutting the name off the path of one of its files.
    shortened = {node.output: node.inputs[0] for node in cut.nodes if node.op == "StaticRegexReplace"}

    def rewritten(node: ImportedNode) -> ImportedNode:
        path, is_forest = found.get(node.inputs[1], node.inputs[1]), node.op == _LOAD_FOREST
        if is_forest and path in shortened:
            path = found.get(shortened[path], shortened[path])
        if path not in contents:
            raise _not_an_asset("forest" if is_forest else "table", path).at(node=node.name)
        return (
            _forest_from_contents(node, assets)
            if is_forest
            else replace(node, op=asset_ops.INITIALIZE_FROM_TEXT)
        )

    return cut._replace(nodes=[rewritten(node) if node.op in FILE_READERS else node for node in cut.nodes])


def _not_an_asset(reader: str, path: Ref) -> Error:
    return unimplemented(
        f"the {reader} reads the file named by {path.name!r}, which is not an asset, and a graph may "
        "not open files; export a SavedModel that has the file among its assets"
    )


def _forest_from_contents(node: ImportedNode, assets: Mapping[Ref, str]) -> ImportedNode:
    prefix = node.attrs.get("file_prefix", AttrValue()).s.decode(errors="replace")
    names = {name.removeprefix(prefix): ref for ref, name in assets.items() if name.startswith(prefix)}
    files = {name: ref for name, ref in names.items() if asset_ops.FOREST_FILE.fullmatch(name)}
    if "header.pb" not in files:
        cause = f"the model's assets lack {prefix}header.pb, the first file of its decision forest"
        raise not_found(f"{cause}; export the model again").at(node=node.name)
    listed = {"N": AttrValue(i=len(files)), "names": attrs.encode(list(files), "list(string)")}
    return node.becoming(asset_ops.LOAD_FOREST, node.inputs[0], *files.values(), **listed)
