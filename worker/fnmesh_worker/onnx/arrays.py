"""The operations on symbolic tensors that the ops' ONNX forms are written with."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import MAX_RANK, Tensor
from fnmesh_worker.onnx import runtime
from fnmesh_worker.onnx.builder import BUILDER, NoFormError, Subgraph
from fnmesh_worker.onnx.values import (
    BOOL,
    FLOAT32,
    INT64,
    Dim,
    Size,
    Stated,
    Value,
    as_vector,
    before_squeeze,
    broadcast_shapes,
    constant,
    elementwise,
    emit,
    emit_many,
    is_natural,
    require,
    require_equal,
)

# The most integers in a tensor whose elements are followed one by one: enough for the paddings of any shape.
MOST_ELEMENTS = 2 * MAX_RANK
# ONNX Runtime adds floats one after another, and is 2% off after 16 million of them.
LONGEST_FLOAT32_SUM = 1 << 14
# It adds and multiplies integers as float64.
_EXACT_IN_FLOAT64 = 2.0**53
_FLOAT64: DType = np.dtype(np.float64)
_UINT8: DType = np.dtype(np.uint8)


def known(x: Value) -> Tensor:
    """Returns the value of an input that a form needs in advance, such as an axis."""
    if x.known is None:
        raise NoFormError("an input that decides a shape is not a constant")
    return x.known


def fixed(dim: Dim) -> int:
    """Returns a size that a form needs in advance."""
    if not isinstance(dim, int):
        raise NoFormError("a size that must be fixed is open")
    return dim


def elements_of(x: Value) -> Tensor:
    """Returns the elements of a few integers, as an array of `Dim`s."""
    require(x.dtype.kind == "i" and fixed(x.size) <= MOST_ELEMENTS)
    if x.known is not None:
        return x.known.astype(object)
    if x.elements is not None:
        return x.elements
    flat = reshape(cast(x, INT64), [x.size])
    sizes = [Size.of(sliced(flat, 0, at, at + 1)) for at in range(fixed(x.size))]
    return np.array(sizes, object).reshape([*map(fixed, x.shape)])


def integers(x: Value) -> list[Dim]:
    """Returns the elements of a vector, such as a shape."""
    require(x.ndim == 1)
    return list(elements_of(x))


def integer(x: Value) -> Dim:
    require(x.ndim == 0)
    dim: Dim = elements_of(x).item()
    return dim


def from_elements(elements: Any, dtype: DType = INT64) -> Value:
    """Returns the tensor that holds some `Dim`s: one of them, or nested lists of them."""
    elements = np.array(elements, object)
    if not any(isinstance(dim, Size) for dim in elements.flat):
        return constant(elements.astype(np.int64).astype(dtype))
    value = cast(reshape(concat([*map(as_vector, elements.flat)], 0), elements.shape), dtype)
    if value.elements is None and dtype.kind == "i":
        value.elements = elements
    return value


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    if isinstance(a, Size) and isinstance(b, Size):
        (ours, first), (theirs, second) = a.shifted or (a, 0), b.shifted or (b, 0)
        if ours is theirs:
            return a if first <= second else b
    natural = is_natural(a) and is_natural(b)
    return 0 if natural and 0 in (a, b) else Size.of(elementwise("Min", as_vector(a), as_vector(b)), natural)


def maximum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    natural = [dim for dim in (a, b) if is_natural(dim)]
    if a is b or (len(natural) == 2 and 0 in natural):
        return a or b
    return Size.of(elementwise("Max", as_vector(a), as_vector(b)), bool(natural))


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if x.known is not None:
        return constant(x.known.astype(dtype))
    result = emit("Cast", [x], x.dims, dtype, to=runtime.type_number(dtype))
    if x.elements is not None and dtype in (np.int32, INT64) and all(map(_fits_int32, x.elements.flat)):
        result.elements = x.elements
    return result


def _fits_int32(dim: Dim) -> bool:
    return abs(dim) < 1 << 31 if isinstance(dim, int) else dim.is_natural


def equal(x: Any, y: Any) -> Value:
    return elementwise("Equal", x, y, dtype=BOOL)


def is_nan(x: Value) -> Value:
    return elementwise("IsNaN", x, dtype=BOOL)


def where(condition: Value, x: Any, y: Any) -> Value:
    """Selects from `x` or `y` by a condition. One of `x` and `y` must be a tensor."""
    if (x if isinstance(x, Value) else y).dtype == BOOL:
        chosen: Value = (condition & x) | (~condition & y)
        return chosen
    return elementwise("Where", condition, x, y)


def shape_of(x: Value) -> Value:
    return emit("Shape", [x], [None], INT64) if x.dims is None else from_elements(list(x.dims))


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    if x.dims == tuple(shape):
        return x
    if x.known is not None and all(isinstance(dim, int) for dim in shape):
        return constant(x.known.reshape([*map(fixed, shape)]))
    for dim in shape:
        require(dim >= 0)  # or -1 would ask ONNX Runtime to infer it
    # A constant target costs no nodes, and lets ONNX Runtime see through the reshape.
    sizes = [dim for dim in shape if isinstance(dim, Size)]
    is_inferred = len(sizes) == 1 and 0 not in shape and x.dims is not None and x.size == math.prod(shape)
    target = [-1 if is_inferred and isinstance(dim, Size) else dim for dim in shape]
    return emit("Reshape", [x, from_elements(target)], shape, allowzero=1)


def with_new_axes(x: Value, axes: Sequence[int]) -> Value:
    """Inserts axes of size 1, at these positions of the result."""
    if list(axes) == [1] and (image := before_squeeze(x)) is not None:
        return image
    sizes = iter(x.shape)
    shape = [1 if axis in axes else next(sizes) for axis in range(x.ndim + len(axes))]
    if x.known is not None:
        return reshape(x, shape)
    return emit("Unsqueeze", [x, constant(list(axes), INT64)], shape) if axes else x


def transpose(x: Value, order: Sequence[int]) -> Value:
    require(sorted(order) == list(range(x.ndim)))
    if list(order) == sorted(order):
        return x
    if x.known is not None:
        return constant(x.known.transpose(order))
    if (
        x.node is not None
        and x.node.op == "Transpose"
        and list(np.argsort(x.node.attrs["perm"])) == list(order)
    ):
        undone: Value = x.node.inputs[0]
        return undone
    if list(order) == [0, 1, 3, 2] and (product := _transposed_product(x)) is not None:
        return product
    shape = [x.shape[axis] for axis in order]
    if (moved := [axis for axis in order if x.shape[axis] != 1]) == sorted(moved) and x.ndim < 4:
        return reshape(x, shape)
    return emit("Transpose", [x], shape, perm=tuple(order))


def _transposed_product(x: Value) -> Value | None:
    """Transposes a product of transposed tensors by arranging those otherwise. Keras's attention has one."""
    operands = x.node.inputs if x.node is not None and x.node.op == "MatMul" else ()
    if not operands or not all(
        y.node is not None and y.node.op == "Transpose" and y.ndim == 4 for y in operands
    ):
        return None
    a, b = (
        transpose(y.node.inputs[0], [y.node.attrs["perm"][axis] for axis in (0, 1, 3, 2)]) for y in operands
    )
    return matmul(b, a)


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcasts a tensor to a shape.

    The caller sees to it that `x` fits the shape, since ONNX would also broadcast the shape to `x`.
    """
    if x.dims == tuple(shape):
        return x
    for dim in shape:
        require(dim >= 0)
    return emit("Expand", [x, from_elements(list(shape))], shape)


def full(shape: Sequence[Dim], fill: Any, dtype: DType) -> Value:
    return broadcast_to(constant(fill, dtype), shape)


def is_zeros(x: Value) -> bool:
    """Returns whether a tensor is known in advance to hold only zeros."""
    while x.node is not None and x.node.op in ("Expand", "Cast"):
        x = x.node.inputs[0]
    return x.known is not None and not any(x.known.tobytes())


def is_non_negative(x: Value) -> bool:
    """Returns whether integers are known in advance not to be negative, as ids that were hashed into buckets
    are.
    """
    while x.node is not None and x.node.op in ("Reshape", "Squeeze", "Unsqueeze"):
        x = x.node.inputs[0]
    if x.node is None or x.node.op != "Mod" or x.node.attrs:
        return False
    divisor = x.node.inputs[1].known
    return divisor is not None and bool((divisor > 0).all())


def before_wrapping(indices: Value, length: Dim) -> Value | None:
    """Returns `i` for `where(i < 0, i + length, i)`, which Keras computes before each lookup."""
    if indices.node is None or indices.node.op != "Where" or isinstance(length, Size):
        return None
    is_negative, wrapped, given = indices.node.inputs

    def applies(x: Value, op: str, number: int) -> bool:
        if x.node is None or x.node.op != op or x.node.inputs[0] is not given:
            return False
        return (known := x.node.inputs[1].known) is not None and known.tolist() == number

    return given if applies(is_negative, "Less", 0) and applies(wrapped, "Add", length) else None


def arange(count: Dim) -> Value:
    return emit("Range", [constant(0, INT64), from_elements(count), constant(1, INT64)], [count])


def replaced(shape: Sequence[Dim], axis: int, *dims: Dim | None) -> list[Dim | None]:
    """Returns a shape with some sizes, or none, in place of one."""
    return [*shape[:axis], *dims, *shape[axis + 1 :]]


def concat(values: Sequence[Value], axis: int) -> Value:
    if len(values) == 1:
        return values[0]
    if all(value.known is not None for value in values):
        return constant(np.concatenate([*map(known, values)], axis))
    total = sum(value.shape[axis] for value in values)
    return emit("Concat", values, replaced(values[0].shape, axis, total), axis=axis)


def sliced(x: Value, axis: int, start: Dim, stop: Dim, step: int = 1, length: Dim | None = None) -> Value:
    """Returns a part of one axis.

    Unless its `length` is given, it must lie within the axis and have a step of 1.
    """
    if start == 0 and stop == x.shape[axis] and step == 1:
        return x
    if x.known is not None and isinstance(start, int) and isinstance(stop, int) and step > 0:
        return constant(x.known[(*[slice(None)] * axis, slice(start, stop, step))])
    if step == 1 and length is not None and (part := _concatenated_part(x, axis, start, length)) is not None:
        return part
    bounds = [as_vector(dim) for dim in (start, stop, axis, step)]
    return emit("Slice", [x, *bounds], replaced(x.shape, axis, stop - start if length is None else length))


def _concatenated_part(x: Value, axis: int, start: Dim, length: Dim) -> Value | None:
    """Returns one of two joined tensors, if a slice gives it back. A decoder does that with its cache."""
    node = x.node
    if node is None or node.op != "Concat" or node.attrs["axis"] != axis or len(node.inputs) != 2:
        return None
    parts: Sequence[Value] = node.inputs
    for part, offset in zip(parts, (0, parts[0].shape[axis])):
        if start == offset and length == part.shape[axis]:
            others = [[*tensor.shape[:axis], *tensor.shape[axis + 1 :]] for tensor in parts]
            require_equal(*others)  # which the concatenation checks only if something else needs it
            return part
    return None


def pad(x: Value, widths: Sequence[Sequence[Dim]], fill: Value | None = None, shape: Stated = None) -> Value:
    """Pads each axis before and after. A negative width cuts."""
    if not any(width != 0 for pair in widths for width in pair):
        return x
    amounts = from_elements([before for before, _ in widths] + [after for _, after in widths])
    shape = shape or [dim + (before + after) for dim, (before, after) in zip(x.shape, widths)]
    return emit("Pad", [x, amounts, fill], shape)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """Gathers along an axis. An index past the end fails the run, but a negative one counts from the end."""
    indices = indices if indices.dtype == np.int32 else cast(indices, INT64)
    return emit("Gather", [x, indices], replaced(x.shape, axis, *indices.shape), axis=axis)


def reduce(op: str, x: Value, axes: Sequence[int], keep_dims: bool = False) -> Value:
    """Applies one of ONNX's Reduce ops as it is."""
    if not axes:
        return x
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keep_dims or axis not in axes]
    return emit(op, [x, constant(sorted(axes), INT64)], shape, keepdims=int(keep_dims))


