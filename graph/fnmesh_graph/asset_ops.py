"""Ops that take the bytes of a file where TensorFlow's take its name, since no kernel opens a file."""

import re

from fnmesh_graph import signatures

# InitializeTableFromTextFileV2 with the file's bytes in place of its name.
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

# SimpleMLLoadModelFromPathWithHandle with the files of a decision forest in place of their folder.
LOAD_FOREST = "_LoadForest"
# The names of those files, after the prefix that they share.
FOREST_FILE = re.compile(r"done|data_spec\.pb|[a-z_]*header\.pb|nodes-[0-9]{5}-of-[0-9]{5}")

signatures.declare(
    LOAD_FOREST,
    """
    input_arg { name: "model_handle" type: DT_RESOURCE }
    input_arg { name: "contents" type: DT_STRING number_attr: "N" }
    attr { name: "N" type: "int" }
    attr { name: "names" type: "list(string)" }
    is_stateful: true
    """,
)
