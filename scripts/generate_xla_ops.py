"""Regenerates the list of ops that the installed TensorFlow can compile with XLA.

Usage: python scripts/generate_xla_ops.py [OUT]
"""

import sys
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework import kernels

TABLE = Path(__file__).resolve().parents[1] / "graph/fnmesh_graph/passes/xla_ops.txt"


def rows() -> list[str]:
    # TensorFlow registers these kernels when it first compiles something.
    tf.function(tf.negative, jit_compile=True)(tf.constant(1))
    registered = kernels.get_all_registered_kernels().kernel
    return sorted({f"{k.op}\n" for k in registered if k.device_type == "XLA_CPU_JIT" and k.op[0] != "_"})


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else TABLE).write_text("".join(rows()))
