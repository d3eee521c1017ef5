"""The ONNX forms of convolutions and their gradients."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fnmesh_worker.kernels.nn.window_forms import (
    OpenWindow,
    from_channels_first,
    lies_channels_last,
    to_channels_first,
    without_padding,
)
from fnmesh_worker.kernels.nn.windows import DataFormat, Shape
from fnmesh_worker.kernels.registry import onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import INT64, Dim, Value, emit

# A gradient can take a few nodes for each tap, which is a position in the window.
_MOST_TAPS = 128
# The filters' gradient has no other form, and without one it compiles for every shape.
_MOST_PRODUCTS = 256
# Patches with about this many values for each stop keep a product busy, and take little memory.
_PATCH_WIDTH = 320
# A product with fewer columns than this is slow.
_FEWEST_COLUMNS = 64
# ONNX Runtime broadcasts slowly over fewer channels.
_FEWEST_CHANNELS_FOR_PHASES = 32


@dataclass(frozen=True)
class _ConvolutionForm:
    """A convolution and its gradients. ONNX's filters are [output channels, input channels, *window]."""

    layout: DataFormat
    strides: Shape
    dilations: Shape
    padding: str
    explicit_paddings: Shape
    depthwise: bool

    def forward(self, x: Value, filters: Value) -> Value:
        if self._is_pointwise(x, filters) and lies_channels_last(x):
            _, *lengths, channels = self.layout.ordered(x.shape, "the input")
            self._open_plan(channels, lengths, filters.shape)
            return ox.matmul(x, ox.reshape(filters, filters.shape[-2:]))
        x, padding, explicit = without_padding(x, self.layout, self.padding, self.explicit_paddings)
        _, *lengths, channels = self.layout.ordered(x.shape, "the input")
        padded = replace(self, padding=padding, explicit_paddings=explicit)
        grouped, groups, window = padded._open_plan(channels, lengths, filters.shape)
        is_sequence = lengths[:-1] == [1]  # as TensorFlow writes a 1-D convolution
        if is_sequence and groups == 1 and self._suits_products(filters, grouped):
            return _product_of_patches(x, filters, window)
        x = to_channels_first(x, self.layout)
        return from_channels_first(window.convolve(x, _onnx_filters(filters, grouped), groups), self.layout)

    def input_gradient(self, shape: Sequence[Dim], filters: Value, grad: Value) -> Value:
        batch, *lengths, channels = self.layout.ordered(shape, "the input")
        grouped, groups, window = self._open_plan(channels, lengths, filters.shape)
        wanted = [batch, *window.outputs, grouped[-1]]
        values.require_equal(self.layout.ordered(grad.shape, "the gradient"), wanted)
        for length in lengths:
            values.require(length >= 1)  # which the window does not ensure, since padding alone can fill it
        mirror = window.mirrored(lengths)
        if mirror is not None and groups == 1 and self._suits_products(filters, grouped):
            return _product_of_patches(grad, _flipped(filters, grouped, groups), mirror)
        if self._suits_phases(grouped, groups, window):
            return _depthwise_by_phase(grad, ox.reshape(filters, grouped), window, lengths)
        grad = window.checked(to_channels_first(grad, self.layout))
        if mirror is not None:
            # ONNX Runtime's Conv is up to several times as fast as its ConvTranspose.
            flipped = _flipped(filters, grouped, groups)
            weights = _onnx_filters(flipped, tuple(map(ox.fixed, flipped.shape)))
            return from_channels_first(mirror.convolve(grad, weights, groups), self.layout)
        spread = emit(
            "ConvTranspose",
            [grad, _onnx_filters(filters, grouped)],
            [batch, channels, *[None] * len(lengths)],
            group=groups,
            strides=window.strides,
            dilations=window.dilations,
        )
        # This cuts off the padding, and adds zeros for what the last stop did not reach.
        edges = [
            (0 - before, n + before - full)
            for n, (before, _), full in zip(lengths, window.pads, spread.shape[2:])
        ]
        return from_channels_first(
            ox.pad(spread, [(0, 0), (0, 0), *edges], shape=[batch, channels, *lengths]), self.layout
        )

    def filter_gradient(self, x: Value, shape: Sequence[Dim], grad: Value) -> Value:
        if self.layout.channels_first:
            x, grad = (
                from_channels_first(value, DataFormat(self.layout.spatial_rank)) for value in (x, grad)
            )
        batch, *lengths, channels = x.shape
        grouped, groups, window = self._open_plan(channels, lengths, shape)
        values.require_equal(grad.shape, [batch, *window.outputs, grouped[-1]])
        taps = math.prod(window.sizes)
        if groups == 1:
            reads, writes = grouped[-2:]
            values.require(len(runs := _runs(taps, reads)) <= _MOST_PRODUCTS)
            parts = [_dense_gradient(window.patches(x, run), grad, len(run) * reads, writes) for run in runs]
        else:
            values.require(taps <= _MOST_PRODUCTS)
            seen = (ox.reshape(window.patches(x, [tap]), [*grad.shape[:-1], channels]) for tap in range(taps))
            parts = [_grouped_gradient(own, grad, groups) for own in seen]
        return ox.reshape(ox.concat(parts, 0), shape)

    def _suits_products(self, filters: Value, grouped: Shape) -> bool:
        """Returns whether products of patches beat ONNX Runtime's Conv, which packs only constant filters."""
        is_wide = grouped[-2] >= _FEWEST_COLUMNS and math.prod(grouped[:-2]) <= _MOST_TAPS
        return is_wide and filters.known is None and not self.layout.channels_first

    def _suits_phases(self, grouped: Shape, groups: int, window: OpenWindow) -> bool:
        """Returns whether a strided convolution has one filter for each channel, and skips no place."""
        is_single = grouped[-2:] == (1, groups) and groups >= _FEWEST_CHANNELS_FOR_PHASES
        is_dense = max(window.dilations) == 1 and all(map(operator.ge, window.sizes, window.strides))
        is_small = math.prod(window.sizes) <= _MOST_TAPS
        return (
            is_single and is_dense and is_small and max(window.strides) > 1 and not self.layout.channels_first
        )

    def _is_pointwise(self, x: Value, filters: Value) -> bool:
        """Returns whether it is a product of each pixel with one matrix."""
        is_plain = not (self.depthwise or self.layout.channels_first or any(self.explicit_paddings))
        return is_plain and {*self.strides, *filters.shape[:-2]} == {1} and x.shape[-1] == filters.shape[-2]

    def _open_plan(
        self, channels: Dim, lengths: Sequence[Dim], filter_shape: Sequence[Dim]
    ) -> tuple[Shape, int, OpenWindow]:
        """Returns the filters' shape as a grouped convolution's, the number of groups, and the window."""
        *sizes, reads, writes = map(ox.fixed, filter_shape)
        values.require(len(sizes) == len(lengths) and min(reads, writes) > 0)
        if self.depthwise:
            groups, reads, writes = reads, 1, reads * writes
        else:
            groups = channels // reads if isinstance(channels, int) else 1
        values.require_equal([channels, writes % groups], [groups * reads, 0])
        window = OpenWindow.over(
            lengths,
            tuple(sizes),
            self.layout.spatial(self.strides, "strides"),
            self.layout.pads(self.padding, self.explicit_paddings),
            self.layout.spatial(self.dilations, "dilations"),
        )
        return (*sizes, reads, writes), groups, window


