"""Finds the keys that a mask hides from every query of an attention layer.

A mask lowers a score, and BERT's does so by only 10,000. That hides a key only if no score can make up for
it. So the scores are bounded from the weights alone, as they can be when the queries and the keys are
projections of a layer normalization.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.axes import PRODUCTS
from fnmesh_worker.onnx.builder import OnnxNode
from fnmesh_worker.onnx.unpadding.dataflow import Dataflow, with_rank
from fnmesh_worker.onnx.values import FLOAT32, Value, constant, elementwise

# A key that is lowered this far scores at least 100 less than a clear one, and exp(-100) is zero.
_LARGEST_SCORE, _HIDDEN_BELOW, _CLEAR_ABOVE = 4400, -9000.0, -100.0


class MaskedAttention(NamedTuple):
    weights: Value  # of shape [sequence, head, query, key]
    scores: OnnxNode  # the product of the queries and the keys
    key_axis: int  # the axis of its second input along which the keys lie
    visible: Value  # booleans that broadcast to [sequence, key], for the keys that are not hidden
    keyless: Value  # the same for the queries that have no clear key, and so may attend to any


def masked_attention(weights: Value, flow: Dataflow) -> MaskedAttention | None:
    """Recognises the weights of an attention layer, whose shape is [sequence, head, query, key]."""
    softmax = weights.node
    if softmax is not None and softmax.op == "Where" and arrays.is_zeros(softmax.inputs[2]):
        softmax = softmax.inputs[1].node  # Keras masks the weights a second time
    if softmax is None or softmax.op != "Softmax" or weights.dtype != FLOAT32 or weights.ndim != 4:
        return None
    x, masking = softmax.inputs[0], []
    while flow.uses[x] == 1 and x.node is not None and (scores := _before_mask(x.node, flow)) is not None:
        masking.append(x.node)
        x = scores
    factor, x = _before_scaling(x, flow)
    product = x.node
    if not masking or flow.uses[x] != 1 or product is None or product.op not in PRODUCTS:
        return None
    key_axis = 2 if product.attrs.get("transB") else 3
    if product.attrs.get("transA") or not all(operand.ndim == 4 for operand in product.inputs):
        return None
    bias = _bias(masking, flow)
    if bias.shape[-1] == 1:  # it treats all keys alike
        return None
    queries, keys = _head_norms(product.inputs[0], 2), _head_norms(product.inputs[1], key_axis)
    if queries is None or keys is None or not np.all(abs(factor) * queries * keys <= _LARGEST_SCORE):
        return None
    keyless = ~(arrays.reduce("ReduceMax", bias, [3]) > _CLEAR_ABOVE)
    visible = arrays.any_along(~(bias < _HIDDEN_BELOW), [1, 2])
    return MaskedAttention(weights, product, key_axis, visible, arrays.any_along(keyless, [1]))


def _before_mask(node: OnnxNode, flow: Dataflow) -> Value | None:
    """Returns the scores that a node adds a mask to, or replaces by one."""
    for position in {"Add": (0, 1), "Sub": (0,), "Where": (1, 2)}.get(node.op, ()):
        others = [x for at, x in enumerate(node.inputs) if at != position]
        if all(flow.as_mask(x) is not None for x in others):
            scores: Value = node.inputs[position]
            return scores
    return None


def _bias(masking: Sequence[OnnxNode], flow: Dataflow) -> Value:
    """Returns what the nodes, of which the last comes first, make of scores of zero."""
    bias = constant(0, FLOAT32)
    for node in reversed(masking):
        masks = map(flow.as_mask, node.inputs)
        bias = elementwise(node.op, *(bias if mask is None else mask for mask in masks))
    return with_rank(bias, 4)


def _before_scaling(x: Value, flow: Dataflow | None = None) -> tuple[float, Value]:
    """Returns a constant, and the tensor that it multiplies. With `flow`, nothing else uses the product."""
    factor = 1.0
    while x.node is not None and x.node.op in ("Mul", "Div") and (flow is None or flow.uses[x] == 1):
        operands = x.node.inputs
        scaled, number = operands[::-1] if x.node.op == "Mul" and operands[0].known is not None else operands
        if number.known is None or number.ndim or not number.known:
            break
        factor, x = factor * float(number.known) ** (1 if x.node.op == "Mul" else -1), scaled
    return factor, x


def _head_norms(x: Value, token_axis: int) -> Tensor | None:
    """Returns for each head a bound on the norm of a token's vector, if the weights give one."""
    axes = [0, 2, 1, 3] if token_axis == 2 else [0, 3, 1, 2]  # of the sequence, token, head and feature
    factor, x = _before_scaling(x)
    while x.node is not None and x.node.op == "Transpose":
        axes = [x.node.attrs["perm"][axis] for axis in axes]
        scale, x = _before_scaling(x.node.inputs[0])
        factor *= scale
    heads, width = x.shape[2:]
    if axes != [0, 1, 2, 3] or not isinstance(heads, int) or not isinstance(width, int):
        return None
    offsets = np.zeros(heads)
    while True:
        scale, x = _before_scaling(x)
        factor, node = abs(factor * scale), x.node
        if node is not None and node.op == "Add" and _adds_bias(node, heads * width):
            offsets += factor * np.linalg.norm(node.inputs[1].known.reshape(heads, width), axis=1)
        elif node is None or node.op != "Reshape":
            break
        x = node.inputs[0]
    norms = None if node is None or node.op != "MatMul" else _projected_norms(node, heads, width)
    return None if norms is None else offsets + factor * norms


def _adds_bias(node: OnnxNode, size: int) -> bool:
    x, bias = node.inputs
    return bias.known is not None and bias.size == size and bias.shape == x.shape[-bias.ndim :]


def _projected_norms(product: OnnxNode, heads: int, width: int) -> Tensor | None:
    """Bounds the heads of a product of a layer normalization's result and constant weights."""
    x, weights = product.inputs
    while x.node is not None and x.node.op == "Reshape":
        x = x.node.inputs[0]
    if x.node is None or x.node.op != "LayerNormalization":
        return None
    matrix, scale, offset = (value.known for value in (weights, *x.node.inputs[1:]))
    if matrix is None or scale is None or offset is None or matrix.shape != (len(scale), heads * width):
        return None
    by_head = (matrix * scale[:, None]).reshape(len(scale), heads, width).transpose(1, 0, 2)
    gram = (by_head.mT @ by_head).astype(np.float64)  # or its powers could underflow to a bound of zero
    # This is at least the largest singular value, and much quicker to compute.
    stretch = np.linalg.norm(gram @ gram, axis=(1, 2)) ** 0.25
    # Before its scale and its offset, a normalized vector's squares have a mean of at most 1.
    shifts = np.linalg.norm((offset @ matrix).reshape(heads, width), axis=1)
    norms: Tensor = math.sqrt(len(scale)) * stretch + shifts
    return norms
