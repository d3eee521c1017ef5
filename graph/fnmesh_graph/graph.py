"""The frozen graph that every pass takes and returns."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fnmesh_graph.attrs import Attrs
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Shape, shape_from_proto


class Ref(NamedTuple):
    """One output of a node, or an argument."""

    name: str
    output: int = 0

    @classmethod
    def parse(cls, text: str) -> "Ref":
        """Reads a tensor's name as a GraphDef has it: `node` or `node:index`."""
        name, colon, index = text.partition(":")
        if colon and not (index.isascii() and index.isdecimal() and len(index) < 10):
            raise invalid(f"{text!r} is not the name of a tensor; write it as 'node' or 'node:0'")
        return cls(name, int(index or 0))


class Origin(NamedTuple):
    """The function and node that a user wrote, whatever the passes made of them."""

    function: str = ""
    node: str = ""

    def blame(self, error: Error) -> Error:
        return error.at(function=self.function, node=self.node)


class Variation(enum.IntEnum):
    """The reason why a node's shapes can differ from one call to the next."""

    NONE = 0
    ARGUMENTS = 1  # the function leaves the size of an argument open
    MODEL = 2  # it belongs to a loaded model, which takes requests of any shape
    DATA = 3  # they depend on the values of tensors


@dataclass(frozen=True, slots=True)
class Arg:
    name: str
    dtype: DType
    shape: Shape = None
    holds: DType | None = None  # for a tensor that is already on a worker, and so passed as a resource
    resizes: bool = False  # for a resource, whether it is declared with a size that is open
    is_constant: bool = False  # whether every call gets the same value
    may_pack: bool = False  # whether an engine may keep a copy of that value, in the layout that suits it
    has_fixed_shape: bool = False  # whether every call gets the same shape, although none is declared


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[Ref, ...] = ()
    dtypes: tuple[DType, ...] = ()  # of the outputs
    attrs: Attrs = field(default_factory=dict)
    after: tuple[str, ...] = ()  # nodes that must succeed first
    bodies: tuple["Graph", ...] = ()
    origin: Origin = field(default_factory=Origin)
    device: str = ""  # as requested; after placement, in full
    beside: tuple[str, ...] = ()  # nodes whose device it asks to share
    must_compile: bool = False
    reason: str = ""  # why it was placed there
    homes: tuple[str, ...] = ()  # if its bodies span devices, the device of each output
    shapes: tuple[Shape, ...] = ()  # of the outputs, if the definition has them; only a hint
    varying: Variation = Variation.NONE

    @property
    def outputs(self) -> tuple[Ref, ...]:
        # Every pass asks this of every node, and most nodes have one.
        if len(self.dtypes) == 1:
            return (Ref(self.name),)
        return tuple(Ref(self.name, index) for index in range(len(self.dtypes)))

    @property
    def sources(self) -> list[str]:
        """The names of the nodes and arguments that it waits for."""
        return [*[ref.name for ref in self.inputs], *self.after]


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """A function. Its nodes come after their inputs, and all of them run."""

    args: tuple[Arg, ...]
    nodes: tuple[Node, ...]
    results: tuple[Ref, ...]
    effects: tuple[str, ...] = ()  # nodes that pruning keeps although no result needs them

    def dtypes(self) -> dict[Ref, DType]:
        types = {Ref(arg.name): arg.dtype for arg in self.args}
        for node in self.nodes:
            types.update(zip(node.outputs, node.dtypes))
        return types

    def declarations(self) -> Mapping[Ref, Arg]:
        """Returns the arguments, and what is declared of each output that has a known rank."""
        found = {Ref(arg.name): arg for arg in self.args}
        for node in self.nodes:
            if node.op == "Const":
                shape = shape_from_proto(node.attrs["value"].tensor_shape)
                found[Ref(node.name)] = Arg(
                    node.name, node.dtypes[0], shape, is_constant=not node.after, may_pack=not node.after
                )
            elif node.shapes:
                for ref, dtype, shape in zip(node.outputs, node.dtypes, node.shapes):
                    found[ref] = Arg(node.name, dtype, shape)
        return found

    def result_dtypes(self) -> tuple[DType, ...]:
        types = self.dtypes()
        return tuple(types[ref] for ref in self.results)

    def walk(self) -> Iterator[Node]:
        """Yields every node, those in nested bodies included."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def passes_through(self, index: int) -> bool:
        """Returns whether one of the values of a loop's body never changes."""
        return self.results[index] == Ref(self.args[index].name)
