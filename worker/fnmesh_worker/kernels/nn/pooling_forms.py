"""The ONNX forms of pooling, its gradients, and patches."""

import functools
import math
import operator

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_worker.kernels.nn.pooling import lowest
from fnmesh_worker.kernels.nn.window_forms import (
    OpenWindow,
    from_channels_first,
    to_channels_first,
    without_padding,
)
from fnmesh_worker.kernels.nn.windows import DataFormat, Shape
from fnmesh_worker.kernels.registry import onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.scatters import scatter_rows
from fnmesh_worker.onnx.values import FLOAT32, INT64, Dim, Value, as_vector, elementwise, emit, emit_many

# The gradient of a mean takes a few nodes for each window that can cover one place.
_MOST_OVERLAPS = 32
# The gradient of maxima over tiles takes a few nodes for each place in a tile.
_LARGEST_TILE = 9


def _open_window(
    x: Value, layout: DataFormat, ksize: Shape, strides: Shape, padding: str, explicit: Shape
) -> OpenWindow:
    sizes, steps = layout.spatial(ksize, "ksize"), layout.spatial(strides, "strides")
    return OpenWindow.over(x.shape[2:], sizes, steps, layout.pads(padding, explicit))


def _pool_form(onnx_op: str, *ops: str) -> None:
    @onnx_form(*ops)
    def form(
        x: Value,
        *,
        ksize: Shape,
        strides: Shape,
        padding: str,
        data_format: str,
        explicit_paddings: Shape = (),
    ) -> Value:
        layout = DataFormat.of(data_format)
        bare, kind, widths = without_padding(x, layout, padding, explicit_paddings)
        # Zeros around values that are not negative change no maximum, if every window holds some value.
        is_rectified = onnx_op == "MaxPool" and bare.source[0] in ("Relu", "Relu6")
        if is_rectified and max(widths, default=0) < min(layout.spatial(ksize, "ksize")):
            x, padding, explicit_paddings = bare, kind, widths
        x = to_channels_first(x, layout)
        window = _open_window(x, layout, ksize, strides, padding, explicit_paddings)
        x = window.checked(x)
        y = emit(onnx_op, [x], [*x.shape[:2], *window.outputs], **window.attrs())
        if onnx_op == "MaxPool" and dtypes.is_float(x.dtype):
            _require_no_nan(x)
            if not is_rectified:
                y = elementwise("Max", y, lowest(x))  # TensorFlow never gives -inf
        return from_channels_first(y, layout)


def _require_no_nan(x: Value) -> None:
    """Fails the run if there is a NaN. TensorFlow skips a NaN, and what ONNX Runtime does depends on the
    processor.

    Unlike a sum, a mean over the image leaves `x` in the layout that a convolution gave it.
    """
    values.require(~ox.is_nan(emit("GlobalAveragePool", [x], [*x.shape[:2], *[1] * (x.ndim - 2)])))


_pool_form("MaxPool", "MaxPool", "MaxPool3D")
_pool_form("AveragePool", "AvgPool", "AvgPool3D")


@onnx_form("MaxPoolGrad", "MaxPool3DGrad")
def max_pool_grad_form(
    x: Value,
    y: Value,
    grad: Value,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    data_format: str,
    explicit_paddings: Shape = (),
) -> Value:
    layout = DataFormat.of(data_format)
    values.require_equal(y.shape, grad.shape)
    planes = to_channels_first(x, layout)
    window = _open_window(planes, layout, ksize, strides, padding, explicit_paddings)
    values.require_equal(to_channels_first(grad, layout).shape, [*planes.shape[:2], *window.outputs])
    is_tiled = window.sizes == window.strides and math.prod(window.sizes) <= _LARGEST_TILE
    if is_tiled and x.dtype == FLOAT32 and not layout.channels_first:
        return _tiled_gradient(x, grad, window)
    x, grad = window.checked(planes), to_channels_first(grad, layout)
    _, winners = emit_many("MaxPool", [x], [(x.dtype, grad.shape), (INT64, grad.shape)], **window.attrs())
    _require_no_nan(x)
    values.require(winners >= 0)  # a window of only -inf has none
    flat = [ox.reshape(value, [grad.size]) for value in (winners, grad)]
    spread = scatter_rows(ox.full([x.size], 0, grad.dtype), flat[0], flat[1], "add")
    return from_channels_first(ox.reshape(spread, x.shape), layout)


