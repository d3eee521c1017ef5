"""Collects the nodes of one replica's program, and converts values between layouts."""

import enum
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from fnmesh_graph import ops, shard_ops
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.passes.data_parallel import sizes
from fnmesh_graph.passes.data_parallel.sizes import BATCH, Dim, Dims, Ints
from fnmesh_graph.passes.prune import prune
from fnmesh_protos import tensors
from fnmesh_protos.dtypes import VARIANT, DType

T = TypeVar("T")

INT32, BOOL = np.dtype(np.int32), np.dtype(bool)
# A tensor with no elements, whose shape is the batch's rows, the replica's first row, its rows, and 0.
EXTENT = Arg("batch:extent", BOOL, (-1, -1, -1, 0))
EXTENT_REF = Ref(EXTENT.name)
# Attributes for `spread`. The first marks a node that runs once, and not on each replica. The second marks
# one
# whose first input stands for that input on every replica; if it is true, for the output with this one's
# number.
ONCE, FROM_ALL = "once", "from_all"


class Layout(enum.Enum):
    """The way in which the replicas hold a value. That of a list or an optional is that of its elements."""

    WHOLE = enum.auto()  # each has all of it
    ROWS = enum.auto()  # each has the part, along one axis, that belongs to its rows of the batch
    PARTIAL = enum.auto()  # it is the sum of theirs
    SINGLE = enum.auto()  # it exists once: a sharded variable, or what is computed from all of one
    EMPTY = enum.auto()  # a list with no elements yet, which can take any layout
    LOCAL_SHAPE = enum.auto()  # the shape that a list of ROWS gives its elements on each replica


@dataclass(frozen=True, eq=False)
class Value:
    ref: Ref  # in the replica's program
    layout: Layout
    dims: Dims | None  # of the whole value
    axis: int = 0  # that is split, which is a multiple of the batch's size
    ints: Ints | None = None  # the elements of a small tensor of integers
    # For the axes from BroadcastGradientArgs: whether each axis is among them, or None if that is unknown.
    reduces: tuple[bool | None, ...] | None = None

    @property
    def is_split(self) -> bool:
        return self.layout is Layout.ROWS

    @property
    def shape(self) -> Dims:
        """The sizes of a value whose rank is known, as that of a split one is."""
        assert self.dims is not None
        return self.dims


class Output(NamedTuple):
    """What a rule knows of an output. The node's declared shapes give the rest."""

    layout: Layout
    axis: int = 0
    extent: Dim = BATCH  # the size of the axis that is split
    dims: Sequence[Dim | None] | None = None


PARTIAL, WHOLE = Output(Layout.PARTIAL), Output(Layout.WHOLE)


def like(value: Value, axis: int | None = None, dims: Sequence[Dim | None] | None = None) -> Output:
    """Returns an output that is split as a value is, perhaps along an axis at another position."""
    return Output(Layout.ROWS, value.axis if axis is None else axis, value.shape[value.axis], dims)


class UnsplittableListError(Exception):
    """A list has been split, and meets an op that needs it whole."""


