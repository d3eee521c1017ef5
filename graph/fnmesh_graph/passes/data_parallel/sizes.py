"""Follows sizes through a graph's shape arithmetic, to find those that are multiples of the batch's size."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fnmesh_graph.graph import Node
from fnmesh_protos.tensors import MAX_RANK, Shape

# A small tensor of integers, as an array of `Dim`s. None stands for an element that is unknown.
Ints: TypeAlias = Any


@dataclass(frozen=True)
class Size:
    """A product of a number and of sizes that only a call knows."""

    factor: int
    symbols: tuple[str, ...]

    def __mul__(self, other: "Dim") -> "Size":
        if isinstance(other, Size):
            return Size(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))
        return Size(self.factor * other, self.symbols)

    __rmul__ = __mul__


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[Dim, ...]
BATCH = Size(1, ("",))


def symbol(*name: object) -> Size:
    return Size(1, (":".join(map(str, name)),))


def is_batch(dim: object) -> bool:
    """Returns whether a size is known to be a multiple of the batch's."""
    return isinstance(dim, Size) and dim.factor > 0 and "" in dim.symbols


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = math.prod(dims)
    return total


def quotient(dim: Dim, by: Dim) -> Dim | None:
    """Returns None unless the division is known to be exact."""
    top, bottom = (own if isinstance(own, Size) else Size(own, ()) for own in (dim, by))
    if not bottom.factor or top.factor % bottom.factor or Counter(bottom.symbols) - Counter(top.symbols):
        return None
    left = tuple(sorted((Counter(top.symbols) - Counter(bottom.symbols)).elements()))
    return Size(top.factor // bottom.factor, left) if left else top.factor // bottom.factor


def from_hint(shape: Shape, name: str) -> Dims | None:
    return None if shape is None else tuple(symbol(name, i) if n < 0 else n for i, n in enumerate(shape))


def numbers(ints: Ints | None) -> list[int] | None:
    """Returns the elements, if all of them are plain numbers."""
    flat = None if ints is None else ints.ravel().tolist()
    return flat if flat is not None and all(isinstance(item, int) for item in flat) else None


def index_of(node: Node, begin: Ints, end: Ints, strides: Ints) -> list[Any]:
    """Returns what a StridedSlice would be between NumPy's brackets."""

    def item(i: int) -> Any:
        def has(mask: str) -> int:
            return int(node.attrs[f"{mask}_mask"] >> i & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return begin[i]
        return slice(None if has("begin") else begin[i], None if has("end") else end[i], strides[i])

    return list(map(item, range(len(begin))))


def evaluate(node: Node, inputs: Sequence[Ints]) -> Sequence[Ints] | None:
    """Returns the outputs of a node on small tensors of integers, or None if they cannot be told."""
    try:
        outputs = _OPS[node.op](node, *inputs)
    except (ValueError, IndexError, TypeError, ArithmeticError):  # such as a symbol in place of an axis
        return None
    return [np.array(output, object) for output in (outputs if isinstance(outputs, list) else [outputs])]


def can_evaluate(op: str) -> bool:
    return op in _OPS


def _elementwise(on_numbers: Callable[[int, int], int], on_sizes: Any = lambda x, y: None) -> Any:
    def one(x: Dim, y: Dim) -> Dim | None:
        return on_numbers(x, y) if isinstance(x, int) and isinstance(y, int) else on_sizes(x, y)

    return lambda node, x, y: np.frompyfunc(one, 2, 1)(x, y)


def _small(count: int) -> int:
    if count > 2 * MAX_RANK:
        raise ValueError
    return count


def _range(node: Node, *bounds: Ints) -> Ints:
    items = range(*(bound.item() for bound in bounds))
    _small(len(items))
    return np.array(items, object)


def _stitch(node: Node, *parts: Ints) -> Ints:
    half = len(parts) // 2
    items = {
        i: x for at, data in zip(parts[:half], parts[half:]) for i, x in zip(at.flat, data.flat, strict=True)
    }
    return np.array([items.get(i) for i in range(_small(max(items) + 1))], object)


def _offsets(node: Node, axis: Ints, *shapes: Ints) -> list[Ints]:
    offsets = [np.zeros(len(shape), object) for shape in shapes]
    for offset in offsets[1:]:
        offset[axis.item()] = None
    return offsets


def _slice(node: Node, x: Ints, begin: Ints, size: Ints) -> Ints:
    return x[tuple(slice(start, None if n == -1 else start + n) for start, n in zip(begin, size))]


def _gather(node: Node, x: Ints, indices: Ints, axis: Ints) -> Ints:
    return None if node.attrs["batch_dims"] else x.take(indices.astype(int), axis.item())


_OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Identity", "Cast", "StopGradient"), lambda node, x: x),
    **dict.fromkeys(("Add", "AddV2"), _elementwise(operator.add)),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul, operator.mul),
    "FloorDiv": _elementwise(operator.floordiv, quotient),
    "FloorMod": _elementwise(operator.mod),
    "Maximum": _elementwise(max),
    "Minimum": _elementwise(min),
    "Prod": lambda node, x, axes: x.prod(tuple(axes.flat), keepdims=node.attrs["keep_dims"]),
    "Pack": lambda node, *parts: np.stack(parts, node.attrs["axis"]),
    "Unpack": lambda node, x: list(np.moveaxis(x, node.attrs["axis"], 0)),
    "ConcatV2": lambda node, *parts: np.concatenate(parts[:-1], parts[-1].item()),
    "ConcatOffset": _offsets,
    "StridedSlice": lambda node, x, *bounds: x[tuple(index_of(node, *bounds))],
    "Slice": _slice,
    "GatherV2": _gather,
    "Reshape": lambda node, x, shape: x.reshape(shape.tolist()),
    "ExpandDims": lambda node, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda node, x: x.squeeze(tuple(node.attrs["squeeze_dims"]) or None),
    "Transpose": lambda node, x, order: x.transpose(order.tolist()),
    "InvertPermutation": lambda node, x: np.argsort(x.astype(int)).astype(object),
    "Range": _range,
    "Fill": lambda node, shape, value: np.full([_small(shape.item())], value.item(), object),
    "OnesLike": lambda node, x: np.ones_like(x),
    "ZerosLike": lambda node, x: np.zeros_like(x),
    "DynamicStitch": _stitch,
}