def _runs(taps: int, channels: int) -> list[range]:
    """Divides the taps evenly into runs, each of which takes one product."""
    count = min(taps, -(-taps * channels // _PATCH_WIDTH))
    return [range(taps * run // count, taps * (run + 1) // count) for run in range(count)]


def _rows(x: Value) -> Value:
    return ox.reshape(x, [math.prod(x.shape[:-1]), x.shape[-1]])


def _flipped(filters: Value, grouped: Shape, groups: int) -> Value:
    """Returns the filters that carry a gradient back: the window reversed, and the channels exchanged."""
    *sizes, reads, writes = grouped
    taps = math.prod(sizes)
    split = ox.reshape(filters, [taps, reads, groups, writes // groups])
    if split.known is None:
        split = ox.take(split, values.constant(np.arange(taps)[::-1], INT64))
    else:
        split = values.constant(split.known[::-1])
    if groups == 1:  # ONNX Runtime would not see that only one axis moves
        exchanged = ox.transpose(ox.reshape(split, [taps, reads, writes]), [0, 2, 1])
    else:
        exchanged = ox.transpose(split, [0, 3, 2, 1])
    return ox.reshape(exchanged, [*sizes, writes // groups, groups * reads])


def _product_of_patches(x: Value, filters: Value, window: OpenWindow) -> Value:
    """Convolves an input with its channels last."""
    reads, writes = map(ox.fixed, filters.shape[-2:])
    products = [
        ox.matmul(
            _rows(window.patches(x, run)), ox.sliced(_rows(filters), 0, run.start * reads, run.stop * reads)
        )
        for run in _runs(math.prod(window.sizes), reads)
    ]
    return ox.reshape(functools.reduce(operator.add, products), [x.shape[0], *window.outputs, writes])


def _depthwise_by_phase(grad: Value, filters: Value, window: OpenWindow, inputs: Sequence[Dim]) -> Value:
    """Returns the input's gradient for a strided convolution with one filter for each channel.

    The places that have one remainder by the strides, or phase, are read by the same few taps. So their
    gradient is a small convolution in single steps.
    """
    sizes = tuple(-(-size // stride) for size, stride in zip(window.sizes, window.strides))
    full = OpenWindow.over(grad.shape[1:-1], sizes, (1,) * len(sizes), tuple((n - 1, n - 1) for n in sizes))
    phases: dict[Shape, list[Value]] = {}
    for number, tap in enumerate(np.ndindex(window.sizes)):
        back, phase = np.divmod(tap, window.strides)
        seen = full.patches(grad, [int(np.ravel_multi_index(np.subtract(sizes, 1) - back, sizes))])
        phases.setdefault(tuple(phase), []).append(seen * ox.sliced(_rows(filters), 0, number, number + 1))
    tiles = replace(window, sizes=window.strides, outputs=full.outputs)
    return tiles.untiled([functools.reduce(operator.add, terms) for terms in phases.values()], inputs)


def _dense_gradient(patches: Value, grad: Value, rows: int, columns: int) -> Value:
    """Returns the gradient of some taps of filters that have one group, as a matrix."""
    if columns < min(_FEWEST_COLUMNS, rows):
        return ox.transpose(ox.matmul(_rows(grad), _rows(patches), True), [1, 0])
    return ox.matmul(_rows(patches), _rows(grad), True)


def _grouped_gradient(seen: Value, grad: Value, groups: int) -> Value:
    """Returns the gradient of one tap of grouped filters, from what that sees at every stop."""
    if seen.shape[-1] == grad.shape[-1] == groups:
        return ox.total(seen * grad, range(grad.ndim - 1))
    stops = math.prod(grad.shape[:-1])
    a, b = (
        ox.transpose(ox.reshape(x, [stops, groups, x.shape[-1] // groups]), [1, 0, 2]) for x in (seen, grad)
    )
    return ox.transpose(ox.matmul(a, b, True), [1, 0, 2])


def _onnx_filters(filters: Value, grouped: Shape) -> Value:
    *sizes, reads, writes = grouped
    if filters.known is not None:
        return ox.transpose(ox.reshape(filters, grouped), [len(sizes) + 1, len(sizes), *range(len(sizes))])
    # Every run transposes these, and ONNX Runtime is many times as fast if it moves one axis at a time.
    if (taps := math.prod(sizes)) > 1 and reads > 1:
        filters = ox.transpose(ox.reshape(filters, [taps, reads, writes]), [1, 0, 2])
    by_output = ox.transpose(ox.reshape(filters, [reads * taps, writes]), [1, 0])
    return ox.reshape(by_output, [writes, reads, *sizes])


def _declare_forms(
    forward: Sequence[str], by_input: Sequence[str], by_filter: Sequence[str], depthwise: bool
) -> None:
    def declare(ops: Sequence[str], compute: Callable[..., Value]) -> None:
        @onnx_form(*ops)
        def form(
            *inputs: Value,
            strides: Shape,
            dilations: Shape,
            padding: str,
            explicit_paddings: Shape = (),
            data_format: str,
        ) -> Value:
            layout = DataFormat.of(data_format)
            return compute(
                _ConvolutionForm(layout, strides, dilations, padding, explicit_paddings, depthwise), *inputs
            )

    declare(forward, _ConvolutionForm.forward)
    declare(
        by_input, lambda form, sizes, filters, grad: form.input_gradient(ox.integers(sizes), filters, grad)
    )
    declare(by_filter, lambda form, x, sizes, grad: form.filter_gradient(x, ox.integers(sizes), grad))


_declare_forms(
    ["Conv2D", "Conv3D"],
    ["Conv2DBackpropInput", "Conv3DBackpropInputV2"],
    ["Conv2DBackpropFilter", "Conv3DBackpropFilterV2"],
    depthwise=False,
)
_declare_forms(
    ["DepthwiseConv2dNative"],
    ["DepthwiseConv2dNativeBackpropInput"],
    ["DepthwiseConv2dNativeBackpropFilter"],
    depthwise=True,
)
