"""The ops with which a plan uses a variable, or a batch, whose rows are split among devices."""

from fnmesh_graph.ops import internal

_T = ' attr { name: "T" type: "type" }'
_INDICES = 'input_arg { name: "indices" type_attr: "Tindices" } '
_LOCAL = 'output_arg { name: "local" type_attr: "Tindices" } '
# With `nd`, the last axis of the indices holds coordinates, of which the first is the row.
_INDEXING = ' attr { name: "Tindices" type: "type" } attr { name: "nd" type: "bool" }'
# A shard has the rows from `start` to `stop`, of `rows` in all.
_SHARD = "".join(f' attr {{ name: "{name}" type: "int" }}' for name in ("start", "stop", "rows"))
# Each of N shards has the rows between two neighbouring `bounds`.
_SHARDS = ' attr { name: "N" type: "int" } attr { name: "bounds" type: "list(int)" }'
# With `broadcasts`, what has fewer axes than the variable, or a single row, is the same for every shard.
_OPERAND = (
    'input_arg { name: "x" type_attr: "T" } output_arg { name: "y" type_attr: "T" }'
    ' attr { name: "rank" type: "int" } attr { name: "broadcasts" type: "bool" }' + _T + _SHARD
)

# Those of the indices that fall in a shard, counted from its first row. With `wraps`, a negative index counts
# from the end of the variable.
OWN_IDS = internal("_OwnIds", _INDICES + _LOCAL + ' attr { name: "wraps" type: "bool" }' + _INDEXING + _SHARD)
# The same for all shards at once, with their values. A segment sum, which drops negative indices, gives the
# rank that it must have. With `sums_repeats`, each index comes once and in order, with the sum of its values.
OWN_ROWS = internal(
    "_OwnRows",
    _INDICES
    + 'input_arg { name: "values" type_attr: "T" } '
    + 'output_arg { name: "local" type_attr: "Tindices" number_attr: "N" } '
    + 'output_arg { name: "own" type_attr: "T" number_attr: "N" } attr { name: "sums_to_rank" type: "int" }'
    + ' attr { name: "sums_repeats" type: "bool" }'
    + _T
    + _INDEXING
    + _SHARDS,
)
# What each shard found, in the order of the indices.
STITCH = internal(
    "_Stitch",
    _INDICES
    + 'input_arg { name: "found" type_attr: "T" number_attr: "N" } output_arg { name: "y" type_attr: "T" }'
    + _SHARDS
    + _T
    + _INDEXING,
)
# A shard's part of a tensor; and of a shape, or a count of rows.
ROWS_OF = internal("_RowsOf", _OPERAND)
SHAPE_OF_ROWS = internal("_ShapeOfRows", _OPERAND)
# A shard's part of what a stateless random op would give, without the rest.
_RANDOM = (
    'input_arg { name: "shape" type_attr: "Tshape" } input_arg { name: "key" type: DT_UINT64 } '
    'input_arg { name: "counter" type: DT_UINT64 } input_arg { name: "alg" type: DT_INT32 } '
    'output_arg { name: "y" type_attr: "dtype" } attr { name: "dtype" type: "type" } '
    'attr { name: "Tshape" type: "type" } attr { name: "op" type: "string" }'
)
RANDOM_ROWS = internal("_RandomRows", _RANDOM + _SHARD)

# A tensor with no elements, whose shape is a batch's rows, a replica's first row, its rows, and 0.
_EXTENT = ' input_arg { name: "extent" type: DT_BOOL }'
# A replica's part of a tensor. With `broadcasts`, one that lacks the axis, or has one row, stays whole.
BATCH_ROWS = internal(
    "_BatchRows",
    'input_arg { name: "x" type_attr: "T" } output_arg { name: "y" type_attr: "T" }'
    ' attr { name: "axis" type: "int" } attr { name: "broadcasts" type: "bool" }' + _T + _EXTENT,
)
RANDOM_BATCH_ROWS = internal("_RandomBatchRows", _RANDOM + _EXTENT)
