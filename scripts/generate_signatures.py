"""Regenerates a table of op signatures from the installed TensorFlow's registry."""

import argparse
import importlib
from pathlib import Path

from google.protobuf import text_format
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python.client import pywrap_tf_session as c_api

TABLE = Path(__file__).resolve().parents[1] / "graph/fnmesh_graph/signatures.txt"
# The libraries whose own ops have a table each.
LIBRARY_TABLES = {
    "tensorflow_text": TABLE.with_name("text_signatures.txt"),
    "ydf_tf": TABLE.with_name("forest_signatures.txt"),
}


def rows() -> list[str]:
    """One line for each public op: its name, a space, and the rest of its OpDef as text."""
    lines = []
    for op in OpList.FromString(c_api.TF_GetBuffer(c_api.TF_GetAllOpList())).op:
        name = op.name
        for field in ("name", "summary", "description", "deprecation"):
            op.ClearField(field)
        for part in (*op.input_arg, *op.output_arg, *op.attr):
            part.ClearField("description")
        for output in op.output_arg:
            output.ClearField("experimental_full_type")
        if not name.startswith("_"):
            text = text_format.MessageToString(op, as_one_line=True, use_short_repeated_primitives=True)
            lines.append(f"{name} {text}\n")
    return sorted(lines)


def rows_added_by(library: str) -> list[str]:
    known = set(rows())
    importlib.import_module(library)
    return [row for row in rows() if row not in known]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path)
    parser.add_argument(
        "--library", choices=LIBRARY_TABLES, help="list only the ops that importing this adds"
    )
    options = parser.parse_args()
    found = rows_added_by(options.library) if options.library else rows()
    (options.out or LIBRARY_TABLES.get(options.library, TABLE)).write_text("".join(found))