def any_along(x: Value, axes: Sequence[int], keep_dims: bool = False) -> Value:
    """Returns whether any of some booleans is true."""
    if sorted(axes) == list(range(x.ndim - len(axes), x.ndim)):
        return cast(reduce("ReduceMax", cast(x, _UINT8), axes, keep_dims), BOOL)
    # Along other axes, ONNX Runtime adds floats several times as fast as it compares bytes.
    return rough_total(cast(x, FLOAT32), axes, keep_dims) > 0


def rough_total(x: Value, axes: Sequence[int], keep_dims: bool = False) -> Value:
    """Adds floats in the quickest way, for a caller that does not need the digits of the sum."""
    if list(axes) != [1] or x.ndim != 3 or x.shape[0] != 1:
        return reduce("ReduceSum", x, axes, keep_dims)
    # With a batch of one, ReduceSum takes several times as long as this product.
    sums = matmul(full([1, x.shape[1]], 1, x.dtype), x)
    return sums if keep_dims else reshape(sums, [1, x.shape[2]])


def accumulate(x: Value, count: Dim | None, reduction: Callable[[Value], Value]) -> Value:
    """Applies a sum or a product of `count` terms each, in a width that keeps it accurate."""

    def wide() -> list[Value]:
        return [cast(reduction(cast(x, _FLOAT64)), x.dtype)]

    if x.dtype.kind in "iu":
        require(reduction(abs(cast(x, _FLOAT64))) < _EXACT_IN_FLOAT64)
        return cast(reduction(cast(x, INT64)), x.dtype)
    is_short = x.dtype != FLOAT32 or (count is not None and count <= LONGEST_FLOAT32_SUM)
    if not isinstance(is_short, Value):
        return reduction(x) if is_short else wide()[0]
    # A loop's tensors are mostly so small that choosing would take longer than widening.
    is_in_loop = any(scope.parent is not None and not scope.is_branch for scope in x.scope.outwards())
    return wide()[0] if is_in_loop else choose(is_short, lambda: [reduction(x)], wide)[0]


