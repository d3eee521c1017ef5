"""Ops that move a large variable in and out of a worker, a block of rows at a time."""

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
