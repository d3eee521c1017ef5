"""Reading, assigning and scattering into variables."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tensors import describe_shape
from fnmesh_worker.kernels.arrays.scattering import without_nan
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.registry import (
    Array,
    State,
    Xp,
    host_kernel,
    kernel,
    loop_kernel,
    onnx_form,
)
from fnmesh_worker.kernels.state.id_groups import IdGroups
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Value
from fnmesh_worker.values import rows
from fnmesh_worker.values.opaque import MISSING, Editable, Opaque, variable_value


def _check_dtype(state: State, dtype: DType) -> None:
    held = dtypes.VARIANT if isinstance(state, Opaque) and not isinstance(state, Editable) else state.dtype
    if held != dtype:
        raise invalid(
            f"the variable holds {dtypes.name(held)}, but the op uses {dtypes.name(dtype)}; cast the value"
        )


def _check_shape(variable: Array, value: Array) -> None:
    if variable.shape != value.shape:
        raise invalid(
            f"the variable has shape {describe_shape(variable.shape)}, and the value "
            f"{describe_shape(value.shape)}; they must be equal"
        )


@kernel("ReadVariableOp")
def read(xp: Xp, variable: Array, *, dtype: DType) -> Array:
    _check_dtype(variable, dtype)
    return variable


@kernel("AssignVariableOp", writes=["resource"])
def assign(xp: Xp, state: State, value: Array, *, dtype: DType, validate_shape: bool) -> State:
    if state is not MISSING:
        _check_dtype(state, dtype)
        if validate_shape:
            _check_shape(state, value)
    return value


def _operand(state: State, value: Array) -> Array:
    if state is MISSING:
        raise not_found("the variable has no value to update; assign it first")
    _check_dtype(state, value.dtype)
    _check_shape(state, value)
    return variable_value(state)


@kernel("AssignAddVariableOp", writes=["resource"])
def assign_add(xp: Xp, state: State, value: Array) -> State:
    return xp.add(_operand(state, value), value)


@kernel("AssignSubVariableOp", writes=["resource"])
def assign_sub(xp: Xp, state: State, value: Array) -> State:
    return xp.subtract(_operand(state, value), value)


@onnx_form("ReadVariableOp")
def read_form(variable: Value, *, dtype: DType) -> Value:
    values.require(variable.dtype == dtype)
    return variable


@onnx_form("AssignVariableOp")
def assign_form(state: Value, value: Value, *, dtype: DType, validate_shape: bool) -> Value:
    values.require(state.dtype == dtype)
    if validate_shape:
        values.require_equal(state.shape, value.shape)
    return value


def _update_form(op: str, combine: Callable[[Value, Value], Value]) -> None:
    @onnx_form(op)
    def form(state: Value, value: Value, *, dtype: DType) -> Value:
        values.require(state.dtype == dtype)
        values.require_equal(state.shape, value.shape)
        return combine(state, value)


_update_form("AssignAddVariableOp", operator.add)
_update_form("AssignSubVariableOp", operator.sub)


@kernel("VarIsInitializedOp")
def is_initialized(xp: Xp, state: State) -> bool:
    return state is not MISSING


@loop_kernel("VariableShape")
def variable_shape(xp: Xp, state: State) -> tuple[int, ...]:
    return rows.shape_of(state)


@host_kernel("DestroyResourceOp", writes=["resource"])
def destroy(state: State, *, ignore_lookup_error: bool) -> State:
    if state is MISSING and not ignore_lookup_error:
        raise not_found("the resource to destroy does not exist")
    return MISSING


@kernel("DisableCopyOnRead")
def disable_copy_on_read(xp: Xp, state: State) -> None:
    """Reads never copy here."""


@host_kernel("ResourceCountUpTo", writes=["resource"])
def count_up_to(variable: Array, *, limit: int) -> tuple[Array, State]:
    require(variable.ndim == 0, "the counter must be a scalar")
    if variable >= limit:
        raise Error(StatusCode.OUT_OF_RANGE, f"the counter has reached its limit of {limit}")
    return variable, variable + 1


@loop_kernel("ResourceGather", ignores=["validate_indices"])
def gather(xp: Xp, state: State, indices: Array, *, batch_dims: int, dtype: DType) -> Array:
    shape = rows.shape_of(state)
    _check_dtype(state, dtype)
    require(
        0 <= batch_dims < len(shape), f"a variable of shape {describe_shape(shape)} has no axis {batch_dims}"
    )
    require_in_range(indices, shape[batch_dims])
    if not batch_dims:
        return rows.gather(xp, state, indices)
    batch = shape[:batch_dims]
    require(
        indices.shape[:batch_dims] == batch, "the indices and the variable must agree in their batch sizes"
    )
    grid = xp.indices(indices.shape, sparse=True)[:batch_dims]
    return variable_value(state)[(*grid, indices)]


def _row_updates(xp: Xp, state: State, indices: Array, updates: Array) -> tuple[Array, Array]:
    """Checks a scatter, and flattens it to a vector of ids and a row for each."""
    shape = rows.shape_of(state)
    _check_dtype(state, updates.dtype)
    require(len(shape) > 0, "cannot scatter into a scalar variable; assign it instead")
    wanted = indices.shape + shape[1:]
    require(
        updates.shape in ((), wanted),
        lambda: (
            f"the updates have shape {describe_shape(updates.shape)}; "
            f"they must be a scalar or {describe_shape(wanted)}"
        ),
    )
    require_in_range(indices, shape[0])
    if updates.shape != wanted:
        updates = xp.broadcast_to(updates, wanted)
    return indices.ravel(), updates.reshape(indices.size, *shape[1:])


@loop_kernel("ResourceScatterUpdate", writes=["resource"])
def scatter_update(xp: Xp, state: State, indices: Array, updates: Array) -> State:
    return rows.assign(xp, state, *_row_updates(xp, state, indices, updates))


def _scatter(op: str, ufunc: np.ufunc, method: str) -> None:
    @loop_kernel(op, writes=["resource"])
    def scatter(xp: Xp, state: State, indices: Array, updates: Array) -> State:
        ids, updates = _row_updates(xp, state, indices, without_nan(xp, updates, method))
        if xp is np:
            return _scatter_on_host(state, ids, updates, ufunc)
        return getattr(state.at[ids], method)(updates)


def _scatter_on_host(state: State, ids: Array, updates: Array, combine: Any) -> State:
    groups = IdGroups(ids)
    values = rows.gather(np, state, groups.ids)
    combine(values, groups.firsts(updates), out=values)
    groups.combine_repeats(combine, values, updates)
    return rows.assign(np, state, groups.ids, values)


_scatter("ResourceScatterAdd", np.add, "add")
_scatter("ResourceScatterSub", np.subtract, "subtract")
_scatter("ResourceScatterMul", np.multiply, "multiply")
_scatter("ResourceScatterMin", np.minimum, "min")
_scatter("ResourceScatterMax", np.maximum, "max")


@host_kernel("ResourceScatterDiv", writes=["resource"])
def scatter_div(state: State, indices: Array, updates: Array) -> State:
    ids, updates = _row_updates(np, state, indices, updates)
    if updates.dtype.kind not in "iu":
        return _scatter_on_host(state, ids, updates, np.divide)
    require(updates != 0, "the updates hold a zero, and integers cannot be divided by it")
    unique, inverse = np.unique(ids, return_inverse=True)
    values = rows.gather(np, state, unique)
    # Integer division truncates, so it is done on the magnitudes.
    signs, sizes = np.sign(values), np.abs(values)
    np.multiply.at(signs, inverse, np.sign(updates))
    np.floor_divide.at(sizes, inverse, np.abs(updates))
    return rows.assign(np, state, unique, signs * sizes)
