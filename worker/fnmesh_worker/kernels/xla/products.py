"""General products and convolutions. They are always computed at the highest precision that XLA offers."""

import string
from typing import Any

import numpy as np
from jax import lax

from fnmesh_graph.xla import dimensions
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.layout import as_int, as_ints, expect_shape
from fnmesh_worker.kernels.linalg.products import einsum, einsum_form
from fnmesh_worker.kernels.nn.convolution_lowerings import channels_last, on_cpu
from fnmesh_worker.kernels.nn.window_forms import OpenWindow
from fnmesh_worker.kernels.numerics import HALVES
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form, xla_kernel
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import FLOAT32, Value, require, require_equal

_PRECISION = ("precision_config",)


def _accumulator(lhs: Any, rhs: Any, result: DType | None) -> DType:
    """Returns the dtype in which the products are summed, which holds both operands and the result."""
    given = [lhs.dtype, rhs.dtype, lhs.dtype if result is None else result]
    return np.result_type(*(FLOAT32 if dtype in HALVES else dtype for dtype in given))


def _equation(dimension_numbers: str, left_rank: int, right_rank: int) -> str:
    """Writes a product as an einsum. The result has the batch axes, then each operand's free axes."""
    numbers = dimensions.parse("Dot", dimension_numbers)
    ours, theirs = (
        [*numbers.lhs_batch, *numbers.lhs_contracting],
        [*numbers.rhs_batch, *numbers.rhs_contracting],
    )
    if (
        len(numbers.lhs_batch) != len(numbers.rhs_batch)
        or not len(ours) == len(theirs) == len({*ours} & {*range(left_rank)})
        or len({*theirs} & {*range(right_rank)}) != len(theirs)
        or left_rank + right_rank > len(string.ascii_letters)
    ):
        raise invalid(
            f"the axes {ours} and {theirs} do not pair up operands of ranks {left_rank} and {right_rank}"
        )
    left, right = string.ascii_letters[:left_rank], list(string.ascii_letters[left_rank:][:right_rank])
    for a, b in zip(ours, theirs):
        right[b] = left[a]
    batch = [left[axis] for axis in numbers.lhs_batch]
    free = [label for label in (*left, *right) if (label in left) != (label in right)]
    return f"{left},{''.join(right)}->{''.join(batch + free)}"


@kernel("XlaDot", "XlaDotV2", ignores=_PRECISION)
def dot(
    xp: Xp, lhs: Array, rhs: Array, *, dimension_numbers: str, preferred_element_type: DType | None = None
) -> Array:
    dtype = _accumulator(lhs, rhs, preferred_element_type)
    operands = [x.astype(dtype, copy=False) for x in (lhs, rhs)]
    return einsum(xp, operands, equation=_equation(dimension_numbers, lhs.ndim, rhs.ndim))


@onnx_form("XlaDot", "XlaDotV2")
def dot_form(
    lhs: Value, rhs: Value, *, dimension_numbers: str, preferred_element_type: DType | None = None
) -> Value:
    operands = [ox.cast(x, _accumulator(lhs, rhs, preferred_element_type)) for x in (lhs, rhs)]
    return einsum_form(operands, equation=_equation(dimension_numbers, lhs.ndim, rhs.ndim))


@kernel("XlaEinsum")
def xla_einsum(xp: Xp, a: Array, b: Array, *, equation: str) -> Array:
    return einsum(xp, [a, b], equation=equation)


@onnx_form("XlaEinsum")
def xla_einsum_form(a: Value, b: Value, *, equation: str) -> Value:
    return einsum_form([a, b], equation=equation)


