"""Recognises a dilated convolution that was written as a plain one between two shuffles of the pixels.

`tf.nn.convolution`, and so Keras, moves the pixels that one window sees into images of their own, with
SpaceToBatchND. BatchToSpaceND moves the results back. ONNX's own dilation needs neither copy.
"""

from collections.abc import Sequence

from fnmesh_worker.kernels.arrays.padding import margins_form
from fnmesh_worker.kernels.arrays.reshaping import squeeze_form
from fnmesh_worker.kernels.nn.window_forms import OpenWindow, from_channels_first, to_channels_first
from fnmesh_worker.kernels.nn.windows import DataFormat
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.builder import OnnxNode
from fnmesh_worker.onnx.values import Dim, Value, before_squeeze

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def as_dilated(y: Value, blocks: Sequence[int], crops: Sequence[Sequence[Dim]]) -> Value | None:
    """Returns what BatchToSpaceND makes of `y`, if that is such a convolution's result."""
    is_1d = before_squeeze(y) is not None and y.source[0] == "Squeeze"
    images = y.source[1][0] if is_1d else y
    if len(blocks) != y.ndim - 2 or (convolution := _plain_convolution(images)) is None:
        return None
    shuffled = images.source[1][0]
    if is_1d:
        if shuffled.source[0] != "ExpandDims" or shuffled.source[1][1].known not in (1, -3):
            return None
        shuffled = shuffled.source[1][0]
    if shuffled.source[0] != "SpaceToBatchND":
        return None
    x, block_shape, paddings = shuffled.source[1]
    # What is cropped afterwards need not be padded before.
    pads = [
        (before - front, after - back)
        for (before, after), (front, back) in zip(margins_form(paddings, len(block_shape.known)), crops)
    ]
    widths = tuple((a, b) for a, b in pads if isinstance(a, int) and isinstance(b, int) and min(a, b) >= 0)
    if block_shape.known.tolist() != list(blocks) or len(widths) < len(pads):
        return None
    if is_1d:
        x, widths, blocks = ox.with_new_axes(x, [1]), ((0, 0), *widths), [1, *blocks]
    layout, attrs = DataFormat(len(blocks)), convolution.attrs
    window = OpenWindow.over(x.shape[1:-1], attrs["kernel_shape"], attrs["strides"], widths, tuple(blocks))
    planes = window.convolve(to_channels_first(x, layout), convolution.inputs[1], attrs["group"])
    result = from_channels_first(planes, layout)
    return squeeze_form(result, squeeze_dims=(1,)) if is_1d else result


def _plain_convolution(y: Value) -> OnnxNode | None:
    """Returns the node of a convolution with its channels last, and no padding, strides or dilation."""
    if y.source[0] not in _CONVOLUTIONS or y.node is None or y.node.op != "Transpose":
        return None
    node: OnnxNode | None = y.node.inputs[0].node
    if node is None or node.op != "Conv" or "pads" not in node.attrs:
        return None
    steps = *node.attrs["strides"], *node.attrs["dilations"]
    return node if max(steps) == 1 and not any(node.attrs["pads"]) else None
