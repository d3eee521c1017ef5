"""Finds the nodes of `tf.nn.safe_embedding_lookup_sparse`, which every feature column uses.

There are thirty to a hundred of them. Many run only in NumPy, and so would cut a model into many sessions.
A lookup with a default id is left as it is.
"""

from dataclasses import replace
from typing import NamedTuple

from fnmesh_graph.graph import Node, Ref
from fnmesh_worker.execution.simplifying.embedding_tables import GATHER, Table, table_of
from fnmesh_worker.execution.simplifying.patterns import Matcher, MaybeCast, Op, Pattern, size_of, slice_of
from fnmesh_worker.kernels.sparse.embeddings import SPARSE_LOOKUP

_FILL_ROWS = "SparseFillEmptyRows"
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
_ROWS = MaybeCast((_FIRST_COLUMN, "filled_indices", [0, 0], [0, 1], [1, 1]))
_PLACES = (Op("Unique", output=1), "filled_ids")
_WEIGHT_COLUMN = (
    "Reshape",
    "filled_weights",
    ("ConcatV2", ("Shape", "filled_weights"), ("Fill", ("ExpandDims", ("Sub", 2, 1), 0), 1), 0),
)
_WEIGHTED_SUM = ("SegmentSum", ("Mul", (GATHER, "vectors", _PLACES, 0), _WEIGHT_COLUMN), _ROWS)
_COMBINATIONS: list[tuple[str, Pattern]] = [
    *(
        (combiner, (f"SparseSegment{combiner}", *rows, _ROWS))
        for combiner in ("Sum", "Mean", "SqrtN")
        for rows in (("vectors", _PLACES), ("table", "filled_ids"))
    ),
    ("Sum", _WEIGHTED_SUM),
    ("Mean", ("DivNoNan", _WEIGHTED_SUM, ("SegmentSum", _WEIGHT_COLUMN, _ROWS))),
    ("SqrtN", ("DivNoNan", _WEIGHTED_SUM, ("Sqrt", ("SegmentSum", ("Pow", _WEIGHT_COLUMN, 2), _ROWS)))),
]
# What a linear model does to its ids first.
_FLATTENED = (
    "SparseReshape",
    "indices",
    "shape",
    MaybeCast(("Pack", slice_of(MaybeCast("shape"), 0, 1, is_index=True), -1)),
)


class _Combination(NamedTuple):
    combiner: str
    table: Table
    filled_weights: Ref | None


def as_one_lookup(reshape: Node, matcher: Matcher) -> list[Node] | None:
    """Returns the op that does all the work that ends in a Reshape, if that work is such a lookup."""
    if (outer := matcher.match(_WITH_BATCH_AXES, Ref(reshape.name))) is None:
        return None
    inner, axes = matcher.match(_WITH_EMPTY_ROWS_ZERO, outer["rows"]), matcher.constant(outer["batch_axes"])
    # A backward pass would keep all the nodes, and so do their work twice.
    if inner is None or matcher.uses[inner["combined"]] != 3 or not isinstance(axes, list) or len(axes) != 1:
        return None
    last = matcher.node(inner["combined"])
    if last is None or (found := _combination(inner["combined"], inner["is_empty"].name, matcher)) is None:
        return None
    sparse = _sparse_inputs(inner["is_empty"], found, axes[0], matcher)
    if sparse is None or sparse["shape"] != outer["shape"]:
        return None
    is_one_tensor = sparse["shape"] == Ref(sparse["indices"].name, 1)
    unflattened = matcher.match(_FLATTENED, sparse["indices"]) if is_one_tensor else None
    sparse |= unflattened or {}
    shards, weights = found.table.shards, [sparse["weights"]] if found.filled_weights else []
    attrs = {
        "Ttable": matcher.dtype(shards[0]), "Tids": matcher.dtype(sparse["ids"]), "dtype": reshape.dtypes[0],
        "shards": len(shards), "weighted": len(weights), "table_rows": found.table.rows,
        "max_norm": found.table.max_norm, "rank": axes[0] + 1, "combiner": found.combiner,
        "flattens": unflattened is not None,
    }  # fmt: skip
    inputs = *shards, sparse["indices"], sparse["ids"], sparse["shape"], *weights
    return [replace(reshape, op=SPARSE_LOOKUP, inputs=inputs, attrs=attrs, origin=last.origin)]


def _combination(combined: Ref, filling: str, matcher: Matcher) -> _Combination | None:
    """Returns how a table's rows are combined, if that is by the ids that the node `filling` gives."""
    for combiner, pattern in _COMBINATIONS:
        found = matcher.match(pattern, combined)
        if found and (found["filled_indices"], found["filled_ids"]) == (Ref(filling), Ref(filling, 1)):
            table = (
                Table([found["table"]])
                if "table" in found
                else table_of(found["vectors"], ("Unique", found["filled_ids"]), matcher)
            )
            return table and _Combination(combiner, table, found.get("filled_weights"))
    return None


def _sparse_inputs(
    is_empty: Ref, combination: _Combination, batch_axes: int, matcher: Matcher
) -> dict[str, Ref] | None:
    """Returns the indices, ids, shape and weights that the lookup was given.

    It makes the batch one axis, drops negative ids and, for a mean, weights that are not positive. Then it
    gives each empty row an id.
    """
    count = (Op("Prod", {"keep_dims": False}), ("Slice", "shape", [0], [batch_axes]), [0])
    reshaped = "indices", "shape", ("Pack", count, (GATHER, "shape", batch_axes, 0))
    shape = (Op("SparseReshape", output=1), *reshaped)
    parts: list[Pattern] = [("SparseReshape", *reshaped), "ids", "weights"]
    is_valid: Pattern = ("GreaterEqual", "ids", 0)
    if combination.filled_weights is None:
        indices, ids, _ = _retained(parts, is_valid)
        return matcher.match((Op(_FILL_ROWS, output=2), indices, ids, shape, 0), is_empty)
    parts = _retained(parts, ("LogicalAnd", is_valid, ("Fill", ("Shape", "weights"), True)))
    indices, ids, weights = (
        parts if combination.combiner == "Sum" else _retained(parts, ("Greater", parts[2], 0))
    )
    by_ids = matcher.match((Op(_FILL_ROWS, output=2), indices, ids, shape, 0), is_empty)
    by_weights = matcher.match(
        (Op(_FILL_ROWS, output=1), indices, weights, shape, 1), combination.filled_weights
    )
    return by_ids if by_ids == by_weights else None


def _retained(parts: list[Pattern], mask: Pattern) -> list[Pattern]:
    """Returns the patterns of `tf.sparse.retain` on the parts of a sparse tensor."""
    return [(GATHER, part, ("Reshape", ("Where", mask), [-1]), 0) for part in parts]
