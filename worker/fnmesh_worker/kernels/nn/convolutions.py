"""Convolutions and their gradients: attributes, layouts and checks. The arithmetic is in the lowerings."""

import math
from dataclasses import dataclass

import jax.numpy as jnp

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.nn import convolution_lowerings as lowerings
from fnmesh_worker.kernels.nn.windows import DataFormat, Shape, Window, as_shape, require_shape
from fnmesh_worker.kernels.numerics import widened
from fnmesh_worker.kernels.registry import Array, Static, xla_kernel

_CUDNN = ("use_cudnn_on_gpu",)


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
