"""Table ops that TensorFlow lacks."""

from fnmesh_graph import signatures

# InitializeTableFromTextFileV2 with the file's bytes in place of its name: no kernel opens a file.
INITIALIZE_FROM_TEXT = "_InitializeTableFromText"

signatures.declare(
    INITIALIZE_FROM_TEXT,
    r"""
    input_arg { name: "table_handle" type: DT_RESOURCE }
    input_arg { name: "contents" type: DT_STRING }
    attr { name: "key_index" type: "int" has_minimum: true minimum: -2 }
    attr { name: "value_index" type: "int" has_minimum: true minimum: -2 }
    attr { name: "vocab_size" type: "int" default_value { i: -1 } has_minimum: true minimum: -1 }
    attr { name: "delimiter" type: "string" default_value { s: "\t" } }
    attr { name: "offset" type: "int" default_value { i: 0 } }
    is_stateful: true
    """,
)
