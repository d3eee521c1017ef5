"""Symbolic tensors and sizes. An operation on them adds a node to the graph, and infers its shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx import runtime
from fnmesh_worker.onnx.builder import BUILDER, NoFormError, OnnxNode, OnnxScope

BOOL: DType = np.dtype(bool)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)

_SHARED_CONSTANT_SIZE = 64
# Past these, a size is given a new symbol, so that inferring shapes takes linear time.
_MOST_BROADCASTS = 4
_MOST_FACTORS = 8
# A bias and a batch normalization take fewer. Following a chain of any length would take quadratic time.
_MOST_MERGED_OPS = 8


def _binary(op: str, dtype: DType | None = None, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return elementwise(op, *((other, self) if swapped else (self, other)), dtype=dtype)

    return method


class Value:
    """A tensor in the graph. Python's arithmetic and ordering operators work on it, but `==` does not."""

    __array_ufunc__ = None  # so that NumPy's operators defer to these

    def __init__(self, dtype: DType, scope: OnnxScope, node: OnnxNode | None = None) -> None:
        self.name = f"v{next(BUILDER.get().serials)}"
        self.dtype = dtype
        self.scope = scope
        self.node = node
        self.dims: Dims | None = None  # None if the rank is unknown
        self.known: Tensor | None = None  # the value of a constant
        self.elements: Tensor | None = None  # for a few integers such as a shape, an array of their `Dim`s
        self.as_size: Size | None = None
        # The TensorFlow op that gave it and that op's inputs, for forms that recognise a pattern.
        self.source: tuple[str, Sequence[Any]] = ("", ())
        self.substitute: Value | None = None  # what such a form has found that later nodes should use

    @property
    def shape(self) -> Dims:
        if self.dims is None:
            raise NoFormError("the rank of an input depends on the data")
        return self.dims

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    def with_shape(self, shape: Stated) -> Value:
        """Sets the shape of a new value. Each unknown size is read from the tensor when it is needed."""
        if shape is not None:
            self.dims = tuple(
                dim if isinstance(dim, int) or (dim and dim.is_natural) else self._read_size(axis, dim)
                for axis, dim in enumerate(shape)
            )
        return self

    def _read_size(self, axis: int, stated: Size | None) -> Size:
        node = OnnxNode(
            "Shape", [self], {"start": axis, "end": axis + 1}, self.scope, next(BUILDER.get().serials)
        )
        node.outputs.append(Value(INT64, self.scope, node).with_shape([1]))
        size = Size.of(node.outputs[0], is_natural=True)
        size.stated = stated
        return size

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __and__, __rand__ = _binary("And"), _binary("And", swapped=True)
    __or__, __ror__ = _binary("Or"), _binary("Or", swapped=True)
    __lt__, __le__ = _binary("Less", BOOL), _binary("LessOrEqual", BOOL)
    __gt__, __ge__ = _binary("Greater", BOOL), _binary("GreaterOrEqual", BOOL)

    def __neg__(self) -> Value:
        return elementwise("Neg", self)

    def __abs__(self) -> Value:
        return elementwise("Abs", self)

    def __invert__(self) -> Value:
        return elementwise("Not", self)

    def __bool__(self) -> bool:
        raise NoFormError("a choice depends on a value that is not known in advance")


