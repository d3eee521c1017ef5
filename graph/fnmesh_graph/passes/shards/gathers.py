"""Takes some rows of a sharded value. Each shard gets its own indices, and sends back those rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fnmesh_graph import shard_ops
from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.constants import is_row_gather, producer
from fnmesh_graph.passes.shards.splits import ShardLayout, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter
from fnmesh_graph.passes.shards.writer import Steps

SEGMENT_REDUCTIONS = frozenset(
    f"SparseSegment{kind}{suffix}" for kind in ("Sum", "Mean", "SqrtN") for suffix in ("", "WithNumSegments")
)


def takes_rows(splitter: Splitter, node: Node, source: Split) -> bool:
    """Returns whether a node is a gather of rows, whose axis may be counted from the end."""
    if node.op == "GatherV2" and splitter.known_integers(node.inputs[2]) == [-source.rank]:
        return not node.attrs["batch_dims"]
    return is_row_gather(node, splitter.nodes)


def gather(splitter: Splitter, node: Node, source: Split) -> None:
    """Adds the nodes that stand for a gather of rows or a GatherNd."""
    layout, indices, nd = source.layout, node.inputs[1], node.op.endswith("Nd")
    own = _own_ids(splitter, node, layout, indices, nd)
    rest = [[ref] * len(own) for ref in node.inputs[2:]]
    found = [Ref(part.name) for part in splitter.on_shards(node, layout, [source.refs, own, *rest])]
    splitter.add(_stitched(splitter, node, layout, indices, found, nd))


def take_rows(
    splitter: Splitter,
    node: Node,
    source: Split,
    ids: Value,
    narrow: Callable[[Steps, Value], Value] = lambda steps, rows: rows,
) -> Value:
    """Returns the rows at a vector of ids. Each shard first applies `narrow` to those that it has."""
    layout, found = source.layout, []
    for home, part, own in zip(layout.homes, source.refs, _own_ids(splitter, node, layout, ids.ref, False)):
        steps, read = Steps(splitter, node, home), producer(part, splitter.nodes)
        if read is not None and read.op == "ReadVariableOp" and not read.after:
            # After a read of the whole shard, the next write to some rows would have to copy it.
            rows = steps.value(read.inputs[0]).apply("ResourceGather", steps.value(own), dtype=read.dtypes[0])
        else:
            rows = steps.value(part).apply("GatherV2", steps.value(own), 0)
        found.append(narrow(steps, rows).ref)
    name, dtype = splitter.name_beside(node, "Stitch"), splitter.dtypes[found[0]]
    step = Node(name, node.op, dtypes=(dtype,), origin=node.origin)
    stitched = splitter.add(_stitched(splitter, step, layout, ids.ref, found, False))
    return Steps(splitter, node).value(Ref(stitched.name))


def reduce_segments(splitter: Splitter, node: Node, source: Split) -> None:
    """Runs one of `SEGMENT_REDUCTIONS` on the rows that it names."""
    steps = Steps(splitter, node)
    ids = steps.value(node.inputs[1])
    places = steps.range(0, ids.length().cast(INT64), 1).cast(ids.dtype)
    rows = take_rows(splitter, node, source, ids)
    splitter.add(replace(node, inputs=(rows.ref, places.ref, *node.inputs[2:]), must_compile=False))


def multiply_sparse(splitter: Splitter, node: Node) -> None:
    """Runs a SparseTensorDenseMatMul on the rows that the sparse matrix has entries for."""
    source = splitter.splits.get(node.inputs[3])
    if source is None or node.attrs["adjoint_b"] or any(ref in splitter.splits for ref in node.inputs[:3]):
        raise assembled(f"{node.op} with adjoint_b, or with a sparse matrix that is sharded,")
    steps, summed, count = Steps(splitter, node), int(not node.attrs["adjoint_a"]), source.layout.shape[0]
    sizes = steps.emit_all("Unpack", steps.value(node.inputs[2]), num=2)
    steps.require(
        sizes[summed].apply("Equal", count),
        f"the sparse matrix must have a size of {count} on the axis that meets the sharded variable's rows",
    )
    coordinates = steps.emit_all("Unpack", steps.value(node.inputs[0]), num=2, axis=1)
    ids, coordinates[summed] = steps.emit_all("Unique", coordinates[summed], out_idx=coordinates[0].dtype)
    sizes[summed] = ids.length().cast(INT64)
    operands = [steps.emit("Pack", coordinates, axis=1), steps.value(node.inputs[1]), steps.vector(sizes)]
    inputs = (*operands, take_rows(splitter, node, source, ids))
    splitter.add(replace(node, inputs=tuple(value.ref for value in inputs), must_compile=False))


def _own_ids(splitter: Splitter, node: Node, layout: ShardLayout, indices: Ref, nd: bool) -> list[Ref]:
    unwrapped = None if nd else _before_wrapping(splitter, indices, layout.shape[0])
    dtype, own = splitter.dtypes[indices], []
    attrs = {"Tindices": dtype, "nd": nd, "wraps": unwrapped is not None}
    for home, span in zip(layout.homes, layout.spans()):
        given = splitter.recomputed(unwrapped or indices, home)
        route = splitter.add_beside(node, shard_ops.OWN_IDS, [given], [dtype], **attrs, **span)
        own.append(Ref(route.name))
    return own


def _before_wrapping(splitter: Splitter, indices: Ref, rows: int) -> Ref | None:
    """Returns `x` if the indices are `where(x < 0, x + rows, x)`, as those of a Keras embedding are."""

    def operand(ref: Ref, op: str, number: int) -> Ref | None:
        node = splitter.nodes.get(ref.name)
        if node is None or node.op != op or node.after:
            return None
        constant = splitter.folded(node.inputs[1])
        return node.inputs[0] if constant is not None and constant.tolist() == number else None

    select = producer(indices, splitter.nodes)
    if select is None or select.op != "SelectV2" or select.after:
        return None
    if splitter.dtypes[indices].kind != "i" or rows > np.iinfo(splitter.dtypes[indices]).max:
        return None
    is_negative, from_end, given = select.inputs
    return given if operand(is_negative, "Less", 0) == operand(from_end, "AddV2", rows) == given else None


def _stitched(
    splitter: Splitter, node: Node, layout: ShardLayout, indices: Ref, found: Sequence[Ref], nd: bool
) -> Node:
    attrs = {
        "N": len(found),
        "bounds": layout.bounds,
        "T": node.dtypes[0],
        "Tindices": splitter.dtypes[indices],
        "nd": nd,
    }
    return replace(
        node, op=shard_ops.STITCH, inputs=(indices, *found), attrs=attrs, beside=(), must_compile=False
    )
