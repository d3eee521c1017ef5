"""Follows an axis through an ONNX op that treats the places along it apart from each other."""

import math
from collections.abc import Sequence

from fnmesh_worker.onnx.builder import OnnxNode
from fnmesh_worker.onnx.values import Value

BROADCASTING = frozenset({
    "Abs", "Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu",
    "Equal", "Erf", "Exp", "Expand", "Floor", "Greater", "GreaterOrEqual", "HardSigmoid", "Identity", "IsInf",
    "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow",
    "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Tanh",
    "Where", "com.microsoft.FastGelu", "com.microsoft.Gelu",
})  # fmt: skip
PRODUCTS = frozenset({"MatMul", "com.microsoft.FusedMatMul"})
_PER_IMAGE = frozenset(
    {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize"}
)


def destination(node: OnnxNode, position: int, axis: int, expected: int | None = None) -> int | None:
    """Returns the axis of the output that an axis of an input becomes, or None if the op works along it.

    For a change of shape, it only tests the `expected` axis.
    """
    x, y, attrs = node.inputs[position], node.outputs[0], node.attrs
    aligned: int = axis + y.ndim - x.ndim
    match node.op:
        case op if op in BROADCASTING:
            return aligned
        case "Transpose":
            return list(attrs["perm"]).index(axis)
        case "Reshape" | "Squeeze" | "Unsqueeze":
            return expected if math.prod(x.shape[:axis]) == math.prod(y.shape[:expected]) else None
        case op if op in PRODUCTS:
            is_transposed = attrs.get("transB" if position else "transA", 0)
            inner = x.ndim - 1 - (position != is_transposed)
            return None if axis == inner else aligned if axis < x.ndim - 2 else y.ndim - 2 + position
        case "Gather":
            along: int = attrs["axis"]
            return along + axis if position else None if axis == along else axis if axis < along else aligned
        case "GatherND":
            return axis if axis < (x.ndim - 1 if position else attrs.get("batch_dims", 0)) else None
        case op if op in _PER_IMAGE:
            return 0 if position == axis == 0 and len(node.outputs) == 1 else None
    worked = _worked_axes(node)
    if worked is None or axis in (worked := [own % x.ndim for own in worked]):
        return None
    return axis if y.ndim == x.ndim else axis - sum(own < axis for own in worked)


def _worked_axes(node: OnnxNode) -> Sequence[int] | None:
    """Returns the axes along which an op combines or moves elements, or None if they are not known."""
    match node.op:
        case "Softmax" | "LogSoftmax" | "LayerNormalization" | "TopK":
            return [node.attrs.get("axis", -1)]
        case "Concat" | "Split" | "ArgMax" | "ArgMin" | "GatherElements":
            return [node.attrs["axis"]]
        case "ReduceSum" | "ReduceMean" | "ReduceProd" | "ReduceMin" | "ReduceMax" | "CumSum":
            return _integers(node.inputs[1])
        case "Slice":
            return _integers(node.inputs[3])
        case "Tile":
            return []
        case "Pad" if (widths := _integers(node.inputs[1])) is not None:
            return [at for at, width in enumerate(widths) if width]
    return None


def _integers(value: Value) -> list[int] | None:
    return None if value.known is None else [int(item) for item in value.known.flat]
