"""Ops that move a resource in and out of a worker: a large variable by blocks of rows, and any as bytes."""

from fnmesh_graph.ops import internal

# Makes a variable of `shape` from successive blocks. It can be used once it has its last row.
FILL_ROWS = internal(
    "_FillRows",
    """
    input_arg { name: "resource" type: DT_RESOURCE }
    input_arg { name: "shape" type: DT_INT64 }
    input_arg { name: "start" type: DT_INT64 }
    input_arg { name: "block" type_attr: "dtype" }
    attr { name: "dtype" type: "type" }
    is_stateful: true
    """,
)
READ_ROWS = internal(
    "_ReadRows",
    """
    input_arg { name: "resource" type: DT_RESOURCE }
    input_arg { name: "start" type: DT_INT64 }
    input_arg { name: "stop" type: DT_INT64 }
    output_arg { name: "block" type_attr: "dtype" }
    attr { name: "dtype" type: "type" }
    is_stateful: true
    """,
)
# Gives the state of any resource as a journal keeps it.
PACK_STATE = internal(
    "_PackState",
    """
    input_arg { name: "resource" type: DT_RESOURCE }
    output_arg { name: "layout" type: DT_UINT8 }
    output_arg { name: "payload" type: DT_UINT8 }
    is_stateful: true
    """,
)
