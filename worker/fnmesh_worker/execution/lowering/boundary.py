"""How a piece's inputs enter its ONNX graph, and how its results leave it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import BFLOAT16, DType
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx import arrays, runtime
from fnmesh_worker.onnx.builder import NoFormError
from fnmesh_worker.onnx.lists import SymbolicList
from fnmesh_worker.onnx.values import FLOAT32, INT64, Size, Value, placeholder
from fnmesh_worker.values.tensor_lists import ListType, TensorList

_LONGEST_SHAPE = 8


class TensorOutline(NamedTuple):
    """What a session assumes of a tensor that it is given."""

    dtype: DType
    shape: tuple[int, ...]  # with -1 for each size that it leaves open


class ListOutline(NamedTuple):
    dtype: DType
    declared: tuple[int, ...] | None
    item: tuple[int, ...] | None  # the shape of its items as in a `TensorOutline`, or None if it has none
    repeats: bool


# None stands for a value that ONNX cannot take.
Outline: TypeAlias = TensorOutline | ListOutline | None
# Gives a result from the outputs of a run, of which it takes as many as it needs.
Reader: TypeAlias = Callable[[Iterator[Tensor]], Any]


def could_be_shape(dtype: DType, shape: tuple[int, ...]) -> bool:
    """Returns whether a tensor is a vector whose length may be a rank, which a session must know."""
    return dtype.kind == "i" and len(shape) == 1 and shape[0] <= _LONGEST_SHAPE


def outline_list(items: TensorList) -> ListOutline | None:
    shapes = items.item_shapes()
    if len(shapes) > 1 or not runtime.has_type(items.type.dtype):
        return None
    declared = items.type.element and (-1,) * len(items.type.element)
    item = next(iter(shapes), None)
    if item is not None and not could_be_shape(items.type.dtype, item):
        item = (-1,) * len(item)
    return ListOutline(items.type.dtype, declared, item, items.repeats())


def enter(outline: TensorOutline | ListOutline) -> tuple[Any, list[Value]]:
    """Returns the symbolic value for an input, and the graph's inputs that carry it, in the order of
    `to_feeds`.
    """
    if isinstance(outline, TensorOutline):
        # NumPy's bfloat16 is a type of another library, which ONNX Runtime does not know.
        fed = placeholder(
            FLOAT32 if outline.dtype == BFLOAT16 else outline.dtype,
            [None if size < 0 else size for size in outline.shape],
        )
        return arrays.cast(fed, outline.dtype), [fed]
    header = placeholder(INT64, [2 + len(outline.declared or ())])
    length, limit, *declared = arrays.integers(header)
    assert isinstance(length, Size)
    length.is_natural = True
    tensor = None
    fed_items: list[Value] = []
    if outline.item is not None:
        tensor, fed_items = enter(TensorOutline(outline.dtype, (-1,) * (not outline.repeats) + outline.item))
    rows, repeated = (None, tensor) if outline.repeats else (tensor, None)
    shape = None if outline.declared is None else tuple(declared)
    return SymbolicList(outline.dtype, length, shape, limit, rows, repeated), [header, *fed_items]


def to_feeds(value: Any) -> Sequence[Tensor]:
    if not isinstance(value, TensorList):
        array = np.asarray(value)
        return (array.astype(FLOAT32) if array.dtype == BFLOAT16 else array,)
    header = np.array([len(value), value.type.limit, *(value.type.element or ())], INT64)
    for shape in value.item_shapes():
        return header, *to_feeds(value.get(0) if value.repeats() else value.padded(shape, len(value)))
    return (header,)


def leave(result: Any, outputs: list[Value]) -> Reader:
    """Adds to `outputs` what carries a result."""
    if isinstance(result, SymbolicList):
        return _leave_list(result, outputs)
    if not isinstance(result, Value):
        raise NoFormError("a result is neither a tensor nor a list")
    if result.substitute is not None:
        return leave(result.substitute, outputs)
    if (known := result.known) is not None:
        return lambda _: known
    if result.dtype != BFLOAT16:
        outputs.append(result)
        return next
    outputs.append(arrays.cast(result, FLOAT32))
    return lambda found: next(found).astype(dtypes.BFLOAT16)


def _leave_list(items: SymbolicList, outputs: list[Value]) -> Reader:
    dtype, is_declared = items.dtype, items.declared is not None
    read_header = leave(arrays.from_elements([items.length, items.limit, *(items.declared or ())]), outputs)
    repeats = items.repeated is not None and not items.writes
    read_items = None
    if items.item_shape is not None:
        read_items = leave(items.repeated if repeats else items.stacked(), outputs)

    def read(found: Iterator[Tensor]) -> TensorList:
        length, limit, *declared = read_header(found).tolist()
        type = ListType(dtype, tuple(declared) if is_declared else None, limit)
        if read_items is None:
            return TensorList(type, length)
        tensor = read_items(found)
        return TensorList.repeating(type, tensor, length) if repeats else TensorList.from_array(type, tensor)

    return read
