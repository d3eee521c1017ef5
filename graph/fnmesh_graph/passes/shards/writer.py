"""Collects the nodes of the rewritten graph."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fnmesh_graph.gradients.body import INT64, Body, Value
from fnmesh_graph.graph import Arg, Graph, Node, Ref, Variation
from fnmesh_graph.passes.constants import producer, small_constant
from fnmesh_graph.passes.data_parallel import sizes
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import Shape

INDEX = np.dtype(np.int32)
# How far behind a value to look for the constants that it follows from.
_MAX_DEPTH = 32

# A number that is known now, or else an int64 scalar.
Integer: TypeAlias = int | Value


class NodeWriter:
    def __init__(self, graph: Graph) -> None:
        self.dtypes = graph.dtypes()
        self.nodes: dict[str, Node] = {}
        self.optional: set[str] = set()  # nodes that are dropped unless something needs them
        self._graph = graph
        self._folded: dict[str, Sequence[sizes.Ints] | None] = {}
        self._reserved = {node.name for node in graph.nodes} | {arg.name for arg in graph.args}
        self._serials = itertools.count()

    def add(self, node: Node) -> Node:
        if node.name in self.nodes:
            node = replace(node, name=f"{node.name}:{next(self._serials)}")
        self.nodes[node.name] = node
        self.dtypes.update(zip(node.outputs, node.dtypes))
        return node

    def name_beside(self, node: Node, step: str) -> str:
        """Returns a name for a step of `node`, which no node of the original graph has."""
        name = f"{node.name}/{step}"
        return f"{name}:{next(self._serials)}" if name in self._reserved else name

    def add_beside(
        self, node: Node, op: str, inputs: Sequence[Ref], dtypes: Sequence[DType], **attrs: Any
    ) -> Node:
        """Adds a step on the way to or from the shards of `node`, which is blamed if it fails."""
        name = self.name_beside(node, op.removeprefix("_"))
        return self.add(Node(name, op, tuple(inputs), tuple(dtypes), attrs, node.after, origin=node.origin))

    def add_result(self, node: Node, result: Ref) -> None:
        """Gives a value the name of the node that it stands for."""
        attrs = {"T": node.dtypes[0]}
        self.add(replace(node, op="Identity", inputs=(result,), attrs=attrs, beside=(), must_compile=False))

    def constant(self, node: Node, value: tensors.Tensor) -> Ref:
        proto = tensors.to_proto(value)
        return Ref(self.add_beside(node, "Const", [], [value.dtype], dtype=value.dtype, value=proto).name)

    def joined(self, node: Node, parts: Sequence[Ref], axis: int) -> Node:
        """Returns a concatenation of the shards' results, to add in the place of `node`."""
        inputs = (*parts, self.constant(node, np.array(axis, INDEX)))
        attrs = {"N": len(parts), "T": node.dtypes[0], "Tidx": INDEX}
        return replace(node, op="ConcatV2", inputs=inputs, attrs=attrs)

    def known_integers(self, ref: Ref) -> list[int] | None:
        """Returns the elements of a small constant, such as a shape or some axes."""
        return sizes.numbers(self.folded(ref))

    def folded(self, ref: Ref, depth: int = _MAX_DEPTH) -> sizes.Ints | None:
        """Returns a small tensor of integers that follows from constants alone."""
        node = self.nodes.get(ref.name)
        if node is None or not depth or self.dtypes[ref].kind != "i":
            return None
        if node.op == "Const":
            value = small_constant(ref, self.nodes)
            return None if value is None else value.astype(object)
        if node.name not in self._folded and sizes.can_evaluate(node.op):
            inputs = [self.folded(own, depth - 1) for own in node.inputs]
            is_known = all(sizes.numbers(own) is not None for own in inputs)
            self._folded[node.name] = sizes.evaluate(node, inputs) if is_known else None
        outputs = self._folded.get(node.name)
        return outputs[ref.output] if outputs is not None and len(outputs) == len(node.dtypes) else None

    def declared_shape(self, ref: Ref) -> Shape:
        """Returns the shape that the original graph declares for a value, if any."""
        return self._declarations[ref].shape if ref in self._declarations else None

    @functools.cached_property
    def _declarations(self) -> Mapping[Ref, Arg]:
        return self._graph.declarations()


class Steps(Body):
    """Writes ordinary ops for a node, which is blamed if they fail. Those that nothing needs are dropped."""

    def __init__(self, writer: NodeWriter, node: Node, device: str = "") -> None:
        super().__init__()
        self.dtypes = writer.dtypes
        self._writer = writer
        self._user = node
        self._device = device
        self.after = node.after  # what the next step waits for

    def add(self, node: Node) -> Node:
        name, origin = self._writer.name_beside(self._user, node.name), self._user.origin
        added = self._writer.add(
            replace(node, name=name, after=self.after, origin=origin, device=self._device)
        )
        self._writer.optional.add(added.name)
        return added

    def require(self, condition: Value, message: str) -> None:
        """Makes the later steps fail unless a condition holds."""
        text = self.constant(tensors.strings([message.encode()], ()), dtypes.STRING)
        attrs = {"T": (text.dtype,), "summarize": 3}
        self.after = (self.add(Node("Assert", "Assert", (condition.ref, text.ref), (), attrs)).name,)

    def scalar(self, number: Integer) -> Value:
        return self.constant(number, INT64) if isinstance(number, int) else number

    def vector(self, numbers: Sequence[Integer]) -> Value:
        if all(isinstance(number, int) for number in numbers):
            return self.constant(numbers, INT64)
        return self.emit("Pack", [*map(self.scalar, numbers)])

    def range(self, *bounds: Integer) -> Value:
        """Returns the numbers from a start to a limit by a step."""
        numbers = self.emit("Range", *map(self.scalar, bounds))
        if not all(isinstance(bound, int) for bound in bounds):
            # Otherwise it would be compiled again for each value of a loop's counter.
            nodes = self._writer.nodes
            nodes[numbers.ref.name] = replace(nodes[numbers.ref.name], varying=Variation.DATA)
        return numbers

    def elements(self, ref: Ref, length: int | None = None) -> list[Integer] | None:
        """Returns the elements of a vector of integers, or None if its length is unknown."""
        folded = self._writer.folded(ref)
        if folded is not None and folded.ndim == 1 and (known := sizes.numbers(folded)) is not None:
            return [*known]
        maker = producer(ref, self._writer.nodes)
        if (
            maker is not None
            and maker.op == "Cast"
            and (maker.attrs["SrcT"], *maker.dtypes) == (INDEX, INT64)
        ):
            return self.elements(maker.inputs[0], length)
        if maker is not None and maker.op == "Pack":
            return [*map(self._element, maker.inputs)]
        shape = (length,) if length is not None else self._writer.declared_shape(ref)
        if shape is None or len(shape) != 1 or shape[0] < 0:
            return None
        return [*self.emit_all("Unpack", self.value(ref).cast(INT64), num=shape[0])]

    def _element(self, ref: Ref) -> Integer:
        known = self._writer.known_integers(ref)
        return known[0] if known is not None and len(known) == 1 else self.value(ref).cast(INT64)
