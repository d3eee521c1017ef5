"""Judges whether a step runs often enough to repay its compilation by XLA.

Compiling a small step takes as long as running several hundred, and then saves about a seventh of each. The
engine for shapes that vary is ready at once.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fnmesh_graph import ops
from fnmesh_protos import literals
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary

FEW_STEPS = 500
# XLA gains more on a larger step, since it fuses the passes over each tensor. Slots count as variables.
_MOST_ELEMENTS, _MOST_BATCH_BYTES = 2 << 20, 64 << 10
_MOST_INFERRED_BYTES = 1 << 20


def gains_little(library: FunctionDefLibrary, tensors: Sequence[Any], captures: Sequence[Any]) -> bool:
    """Returns whether a step runs about as fast without XLA.

    Inference does in a model of any size that has no convolution. Any other step must be small, and must
    not train a convolution.
    """
    nodes = [node for function in library.function for node in function.node_def]
    batch_bytes = sum(literals.to_array(tensor).nbytes for tensor in tensors)
    if not any("Conv" in node.op or ops.is_backward(node.name) for node in nodes):
        return batch_bytes <= _MOST_INFERRED_BYTES
    shapes = (capture.shape for capture in captures if isinstance(capture, tf.Variable))
    return (
        batch_bytes <= _MOST_BATCH_BYTES
        and sum(shape.num_elements() or math.inf for shape in shapes) <= _MOST_ELEMENTS
        and not any("Backprop" in node.op for node in nodes)
    )
