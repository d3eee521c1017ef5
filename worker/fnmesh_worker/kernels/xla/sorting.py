"""Sorts, in XLA's total order of floats or by a comparator of the graph's own."""

from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from fnmesh_graph.attrs import Callee
from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.layout import as_axis, as_int, expect_min_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, xla_kernel
from fnmesh_worker.kernels.xla import scalar_functions
from fnmesh_worker.stablehlo import calling


def _order(xp: Xp, keys: Array) -> Array:
    """Returns the positions that sort the last axis. -0 comes before 0, and a NaN at the end of its sign."""
    expect_min_rank(keys, 1, "what is sorted")
    if keys.dtype.kind == "c" or not dtypes.is_numeric(keys.dtype):
        raise invalid(f"{dtypes.name(keys.dtype)} values have no order; sort real numbers")
    if dtypes.is_float(keys.dtype):
        bits = keys.view(f"i{keys.dtype.itemsize}")
        keys = xp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    return xp.argsort(keys, axis=-1, stable=True)


@kernel("XlaSort")
def sort(xp: Xp, x: Array) -> Array:
    return xp.take_along_axis(x, _order(xp, x), -1)


@kernel("XlaKeyValueSort")
def sort_by_keys(xp: Xp, keys: Array, values: Array) -> tuple[Array, Array]:
    expect_shape(values, keys.shape, "values")
    order = _order(xp, keys)
    return xp.take_along_axis(keys, order, -1), xp.take_along_axis(values, order, -1)


@xla_kernel("XlaVariadicSort")
def variadic_sort(
    inputs: list[Array], dimension: Static, *, comparator: Callee, is_stable: bool
) -> list[Array]:
    for x in inputs:
        expect_shape(x, inputs[0].shape, "each input")
    axis = as_axis(as_int(dimension, "dimension"), inputs[0].ndim, "dimension")
    pairs = [x.dtype for x in inputs for _ in range(2)]
    compare = scalar_functions.traceable(comparator, pairs, [np.dtype(bool)])
    lowered = jax.jit(compare, keep_unused=True).lower(*(jax.ShapeDtypeStruct((), dtype) for dtype in pairs))
    outputs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
    code = _sorting_module(lowered.as_text(), inputs[0].shape, axis, is_stable)
    return calling.call(calling.Module(code, outputs), inputs)


def _sorting_module(comparator: str, shape: tuple[int, ...], axis: int, is_stable: bool) -> bytes:
    """Adds a sort to the module of its comparator. JAX has no sort that takes one."""
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(comparator)
        compare: Any = ir.SymbolTable(module.operation)["main"]
        ir.SymbolTable.set_symbol_name(compare, "comparator")
        scalars = compare.type.inputs
        types = [ir.RankedTensorType.get(shape, scalar.element_type) for scalar in scalars[::2]]
        with ir.InsertionPoint(module.body):
            main: Any = func.FuncOp("main", (types, types))
        with ir.InsertionPoint(main.add_entry_block()):
            op = stablehlo.SortOp(types, list(main.arguments), dimension=axis, is_stable=is_stable)
            func.ReturnOp(list(op.results))
        with ir.InsertionPoint(body := op.comparator.blocks.append(*scalars)):
            call = func.CallOp(compare.type.results, "comparator", list(body.arguments))
            stablehlo.return_(list(call.results))
        return mlir.module_to_bytecode(module)
