"""Judges how often a step must run to repay its compilation by XLA.

Compiling a small step takes as long as running a few hundred, and then saves about a seventh of each. The
engine for shapes that vary is ready at once.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fnmesh_graph import ops
from fnmesh_protos import literals
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary

_MOST_STEPS = 2000
# XLA gains more on a larger step. This bounds the steps times the elements of the variables, slots included.
_MOST_WORK = 3e9
_MOST_BATCH_BYTES, _MOST_INFERRED_BYTES = 64 << 10, 1 << 20
_MOST_CONVOLVED_ELEMENTS = 2 << 20


def uncompiled_steps(library: FunctionDefLibrary, tensors: Sequence[Any], captures: Sequence[Any]) -> float:
    """Returns the most runs of a step that take less time without XLA.

    Inference without a convolution is as fast, in a model of any size. Training a convolution is much slower.
    """
    nodes = [node for function in library.function for node in function.node_def]
    batch_bytes = sum(literals.to_array(tensor).nbytes for tensor in tensors)
    convolves = any("Conv" in node.op for node in nodes)
    if not convolves and not any(ops.is_backward(node.name) for node in nodes):
        return math.inf if batch_bytes <= _MOST_INFERRED_BYTES else 0
    shapes = (capture.shape for capture in captures if isinstance(capture, tf.Variable))
    elements = sum(shape.num_elements() or math.inf for shape in shapes)
    if (
        batch_bytes > _MOST_BATCH_BYTES
        or any("Backprop" in node.op for node in nodes)
        or (convolves and elements > _MOST_CONVOLVED_ELEMENTS)
    ):
        return 0
    return min(_MOST_STEPS, _MOST_WORK / max(elements, 1))