def total(x: Value, axes: Sequence[int], keep_dims: bool = False) -> Value:
    if not axes:
        return x
    count: Dim = math.prod(x.shape[axis] for axis in axes)
    if x.dtype == FLOAT32 and x.ndim > 3 and len(axes) > 1 and (count <= LONGEST_FLOAT32_SUM) is not True:
        # Summing one axis of images first needs no widening, and takes a tenth of the time.
        x = total(x, sorted(axes)[1:2], keep_dims=True)
        count = math.prod(x.shape[axis] for axis in axes)
    return accumulate(x, count, lambda terms: reduce("ReduceSum", terms, axes, keep_dims))


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    rows, inner = a.shape[-2:][:: -1 if transpose_a else 1]
    other_inner, columns = b.shape[-2:][:: -1 if transpose_b else 1]
    require(isinstance(inner, Size) or isinstance(other_inner, Size) or inner == other_inner)
    shape = [*(broadcast_shapes([a.shape[:-2], b.shape[:-2]]) or ()), rows, columns]
    if a.dtype == FLOAT32 and (transpose_a or transpose_b):
        return emit(
            "com.microsoft.FusedMatMul", [a, b], shape, transA=int(transpose_a), transB=int(transpose_b)
        )
    a, b = (
        transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if swap else x
        for x, swap in ((a, transpose_a), (b, transpose_b))
    )
    return emit("MatMul", [a, b], shape)


