"""Masks the scores of an attention layer by a minimum, which takes a quarter of the time of ONNX's Where."""

from collections.abc import Iterable

import numpy as np

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.axes import PRODUCTS
from fnmesh_worker.onnx.builder import BUILDER, OnnxNode
from fnmesh_worker.onnx.values import FLOAT32, Value, constant

# Keras gives this to a masked score. A run fails if a real score could be as low.
_HIGHEST_FILL = -1e9


def mask_by_minimum(nodes: Iterable[OnnxNode]) -> None:
    """Rewrites the graph being built. It may add conditions, and nodes that come after their users."""
    root = BUILDER.get().root
    for softmax in nodes:
        if softmax.op != "Softmax" or (where := softmax.inputs[0].node) is None:
            continue
        if where.op != "Where" or where.scope is not root or where.outputs[0].dims is None:
            continue
        mask, *choices = where.inputs
        for scores, fill in (choices, choices[::-1]):
            if _is_scaled_product(scores) and _is_fill(fill):
                if mask.node is not None and mask.node.op == "Expand" and mask.dims == scores.dims:
                    mask = mask.node.inputs[0]
                limits = [fill if own is fill else constant(np.inf, FLOAT32) for own in choices]
                # All layers share this. A broadcast of whole matrices is quicker than one of rows.
                limit = arrays.where(mask, *limits) + arrays.full(scores.shape[-2:], 0, FLOAT32)
                arrays.require_norm_below(scores, -_HIGHEST_FILL)
                where.op, where.inputs = "Min", [scores, limit]


def _is_fill(x: Value) -> bool:
    return x.known is not None and x.dims == () and bool(x.known <= _HIGHEST_FILL)


def _is_scaled_product(x: Value) -> bool:
    """Other scores may have been masked already, and would then always fail the run."""
    if x.node is not None and x.node.op in ("Mul", "Div") and x.node.inputs[1].known is not None:
        x = x.node.inputs[0]
    return x.dtype == FLOAT32 and x.node is not None and x.node.op in PRODUCTS
