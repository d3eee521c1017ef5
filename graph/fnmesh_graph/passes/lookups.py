"""Turns the read of a whole variable and a gather from it, as Keras traces a lookup, into a read of the rows.

It follows `resources`, so each gather gets the very state that its read had.
"""

from dataclasses import replace

from fnmesh_graph.graph import Graph, Node
from fnmesh_graph.passes.constants import is_row_gather, producer, without_unused


def read_only_rows(graph: Graph) -> Graph:
    """A variable that is also used whole is read as before."""
    nodes = {node.name: node for node in graph.nodes}
    reads = {node.name: read for node in graph.nodes if (read := _gathered_read(node, nodes))}
    if reads:
        whole = [
            ref for node in graph.nodes if node.op != "Identity" for ref in node.inputs[node.name in reads :]
        ]
        used_whole = {producer(ref, nodes) for ref in (*whole, *graph.results)}
        reads = {name: read for name, read in reads.items() if read not in used_whole}
    if not reads and not any(node.bodies for node in graph.nodes):
        return graph
    rewritten = [
        _fused(node, reads[node.name]) if node.name in reads else _with_bodies(node) for node in graph.nodes
    ]
    optional = {read.name for read in reads.values()} | {
        node.name for node in graph.nodes if reads and node.op in ("Identity", "Const")
    }
    return replace(graph, nodes=without_unused(rewritten, graph.results, optional))


def _gathered_read(node: Node, nodes: dict[str, Node]) -> Node | None:
    if node.op not in ("Gather", "GatherV2") or node.must_compile or not is_row_gather(node, nodes):
        return None
    read = producer(node.inputs[0], nodes)
    return read if read is not None and read.op == "ReadVariableOp" else None


def _fused(gather: Node, read: Node) -> Node:
    attrs = {
        "batch_dims": 0,
        "validate_indices": True,
        "dtype": read.attrs["dtype"],
        "Tindices": gather.attrs["Tindices"],
    }
    inputs = (read.inputs[0], gather.inputs[1])
    return replace(gather, op="ResourceGather", inputs=inputs, attrs=attrs, after=gather.after + read.after)


def _with_bodies(node: Node) -> Node:
    return replace(node, bodies=tuple(map(read_only_rows, node.bodies))) if node.bodies else node