@dataclass(eq=False)
class Size:
    """An integer that is known only when the graph runs. Sizes that are one object are equal."""

    value: Value  # an int64 vector with one element
    is_natural: bool  # whether it follows from shapes and cannot be negative
    product: tuple[int, tuple[Size, ...]] | None = None  # a coefficient, and the sizes that it multiplies
    shifted: tuple[Size, int] | None = None  # another size, and the constant that was added to it
    broadcasts: frozenset[Size] | None = None  # the sizes that were broadcast together to give it
    stated: Size | None = None  # for one that is read from a tensor, what was asked for, if anything

    @staticmethod
    def of(value: Value, is_natural: bool = False) -> Size:
        value.as_size = value.as_size or Size(value, is_natural)
        return value.as_size

    def _combine(self, op: str, left: Dim, right: Dim, keeps_sign: bool = True) -> Size:
        value = elementwise(op, as_vector(left), as_vector(right))
        return Size.of(value, keeps_sign and is_natural(left) and is_natural(right))

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, Size):
            return self._combine("Add", self, other)
        base, offset = self.shifted or (self, 0)
        if not offset + other:
            return base
        size = self._combine("Add", base, offset + other)
        size.shifted = base, offset + other
        return size

    def __sub__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self + -other
        (ours, a), (theirs, b) = self.shifted or (self, 0), other.shifted or (other, 0)
        return a - b if ours is theirs else self._combine("Sub", self, other, keeps_sign=False)

    def __rsub__(self, other: int) -> Dim:
        return self._combine("Sub", other, self, keeps_sign=False)

    def __neg__(self) -> Dim:
        return 0 - self

    def __mul__(self, other: Dim) -> Dim:
        (a, ours), (b, theirs) = factors_of(self), factors_of(other)
        if len(ours) + len(theirs) > _MOST_FACTORS or abs(a * b) >= 1 << 62:
            return self._combine("Mul", self, other)
        return product_of(a * b, [*ours, *theirs])

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, divisor: int) -> Dim:
        """Divides and rounds down. The divisor must be positive."""
        coefficient, factors = factors_of(self)
        if coefficient % divisor == 0:
            return product_of(coefficient // divisor, factors)
        return self._combine("Div", self if self.is_natural else self - self % divisor, divisor)

    def __mod__(self, divisor: int) -> Dim:
        """Returns the remainder. The divisor must be positive."""
        if factors_of(self)[0] % divisor == 0:
            return 0
        return Size.of(elementwise("Mod", self.value, as_vector(divisor)), is_natural=True)

    def __ge__(self, other: Dim) -> bool | Value:
        is_certain = other is self or (self.is_natural and isinstance(other, int) and other <= 0)
        return is_certain or self.value >= as_vector(other)

    def __le__(self, other: Dim) -> bool | Value:
        return other is self or self.value <= as_vector(other)


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[int | Size, ...]
# A shape as it is stated for a new value: None stands for an unknown rank, or for an unknown size.
Stated: TypeAlias = Sequence[int | Size | None] | None


def is_natural(dim: Dim) -> bool:
    return dim.is_natural if isinstance(dim, Size) else dim >= 0


def factors_of(dim: Dim) -> tuple[int, tuple[Size, ...]]:
    return dim.product or (1, (dim,)) if isinstance(dim, Size) else (dim, ())


def product_of(coefficient: int, factors: Iterable[Size]) -> Dim:
    """Multiplies in a fixed order, so that equal products are one object."""
    ordered = sorted(factors, key=lambda size: size.value.name)
    if not coefficient or not ordered:
        return coefficient
    terms = [size.value for size in ordered] + [as_vector(coefficient)] * (coefficient != 1)
    if len(terms) == 1:
        return ordered[0]
    size = Size.of(functools.reduce(Value.__mul__, terms), coefficient >= 0 and all(map(is_natural, ordered)))
    size.product = coefficient, tuple(ordered)
    return size


def as_vector(dim: Dim) -> Value:
    return dim.value if isinstance(dim, Size) else constant([dim], INT64)


def constant(array: Any, dtype: DType | None = None) -> Value:
    array, builder = np.asarray(array, dtype), BUILDER.get()
    is_shared = array.size <= _SHARED_CONSTANT_SIZE and array.dtype != dtypes.STRING
    key = (array.dtype, array.shape, array.tobytes()) if is_shared else object()
    if key not in builder.root.built:
        value = builder.root.built[key] = Value(array.dtype, builder.root).with_shape(array.shape)
        value.known = array
    found: Value = builder.root.built[key]
    return found


def placeholder(dtype: DType, shape: Stated) -> Value:
    """Returns an input of the current scope."""
    return Value(dtype, BUILDER.get().scope).with_shape(shape)


def emit_many(
    op: str, inputs: Sequence[Value | None], results: Sequence[tuple[DType, Stated]], **attrs: Any
) -> list[Value]:
    """Adds an ONNX node whose outputs have these dtypes and shapes, unless the graph has an equal one."""
    builder = BUILDER.get()
    key = (op, len(results), *inputs, *attrs.items())
    if (found := builder.find(key)) is None:
        given = [value for value in inputs if value is not None]
        runtime.require_kernel(op, [value.dtype for value in given])
        # Sizes that its shape mentions, and what a subgraph uses, must be within reach too.
        sizes = [dim.value for _, shape in results for dim in shape or () if isinstance(dim, Size)]
        depth = max(value.scope.depth for value in (*given, *sizes))
        scope = builder.scope if op in ("Loop", "If") else builder.home(depth)
        found = scope.built[key] = OnnxNode(op, inputs, attrs, scope, next(builder.serials))
        found.outputs += [Value(dtype, scope, found).with_shape(shape) for dtype, shape in results]
    return list(found.outputs)


def emit(
    op: str, inputs: Sequence[Value | None], shape: Stated, dtype: DType | None = None, **attrs: Any
) -> Value:
    """Adds a node with one output. Its dtype is that of the first input, unless it is given."""
    assert inputs[0] is not None
    return emit_many(op, inputs, [(inputs[0].dtype if dtype is None else dtype, shape)], **attrs)[0]


def elementwise(op: str, *operands: Any, dtype: DType | None = None, **attrs: Any) -> Value:
    """Adds an op that broadcasts its operands. A Python number takes the dtype of the last tensor."""
    like = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
    values = [x if isinstance(x, Value) else constant(x, like) for x in operands]
    if op == "And" and values[0] is values[1]:
        return values[0]
    shape = broadcast_shapes([value.dims for value in values])
    if any(before_squeeze(x) is not None for x in values) and None not in (
        images := [*map(_as_image, values)]
    ):
        # Beside its convolution, ONNX Runtime can merge the op into that, or at least keep the layout.
        return emit("Squeeze", [elementwise(op, *images, dtype=dtype, **attrs), constant([1], INT64)], shape)
    if op in ("Add", "Mul", "Relu") and (merged := _before_transpose(op, values)) is not None:
        return merged
    if op in ("Mul", "Div") and like == FLOAT32 and (smaller := _before_expand(op, values)) is not None:
        return smaller
    if op in ("Less", "Add", "Where") and like.kind == "i" and (found := _common_expand(values)) is not None:
        # Keras's `take_along_axis` wraps negative indices only after it has broadcast them.
        small = (x.node.inputs[0] if x.node is not None and x.dims else x for x in values)
        return emit("Expand", [elementwise(op, *small, dtype=dtype), found], shape)
    return emit(op, values, shape, like if dtype is None else dtype, **attrs)


def _before_expand(op: str, operands: Sequence[Value]) -> Value | None:
    """Uses a tensor as it was before a broadcast, such as the one in the gradient of a mean."""
    for position, (x, other) in enumerate((operands, operands[::-1])):
        if x.node is not None and x.node.op == "Expand" and x.dims and other.dims in ((), x.dims):
            small, shape = x.node.inputs
            result = elementwise(op, *((other, small) if position else (small, other)))
            return result if result.dims == x.dims else emit("Expand", [result, shape], x.dims)
    return None


def _common_expand(operands: Sequence[Value]) -> Value | None:
    """Returns the shape to which the operands were broadcast, if that is true of all but the scalars."""
    nodes = [x.node for x in operands if x.dims != ()]
    shapes = {node.inputs[1] if node is not None and node.op == "Expand" else None for node in nodes}
    return shapes.pop() if len(shapes) == 1 and all(x.dims is not None for x in operands) else None


def _before_transpose(op: str, operands: Sequence[Value]) -> Value | None:
    """Applies a bias, a scale or a rectifier to a convolution's own result, whose channels come first.

    ONNX Runtime would move them there itself only if another convolution follows.
    """
    x, *rows = sorted(operands, key=lambda value: value.known is not None)
    if x.node is None or x.node.op != "Transpose" or x.node.attrs["perm"] != (0, *range(2, x.ndim), 1):
        return None
    if not is_convolved(planes := x.node.inputs[0]):
        return None
    columns = []
    for row in rows:
        if row.known is None or row.ndim > x.ndim or not row.shape[-1:] == (row.size,) == x.shape[-1:]:
            return None
        columns.append(constant(row.known.reshape(-1, *[1] * (x.ndim - 2))))
    return emit("Transpose", [emit(op, [planes, *columns], planes.shape)], x.shape, **x.node.attrs)


def is_convolved(x: Value, through: Container[str] = ("Add", "Mul", "Relu")) -> bool:
    """Returns whether a tensor is a convolution's result, perhaps shifted, scaled or rectified."""
    for _ in range(_MOST_MERGED_OPS):
        if x.node is not None and x.node.op in through:
            x = x.node.inputs[0]
    return x.node is not None and x.node.op == "Conv"


def before_squeeze(x: Value) -> Value | None:
    """Returns the image of height 1 that a tensor was made from, as at the end of a 1-D convolution."""
    if x.node is None or x.node.op != "Squeeze" or x.dims is None or len(x.dims) != 3:
        return None
    image, axes = x.node.inputs
    return image if axes.known.tolist() == [1] else None


def _as_image(x: Value) -> Value | None:
    """Returns an operand in a form that broadcasts against an image of height 1, if that costs nothing."""
    if x.known is not None and x.ndim <= 3 and math.prod(x.known.shape[:-1]) == 1:
        return x if x.ndim < 2 else constant(x.known.ravel())
    return x if x.dims is not None and x.ndim < 2 else before_squeeze(x)


def broadcast_shapes(shapes: Sequence[Dims | None]) -> Stated:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    if all(shape == known[0] or not shape for shape in known[1:]):
        return known[0]
    rank = max(map(len, known))
    return [_broadcast(set(dims) - {1}) for dims in zip(*((1,) * (rank - len(s)) + s for s in known))]


def _broadcast(dims: set[Dim]) -> Dim | None:
    fixed = [dim for dim in dims if isinstance(dim, int)]
    require(len(fixed) < 2)
    if fixed or len(dims) < 2:
        return next(iter(fixed or dims), 1)
    members = {member for dim in dims if isinstance(dim, Size) for member in dim.broadcasts or [dim]}
    if len(members) > _MOST_BROADCASTS:
        return None
    first, *others = sorted((size.value for size in members), key=lambda value: value.name)
    for other in others:
        first = elementwise("Where", elementwise("Equal", first, 1, dtype=BOOL), other, first)
    size = Size.of(first, is_natural=True)
    size.broadcasts = frozenset(members)
    return size


def require(condition: bool | Value) -> None:
    """Has the run fail unless the condition holds throughout. The kernels then run, and say what is wrong."""
    if condition is True:
        return
    if isinstance(condition, Value) and condition.known is None:
        BUILDER.get().scope.conditions[condition] = None
    elif not np.all(condition.known if isinstance(condition, Value) else condition):
        raise NoFormError("its inputs do not suit its ONNX form")


def require_equal(ours: Sequence[Dim], theirs: Sequence[Dim]) -> None:
    require(len(ours) == len(theirs))
    for a, b in zip(ours, theirs):
        if a != b:
            require(isinstance(a, Size) or isinstance(b, Size))
            require(elementwise("Equal", as_vector(a), as_vector(b), dtype=BOOL))
