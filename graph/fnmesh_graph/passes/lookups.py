"""Turns the read of a whole variable and a gather from it, as Keras traces a lookup, into a read of the rows.

It follows `resources`, so each gather gets the very state that its read had.
"""

from dataclasses import replace

from fnmesh_graph.graph import Graph, Node
from fnmesh_graph.passes.constants import is_row_gather, producer, without_unused


def read_only_rows(graph: Graph) -> Graph:
    """Makes each gather from a read of a whole variable read only its rows.

    A variable that is also used whole is read as before.
    """
    nodes = {node.name: node for node in graph.nodes}
    reads = {node.name: read for node in graph.nodes if (read := _read_in_part(node, nodes))}
    looked_up = {reads[name].inputs[0] for name in reads if nodes[name].op != "Shape"}
    looked_up |= {node.inputs[0] for node in graph.nodes if node.op == "ResourceGather"}
    if not looked_up and not any(node.bodies for node in graph.nodes):
        return graph
    whole = [
        ref for node in graph.nodes if node.op != "Identity" for ref in node.inputs[node.name in reads :]
    ]
    used_whole = {producer(ref, nodes) for ref in (*whole, *graph.results)}
    # A trace also keeps reads that nothing uses. They could fail only where the lookup does.
    spared = {
        node.name
        for node in graph.nodes
        if node.op == "ReadVariableOp" and node.inputs[0] in looked_up and node not in used_whole
    }
    rewritten = [
        _fused(node, reads[node.name])
        if node.name in reads and reads[node.name].name in spared
        else _with_bodies(node)
        for node in graph.nodes
    ]
    optional = spared | {node.name for node in graph.nodes if spared and node.op in ("Identity", "Const")}
    return replace(graph, nodes=without_unused(rewritten, graph.results, optional))


def _read_in_part(node: Node, nodes: dict[str, Node]) -> Node | None:
    """Returns the read of which the node takes only some rows, or the shape."""
    takes_rows = node.op in ("Gather", "GatherV2") and is_row_gather(node, nodes)
    if node.must_compile or not (takes_rows or node.op == "Shape"):
        return None
    read = producer(node.inputs[0], nodes)
    return read if read is not None and read.op == "ReadVariableOp" else None


def _fused(node: Node, read: Node) -> Node:
    node = replace(node, inputs=(*read.inputs, *node.inputs[1:2]), after=node.after + read.after)
    if node.op == "Shape":
        return replace(node, op="VariableShape")
    attrs = {"batch_dims": 0, "validate_indices": True, "dtype": read.attrs["dtype"]}
    return replace(node, op="ResourceGather", attrs={**node.attrs, **attrs})


def _with_bodies(node: Node) -> Node:
    return replace(node, bodies=tuple(map(read_only_rows, node.bodies))) if node.bodies else node