class Builder:
    def __init__(self, count: int, splits_lists: bool, scope: str = "", fixed_rows: int = 0) -> None:
        """`fixed_rows` is the size of the batch if the step was traced for only that size, and else 0."""
        self.count, self.fixed_rows, self.splits_lists, self.scope = count, fixed_rows, splits_lists, scope
        self.node = Node("result", "NoOp")  # the node of the step that is being rewritten
        self.nodes: list[Node] = []
        self.rewritten: dict[str, tuple[Node, Sequence[Value]]] = {}  # each earlier node, with its inputs
        self.effects: list[str] = []
        self.dtypes: dict[Ref, DType] = {EXTENT_REF: BOOL}
        self.carried: set[Ref] = set()  # the arguments of a loop's body that the loop changes
        self.is_provisional = False  # whether it has assumed a layout for a list that a loop must confirm
        self._made: dict[Hashable, Any] = {}

    def finish(self, args: Sequence[Arg], results: Sequence[Ref]) -> Graph:
        return prune(Graph(tuple(args), tuple(self.nodes), tuple(results), tuple(self.effects)))

    # New nodes.

    def append(self, node: Node) -> Node:
        self.nodes.append(node)
        self.dtypes.update(zip(node.outputs, node.dtypes))
        return node

    def add(
        self, op: str, inputs: Sequence[Ref], dtypes: Sequence[DType], label: str = "", **attrs: Any
    ) -> Node:
        name = f"{self.node.name}:{label or op.lstrip('_').lower()}_{len(self.nodes)}"
        return self.append(Node(name, op, tuple(inputs), tuple(dtypes), attrs, origin=self.node.origin))

    def apply(self, op: str, *inputs: Ref, **attrs: Any) -> Ref:
        """Adds an op whose one output has the dtype of its first input."""
        dtype = self.dtypes[inputs[0]]
        return Ref(self.add(op, inputs, [dtype], T=dtype, **attrs).name)

    def constant(self, value: Any, dtype: DType = INT32) -> Ref:
        return Ref(
            self.add("Const", [], [dtype], dtype=dtype, value=tensors.to_proto(np.array(value, dtype))).name
        )

    def cast(self, ref: Ref, dtype: DType) -> Ref:
        if (source := self.dtypes[ref]) == dtype:
            return ref
        return Ref(self.add("Cast", [ref], [dtype], SrcT=source, DstT=dtype, Truncate=False).name)

    def shape_of(self, ref: Ref, dtype: DType = INT32) -> Ref:
        return Ref(self.add("Shape", [ref], [dtype], T=self.dtypes[ref], out_type=dtype).name)

    def batch(self, dtype: DType) -> tuple[Ref, ...]:
        """Returns the rows of the batch, the replica's first row, and the replica's rows."""
        return self._once(("batch", dtype), lambda: self._unpack(self.shape_of(EXTENT_REF, dtype), 4)[:3])

    def local(
        self, inputs: Sequence[Value], given: Mapping[int, Ref], *outputs: Output, **changes: Any
    ) -> "Outputs":
        """Adds the current node, with the `given` inputs and the others whole.

        It adds nothing, and returns None, if the rank of an output that is split is unknown.
        """
        node = replace(self.node, **changes)
        values = [self._output(node, index, output) for index, output in enumerate(outputs)]
        if any(value.is_split and value.dims is None for value in values):
            return None
        refs = tuple(given[i] if i in given else self.whole(value) for i, value in enumerate(inputs))
        self.append(replace(node, inputs=refs, shapes=tuple(map(local_hint, node.shapes, values))))
        return values

    # Conversions.

    def whole(self, value: Value) -> Ref:
        ref = value.ref
        if value.layout is Layout.LOCAL_SHAPE or (value.is_split and self.dtypes[ref] == VARIANT):
            raise UnsplittableListError
        if value.is_split:
            attrs = {"N": self.count, "Tidx": INT32, FROM_ALL: False, "label": "all_gather"}
            return self._once(ref, lambda: self.apply("ConcatV2", ref, self.constant(value.axis), **attrs))
        if value.layout is Layout.PARTIAL:
            known = value.dims and [dim if isinstance(dim, int) else -1 for dim in value.dims]
            shape = None if known is None else tuple(known)
            return self._once(ref, lambda: self.apply(ops.ALL_REDUCE, ref, shape=shape))
        return ref

    def rows(self, value: Value, axis: int, broadcasts: bool = False) -> Ref:
        """Returns the replica's rows of a value. The axis of one that `broadcasts` counts from the end."""
        if value.is_split and axis in (value.axis, value.axis - len(value.shape)):
            return value.ref
        whole = self.whole(value)
        if broadcasts and value.dims is not None and (-axis > len(value.dims) or value.dims[axis] == 1):
            return whole
        return self._once(
            (whole, axis, broadcasts),
            lambda: self.apply(shard_ops.BATCH_ROWS, whole, EXTENT_REF, axis=axis, broadcasts=broadcasts),
        )

    def split_afterwards(self, inputs: Sequence[Value], dims: Sequence[Dim | None]) -> "Outputs":
        """Adds the current node whole, and splits its output if an axis is a multiple of the batch."""
        if (axis := next((i for i, dim in enumerate(dims) if sizes.is_batch(dim)), None)) is None:
            return None
        (whole,) = self.local(inputs, {}, Output(Layout.WHOLE, dims=dims)) or ()
        rows = self.rows(whole, axis)
        self._made[rows] = whole.ref  # so that it is never gathered
        extent = dims[axis]
        assert extent is not None
        return [Value(rows, Layout.ROWS, (*whole.shape[:axis], extent, *whole.shape[axis + 1 :]), axis)]

    def partial(self, value: Value) -> Ref:
        """Returns a term of a sum over the replicas. A whole value is the first replica's term."""
        if value.layout is Layout.PARTIAL:
            return value.ref
        whole, dtype = self.whole(value), self.dtypes[value.ref]
        operands = self.batch(INT32)[1], self.constant(0)
        is_first = Ref(self.add("Equal", operands, [BOOL], T=INT32, incompatible_shape_error=True).name)
        return Ref(
            self.add("SelectV2", [is_first, whole, self.apply("ZerosLike", whole)], [dtype], T=dtype).name
        )

    def local_shape(self, shape: Value, position: int) -> Ref:
        """Returns a shape with the replica's part of the size at a position, a multiple of the batch's."""
        ints = self.ints(shape)
        assert ints is not None
        total, _, own = self.batch(self.dtypes[shape.ref])
        return self._rescaled(shape.ref, ints.tolist(), position, total, own)

    def whole_shape(self, value: Value, dtype: DType) -> Ref:
        total, _, own = self.batch(dtype)
        return self._rescaled(self.shape_of(value.ref, dtype), value.shape, value.axis, own, total)

    # What is known of values.

    def ints(self, value: Value) -> Ints | None:
        """Returns the elements of a small tensor of integers, with a symbol for each that is unknown."""
        if value.ints is not None or value.layout is not Layout.WHOLE or self.dtypes[value.ref].kind != "i":
            return value.ints
        shape = sizes.numbers(None if value.dims is None else np.array(value.dims, object))
        if shape is None or math.prod(shape) > 2 * tensors.MAX_RANK:
            return None
        return self.with_symbols(np.full(shape, None), value.ref)

    def in_batches(self, dim: Dim) -> Dim:
        """Returns a size as a multiple of the batch's, if it is a number that a fixed batch divides.

        That is true of the number whatever it stands for, so a rule may rely on it. It only pays where
        the rule expects the batch's axis, since a layer's width is often such a number too.
        """
        if isinstance(dim, int) and dim > 0 and self.fixed_rows and not dim % self.fixed_rows:
            return BATCH * (dim // self.fixed_rows)
        return dim

    def numbers(self, value: Value) -> list[int] | None:
        return sizes.numbers(self.ints(value))

    def with_symbols(self, ints: Ints, ref: Ref) -> Ints:
        items = [
            sizes.symbol(self.scope, *ref, "element", i) if x is None else x for i, x in enumerate(ints.flat)
        ]
        return np.array(items, object).reshape(ints.shape)

    def _output(self, node: Node, index: int, output: Output) -> Value:
        ref, hint = Ref(node.name, index), node.shapes[index] if index < len(node.shapes) else None
        known = output.dims
        if node.dtypes[index] == VARIANT or (known is not None and len(known) != len(hint or ())):
            hint = None
        if known is None and hint is None:
            return Value(ref, output.layout, None, output.axis)
        dims: list[Dim] = []
        for axis, dim in enumerate([None] * len(hint or ()) if known is None else known):
            if output.layout is Layout.ROWS and axis == output.axis:
                dim = output.extent
            elif hint and hint[axis] >= 0:
                dim = hint[axis]
            dims.append(sizes.symbol(self.scope, *ref, axis) if dim is None else dim)
        return Value(ref, output.layout, tuple(dims), output.axis)

    def _rescaled(self, shape: Ref, dims: Sequence[Dim], position: int, old: Ref, new: Ref) -> Ref:
        items = list(self._unpack(shape, len(dims)))
        is_plain = self.in_batches(dims[position]) == BATCH  # then an engine can follow it as a symbol
        items[position] = (
            new if is_plain else self.apply("Mul", self.apply("FloorDiv", items[position], old), new)
        )
        return self.apply("Pack", *items, N=len(items), axis=0)

    def _unpack(self, vector: Ref, count: int) -> tuple[Ref, ...]:
        dtype = self.dtypes[vector]
        return self.add("Unpack", [vector], [dtype] * count, T=dtype, num=count, axis=0).outputs

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made


def local_hint(hint: tensors.Shape, value: Value) -> tensors.Shape:
    """Returns a declared shape with the size of a split axis left open."""
    return hint and tuple(-1 if value.is_split and i == value.axis else n for i, n in enumerate(hint))


# A rule adds the replica's form of the builder's current node, or returns None to have it run whole.
Outputs: TypeAlias = Sequence[Value] | None
Rule: TypeAlias = Callable[..., Outputs]
RULES: dict[str, Rule] = {}
# The ops whose rules also apply when no input is split, since they can start a value that is.
SOURCES: set[str] = set()


def rule(*names: str, is_source: bool = False) -> Callable[[Rule], Rule]:
    """Registers a function of the builder and the node's inputs."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        SOURCES.update(names if is_source else ())
        return function

    return register
