"""Regenerates the table of op signatures from the installed TensorFlow's registry.

Usage: python scripts/generate_signatures.py [OUT]
"""

import sys
from pathlib import Path

from google.protobuf import text_format
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python.client import pywrap_tf_session as c_api

TABLE = Path(__file__).resolve().parents[1] / "graph/fnmesh_graph/signatures.txt"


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


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else TABLE).write_text("".join(rows()))