def _layouts(dimension_numbers: str, rank: int) -> lax.ConvDimensionNumbers:
    """Returns the axes of the input, the filter and the output, each in the order that ONNX has them."""
    numbers = dimensions.parse("Conv", dimension_numbers)
    layouts = lax.ConvDimensionNumbers(
        (numbers.input_batch_axis, numbers.input_feature_axis, *numbers.input_spatial),
        (numbers.filter_output_axis, numbers.filter_input_axis, *numbers.filter_spatial),
        (numbers.output_batch_axis, numbers.output_feature_axis, *numbers.output_spatial),
    )
    if any(sorted(axes) != list(range(rank)) for axes in layouts):
        raise invalid(f"dimension_numbers must name each of {rank} axes once, but names {list(layouts)}")
    return layouts


@xla_kernel("XlaConv", "XlaConvV2", ignores=_PRECISION)
def conv(
    lhs: Array,
    rhs: Array,
    window_strides: Static,
    padding: Static,
    lhs_dilation: Static,
    rhs_dilation: Static,
    feature_group_count: Static,
    *,
    dimension_numbers: str,
    preferred_element_type: DType | None = None,
    batch_group_count: int = 1,
) -> Array:
    layouts, dtype = _layouts(dimension_numbers, lhs.ndim), _accumulator(lhs, rhs, preferred_element_type)
    expect_shape(padding, [lhs.ndim - 2, 2], "padding")
    steps = [
        as_ints(x, "each stride or dilation") or [1] * (lhs.ndim - 2)
        for x in (window_strides, lhs_dilation, rhs_dilation)
    ]
    if any(len(own) != lhs.ndim - 2 or min(own, default=1) < 1 for own in steps):
        raise invalid(f"strides and dilations must be {lhs.ndim - 2} positive numbers each, but are {steps}")
    used = channels_last(lhs.ndim) if on_cpu() else layouts
    to_lhs, to_rhs, to_result = (np.take(own, np.argsort(axes)) for own, axes in zip(layouts, used))
    result = lax.conv_general_dilated(
        lhs.astype(dtype).transpose(to_lhs),
        rhs.astype(dtype).transpose(to_rhs),
        steps[0],
        padding.tolist(),
        steps[1],
        steps[2],
        used,
        as_int(feature_group_count, "feature_group_count"),
        batch_group_count,
    )
    return result.transpose(np.argsort(to_result))


@onnx_form("XlaConv", "XlaConvV2")
def conv_form(
    lhs: Value,
    rhs: Value,
    window_strides: Value,
    padding: Value,
    lhs_dilation: Value,
    rhs_dilation: Value,
    feature_group_count: Value,
    *,
    dimension_numbers: str,
    preferred_element_type: DType | None = None,
    batch_group_count: int = 1,
) -> Value:
    inputs, filters, outputs = _layouts(dimension_numbers, lhs.ndim)
    x, weights, spatial = ox.transpose(lhs, inputs), ox.transpose(rhs, filters), lhs.ndim - 2
    groups = as_int(ox.known(feature_group_count), "feature_group_count")
    require(lhs.dtype == rhs.dtype == _accumulator(lhs, rhs, preferred_element_type))
    require(window_strides.shape == lhs_dilation.shape == rhs_dilation.shape == (spatial,) != (0,))
    require(padding.shape == (spatial, 2) and batch_group_count == 1 and (ox.known(lhs_dilation) == 1).all())
    count, depth, *sizes = map(ox.fixed, weights.shape)
    require(min(groups, count, depth) > 0 and count % groups == 0)
    require_equal([x.shape[1]], [depth * groups])
    widths = [tuple(pair) for pair in ox.elements_of(padding)]
    if not all(isinstance(width, int) and width >= 0 for pair in widths for width in pair):
        for before, after in widths:
            require(ox.minimum(before, after) >= 0)
        x, widths = ox.pad(x, [(0, 0), (0, 0), *widths]), [(0, 0)] * spatial
    strides, dilations = (tuple(ox.known(steps).tolist()) for steps in (window_strides, rhs_dilation))
    window = OpenWindow.over(x.shape[2:], tuple(sizes), strides, tuple(widths), dilations)
    return ox.transpose(window.convolve(x, weights, groups), np.argsort(outputs).tolist())
