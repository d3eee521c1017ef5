"""The frozen graph that every pass takes and returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fnmesh_graph.attrs import Attrs
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Shape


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


@dataclass(frozen=True, slots=True)
class Arg:
    name: str
    dtype: DType
    shape: Shape = None
    holds: DType | None = None  # for a tensor that is already on a worker, and so passed as a resource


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

    def result_dtypes(self) -> tuple[DType, ...]:
        types = self.dtypes()
        return tuple(types[ref] for ref in self.results)

    def walk(self) -> Iterator[Node]:
        """Every node, those in nested bodies included."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def passes_through(self, index: int) -> bool:
        """For a loop's body: whether one of its values never changes."""
        return self.results[index] == Ref(self.args[index].name)