def _tiled_gradient(x: Value, grad: Value, window: OpenWindow) -> Value:
    """Gives each window's gradient to its first maximum, for windows that tile an input with channels last.

    This arithmetic is several times as fast as ONNX Runtime's search for indices and its scatter.
    """
    fill = values.constant(-np.inf, FLOAT32)
    seen = [window.patches(x, [tap], fill) for tap in range(math.prod(window.sizes))]
    best = functools.reduce(functools.partial(elementwise, "Max"), seen)
    values.require(~ox.is_nan(ox.reduce("ReduceSum", x, range(x.ndim))))
    ox.require_finite(best)  # or the padding could win
    ox.require_finite(grad)  # or a product with zero would be NaN
    rest, shares = ox.reshape(grad, best.shape), []
    for own in seen[:-1]:
        shares.append(rest * ox.cast(own >= best, FLOAT32))
        rest -= shares[-1]
    return window.untiled([*shares, rest], x.shape[1:-1])


@onnx_form("AvgPoolGrad", "AvgPool3DGrad")
def avg_pool_grad_form(
    input_shape: Value, grad: Value, *, ksize: Shape, strides: Shape, padding: str, data_format: str
) -> Value:
    layout = DataFormat.of(data_format)
    batch, *lengths, channels = layout.ordered(ox.integers(input_shape), "the input")
    sizes, steps = layout.spatial(ksize, "ksize"), layout.spatial(strides, "strides")
    window = OpenWindow.over(lengths, sizes, steps, layout.pads(padding, ()))
    values.require_equal(layout.ordered(grad.shape, "the gradient"), [batch, *window.outputs, channels])
    for axis, (length, size, step, (before, _)) in enumerate(zip(lengths, sizes, steps, window.pads)):
        grad = _spread_means(grad, axis + 1 + layout.channels_first, length, size, step, before)
    return grad


def _spread_means(grad: Value, axis: int, length: Dim, size: int, step: int, before: Dim) -> Value:
    """Gives each place along an axis its share of the gradient of every window that covers it."""
    overlaps, stops = -(-size // step), grad.shape[axis]
    values.require(overlaps <= _MOST_OVERLAPS)
    starts = ox.arange(stops) * step - as_vector(before)
    counts = elementwise("Min", starts + size, as_vector(length)) - elementwise("Max", starts, 0)
    shares = grad / ox.with_new_axes(ox.cast(counts, grad.dtype), range(1, grad.ndim - axis))
    # The zeros at the end stand for no window.
    shares = ox.pad(shares, [(0, int(other == axis)) for other in range(grad.ndim)])
    places = ox.arange(length) + as_vector(before)
    terms = []
    for back in range(overlaps):
        stop = places / step - back
        covers = (stop >= 0) & (stop < as_vector(stops)) & (places < stop * step + size)
        terms.append(ox.take(shares, ox.where(covers, stop, as_vector(stops)), axis))
    total: Value = functools.reduce(operator.add, terms)
    return total


@onnx_form("ExtractImagePatches")
def extract_patches_form(x: Value, *, ksizes: Shape, strides: Shape, rates: Shape, padding: str) -> Value:
    layout = DataFormat.of("NHWC")
    batch, *lengths, channels = layout.ordered(x.shape, "the input")
    sizes, steps, gaps = (layout.spatial(own, "the window") for own in (ksizes, strides, rates))
    window = OpenWindow.over(lengths, sizes, steps, padding, gaps)
    patches = ox.pad(x, [(0, 0), *window.pads, (0, 0)])
    for axis in (1, 0):
        starts = ox.with_new_axes(ox.arange(window.outputs[axis]) * steps[axis], [1])
        patches = ox.take(patches, starts + ox.arange(sizes[axis]) * gaps[axis], axis + 1)
    shape = [batch, *window.outputs, channels * (sizes[0] * sizes[1])]
    return ox.reshape(ox.transpose(patches, [0, 1, 3, 2, 4, 5]), shape)
