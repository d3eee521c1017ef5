"""Computes only the pixels that a strided pointwise convolution reads.

A stage of ResNet50 ends in a block whose result is read only at every other row and column. Moving that
stride back into the block's own convolutions saves a tenth of the network's work.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from fnmesh_protos.onnx import model_pb2 as pb
from fnmesh_worker.onnx.editing.merging import names_used
from fnmesh_worker.onnx.editing.messages import ints, make_node
from fnmesh_worker.onnx.values import FLOAT32, Dims, Value

# For each axis of a batch of images, the distance between the places that are read.
_Steps: TypeAlias = tuple[int, ...]

_EVERY_PIXEL: _Steps = (1, 1, 1, 1)
_PER_PIXEL = frozenset({"Add", "Mul", "Relu", "Clip"})


def hoist_strides(graph: pb.Graph, values: Mapping[str, Value]) -> None:
    """Edits a graph, whose tensors are given by name."""
    if not any(node.op_type == "Conv" and _reads(node, _EVERY_PIXEL) for node in graph.node):
        return
    images = _images(graph, values)
    subsampled = _find_subsampled(graph, values, images)
    for position, node in reversed(list(enumerate(graph.node))):
        steps = subsampled.get(node.output[0], _EVERY_PIXEL)
        if node.op_type == "Conv":
            strides = ints(node, "strides")
            if node.input[0] in subsampled:
                strides[:] = [1, 1]
            elif steps != _EVERY_PIXEL:
                strides[:] = np.multiply(strides, steps[2:]).tolist()
            continue
        for slot, name in enumerate(node.input if steps != _EVERY_PIXEL else ()):
            if name in images and name not in subsampled:  # something else needs all of it
                node.input[slot] = f"{node.output[0]}/{slot}"
                for new in reversed(_subsampling(name, node.input[slot], _reads(node, steps))):
                    graph.node.insert(position, new)


def _images(graph: pb.Graph, values: Mapping[str, Value]) -> set[str]:
    """Returns the results of convolutions, and what follows from those pixel by pixel.

    None of them is empty, which a pooling would not survive.
    """
    images: set[str] = set()
    for node in graph.node:
        result = values.get(node.output[0])
        if result is None or result.dtype != FLOAT32 or len(result.dims or ()) != len(_EVERY_PIXEL):
            continue
        shapes = {values[name].dims for name in node.input if name in images}
        if (
            node.op_type == "Conv"
            or (node.op_type == "Transpose" and shapes)
            or (node.op_type in _PER_PIXEL and shapes == {result.dims})
        ):
            images.add(node.output[0])
    return images


def _find_subsampled(graph: pb.Graph, values: Mapping[str, Value], images: set[str]) -> dict[str, _Steps]:
    """Returns the images that every user reads at the same steps, and that can be computed at those alone."""
    uses = Counter(names_used(graph))
    reads: dict[str, Counter[_Steps]] = defaultdict(Counter)
    found: dict[str, _Steps] = {}
    for node in reversed(graph.node):
        result = node.output[0]
        for steps, count in reads[result].items():
            if result not in images or count < uses[result]:
                continue
            if node.op_type == "Conv":
                can_skip = steps[:2] == (1, 1) and bool(ints(node, "pads"))
            else:
                others = (values[name].dims for name in node.input if name and name not in images)
                can_skip = all(_is_broadcast(shape, steps) for shape in others)
            if can_skip:
                found[result] = steps
        if read := _reads(node, found.get(result, _EVERY_PIXEL)):
            for name in node.input[: 1 if node.op_type == "Conv" else None]:
                reads[name][read] += 1
    for node in graph.node:  # nothing is saved unless the steps reach a convolution
        if node.op_type != "Conv" and found.keys().isdisjoint(node.input):
            found.pop(node.output[0], None)
    return found


def _reads(node: pb.Node, wanted: _Steps) -> _Steps:
    """Returns the steps at which a node reads an image for the wanted pixels, or () if it reads them all."""
    if node.op_type == "Conv":
        strides = ints(node, "strides")
        if ints(node, "kernel_shape") != [1, 1] or ints(node, "pads") != [0] * 4:
            return ()
        wanted = (1, 1, strides[0] * wanted[2], strides[1] * wanted[3])
    elif node.op_type == "Transpose" and wanted != _EVERY_PIXEL:
        wanted = tuple(wanted[axis] for axis in np.argsort(ints(node, "perm")))
    return () if wanted == _EVERY_PIXEL else wanted


def _is_broadcast(shape: Dims | None, steps: _Steps) -> bool:
    """Returns whether an operand is the same all along the axes that have steps."""
    return shape is not None and all(1 in pair for pair in zip(reversed(shape), reversed(steps)))


def _subsampling(source: str, result: str, steps: _Steps) -> list[pb.Node]:
    """Returns a pooling of single pixels. Unlike a slice, it keeps the layout that a convolution gave."""
    order = sorted(range(len(steps)), key=lambda axis: steps[axis] > 1)
    planes, pooled = f"{result}/planes", f"{result}/pooled"
    strides = [steps[axis] for axis in order[2:]]
    return [
        make_node("Transpose", source, planes, perm=order),
        make_node("AveragePool", planes, pooled, kernel_shape=[1, 1], strides=strides),
        make_node("Transpose", pooled, result, perm=np.argsort(order).tolist()),
    ]
