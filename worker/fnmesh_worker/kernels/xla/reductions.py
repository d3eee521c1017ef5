"""Reductions, windows and scatters that combine elements with a function of the graph's own."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import primitives

from fnmesh_graph.attrs import Callee
from fnmesh_graph.xla import dimensions
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.layout import as_ints, expect_rank, expect_shape
from fnmesh_worker.kernels.nn.window_forms import OpenWindow
from fnmesh_worker.kernels.registry import FORMS, Array, Static, onnx_form, xla_kernel
from fnmesh_worker.kernels.xla import scalar_functions
from fnmesh_worker.kernels.xla.slices import with_vector_last
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import BOOL, Value, constant, require

# For the usual reducers, the value that changes nothing, and TensorFlow's op for a whole reduction.
_NEUTRAL = {"Add": 0, "AddV2": 0, "Maximum": -np.inf, "Minimum": np.inf}
_REDUCTIONS = {"Add": "Sum", "AddV2": "Sum", "Maximum": "Max", "Minimum": "Min"}
_LARGEST_WINDOW = 64


@xla_kernel("XlaVariadicReduce", "XlaVariadicReduceV2")
def variadic_reduce(
    inputs: list[Array], init_values: list[Array], *, dimensions_to_reduce: tuple[int, ...], reducer: Callee
) -> list[Array]:
    axes, types = dimensions_to_reduce, [x.dtype for x in inputs]
    for x, initial in zip(inputs, init_values):
        expect_shape(x, inputs[0].shape, "each input")
        expect_rank(initial, 0, "each initial value")
    if len({*axes} & {*range(inputs[0].ndim)}) != len(axes):
        raise invalid(f"dimensions_to_reduce {list(axes)} must be distinct axes of {list(inputs[0].shape)}")
    function = scalar_functions.traceable(reducer, types * 2, types)
    return list(lax.reduce(inputs, init_values, lambda a, b: function(*a, *b), axes))


@xla_kernel("XlaReduce")
def reduce(x: Array, init_value: Array, *, dimensions_to_reduce: tuple[int, ...], reducer: Callee) -> Array:
    return variadic_reduce([x], [init_value], dimensions_to_reduce=dimensions_to_reduce, reducer=reducer)[0]


def _usual_reducer(callee: Callee, initial: Value) -> str:
    op = scalar_functions.only_op(callee)
    require(op in _NEUTRAL and initial.ndim == 0)
    require(ox.equal(initial, _NEUTRAL[op]) if initial.known is None else initial.known == _NEUTRAL[op])
    return op


@onnx_form("XlaReduce")
def reduce_form(
    x: Value, init_value: Value, *, dimensions_to_reduce: tuple[int, ...], reducer: Callee
) -> Any:
    require(x.dtype.kind == "f" and min(dimensions_to_reduce, default=0) >= 0)
    form = FORMS[_REDUCTIONS[_usual_reducer(reducer, init_value)]]
    return form(x, constant(dimensions_to_reduce, np.dtype(np.int32)), keep_dims=False)


def _window(rank: int, padding: Static, *vectors: Static) -> list[tuple[Any, ...]]:
    """Checks and returns the padding, and then the sizes, strides and dilations."""
    expect_shape(padding, [rank, 2], "padding")
    steps = [tuple(as_ints(vector, "each size, stride or dilation")) for vector in vectors]
    if any(len(own) != rank or min(own, default=1) < 1 for own in steps):
        raise invalid(
            f"a window's sizes, strides and dilations must be {rank} positive numbers each: {steps}"
        )
    return [tuple(map(tuple, padding.tolist())), *steps]


@xla_kernel("XlaReduceWindow")
def reduce_window(
    x: Array,
    init_value: Array,
    window_dimensions: Static,
    window_strides: Static,
    base_dilations: Static,
    window_dilations: Static,
    padding: Static,
    *,
    computation: Callee,
) -> Array:
    expect_rank(init_value, 0, "init_value")
    widths, sizes, strides, *dilations = _window(
        x.ndim, padding, window_dimensions, window_strides, base_dilations, window_dilations
    )
    function = scalar_functions.traceable(computation, [x.dtype] * 2, [x.dtype])
    return lax.reduce_window(
        x, init_value, lambda a, b: function(a, b)[0], sizes, strides, widths, *dilations
    )


@onnx_form("XlaReduceWindow")
def reduce_window_form(
    x: Value,
    init_value: Value,
    window_dimensions: Value,
    window_strides: Value,
    base_dilations: Value,
    window_dilations: Value,
    padding: Value,
    *,
    computation: Callee,
) -> Value:
    """Combines shifted slices, one axis at a time."""
    require(x.dtype.kind == "f")
    combine = FORMS[_usual_reducer(computation, init_value)]
    given = map(ox.known, (padding, window_dimensions, window_strides, base_dilations, window_dilations))
    widths, sizes, strides, spread, dilations = _window(x.ndim, *given)
    require(math.prod(spread) == 1 and max(sizes) <= _LARGEST_WINDOW and min(itertools.chain(*widths)) >= 0)
    window = OpenWindow.over(x.shape, sizes, strides, widths, dilations)
    x = ox.pad(x, widths, init_value)
    for axis, (size, stride, dilation, count) in enumerate(zip(sizes, strides, dilations, window.outputs)):
        if size * stride > 1:
            starts = range(0, size * dilation, dilation)
            taps = [ox.sliced(x, axis, start, count * stride + start, stride, count) for start in starts]
            x = functools.reduce(combine, taps)
    return x


@xla_kernel("XlaSelectAndScatter")
def select_and_scatter(
    operand: Array,
    window_dimensions: Static,
    window_strides: Static,
    padding: Static,
    source: Array,
    init_value: Array,
    *,
    select: Callee,
    scatter: Callee,
) -> Array:
    expect_rank(init_value, 0, "init_value")
    widths, sizes, strides = _window(operand.ndim, padding, window_dimensions, window_strides)
    if min(itertools.chain(*widths), default=0) < 0:
        raise invalid(f"padding must not be negative, but is {padding.tolist()}")
    expect_shape(source, lax.reduce_window_shape_tuple(operand.shape, sizes, strides, widths), "source")
    chooser = scalar_functions.binary(select, operand.dtype, BOOL)
    combiner = scalar_functions.binary(scatter, operand.dtype, operand.dtype)
    return primitives.select_and_scatter_p.bind(
        operand,
        source,
        init_value,
        select_jaxpr=chooser.jaxpr,
        select_consts=tuple(chooser.consts),
        scatter_jaxpr=combiner.jaxpr,
        scatter_consts=tuple(combiner.consts),
        window_dimensions=sizes,
        window_strides=strides,
        padding=widths,
    )


@xla_kernel("XlaScatter", ignores=["indices_are_sorted"])
def scatter(
    operand: Array,
    scatter_indices: Array,
    updates: Array,
    *,
    update_computation: Callee,
    dimension_numbers: str,
) -> Array:
    numbers = dimensions.parse("Scatter", dimension_numbers)
    indices, batch = with_vector_last(scatter_indices, numbers)
    axes = map(tuple, (numbers.windows, numbers.inserted, numbers.indexed, numbers.operand_batch, batch))
    combiner = scalar_functions.binary(update_computation, operand.dtype, operand.dtype)
    return primitives.scatter_p.bind(
        operand,
        indices,
        updates,
        update_jaxpr=combiner.jaxpr,
        update_consts=tuple(combiner.consts),
        dimension_numbers=lax.ScatterDimensionNumbers(*axes),
        indices_are_sorted=False,
        unique_indices=False,
        mode=lax.GatherScatterMode.FILL_OR_DROP,
    )
