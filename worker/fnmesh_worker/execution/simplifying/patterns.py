"""Finds patterns of nodes in a graph.

A pattern is an op followed by the patterns of its inputs, a name that stands for one value wherever it
appears, or an integer or a list of them, which stands for a constant. The op may be an `Op`, to fix some
attributes. `ANY` matches every value.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos import tensors
from fnmesh_worker.execution import analysis

Pattern: TypeAlias = "tuple[Any, ...] | str | int | list[int] | MaybeCast"

ANY = "_"


class Op(NamedTuple):
    name: str
    attrs: Mapping[str, Any]


@dataclass(frozen=True)
class MaybeCast:
    """A pattern that may be followed by a cast between int32 and int64."""

    pattern: Pattern


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self._nodes = {node.name: node for node in graph.nodes}
        self.dtype = graph.dtypes().__getitem__

    def match(self, pattern: Pattern, ref: Ref) -> dict[str, Ref] | None:
        """Returns the value for which each name stands, or None if the pattern does not fit."""
        names: dict[str, Ref] = {}
        return names if self._fits(pattern, ref, names) else None

    def integers(self, ref: Ref) -> int | list[int] | None:
        """Returns the value of a small constant of integers, or None for anything else."""
        node = self._nodes.get(ref.name)
        if node is None or node.op != "Const" or node.dtypes[0].kind != "i":
            return None
        return None if analysis.is_large_constant(node) else tensors.from_proto(node.attrs["value"]).tolist()

    def _fits(self, pattern: Pattern, ref: Ref, names: dict[str, Ref]) -> bool:
        node = self._nodes.get(ref.name)
        if isinstance(pattern, MaybeCast):
            return self._fits(
                pattern.pattern, node.inputs[0] if node and _is_index_cast(node) else ref, names
            )
        if isinstance(pattern, str):
            return pattern == ANY or names.setdefault(pattern, ref) == ref
        if not isinstance(pattern, tuple):
            return self.integers(ref) == pattern
        op, *parts = pattern
        name, attrs = (op, {}) if isinstance(op, str) else op
        return (
            node is not None
            and (node.op, len(node.inputs)) == (name, len(parts))
            and all(node.attrs[key] == value for key, value in attrs.items())
            and all(self._fits(part, given, names) for part, given in zip(parts, node.inputs))
        )


def _is_index_cast(node: Node) -> bool:
    return node.op == "Cast" and all(node.attrs[side] in ("int32", "int64") for side in ("SrcT", "DstT"))
