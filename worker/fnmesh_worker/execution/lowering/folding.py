"""Works out, while a graph is lowered, the nodes whose inputs are constants or the sizes of tensors."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fnmesh_graph.graph import Node
from fnmesh_worker.execution import analysis
from fnmesh_worker.kernels.registry import Backend, BoundKernel
from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.values import INT32, Dim, Size, Value, constant, is_natural, require

# A constant is kept as long as its session, so folding must not make a large one out of small ones.
_LARGEST_NEW_CONSTANT = 1 << 14
_LARGEST_INT32 = (1 << 31) - 1

# They only move elements, so their kernels also work on arrays of sizes. Each has its inputs that are data.
_MOVERS: dict[str, Callable[[int], range]] = {
    **dict.fromkeys(
        ("StridedSlice", "Slice", "GatherV2", "Reshape", "ExpandDims", "Squeeze", "Unpack", "ReverseV2"),
        lambda count: range(1),
    ),
    "Pack": lambda count: range(count),
    "ConcatV2": lambda count: range(count - 1),
    "DynamicStitch": lambda count: range(count // 2, count),
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Dim]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": arrays.maximum,
    "Minimum": arrays.minimum,
}
_GROWING = ("Add", "AddV2", "Mul", "Prod")


def fold_constants(node: Node, kernel: BoundKernel, inputs: list[Any]) -> list[Value] | None:
    """Returns the node's outputs as constants, or None if they must be computed when the graph runs."""
    if not all(isinstance(value, Value) and value.known is not None for value in inputs):
        return None
    if kernel.backend is Backend.XLA or not (analysis.is_pure(node) or node.op == "ReadVariableOp"):
        return None
    given = [value.known for value in inputs]
    limit = max(_LARGEST_NEW_CONSTANT, sum(array.size for array in given))
    if any(analysis.volume(given[slot]) > limit for slot in kernel.static):
        return None
    outputs = kernel(np, given)
    if given and not all(isinstance(output, np.ndarray) and output.size <= limit for output in outputs):
        return None
    return [*map(constant, outputs)] if all(isinstance(output, np.ndarray) for output in outputs) else None


def fold_sizes(node: Node, kernel: BoundKernel, inputs: list[Any]) -> list[Value] | None:
    """Returns the outputs of a node that rearranges or combines sizes, so that each size keeps its
    identity.
    """
    if not node.dtypes or node.dtypes[0].kind != "i" or node.dtypes[0].itemsize < 4:
        return None
    data = _MOVERS[node.op](len(inputs)) if node.op in _MOVERS else range(1 + (node.op in _ARITHMETIC))
    if not inputs or not all(_is_few(x) if slot in data else _is_known(x) for slot, x in enumerate(inputs)):
        return None
    is_safe = _is_safe_dividend if node.op == "FloorMod" else _is_safe_operand
    if node.op in _MOVERS:
        if not any(_is_followed(inputs[slot]) for slot in data):
            return None
        moved = [arrays.elements_of(x) if slot in data else x.known for slot, x in enumerate(inputs)]
        outputs = kernel.untyped(np, moved)
    elif all(_is_followed(x) and all(map(is_safe, arrays.elements_of(x).flat)) for x in inputs):
        outputs = _combined(node, [*map(arrays.elements_of, inputs)])
    else:
        return None
    elements = [np.array(output, object) for output in outputs]
    if not elements or not all(isinstance(dim, int | Size) for array in elements for dim in array.flat):
        return None
    if node.op in _GROWING and node.dtypes[0] == INT32:
        # Sizes are int64, and so would not wrap around where the node's own result does.
        for dim in filter(_has_grown, elements[0].flat):
            require(dim <= _LARGEST_INT32)
            require(dim >= -_LARGEST_INT32)
    return [arrays.from_elements(array, dtype) for array, dtype in zip(elements, node.dtypes)]


def _combined(node: Node, operands: list[Any]) -> list[Any]:
    if node.op == "Cast":
        return operands
    if node.op == "Prod" and operands[0].ndim == 1 and operands[1].ravel().tolist() in ([0], [-1]):
        product = math.prod(operands[0])
        return [[product] if node.attrs["keep_dims"] else product]
    if node.op not in _ARITHMETIC:
        return []
    if node.op.startswith("Floor") and not all(isinstance(y, int) and y > 0 for y in operands[1].flat):
        return []
    return [_vectorized(node.op)(*operands)]


@functools.cache
def _vectorized(op: str) -> Any:
    return np.frompyfunc(_ARITHMETIC[op], 2, 1)


def _is_few(x: Any) -> bool:
    if not isinstance(x, Value) or x.dtype.kind != "i" or x.dims is None:
        return False
    return all(isinstance(dim, int) for dim in x.dims) and 0 <= arrays.fixed(x.size) <= arrays.MOST_ELEMENTS


def _is_known(x: Any) -> bool:
    return isinstance(x, Value) and x.known is not None


def _is_followed(x: Value) -> bool:
    return x.known is not None or x.elements is not None


def _has_grown(dim: Dim) -> bool:
    """Returns whether a size is a product or a sum of others, and not just a little more than an axis."""
    node = (dim.shifted or (dim, 0))[0].value.node if isinstance(dim, Size) else None
    return node is not None and node.op in ("Add", "Mul")


def _is_safe_operand(dim: Dim) -> bool:
    """Returns whether it is a size or a small number. Any other may already have wrapped around."""
    return abs(dim) < 1 << 16 if isinstance(dim, int) else is_natural(dim)


def _is_safe_dividend(dim: Dim) -> bool:
    """A constant less a size may be negative, but its remainder is not. `-size % block` pads to a block."""
    if isinstance(dim, int) or dim.is_natural or (node := dim.value.node) is None or node.op != "Sub":
        return _is_safe_operand(dim)
    number, size = node.inputs[0].known, node.inputs[1].as_size
    return number is not None and size is not None and _is_safe_operand(number.item()) and size.is_natural
