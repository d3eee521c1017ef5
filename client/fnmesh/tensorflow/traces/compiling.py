"""Judges whether a small step runs often enough to repay its compilation by XLA.

Compiling takes as long as several hundred steps, and then saves about a seventh of each. The engine for
shapes that vary is ready at once.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fnmesh_protos import literals
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary

FEW_STEPS = 500
# XLA gains more on a larger step, since it fuses the passes over each tensor. Slots count as variables.
_MOST_ELEMENTS, _MOST_BATCH_BYTES = 2 << 20, 64 << 10


def is_small(library: FunctionDefLibrary, tensors: Sequence[Any], captures: Sequence[Any]) -> bool:
    """Returns whether a step runs about as fast without XLA, which one that trains convolutions does not."""
    shapes = (capture.shape for capture in captures if isinstance(capture, tf.Variable))
    return (
        sum(literals.to_array(tensor).nbytes for tensor in tensors) <= _MOST_BATCH_BYTES
        and sum(shape.num_elements() or math.inf for shape in shapes) <= _MOST_ELEMENTS
        and not any("Backprop" in node.op for function in library.function for node in function.node_def)
    )
