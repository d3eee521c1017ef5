"""Finds the thirty nodes of `tf.nn.safe_embedding_lookup_sparse`, which every feature column uses.

Five of them run only in NumPy, and so would cut a model into many sessions. A lookup with weights, a
default id, a largest norm or a partitioned table is left as it is.
"""

from dataclasses import replace

from fnmesh_graph.graph import Node, Ref
from fnmesh_worker.execution.simplifying.patterns import Matcher, MaybeCast, Op, Pattern, size_of, slice_of
from fnmesh_worker.kernels.sparse.embeddings import SPARSE_LOOKUP

_GATHER = Op("GatherV2", {"batch_dims": 0})
_COMBINERS = {f"SparseSegment{combiner}": combiner for combiner in ("Sum", "Mean", "SqrtN")}
_FIRST_COLUMN = Op(
    "StridedSlice",
    {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2, "ellipsis_mask": 0, "new_axis_mask": 0},
)

# The stages of the function, from its last to its first. Each names what the next must match.
_WITH_BATCH_AXES = (
    "Reshape",
    "rows",
    (
        "ConcatV2",
        ("Slice", MaybeCast("shape"), [0], "batch_axes"),
        ("Slice", ("Shape", "rows"), [1], [-1]),
        0,
    ),
)
_WITH_EMPTY_ROWS_ZERO = (
    "Select",
    ("Tile", ("Reshape", "is_empty", [-1, 1]), ("Pack", 1, size_of("combined", 1))),
    ("ZerosLike", "combined"),
    "combined",
)
# What a linear model does to its ids first.
_FLATTENED = (
    "SparseReshape",
    "indices",
    "shape",
    MaybeCast(("Pack", slice_of(MaybeCast("shape"), 0, 1, is_index=True), -1)),
)


def as_one_lookup(reshape: Node, matcher: Matcher) -> list[Node] | None:
    """Returns the op that does all the work that ends in a Reshape, if that work is such a lookup."""
    if (outer := matcher.match(_WITH_BATCH_AXES, Ref(reshape.name))) is None:
        return None
    inner, axes = matcher.match(_WITH_EMPTY_ROWS_ZERO, outer["rows"]), matcher.integers(outer["batch_axes"])
    if inner is None or not isinstance(axes, list) or len(axes) != 1:
        return None
    sparse = matcher.match(_emptiness(axes[0]), inner["is_empty"])
    # A backward pass would keep all the nodes, and so do their work twice.
    if sparse is None or sparse["shape"] != outer["shape"] or matcher.uses[inner["combined"]] != 3:
        return None
    if (found := _combination(inner["combined"], inner["is_empty"].name, matcher)) is None:
        return None
    table, combination = found
    is_one_tensor = sparse["shape"] == Ref(sparse["indices"].name, 1)
    unflattened = matcher.match(_FLATTENED, sparse["indices"]) if is_one_tensor else None
    sparse |= unflattened or {}
    attrs = {
        "Ttable": matcher.dtype(table), "Tids": matcher.dtype(sparse["ids"]), "dtype": reshape.dtypes[0],
        "rank": axes[0] + 1, "combiner": _COMBINERS[combination.op], "flattens": unflattened is not None,
    }  # fmt: skip
    inputs = table, sparse["indices"], sparse["ids"], sparse["shape"]
    return [replace(reshape, op=SPARSE_LOOKUP, inputs=inputs, attrs=attrs, origin=combination.origin)]


def _emptiness(batch_axes: int) -> Pattern:
    """Returns the pattern of the rows that have no id, once the batch is one axis and no id is negative."""
    count = (Op("Prod", {"keep_dims": False}), ("Slice", "shape", [0], [batch_axes]), [0])
    reshaped = "indices", "shape", ("Pack", count, (_GATHER, "shape", batch_axes, 0))
    kept = ("Reshape", ("Where", ("GreaterEqual", "ids", 0)), [-1])
    return (
        Op("SparseFillEmptyRows", output=2),
        (_GATHER, ("SparseReshape", *reshaped), kept, 0),
        (_GATHER, "ids", kept, 0),
        (Op("SparseReshape", output=1), *reshaped),
        0,
    )


def _combination(combined: Ref, filling: str, matcher: Matcher) -> tuple[Ref, Node] | None:
    """Returns the table, and the node that combines its rows by the ids that the node `filling` gives."""
    node = matcher.node(combined)
    if node is None or node.op not in _COMBINERS:
        return None
    rows = MaybeCast((_FIRST_COLUMN, "indices", [0, 0], [0, 1], [1, 1]))
    distinct, places = ("Unique", "ids"), (Op("Unique", output=1), "ids")
    for vectors, positions in (
        ((Op("ResourceGather", {"batch_dims": 0}), "table", distinct), places),
        ((_GATHER, "table", distinct, 0), places),
        ("table", "ids"),
    ):
        found = matcher.match((node.op, vectors, positions, rows), combined)
        if found and (found["indices"], found["ids"]) == (Ref(filling), Ref(filling, 1)):
            return found["table"], node
    return None
