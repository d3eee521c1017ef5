"""Convolutions and their gradients: attributes, layouts and checks. The arithmetic is in the lowerings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.nn import convolution_lowerings as lowerings
from fnmesh_worker.kernels.nn.activations import widened
from fnmesh_worker.kernels.nn.window_forms import (
    OpenWindow,
    from_channels_first,
    lies_channels_last,
    to_channels_first,
    without_padding,
)
from fnmesh_worker.kernels.nn.windows import DataFormat, Shape, Window, as_shape, require_shape
from fnmesh_worker.kernels.registry import Array, Static, onnx_form, xla_kernel
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Dim, Value, emit

_CUDNN = ("use_cudnn_on_gpu",)
# The gradient of a filter takes a few ONNX nodes for each position in the window.
_MOST_TAPS_IN_ONNX = 128


@dataclass(frozen=True)
class _Convolution:
    layout: DataFormat
    strides: Shape
    dilations: Shape
    padding: str
    explicit_paddings: Shape = ()
    depthwise: bool = False

    def forward(self, x: Array, filters: Array) -> Array:
        x = self.layout.inward(x)
        grouped, window = self._plan(x.shape, filters.shape)
        if filters.size == 0 and not self.depthwise:
            raise invalid(f"the filter has shape {filters.shape}, but must not be empty")
        shape = window.output_shape(x.shape[0], grouped[-1])
        if 0 in (*x.shape, *shape):
            return self.layout.outward(jnp.zeros(shape, x.dtype))
        return self.layout.outward(
            lowerings.convolve(_operand(x), _operand(filters.reshape(grouped)), window)
        )

    def input_gradient(self, shape: Shape, filters: Array, grad: Array) -> Array:
        shape = self.layout.ordered(shape, "the input")
        grouped, window = self._plan(shape, filters.shape)
        grad = self._output_gradient(grad, window.output_shape(shape[0], grouped[-1]))
        if 0 in (*shape, *grad.shape):
            return self.layout.outward(jnp.zeros(shape, grad.dtype))
        filters = _operand(filters.reshape(grouped))
        return self.layout.outward(lowerings.input_gradient(shape, filters, grad, window))

    def filter_gradient(self, x: Array, shape: Shape, grad: Array) -> Array:
        x = self.layout.inward(x)
        grouped, window = self._plan(x.shape, shape)
        grad = self._output_gradient(grad, window.output_shape(x.shape[0], grouped[-1]))
        if 0 in (*x.shape, *grad.shape):
            return jnp.zeros(shape, grad.dtype)
        return lowerings.filter_gradient(_operand(x), grouped, grad, window).reshape(shape)

    def _output_gradient(self, grad: Array, shape: Shape) -> Array:
        grad = self.layout.inward(grad, "out_backprop")
        require_shape(grad, shape, "out_backprop")
        return _operand(grad)

    def _plan(self, input_shape: Shape, filter_shape: Shape) -> tuple[Shape, Window]:
        """Returns the shape of the filters as those of a grouped convolution, and the window."""
        if len(filter_shape) != len(input_shape):
            raise invalid(f"the filter must have {len(input_shape)} dimensions, not shape {filter_shape}")
        channels, (*sizes, reads, writes) = input_shape[-1], filter_shape
        if self.depthwise:
            fits, grouped = channels == reads, (*sizes, 1, reads * writes)
        else:
            fits = 0 < reads <= channels and channels % reads == 0 and writes % (channels // reads) == 0
            grouped = filter_shape
        if not fits:
            raise invalid(f"a filter of shape {filter_shape} does not fit an input with {channels} channels")
        return grouped, Window.over(
            input_shape[1:-1],
            tuple(sizes),
            self.layout.spatial(self.strides, "strides"),
            self.layout.pads(self.padding, self.explicit_paddings),
            self.layout.spatial(self.dilations, "dilations"),
        )


def _operand(x: Array) -> Array:
    # A CPU has no fast 16-bit arithmetic, and sums of slices would round at every tap.
    return widened(x) if lowerings.on_cpu() else x


@xla_kernel("Conv2D", "Conv3D", ignores=_CUDNN)
def conv(
    x: Array,
    filters: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape = (),
    data_format: str,
) -> Array:
    convolution = _Convolution(DataFormat.of(data_format), strides, dilations, padding, explicit_paddings)
    return convolution.forward(x, filters)


@xla_kernel("Conv2DBackpropInput", "Conv3DBackpropInputV2", ignores=_CUDNN)
def conv_backprop_input(
    input_sizes: Static,
    filters: Array,
    grad: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape = (),
    data_format: str,
) -> Array:
    convolution = _Convolution(DataFormat.of(data_format), strides, dilations, padding, explicit_paddings)
    shape = as_shape(input_sizes, "input_sizes")
    if len(shape) == 2 and grad.ndim == filters.ndim == 4:
        batch, channels = grad.shape[0], filters.shape[2]
        shape = (batch, channels, *shape) if convolution.layout.channels_first else (batch, *shape, channels)
    return convolution.input_gradient(shape, filters, grad)


@xla_kernel("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", ignores=_CUDNN)
def conv_backprop_filter(
    x: Array,
    filter_sizes: Static,
    grad: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape = (),
    data_format: str,
) -> Array:
    convolution = _Convolution(DataFormat.of(data_format), strides, dilations, padding, explicit_paddings)
    return convolution.filter_gradient(x, as_shape(filter_sizes, "filter_sizes"), grad)


@xla_kernel("Conv2DBackpropInputV2", ignores=_CUDNN)
def conv_backprop_input_like(
    x: Array,
    filters: Array,
    grad: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape = (),
    data_format: str,
) -> Array:
    convolution = _Convolution(DataFormat.of(data_format), strides, dilations, padding, explicit_paddings)
    return convolution.input_gradient(x.shape, filters, grad)


@xla_kernel("Conv2DBackpropFilterV2", ignores=_CUDNN)
def conv_backprop_filter_like(
    x: Array,
    filters: Array,
    grad: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape = (),
    data_format: str,
) -> Array:
    convolution = _Convolution(DataFormat.of(data_format), strides, dilations, padding, explicit_paddings)
    return convolution.filter_gradient(x, filters.shape, grad)


@xla_kernel("DepthwiseConv2dNative")
def depthwise_conv(
    x: Array,
    filters: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape,
    data_format: str,
) -> Array:
    convolution = _Convolution(
        DataFormat.of(data_format), strides, dilations, padding, explicit_paddings, depthwise=True
    )
    return convolution.forward(x, filters)


@xla_kernel("DepthwiseConv2dNativeBackpropInput")
def depthwise_backprop_input(
    input_sizes: Static,
    filters: Array,
    grad: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape,
    data_format: str,
) -> Array:
    convolution = _Convolution(
        DataFormat.of(data_format), strides, dilations, padding, explicit_paddings, depthwise=True
    )
    return convolution.input_gradient(as_shape(input_sizes, "input_sizes"), filters, grad)


@xla_kernel("DepthwiseConv2dNativeBackpropFilter")
def depthwise_backprop_filter(
    x: Array,
    filter_sizes: Static,
    grad: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape,
    data_format: str,
) -> Array:
    convolution = _Convolution(
        DataFormat.of(data_format), strides, dilations, padding, explicit_paddings, depthwise=True
    )
    return convolution.filter_gradient(x, as_shape(filter_sizes, "filter_sizes"), grad)


@xla_kernel("Conv")
def conv_of_any_rank(
    x: Array,
    filters: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    explicit_paddings: Shape,
    data_format: str,
    batch_dims: int,
    groups: int,
) -> Array:
    rank = x.ndim - batch_dims - 1
    if batch_dims < 0 or rank not in (1, 2, 3):
        raise invalid(f"an input of shape {x.shape} with batch_dims={batch_dims} needs 1 to 3 spatial axes")
    layout = DataFormat(rank, data_format == "CHANNELS_FIRST")
    batch = x.shape[:batch_dims]
    x = x.reshape(math.prod(batch), *x.shape[batch_dims:])
    channels = layout.ordered(x.shape, "the input")[-1]
    if filters.shape[-2:-1] != (channels / max(groups, 1),):
        raise invalid(
            f"a filter of shape {filters.shape} does not fit {channels} channels in {groups} groups"
        )
    y = _Convolution(layout, strides, dilations or (1,) * x.ndim, padding, explicit_paddings).forward(
        x, filters
    )
    return y.reshape(*batch, *y.shape[1:])


class _ConvolutionForm(_Convolution):
    """The same three computations in ONNX, whose filters are [output channels, input channels, *window]."""

    def forward(self, x: Value, filters: Value) -> Value:
        if self._is_pointwise(x, filters) and lies_channels_last(x):
            _, *lengths, channels = self.layout.ordered(x.shape, "the input")
            self._open_plan(channels, lengths, filters.shape)
            return ox.matmul(x, ox.reshape(filters, filters.shape[-2:]))
        x, padding, explicit = without_padding(x, self.layout, self.padding, self.explicit_paddings)
        x = to_channels_first(x, self.layout)
        padded = replace(self, padding=padding, explicit_paddings=explicit)
        grouped, groups, window = padded._open_plan(x.shape[1], x.shape[2:], filters.shape)
        return from_channels_first(window.convolve(x, _onnx_filters(filters, grouped), groups), self.layout)

    def input_gradient(self, shape: Sequence[Dim], filters: Value, grad: Value) -> Value:
        batch, *lengths, channels = self.layout.ordered(shape, "the input")
        grouped, groups, window = self._open_plan(channels, lengths, filters.shape)
        grad = to_channels_first(grad, self.layout)
        values.require_equal(grad.shape, [batch, grouped[-1], *window.outputs])
        grad = window.checked(grad)
        if groups == 1 and filters.known is not None and (mirror := window.mirrored()) is not None:
            # ONNX Runtime's Conv is several times as fast as its ConvTranspose.
            flipped = np.flip(filters.known.reshape(grouped), tuple(range(len(lengths)))).swapaxes(-1, -2)
            weights = _onnx_filters(values.constant(flipped), flipped.shape)
            y = emit("Conv", [grad, weights], [batch, channels, *lengths], **mirror)
            return from_channels_first(y, self.layout)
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
        values.require(math.prod(window.sizes) <= _MOST_TAPS_IN_ONNX)
        return ox.reshape(ox.concat([_tap_gradient(tap, grad, groups) for tap in window.taps(x)], 0), shape)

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


def _tap_gradient(seen: Value, grad: Value, groups: int) -> Value:
    """Returns the gradient of one position of the filters, from what that sees at every stop."""
    if seen.shape[-1] == grad.shape[-1] == groups:
        return ox.total(seen * grad, range(grad.ndim - 1))
    stops = math.prod(grad.shape[:-1])
    if groups == 1:
        a, b = (ox.reshape(x, [stops, x.shape[-1]]) for x in (seen, grad))
        return ox.matmul(a, b, True)
    a, b = (
        ox.transpose(ox.reshape(x, [stops, groups, x.shape[-1] // groups]), [1, 0, 2]) for x in (seen, grad)
    )
    return ox.transpose(ox.matmul(a, b, True), [1, 0, 2])


def _onnx_filters(filters: Value, grouped: Shape) -> Value:
    rank = len(grouped)
    return ox.transpose(ox.reshape(filters, grouped), [rank - 1, rank - 2, *range(rank - 2)])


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
