"""Replaces the nodes that some of TensorFlow's functions expand to with fewer, which a session can hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_worker.execution.engines import suits_onnx
from fnmesh_worker.execution.simplifying.embeddings import as_one_lookup
from fnmesh_worker.execution.simplifying.patterns import (
    ANY,
    Matcher,
    MaybeCast,
    Op,
    Pattern,
    size_of,
    slice_of,
)
from fnmesh_worker.execution.simplifying.rewriting import rewrite
from fnmesh_worker.kernels.sparse.ragged import ROW_IDS


def without_idioms(graph: Graph) -> Graph:
    """Rewrites the idioms whose shapes vary, and drops the nodes that only they needed."""
    matcher = Matcher(graph)
    return rewrite(
        graph,
        lambda node: _REWRITES[node.op](node, matcher) if node.op in _REWRITES and suits_onnx(node) else None,
    )


def _plain_assertion(case: Node, matcher: Matcher) -> list[Node] | None:
    """`tf.Assert` puts its op in a branch, to save a GPU from copying the data of the message."""
    found = matcher.match((ops.TRUTH, "condition"), case.inputs[0])
    work = [
        [node for node in body.nodes if node.op not in ("Const", "Identity", "NoOp")] for body in case.bodies
    ]
    if found is None or [[node.op for node in nodes] for nodes in work] != [["Assert"], []]:
        return None
    (assertion,) = work[0]
    constants = [
        replace(node, name=f"{case.name}/{side}/{node.name}", after=())
        for side, body in enumerate(case.bodies)
        for node in body.nodes
        if node.op == "Const"
    ]
    condition, *data = _outside(case, 0, assertion.inputs)
    if condition != found["condition"]:
        return None
    check = replace(
        case, name=f"{case.name}/check", op="Assert", inputs=(case.inputs[0], *data), dtypes=(),
        attrs=assertion.attrs, bodies=(), origin=assertion.origin, shapes=(),
    )  # fmt: skip
    results = _outside(case, 1, case.bodies[1].results)
    passed = replace(
        case, op="IdentityN", inputs=results, attrs={"T": case.dtypes}, after=(check.name,), bodies=()
    )
    used = {*check.sources, *passed.sources}
    return [*(node for node in constants if node.name in used), check, passed] if results else None


def _outside(case: Node, side: int, refs: Sequence[Ref]) -> tuple[Ref, ...]:
    """Returns what some values of a branch are called once its constants have moved out of it."""
    body = case.bodies[side]
    moved = {Ref(arg.name): operand for arg, operand in zip(body.args, case.inputs[1:])}
    for node in body.nodes:
        if node.op == "Const":
            moved[Ref(node.name)] = Ref(f"{case.name}/{side}/{node.name}")
        elif node.op == "Identity":
            moved[Ref(node.name)] = moved[node.inputs[0]]
    return tuple(moved[ref] for ref in refs)


def _fixed_bins(count: Node, matcher: Matcher) -> list[Node] | None:
    """`tf.math.bincount` looks for the largest value even if its bounds leave no choice, as Keras's do."""
    values, size, weights = count.inputs
    if (found := matcher.match(("Minimum", "most", ("Maximum", "least", ANY)), size)) is None:
        return None
    most, least = matcher.constant(found["most"]), matcher.constant(found["least"])
    if not (isinstance(most, int) and most == least):
        return None
    return [replace(count, inputs=(values, found["most"], weights))]


def _repeated(items: Pattern, repeats: Pattern) -> Pattern:
    """Returns the pattern of `tf.repeat` on a vector: it tiles the items, and masks the surplus."""
    counts = ("BroadcastTo", MaybeCast(repeats), ("Pack", size_of(items, 0)))
    most = ("Maximum", 0, (Op("Max", {"keep_dims": False}), counts, [0]))
    mask = ("Less", ("Range", 0, most, 1), MaybeCast(("ExpandDims", counts, -1)))
    tiled = ("Tile", ("ExpandDims", items, 1), ("Pack", 1, most))
    shape = ("Shape", tiled)
    total = ("Pack", (Op("Prod", {"keep_dims": False}), slice_of(shape, 0, 2), [0]))
    flat = ("Reshape", tiled, ("ConcatV2", slice_of(shape, None, 0), total, slice_of(shape, 2, None), 0))
    places = (Op("Squeeze", {"squeeze_dims": (1,)}), ("Where", ("Reshape", mask, [-1])))
    return Op("GatherV2", {"batch_dims": 0}), flat, places, 0


# `tf.ragged.row_splits_to_segment_ids`
_SEGMENT_IDS = _repeated(
    ("Range", MaybeCast(0), ("Sub", size_of("splits", -1), 1), MaybeCast(1)),
    ("Sub", slice_of("splits", 1, None), slice_of("splits", None, -1)),
)


def _by_row_splits(reduction: Node, matcher: Matcher) -> list[Node] | None:
    """A ragged reduction has an id for each of its values, so that their number need not be found out."""
    data, ids, count = reduction.inputs
    if (found := matcher.match(_SEGMENT_IDS, ids)) is None:
        return None
    dtype = matcher.dtype(ids)
    attrs = {"Tsplits": matcher.dtype(found["splits"]), "T": matcher.dtype(data), "out_type": dtype}
    row_ids = replace(
        reduction, name=f"{reduction.name}/row_ids", op=ROW_IDS, inputs=(found["splits"], data),
        dtypes=(dtype,), attrs=attrs, shapes=(),
    )  # fmt: skip
    return [row_ids, replace(reduction, inputs=(data, Ref(row_ids.name), count))]


# Each returns the nodes that take the place of one, or None.
_REWRITES: dict[str, Callable[[Node, Matcher], list[Node] | None]] = {
    ops.CASE: _plain_assertion,
    "DenseBincount": _fixed_bins,
    "Reshape": as_one_lookup,
    **{f"UnsortedSegment{reduction}": _by_row_splits for reduction in ("Sum", "Prod", "Max", "Min")},
}
