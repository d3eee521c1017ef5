"""Tells which tensors ONNX Runtime holds as planes, one for each channel, as its windows leave them.

Between two convolutions it keeps the planes in blocks of channels. An op that it lacks for that layout costs
a copy out of it and another back, which together can take longer than a light convolution.
"""

import functools
from collections.abc import Callable, Sequence

from fnmesh_worker.onnx.values import Dim, Value

_MOST_STEPS_TO_WINDOW = 16
_WINDOWS = frozenset({"Conv", "MaxPool", "AveragePool"})
# The ops of normalizations, activations and residual connections.
_PIXEL_BY_PIXEL = frozenset({
    "Add", "Sub", "Mul", "Div", "Max", "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "Tanh",
    "com.microsoft.Gelu",
})  # fmt: skip


def channel_axis(x: Value) -> int | None:
    """Returns the axis of the channels, if a tensor is the result of windows or follows from those closely.

    A window's result exists only if the window fitted. So no axis of such a tensor but its first can be
    empty, even if a check has failed.
    """

    @functools.cache  # or a chain of residual connections would take exponential time
    def search(value: Value, steps: int) -> int | None:
        return _from_operands(value, lambda operand: search(operand, steps - 1)) if steps else None

    return search(x, _MOST_STEPS_TO_WINDOW)


def _from_operands(x: Value, axis_of: Callable[[Value], int | None]) -> int | None:
    if x.dims is None or (node := x.node) is None:
        return None
    if node.op in _WINDOWS:
        return 1 if _are_positive(x.dims[1:2]) else None
    if node.op == "Transpose" and node.attrs["perm"][0] == 0:
        axis = axis_of(node.inputs[0])
        return None if axis is None else list(node.attrs["perm"]).index(axis)
    if node.op == "Concat":
        # ONNX Runtime takes the shape from a part that is not empty.
        along: int = node.attrs["axis"]
        return along if along in map(axis_of, node.inputs) else None
    if node.op not in _PIXEL_BY_PIXEL:
        return None
    found = None
    # A broadcast is empty only along an axis where one of its operands is.
    for own in node.inputs:
        if own.dims is None:
            return None
        if own.ndim == x.ndim and (axis := axis_of(own)) is not None:
            found = found or axis
        elif not _are_positive(own.dims[1 - x.ndim :]):
            return None
    return found


def _are_positive(dims: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) and dim > 0 for dim in dims)
