"""A function under construction, and the values with which gradient rules compute."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import limits, signatures
from fnmesh_graph.building.names import UniqueNames
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.passes.prune import prune
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.errors import exhausted
from fnmesh_protos.tensors import Shape, Tensor
from fnmesh_protos.tf.graph_pb2 import OpDef

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a body. In arithmetic, a Python number takes its dtype."""

    body: "Body"
    ref: Ref
    dtype: DType

    def apply(self, op: str, *others: Any, **attrs: Any) -> "Value":
        """Returns the output of an op that has this value as its first input."""
        return self.body.emit(op, self, *others, **attrs)

    def __add__(self, other: "Value | float") -> "Value":
        return self.apply("AddV2", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.apply("Sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.apply("RealDiv", other)

    def __neg__(self) -> "Value":
        return self.apply("Neg")

    def conj(self) -> "Value":
        return self.apply("Conj") if self.dtype.kind == "c" else self

    def cast(self, dtype: DType) -> "Value":
        return self if dtype == self.dtype else self.apply("Cast", DstT=dtype)

    def shape(self) -> "Value":
        return self.apply("VariableShape" if self.dtype == RESOURCE else "Shape")

    def length(self) -> "Value":
        """Returns the size of the first axis."""
        return self.shape().apply("StridedSlice", [0], [1], [1], shrink_axis_mask=1)

    def row_shape(self) -> "Value":
        return self.shape().apply("StridedSlice", [1], [0], [1], end_mask=1)

    def zeros(self, dtype: DType | None = None) -> "Value":
        """Zeros of this shape. For a variable, give the dtype that it holds."""
        dtype = self.dtype if dtype is None else dtype
        if not dtypes.is_numeric(dtype):
            return self.apply("ZerosLike")
        # Unlike ZerosLike, this lets a loop remember the shape and forget the elements.
        return self.shape().apply("Fill", self.body.constant(0, dtype))

    def known(self) -> Tensor | None:
        """Returns the elements, if this is a constant."""
        node = self.body.producer(self.body.source(self.ref))
        return tensors.from_proto(node.attrs["value"]) if node and node.op == "Const" else None


class Body:
    """Nodes are kept in the order in which they run, which also orders reads and writes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.effects: list[str] = []
        self.dtypes: dict[Ref, DType] = {}
        self._args: dict[str, Arg] = {}
        self._producers: dict[str, Node] = {}
        self._names = UniqueNames()
        self._partner: Node | None = None
        self._cursor: int | None = None

    def arg(self, dtype: DType, name: str = "arg", shape: Shape = None) -> Value:
        arg = Arg(self._names.claim(name), dtype, shape)
        self._args[arg.name], self.dtypes[Ref(arg.name)] = arg, dtype
        return self.value(Ref(arg.name))

    def args(self, like: Iterable[Value]) -> list[Value]:
        return [self.arg(value.dtype) for value in like]

    def value(self, ref: Ref) -> Value:
        return Value(self, ref, self.dtypes[ref])

    def producer(self, ref: Ref) -> Node | None:
        return self._producers.get(ref.name)

    def source(self, ref: Ref) -> Ref:
        """Returns the tensor of which this one is a copy, or else itself."""
        while (node := self.producer(ref)) and node.op == "Identity":
            ref = node.inputs[0]
        return ref

    def add(self, node: Node) -> Node:
        """Adds a node, under another name if its own is taken."""
        if len(self.nodes) >= limits.MAX_NODES:
            raise exhausted(f"the derivative passes the limit of {limits.MAX_NODES} nodes")
        node = replace(node, name=self._names.claim(node.name))
        self.nodes.insert(len(self.nodes) if self._cursor is None else self._cursor, node)
        if self._cursor is not None:
            self._cursor += 1
        self._note(node)
        return node

    def widen(
        self, node: Node, inputs: Sequence[Value], outputs: Sequence[DType], **attrs: Any
    ) -> list[Value]:
        """Gives a loop or a branch more inputs and outputs, and returns the new outputs."""
        node = self._producers[node.name]
        refs, types = (*node.inputs, *(value.ref for value in inputs)), (*node.dtypes, *outputs)
        attrs |= {"T": types, "Tin": tuple(self.dtypes[ref] for ref in refs[1:]), "Tout": types}
        wider = replace(node, inputs=refs, dtypes=types, attrs={**node.attrs, **attrs, "output_shapes": ()})
        self.nodes[self.nodes.index(node)] = wider
        self._note(wider)
        return [self.value(ref) for ref in wider.outputs[len(node.dtypes) :]]

    def _note(self, node: Node) -> None:
        self._producers[node.name] = node
        self.dtypes.update(zip(node.outputs, node.dtypes))

    @contextmanager
    def beside(self, node: Node | None) -> Iterator[None]:
        """Opens a block whose ops run where the node does, and are named after it."""
        outer, self._partner = self._partner, node
        try:
            yield
        finally:
            self._partner = outer

    @contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """Opens a block whose ops run just before the node."""
        self._cursor = self.nodes.index(self._producers[node.name])
        try:
            yield
        finally:
            self._cursor = None

    def constant(self, value: Any, dtype: DType) -> Value:
        attrs = {"value": tensors.to_proto(np.asarray(value, dtype)), "dtype": dtype}
        return self.value(self.add(Node("constant", "Const", (), (dtype,), attrs)).outputs[0])

    def emit(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        """Emits a node as `emit_all` does, and returns its first output."""
        return self.emit_all(op, *inputs, **attrs)[0]

    def emit_all(self, op: str, *inputs: Any, **attrs: Any) -> list[Value]:
        """Adds an op. Its inputs give its types, and attributes that it lacks are left out.

        An input is a `Value`, a Python list of them for a list argument, or numbers for a constant.
        """
        signature = signatures.signature(op)
        inferred: dict[str, Any] = {}
        refs: list[Ref] = []
        for arg, given in zip(signature.input_arg, inputs, strict=True):
            items = [self._convert(x, arg, inferred) for x in (given if signatures.is_list(arg) else [given])]
            refs += [item.ref for item in items]
            inferred |= {arg.number_attr: len(items), arg.type_list_attr: tuple(x.dtype for x in items)}
        attrs |= inferred
        resolved = {
            attr.name: attrs[attr.name]
            if attr.name in attrs
            else attr_values.decode(attr.default_value, attr.type)
            for attr in signature.attr
        }
        node = Node(op, op, tuple(refs), signatures.flat_dtypes(signature.output_arg, resolved), resolved)
        if partner := self._partner:
            group = () if partner.device else (partner.name, *partner.beside)
            node = replace(node, name=f"{partner.name}/grad/{op}", device=partner.device, beside=group)
        return [self.value(ref) for ref in self.add(node).outputs]

    def _convert(self, item: Any, arg: OpDef.ArgDef, inferred: dict[str, Any]) -> Value:
        if not isinstance(item, Value):
            item = self.constant(
                item, dtypes.from_enum(arg.type) if arg.type else inferred.get(arg.type_attr, INT32)
            )
        if arg.type_attr:
            inferred.setdefault(arg.type_attr, item.dtype)
        value: Value = item
        return value

    def graph(
        self, args: Sequence[Value], results: Sequence[Value], effects: Sequence[str] | None = None
    ) -> Graph:
        """Returns the nodes that the results and the effects need."""
        return prune(
            Graph(
                tuple(self._args[arg.ref.name] for arg in args),
                tuple(self.nodes),
                tuple(result.ref for result in results),
                tuple(dict.fromkeys(self.effects if effects is None else effects)),
            )
        )
