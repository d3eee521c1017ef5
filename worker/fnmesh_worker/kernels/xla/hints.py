"""Ops that tell XLA's compiler about shardings, sizes and precision."""

import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.layout import along, as_int, as_ints, expect_rank
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form, xla_kernel
from fnmesh_worker.onnx.values import Value, require


@kernel("XlaSharding", ignores=["sharding", "unspecified_dims"])
def sharding(xp: Xp, x: Array) -> Array:
    """Returns its input. A sharding changes no value, and a node runs on one device."""
    return x


@onnx_form("XlaSharding")
def sharding_form(x: Value) -> Value:
    return x


@kernel("XlaOptimizationBarrier")
def optimization_barrier(xp: Xp, inputs: list[Array]) -> list[Array]:
    return inputs if xp is np else list(lax.optimization_barrier(inputs))


@onnx_form("XlaOptimizationBarrier")
def optimization_barrier_form(inputs: list[Value]) -> list[Value]:
    return inputs


@kernel("XlaSetBound")
def set_bound(xp: Xp, x: Array, bound: Array) -> Array:
    """Returns its input. Tensors here have their true sizes, and so need no bound."""
    expect_rank(x, 0, "input")
    expect_rank(bound, 0, "bound")
    return x


@onnx_form("XlaSetBound")
def set_bound_form(x: Value, bound: Value) -> Value:
    require(x.ndim == bound.ndim == 0)
    return x


@kernel("XlaSetDynamicDimensionSize")
def set_dimension_size(xp: Xp, x: Array, dim_index: Static, size: Static) -> Array:
    axis, length = as_int(dim_index, "dim_index"), as_int(size, "size")
    if not (0 <= axis < x.ndim and 0 <= length <= x.shape[axis]):
        raise invalid(f"axis {axis} of a tensor of shape {list(x.shape)} cannot be cut to the size {length}")
    return x[along(axis, slice(length))]


@kernel("XlaBroadcastHelper")
def broadcast_helper(xp: Xp, lhs: Array, rhs: Array, broadcast_dims: Static) -> tuple[Array, Array]:
    """Gives the operand of lower rank the rank of the other, with its own axes at `broadcast_dims`."""
    axes = as_ints(broadcast_dims, "broadcast_dims")
    small, large = (lhs, rhs) if lhs.ndim < rhs.ndim else (rhs, lhs)
    if not axes and small.ndim in (0, large.ndim):
        return lhs, rhs
    if not small.ndim == len(axes) == len({*axes} & {*range(large.ndim)}):
        raise invalid(f"broadcast_dims {axes} must place {small.ndim} axes among {large.ndim}")
    sizes = dict(zip(axes, small.shape))
    raised = small.reshape([sizes.get(axis, 1) for axis in range(large.ndim)])
    return (raised, rhs) if lhs.ndim < rhs.ndim else (lhs, raised)


@xla_kernel("XlaReducePrecision")
def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    if not (1 <= exponent_bits < 1 << 31 and 0 <= mantissa_bits < 1 << 31):
        raise invalid(f"a float cannot have {exponent_bits} exponent bits and {mantissa_bits} mantissa bits")
    return lax.reduce_precision(x, exponent_bits, mantissa_bits)
