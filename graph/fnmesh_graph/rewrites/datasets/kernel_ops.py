"""The ops that the loops of datasets need, and that TensorFlow lacks."""

from fnmesh_graph.ops import internal


def _integers(*names: str) -> str:
    return "".join(f'input_arg {{ name: "{name}" type: DT_INT64 }} ' for name in names)


_POSITIONS = 'output_arg { name: "positions" type: DT_INT64 }'
_STORE = 'input_arg { name: "store" type: DT_VARIANT } '
_VARIANT = 'output_arg { name: "y" type: DT_VARIANT } '
_TYPE = 'attr { name: "T" type: "type" }'

# A store holds one component of many elements. Unlike a tensor list it stays out of compiled code, which
# would stack all of its items at each step of a loop. The rows of a ragged tensor can be read as a store.
EMPTY_STORE = internal("_EmptyStore", _VARIANT + _TYPE)
APPEND = internal("_StoreAppend", _STORE + 'input_arg { name: "item" type_attr: "T" } ' + _VARIANT + _TYPE)
STORE_LENGTH = internal("_StoreLength", _STORE + 'output_arg { name: "length" type: DT_INT64 }')
# The item at a position, or the stacked items at a vector of positions.
STORE_ITEM = internal(
    "_StoreItem", _STORE + _integers("position") + 'output_arg { name: "item" type_attr: "T" } ' + _TYPE
)
STORE_GATHER = internal("_StoreGather", _STORE + _integers("positions") + _VARIANT)

# Passes a position on, and fails with OUT_OF_RANGE unless it is below the length.
CHECK_POSITION = internal("_CheckPosition", _integers("position", "length") + _POSITIONS)
# The seeds of one pass over a dataset that is shuffled anew for each.
PASS_SEEDS = internal(
    "_PassSeeds", _integers("seeds", "earlier_passes") + 'output_arg { name: "own" type: DT_INT64 }'
)
# The positions of `length` elements once `count` of them have left a shuffle buffer, those first.
SHUFFLED_ORDER = internal(
    "_ShuffledOrder", _integers("seeds", "earlier_draws", "length", "buffer_size", "count") + _POSITIONS
)
# The order in which `interleave` gives the elements of datasets that lie end to end, given their ends.
INTERLEAVED_ORDER = internal(
    "_InterleavedOrder", _STORE + _integers("cycle_length", "block_length") + _POSITIONS
)
# Pads the items of a store to a shape, in which -1 stands for the largest size, and stacks them.
PADDED_STACK = internal(
    "_PaddedStack",
    _STORE
    + _integers("shape")
    + 'input_arg { name: "padding" type_attr: "T" } output_arg { name: "batch" type_attr: "T" } '
    + _TYPE,
)
