"""Tensor lists and optionals, which carry values through loops, branches and their gradients."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_worker.kernels.checks import PartlyKnown, UntraceableError, is_traced, require, require_in_range
from fnmesh_worker.kernels.registry import (
    Array,
    Static,
    StaticUnlessLooping,
    Stored,
    Xp,
    host_kernel,
    loop_kernel,
    onnx_form,
)
from fnmesh_worker.kernels.sparse.ragged_variants import Variants
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.lists import SymbolicList, require_fit, require_index
from fnmesh_worker.onnx.values import (
    Dim,
    Dims,
    Value,
)
from fnmesh_worker.values.opaque import Opaque
from fnmesh_worker.values.tensor_lists import ListType, TensorList, TracedList, zeros, zeros_like


def _shape(vector: Any) -> Shape:
    """Returns a shape given as a tensor, where the scalar -1 stands for an unknown rank."""
    if isinstance(vector, PartlyKnown):
        return tuple(-1 if size is None else size for size in vector.known) if vector.traced.ndim else None
    require(
        vector.ndim == 1 or (vector.ndim == 0 and vector == -1), "a shape must be a vector, or the scalar -1"
    )
    return tuple(np.asarray(vector).tolist()) if vector.ndim else None


def _merge(a: Shape, b: Shape) -> Shape:
    if a is None or b is None:
        return b if a is None else a
    merged = tuple(max(x, y) for x, y in zip(a, b))
    if len(a) != len(b) or not (tensors.fits(merged, a) and tensors.fits(merged, b)):
        raise invalid(
            f"the element shapes {describe_shape(a)} and {describe_shape(b)} of a tensor list disagree"
        )
    return merged


def _checked(items: Any, dtype: DType | None = None) -> Any:
    require(isinstance(items, TensorList | TracedList), "the input is not a tensor list")
    if dtype is not None and items.type.dtype != dtype:
        raise invalid(f"the list holds {dtypes.name(items.type.dtype)}, but the op uses {dtypes.name(dtype)}")
    return items


def _element(items: TensorList | TracedList, hint: Shape) -> tuple[int, ...]:
    """Returns the one shape of the items, which is also that of the zeros that stand for unset ones."""
    shape = _merge(items.type.element, hint)
    for other in items.item_shapes():
        shape = _merge(shape, other)
    if shape is None or -1 in shape:
        raise invalid(
            f"the list has an unset item, and its element shape {describe_shape(shape)} is not fully known"
        )
    return shape


def _or_zeros(item: Any, items: TensorList | TracedList, hint: Array) -> Any:
    if item is not None:
        return item
    shape = _merge(items.type.element, _shape(hint))
    return zeros(shape if shape is not None and -1 not in shape else _element(items, shape), items.type.dtype)


def _scalar(value: Array, name: str) -> Any:
    require(value.ndim == 0, f"{name} must be a scalar")
    return value


@loop_kernel("EmptyTensorList")
def empty(xp: Xp, element_shape: Static, limit: Static, *, element_dtype: DType) -> TensorList:
    return TensorList(ListType(element_dtype, _shape(element_shape), int(_scalar(limit, "the limit"))), 0)


@loop_kernel("TensorListReserve")
def reserve(xp: Xp, element_shape: Static, length: Static, *, element_dtype: DType) -> TensorList:
    require(_scalar(length, "the length") >= 0, "the length of a list cannot be negative")
    return TensorList(ListType(element_dtype, _shape(element_shape)), int(length))


@loop_kernel("TensorListFromTensor")
def from_tensor(xp: Xp, tensor: Stored, element_shape: StaticUnlessLooping) -> TensorList | TracedList:
    if isinstance(tensor, Variants):
        return TensorList.from_items(ListType(dtypes.VARIANT, ()), list(tensor.items))
    require(not isinstance(tensor, Opaque) and tensor.ndim > 0, "a scalar cannot be split into a list")
    type = ListType(tensor.dtype, _shape(element_shape))
    _merge(type.element, tensor.shape[1:])
    return (
        TensorList.from_array(type, tensor)
        if xp is np
        else TracedList(type, len(tensor), tensor, np.int32(len(tensor)))
    )


@loop_kernel("TensorListLength")
def length_of(xp: Xp, items: Any) -> Array:
    return _checked(items).length


@loop_kernel("TensorListElementShape")
def element_shape_of(xp: Xp, items: Any) -> Any:
    element = _checked(items).type.element
    return -1 if element is None else element


@loop_kernel("TensorListGetItem")
def get_item(
    xp: Xp, items: Any, index: Array, element_shape: StaticUnlessLooping, *, element_dtype: DType
) -> Array:
    items = _checked(items if xp is np else TracedList.of(items), element_dtype)
    _require_index(index, items.length)
    return _or_zeros(items.get(index), items, element_shape)


def _require_index(index: Array, length: Any) -> None:
    require(
        (_scalar(index, "the index") >= 0) & (index < length),
        lambda: f"item {index} is not in a list of {length}",
    )


def _stored(xp: Xp, items: Any, index: Any, item: Array, dtype: DType, *, grows: bool) -> Any:
    _merge(_checked(items, dtype).type.element, getattr(item, "shape", ()))
    if xp is np:
        return items.set(index, item)
    changed = TracedList.of(items).set(index, item)
    if not grows:
        return changed
    return replace(
        changed,
        length=(xp if is_traced(index) or is_traced(items.length) else np).maximum(items.length, index + 1),
    )


@loop_kernel("TensorListSetItem")
def set_item(
    xp: Xp,
    items: Any,
    index: Array,
    item: Stored,
    *,
    element_dtype: DType,
    resize_if_index_out_of_bounds: bool,
) -> Any:
    _require_index(index, np.iinfo(np.int32).max if resize_if_index_out_of_bounds else _checked(items).length)
    return _stored(xp, items, index, item, element_dtype, grows=resize_if_index_out_of_bounds)


@loop_kernel("TensorListPushBack")
def push(xp: Xp, items: Any, item: Stored, *, element_dtype: DType) -> Any:
    limit = _checked(items).type.limit
    require(limit < 0 or items.length < limit, f"the list is full at its limit of {limit} items")
    return _stored(xp, items, items.length, item, element_dtype, grows=True)


@loop_kernel("TensorListPopBack")
def pop(xp: Xp, items: Any, element_shape: StaticUnlessLooping, *, element_dtype: DType) -> tuple[Any, Array]:
    require(_checked(items, element_dtype).length > 0, "cannot pop from an empty list")
    rest, item = items.pop()
    return rest, _or_zeros(item, items, element_shape)


@loop_kernel("TensorListStack")
def stack(
    xp: Xp, items: Any, element_shape: StaticUnlessLooping, *, element_dtype: DType, num_elements: int
) -> Array:
    length = _checked(items, element_dtype).length
    if isinstance(items, TracedList) and (is_traced(length) or not length or items.dense() is None):
        raise UntraceableError("the shape of a stacked list is not known in advance")
    require(num_elements in (-1, length), f"expected a list of {num_elements} items, but it has {length}")
    if element_dtype == dtypes.VARIANT:
        require(all(item is not None for item in items.items()), "a list of variants has an unset item")
        return Variants(tuple(items.items()))
    element = _element(items, _shape(element_shape))
    return items.dense()[: int(length)] if isinstance(items, TracedList) else items.padded(element, length)


def _shape_form(vector: Value) -> Dims | None:
    if vector.ndim:
        return tuple(ox.integers(vector))
    values.require(ox.integer(vector) == -1)
    return None


def _checked_form(items: Any, dtype: DType) -> SymbolicList:
    values.require(isinstance(items, SymbolicList) and items.dtype == dtype)
    checked: SymbolicList = items
    return checked


def _unset_shape(items: SymbolicList, hint: Value) -> Dims:
    """Returns the shape of the zeros that stand for an item that was never set."""
    shape, declared = _shape_form(hint), items.declared
    if shape is None or declared is None:
        shape = declared if shape is None else shape
        values.require(shape is not None)
    else:
        shape = tuple(map(ox.maximum, shape, declared))
        require_fit(shape, declared)
    return shape or ()


def _item_form(items: SymbolicList, index: Dim, hint: Value) -> Value:
    require_index(index, items.length)
    item = items.get(index)
    return ox.full(_unset_shape(items, hint), 0, items.dtype) if item is None else item


@onnx_form("EmptyTensorList")
def empty_form(element_shape: Value, limit: Value, *, element_dtype: DType) -> SymbolicList:
    return SymbolicList(element_dtype, 0, _shape_form(element_shape), ox.integer(limit))


@onnx_form("TensorListReserve")
def reserve_form(element_shape: Value, length: Value, *, element_dtype: DType) -> SymbolicList:
    values.require(ox.integer(length) >= 0)
    return SymbolicList(element_dtype, ox.integer(length), _shape_form(element_shape))


@onnx_form("TensorListFromTensor")
def from_tensor_form(tensor: Value, element_shape: Value) -> SymbolicList:
    declared = _shape_form(element_shape)
    require_fit(tensor.shape[1:], declared)
    return SymbolicList(tensor.dtype, tensor.shape[0], declared, rows=tensor)


@onnx_form("TensorListLength")
def length_form(items: SymbolicList) -> Value:
    return ox.from_elements(items.length)


@onnx_form("TensorListElementShape")
def element_shape_form(items: SymbolicList) -> Value:
    return ox.from_elements(-1 if items.declared is None else list(items.declared))


@onnx_form("TensorListGetItem")
def get_item_form(items: Any, index: Value, element_shape: Value, *, element_dtype: DType) -> Value:
    return _item_form(_checked_form(items, element_dtype), ox.integer(index), element_shape)


@onnx_form("TensorListSetItem")
def set_item_form(
    items: Any, index: Value, item: Value, *, element_dtype: DType, resize_if_index_out_of_bounds: bool
) -> SymbolicList:
    checked, position = _checked_form(items, element_dtype), ox.integer(index)
    length = checked.length
    if resize_if_index_out_of_bounds:
        # A gap before the new item must hold zeros.
        values.require(checked.repeated is None and not checked.was_popped)
        length = ox.maximum(length, position + 1)
    require_index(position, length)
    return checked.set(position, item, length)


@onnx_form("TensorListPushBack")
def push_form(items: Any, item: Value, *, element_dtype: DType) -> SymbolicList:
    checked = _checked_form(items, element_dtype)
    if checked.limit != -1:
        limit = values.as_vector(checked.limit)
        values.require((limit < 0) | (values.as_vector(checked.length) < limit))
    return checked.set(checked.length, item, checked.length + 1)


@onnx_form("TensorListPopBack")
def pop_form(items: Any, element_shape: Value, *, element_dtype: DType) -> tuple[SymbolicList, Value]:
    rest = _checked_form(items, element_dtype).settled()
    item = _item_form(rest, rest.length - 1, element_shape)
    return replace(rest, length=rest.length - 1, was_popped=True), item


@onnx_form("TensorListStack")
def stack_form(items: Any, element_shape: Value, *, element_dtype: DType, num_elements: int) -> Value:
    checked = _checked_form(items, element_dtype)
    if num_elements != -1:
        values.require_equal([checked.length], [num_elements])
    stacked = checked.stacked(_unset_shape(checked, element_shape) if checked.item_shape is None else None)
    given = _shape_form(element_shape)
    require_fit(stacked.shape[1:], given)
    if not any(
        shape is not None and all(map(values.is_natural, shape)) for shape in (given, checked.declared)
    ):
        values.require(checked.length >= 1)  # TensorFlow takes the sizes that are open from the items
    return stacked


@host_kernel("TensorListGather")
def gather(items: Any, indices: Tensor, element_shape: Tensor, *, element_dtype: DType) -> Array:
    require_in_range(indices, len(_checked(items, element_dtype)))
    chosen = TensorList.from_items(items.type, [items.get(index) for index in indices.ravel()])
    return chosen.padded(
        _element(chosen if chosen.item_shapes() else items, _shape(element_shape)), len(chosen)
    )


@host_kernel("TensorListScatterIntoExistingList")
def scatter_into(items: Any, tensor: Tensor, indices: Tensor) -> TensorList:
    require(indices.shape == tensor.shape[:1] and tensor.ndim > 0, "a scatter needs one index for each row")
    require(indices >= 0, "the indices of a list cannot be negative")
    _merge(_checked(items, tensor.dtype).type.element, tensor.shape[1:])
    values = items.items() + [None] * (int(indices.max(initial=-1)) + 1 - len(items))
    for row, index in enumerate(indices):
        values[index] = tensor[row, ...]
    return TensorList.from_items(items.type, values)


@host_kernel("TensorListScatter", "TensorListScatterV2")
def scatter(tensor: Tensor, indices: Tensor, element_shape: Tensor, size: Any = None) -> TensorList:
    length = -1 if size is None else int(_scalar(size, "the length"))
    require(length >= -1, "the length of a list cannot be negative")
    require(length < 0 or indices < length, f"an index is past the end of a list of {length}")
    return scatter_into(
        TensorList(ListType(tensor.dtype, _shape(element_shape)), max(0, length)), tensor, indices
    )


@host_kernel("TensorListResize")
def resize(items: Any, length: Tensor) -> TensorList:
    require(_scalar(length, "the length") >= 0, "the length of a list cannot be negative")
    return TensorList.from_items(
        _checked(items).type, items.items()[:length] + [None] * (int(length) - len(items))
    )


@host_kernel("TensorListConcatV2")
def concat(
    items: Any, element_shape: Tensor, leading: Tensor, *, element_dtype: DType
) -> tuple[Tensor, list[int]]:
    return _concat(_checked(items, element_dtype), _shape(element_shape), leading.ravel().tolist())


@host_kernel("TensorListConcat")
def concat_v1(items: Any, *, element_dtype: DType, element_shape: Shape) -> tuple[Tensor, list[int]]:
    return _concat(_checked(items, element_dtype), element_shape, [])


def _concat(items: TensorList, hint: Shape, leading: list[int]) -> tuple[Tensor, list[int]]:
    shapes = [shape for shape in (items.type.element, hint, *items.item_shapes()) if shape is not None]
    require(() not in shapes, "scalars cannot be concatenated; stack them")
    rest: Shape = None
    for shape in shapes:
        rest = _merge(rest, shape[1:])
    if rest is None or -1 in rest:
        raise invalid(f"the items' shape after the first axis, {describe_shape(rest)}, is not fully known")
    firsts = {shape[0] for shape in shapes if shape[0] >= 0}
    arrays = []
    for index, item in enumerate(items.items()):
        if item is None:
            require(
                index < len(leading) or len(firsts) == 1,
                f"item {index} is unset, and its length is not known",
            )
            item = zeros((leading[index] if index < len(leading) else min(firsts), *rest), items.type.dtype)
        arrays.append(item)
    return np.concatenate([zeros((0, *rest), items.type.dtype), *arrays]), [len(array) for array in arrays]


@host_kernel("TensorListSplit")
def split(tensor: Tensor, element_shape: Tensor, lengths: Tensor) -> TensorList:
    require(
        tensor.ndim > 0 and lengths.ndim == 1, "a split needs a tensor with rows, and a vector of lengths"
    )
    require(
        (lengths >= 0).all() and lengths.sum() == len(tensor),
        f"the lengths must add up to the {len(tensor)} rows",
    )
    element = _shape(element_shape)
    _merge(element, (-1, *tensor.shape[1:]))
    return TensorList.from_items(ListType(tensor.dtype, element), np.split(tensor, np.cumsum(lengths))[:-1])


@host_kernel("TensorListConcatLists")
def join(first: Any, second: Any, *, element_dtype: DType) -> TensorList:
    element = _merge(
        _checked(first, element_dtype).type.element, _checked(second, element_dtype).type.element
    )
    return TensorList.from_items(ListType(element_dtype, element), first.items() + second.items())


@dataclass(frozen=True, eq=False)
class Optional(Opaque, kind="optional"):
    values: tuple[Any, ...] = ()

    def zeros_like(self) -> "Optional":
        return Optional(tuple(map(zeros_like, self.values)))

    def __add__(self, other: "Optional") -> "Optional":
        require(
            len(self.values) == len(other.values),
            "cannot add optionals that hold different numbers of values",
        )
        return Optional(tuple(a + b for a, b in zip(self.values, other.values)))

    def parts(self) -> tuple[Any, ...]:
        return self.values

    @classmethod
    def from_parts(cls, *parts: Any) -> "Optional":
        return cls(parts)


@host_kernel("OptionalFromValue")
def optional_of(values: list[Any]) -> Optional:
    return Optional(tuple(values))


@host_kernel("OptionalNone")
def optional_none() -> Optional:
    return Optional()


@host_kernel("OptionalHasValue")
def has_value(optional: Any) -> bool:
    require(isinstance(optional, Optional), "the input is not an optional")
    return bool(optional.values)


@host_kernel("OptionalGetValue", ignores=["output_shapes"])
def get_value(optional: Any, *, output_types: tuple[DType, ...]) -> list[Any]:
    require(has_value(optional), "the optional has no value")
    held = tuple(dtypes.VARIANT if isinstance(value, Opaque) else value.dtype for value in optional.values)
    require(held == output_types, "the optional holds values of other dtypes")
    return list(optional.values)
