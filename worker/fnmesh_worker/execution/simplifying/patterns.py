"""Finds patterns of nodes in a graph.

A pattern is an op followed by the patterns of its inputs, a name that stands for one value wherever it
appears, or an integer or a list of them, which stands for a constant of that value. The op may be an `Op`,
to fix some attributes or to mean a later output. A `Ref` matches only itself, and `ANY` matches every value.
"""

import functools
from collections import Counter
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
    attrs: Mapping[str, Any] = {}
    output: int = 0


@dataclass(frozen=True)
class MaybeCast:
    """A pattern that may be followed by a cast between int32 and int64."""

    pattern: Pattern


def slice_of(x: Pattern, start: int | None, stop: int | None, is_index: bool = False) -> Pattern:
    """Returns the pattern of `x[start:stop]`, or of `x[start]` if that is an index."""
    masks = {
        "begin": start is None,
        "end": stop is None,
        "shrink_axis": is_index,
        "ellipsis": 0,
        "new_axis": 0,
    }
    op = Op("StridedSlice", {f"{name}_mask": int(mask) for name, mask in masks.items()})
    return op, x, [start or 0], [stop or 0], [1]


def size_of(x: Pattern, axis: int) -> Pattern:
    """Returns the pattern of `tf.shape(x)[axis]`."""
    return slice_of(("Shape", x), axis, axis + 1, is_index=True)


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self._nodes = {node.name: node for node in graph.nodes}
        self.dtype = graph.dtypes().__getitem__

    @functools.cached_property
    def uses(self) -> Counter[Ref]:
        """How many times each value is an input."""
        return Counter(ref for node in self._nodes.values() for ref in node.inputs)

    def node(self, ref: Ref) -> Node | None:
        """Returns the node that computes a value, or None for an argument."""
        return self._nodes.get(ref.name)

    def match(self, pattern: Pattern, ref: Ref) -> dict[str, Ref] | None:
        """Returns the value for which each name stands, or None if the pattern does not fit."""
        names: dict[str, Ref] = {}
        return names if self._fits(pattern, ref, names) else None

    def constant(self, ref: Ref) -> Any:
        """Returns a small constant of real numbers or booleans as Python's values, or else None."""
        node = self._nodes.get(ref.name)
        if node is None or node.op != "Const" or node.dtypes[0].kind not in "ifb":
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
        if isinstance(pattern, Ref):
            return pattern == ref
        if not isinstance(pattern, tuple):
            return bool(self.constant(ref) == pattern)
        if node is not None and node.op == "Identity" and not node.after:  # one that named a device
            return self._fits(pattern, node.inputs[0], names)
        op, *parts = pattern
        name, attrs, output = Op(op) if isinstance(op, str) else op
        return (
            node is not None
            and (node.op, ref.output, len(node.inputs)) == (name, output, len(parts))
            and all(node.attrs[key] == value for key, value in attrs.items())
            and all(self._fits(part, given, names) for part, given in zip(parts, node.inputs))
        )


def _is_index_cast(node: Node) -> bool:
    return node.op == "Cast" and all(node.attrs[side] in ("int32", "int64") for side in ("SrcT", "DstT"))