def require_finite(x: Value) -> None:
    """Fails the run unless the values are finite, for an op that treats others unlike TensorFlow."""
    # The order of the values does not matter, so both directions of a recurrent layer share one check.
    while x.node is not None and (
        x.node.op == "Transpose" or (x.node.op, x.source[0]) == ("Gather", "ReverseV2")
    ):
        x = x.node.inputs[0]
    if x.known is not None:
        require(bool(np.isfinite(x.known).all()))
    elif not is_zeros(x):
        require(abs(reduce("ReduceSum", x, range(x.ndim))) < np.inf)


def require_norm_below(x: Value, limit: float) -> None:
    """Fails the run on a NaN, or if the Euclidean norm of all the values reaches the limit or overflows."""
    require(emit("ReduceSumSquare", [x], [], keepdims=0) < limit**2)


def all_hold() -> Value:
    """Returns a scalar that says whether the scope's conditions so far all hold."""
    # ONNX Runtime refuses the least of no booleans, and gives 255 as that of no bytes.
    flags = [
        x if x.size == 1 else cast(reduce("ReduceMin", cast(x, _UINT8), range(x.ndim)), BOOL)
        for x in BUILDER.get().scope.conditions
    ]
    return reshape(functools.reduce(operator.and_, flags), [])


def all_passed() -> Value:
    """Returns a scalar that is true, and whose computation fails unless the scope's conditions so far all
    hold.
    """
    scope = BUILDER.get().scope
    if not scope.conditions:
        return constant(True)
    passed: Value = next(iter(scope.conditions))
    if passed not in scope.checked or not scope.conditions.keys() <= scope.checked[passed]:
        passed = take(constant([True]), ~all_hold())  # index 1 is out of range
        scope.checked[passed] = {passed, *scope.conditions}
    scope.conditions = {passed: None}
    return passed


def after_checks(x: Value) -> Value:
    """Returns a copy that exists only once the scope's conditions so far have held.

    Other nodes may run before the checks. So an op that can crash on what they refuse must take such a copy.
    """
    return x if (passed := all_passed()).known is not None else where(passed, x, 0)


def choose(
    condition: Value, if_true: Callable[[], Sequence[Value]], if_false: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Builds two branches, of which the condition runs one."""
    builder, branches, checks = BUILDER.get(), [], []
    for build in (if_true, if_false):
        with builder.nested(is_branch=True) as scope:
            branches.append((scope, list(build())))
            checks.append(all_passed())
    is_checked = any(check.known is None for check in checks)
    first, second = (
        Subgraph(scope, [], [*outputs, *[check] * is_checked])
        for (scope, outputs), check in zip(branches, checks)
    )
    results: list[tuple[DType, Stated]] = []
    for a, b in zip(first.outputs, second.outputs):
        require(a.dtype == b.dtype and a.ndim == b.ndim)
        results.append((a.dtype, [x if x == y else None for x, y in zip(a.shape, b.shape)]))
    outputs = emit_many("If", [condition], results, then_branch=first, else_branch=second)
    if is_checked:
        require(outputs.pop())
    return outputs
