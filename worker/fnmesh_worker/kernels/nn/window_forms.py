"""The geometry of a sliding window for ONNX forms, whose inputs have open sizes and their channels first."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fnmesh_worker.kernels.nn.windows import DataFormat, Shape
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.host_calls import ensure_positive
from fnmesh_worker.onnx.planes import channel_axis
from fnmesh_worker.onnx.values import INT64, Dim, Value, as_vector, constant, elementwise, emit, require

_MOST_STEPS_BACK = 10


def to_channels_first(x: Value, layout: DataFormat) -> Value:
    layout.ordered(x.shape, "the input")
    return x if layout.channels_first else ox.transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def from_channels_first(y: Value, layout: DataFormat) -> Value:
    return y if layout.channels_first else ox.transpose(y, [0, *range(2, y.ndim), 1])


def lies_channels_last(x: Value) -> bool:
    """Returns whether a tensor comes from an op that ONNX Runtime cannot turn to work channels first."""
    for _ in range(_MOST_STEPS_BACK):
        if x.node is None or x.node.op in ("MatMul", "Loop", "If"):
            return False
        if x.node.op == "Transpose":  # only one that puts the channels last can be undone
            order = tuple(x.node.attrs["perm"])
            return order != (0, *range(2, len(order)), 1)
        if x.node.op in ("Gather", "LayerNormalization"):
            return True
        x = max((own for own in x.node.inputs if own is not None), key=lambda own: len(own.dims or ()))
    return False


def without_padding(x: Value, layout: DataFormat, padding: str, explicit: Shape) -> tuple[Value, str, Shape]:
    """Returns an input before the zeros that a Pad put around it, and the padding that then does the same."""
    op, operands = x.source
    if op == "Pad" and padding == "VALID" and operands[1].known is not None and operands[0].dtype == x.dtype:
        batch, *_, channels = layout.ordered(operands[1].known.tolist(), "the input")
        if not any(batch + channels):
            return operands[0], "EXPLICIT", tuple(operands[1].known.ravel().tolist())
    return x, padding, explicit


@dataclass(frozen=True)
class OpenWindow:
    sizes: Shape
    strides: Shape
    dilations: Shape
    pads: list[tuple[Dim, Dim]]
    outputs: list[Dim]

    @classmethod
    def over(
        cls,
        inputs: Sequence[Dim],
        sizes: Shape,
        strides: Shape,
        padding: str | tuple[tuple[int, int], ...],
        dilations: Shape | None = None,
    ) -> "OpenWindow":
        """Lays the window over an input. The window must fit the input at least once."""
        dilations = dilations or (1,) * len(sizes)
        require(min(*sizes, *strides, *dilations) >= 1)
        pads: list[tuple[Dim, Dim]] = []
        outputs = []
        for axis, (length, size, stride, dilation) in enumerate(zip(inputs, sizes, strides, dilations)):
            reach = (size - 1) * dilation + 1
            if padding == "SAME":
                outputs.append((length + (stride - 1)) // stride)
                missing = 0 if reach == 1 else ox.maximum((outputs[-1] - 1) * stride + reach - length, 0)
                pads.append((missing // 2, missing - missing // 2))
            else:
                pads.append((0, 0) if isinstance(padding, str) else padding[axis])
                outputs.append(ox.maximum(length + (sum(pads[-1]) - reach + stride), 0) // stride)
            require(outputs[-1] >= 1)
        return cls(sizes, strides, dilations, pads, outputs)

    def checked(self, x: Value) -> Value:
        """Returns the input for an ONNX op over this window. The op would crash if it did not fit."""
        is_sure = ensure_positive(x, self.outputs) or (self._fits_one_pixel() and channel_axis(x) is not None)
        return x if is_sure else ox.after_checks(x)

    def convolve(self, x: Value, filters: Value, groups: int) -> Value:
        """Applies filters of shape [output channels, input channels of a group, *window]."""
        if not self._has_attrs():
            unpadded = replace(self, pads=[(0, 0)] * len(self.pads))
            return unpadded.convolve(ox.pad(x, [(0, 0), (0, 0), *self.pads]), filters, groups)
        shape = [x.shape[0], filters.shape[0], *self.outputs]
        return emit("Conv", [self.checked(x), filters], shape, group=groups, **self.attrs())

    def attrs(self) -> dict[str, Any]:
        """Returns the attributes of an ONNX convolution or pool."""
        require(self._has_attrs())
        attrs = {"kernel_shape": self.sizes, "strides": self.strides, "dilations": self.dilations}
        if self._has_fixed_pads():
            befores, afters = zip(*self.pads)
            return {**attrs, "pads": befores + afters}
        return {**attrs, "auto_pad": "SAME_UPPER"}

    def _fits_one_pixel(self) -> bool:
        """Returns whether the padding makes it fit any image. Padding of an open size is SAME, which does."""
        return not self._has_fixed_pads() or all(
            sum(pair) >= (size - 1) * dilation
            for pair, size, dilation in zip(self.pads, self.sizes, self.dilations)
        )

    def _has_fixed_pads(self) -> bool:
        return all(isinstance(width, int) for pair in self.pads for width in pair)

    def _has_attrs(self) -> bool:
        """ONNX Runtime works out the same padding, except where the window is dilated or leaves gaps."""
        is_dense = max(self.dilations) == 1 and all(map(operator.ge, self.sizes, self.strides))
        return is_dense or self._has_fixed_pads()

    def mirrored(self, inputs: Sequence[Dim]) -> "OpenWindow | None":
        """Returns the window in which flipped filters transpose a convolution over this one, if any."""
        pads = [(size - 1 - before, size - 1 - after) for size, (before, after) in zip(self.sizes, self.pads)]
        is_padding = all(isinstance(width, int) and width >= 0 for pair in pads for width in pair)
        if max(self.strides + self.dilations) > 1 or not is_padding:
            return None
        return replace(self, pads=pads, outputs=list(inputs))

    def patches(self, x: Value, taps: Sequence[int], fill: Value | None = None) -> Value:
        """Returns what some taps see of an input with its channels last, as [batch, stops, taps * channels].

        The taps are numbered in row-major order.
        """
        padded = ox.pad(x, [(0, 0), *self.pads, (0, 0)], fill)
        batch, *lengths, channels = padded.shape
        pixels = ox.reshape(padded, [batch, math.prod(lengths), channels])
        if max(self.sizes + self.strides) == 1:
            return pixels
        starts, offsets = constant(0, INT64), constant([0], INT64)
        for axis, indices in enumerate(np.unravel_index(taps, self.sizes)):
            length, stops = as_vector(lengths[axis]), ox.arange(self.outputs[axis]) * self.strides[axis]
            starts = ox.with_new_axes(starts, [axis]) * length + stops
            offsets = offsets * length + constant(indices * self.dilations[axis], INT64)
        count = math.prod(self.outputs)
        # Unlike a slice, a gather copies once for all axes, and uses every thread.
        seen = ox.take(pixels, ox.reshape(starts, [count, 1]) + offsets, 1)
        return ox.reshape(seen, [batch, count, len(taps) * channels])

    def untiled(self, parts: Sequence[Value], inputs: Sequence[Dim]) -> Value:
        """Undoes `patches` for windows that tile the input, given a [batch, stops, channels] for each tap.

        A place that no window covers gets zeros.
        """
        batch, stops, channels = parts[0].shape
        zeros_at, numbers = as_vector(stops * len(parts)), constant(0, INT64)
        for axis, (length, size, (before, _)) in enumerate(zip(inputs, self.sizes, self.pads)):
            places = ox.arange(length) + as_vector(before)
            stop = places / size
            per_tap = as_vector(stops * math.prod(self.sizes[axis + 1 :]))
            own = (places - stop * size) * per_tap + stop * as_vector(math.prod(self.outputs[axis + 1 :]))
            is_covered = stop < as_vector(self.outputs[axis])
            numbers = ox.with_new_axes(numbers, [axis]) + ox.where(is_covered, own, zeros_at)
        joined = ox.concat([*parts, ox.full([batch, 1, channels], 0, parts[0].dtype)], 1)
        return ox.take(joined, elementwise("Min", numbers, zeros_at), 1)
