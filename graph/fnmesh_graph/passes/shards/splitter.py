"""Writes the nodes that give each shard its part of a value."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fnmesh_graph import ops, shard_ops, signatures
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.constants import small_constant, without_unused
from fnmesh_protos import tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid

INDEX = np.dtype(np.int32)

_FRESH_RANDOM = frozenset({"RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt"})
_KEYED_RANDOM = frozenset(
    {"StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessTruncatedNormalV2"}
)
_SCATTERS = frozenset({"ScatterNd", "UnsortedSegmentSum"})
# Ops that make a tensor of any size from little, with the position of the input that gives the size.
_MAKERS = (
    {"Fill": 0, "BroadcastTo": 1, "Tile": 1}
    | dict.fromkeys(_FRESH_RANDOM | _KEYED_RANDOM, 0)
    | dict.fromkeys(_SCATTERS, 2)
)
# How far behind an operand to look for such an op.
_MAX_DEPTH = 64


class ShardLayout(NamedTuple):
    shape: tuple[int, ...]  # of the whole variable
    bounds: tuple[int, ...]  # the first row of each shard, and then the number of rows
    homes: tuple[str, ...]

    def spans(self) -> Iterator[dict[str, int]]:
        """Yields the attributes that tell an op of each shard."""
        for start, stop in itertools.pairwise(self.bounds):
            yield {"start": start, "stop": stop, "rows": self.bounds[-1]}


class Split(NamedTuple):
    """A value as an edge for each shard."""

    layout: ShardLayout
    refs: tuple[Ref, ...]
    is_computed: bool = False  # then only its rank and its rows are known to be the variable's
    is_transposed: bool = False  # then it stands for the transpose of the matrix that its edges hold


def assembled(what: str) -> Error:
    return invalid(
        f"{what} would assemble a sharded variable whole; look up its rows with a gather, update it "
        "by rows or element by element, with slots that are sharded alike, or do not shard it"
    )


class Splitter:
    """Collects the nodes of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.splits: dict[Ref, Split] = {}
        self.dtypes = graph.dtypes()
        self.nodes: dict[str, Node] = {}
        self.optional: set[str] = set()  # nodes that are dropped unless something needs them
        self._parts: dict[tuple[Ref, tuple[int, ...], int, bool], tuple[Ref, ...]] = {}
        self._made: dict[tuple[Ref, int, int], bool] = {}
        self._serials = itertools.count()

    def add(self, node: Node) -> Node:
        if node.name in self.nodes:
            node = replace(node, name=f"{node.name}:{next(self._serials)}")
        self.nodes[node.name] = node
        self.dtypes.update(zip(node.outputs, node.dtypes))
        return node

    def add_beside(
        self, node: Node, op: str, inputs: Sequence[Ref], dtypes: Sequence[DType], **attrs: Any
    ) -> Node:
        """Adds a step on the way to or from the shards of `node`, which is blamed if it fails."""
        name = f"{node.name}/{op.removeprefix('_')}"
        return self.add(Node(name, op, tuple(inputs), tuple(dtypes), attrs, node.after, origin=node.origin))

    def constant(self, node: Node, value: tensors.Tensor) -> Ref:
        proto = tensors.to_proto(value)
        return Ref(self.add_beside(node, "Const", [], [value.dtype], dtype=value.dtype, value=proto).name)

    def joined(self, node: Node, parts: Sequence[Ref], axis: int) -> Node:
        """Returns a concatenation of the shards' results, to add in the place of `node`."""
        inputs = (*parts, self.constant(node, np.array(axis, INDEX)))
        attrs = {"N": len(parts), "T": node.dtypes[0], "Tidx": INDEX}
        return replace(node, op="ConcatV2", inputs=inputs, attrs=attrs)

    def finish(self, results: Sequence[Ref]) -> tuple[Node, ...]:
        kept = without_unused(list(self.nodes.values()), results, self.optional)
        for node in kept:
            if node.op in _FRESH_RANDOM and node.name in self.optional:
                raise node.origin.blame(assembled("using these random numbers both whole and by shard"))
        return kept

    def on_shards(self, node: Node, layout: ShardLayout, columns: Sequence[Sequence[Ref]]) -> list[Node]:
        """Adds a copy of the node for each shard. `columns` has each of its inputs for each shard."""
        copies = []
        for index, (home, span, *inputs) in enumerate(zip(layout.homes, layout.spans(), *columns)):
            copy = replace(node, inputs=tuple(inputs), device=home, beside=(), must_compile=False)
            if node.op == "EnsureShape" and (shape := node.attrs["shape"]) and shape[0] == span["rows"]:
                copy = replace(
                    copy, attrs={**node.attrs, "shape": (span["stop"] - span["start"], *shape[1:])}
                )
            elif node.op in _KEYED_RANDOM:
                copy = replace(copy, op=shard_ops.RANDOM_ROWS, attrs={**node.attrs, **span, "op": node.op})
            elif node.op in _FRESH_RANDOM and (node.attrs["seed"] or node.attrs["seed2"]):
                # With equal seeds, all shards would draw the same numbers.
                copy = replace(copy, attrs={**node.attrs, "seed2": node.attrs["seed2"] ^ (index << 40)})
            copies.append(self.add(replace(copy, name=f"{node.name}/shard:{index}")))
        return copies

    def parts(self, user: Node, ref: Ref, layout: ShardLayout, broadcasts: bool = True) -> tuple[Ref, ...]:
        """Returns an operand's part for each shard. One that is made from little is never made whole."""
        if (split := self.splits.get(ref)) is not None:
            if split.layout.bounds != layout.bounds or len(split.layout.shape) != len(layout.shape):
                raise assembled(f"{user.op} on variables that are sharded differently")
            return split.refs
        is_made = self._is_made(ref, layout, _MAX_DEPTH)
        key = (ref, layout.bounds, len(layout.shape), broadcasts or is_made)
        if key not in self._parts:
            if is_made:
                self._parts[key] = self._make_parts(self.nodes[ref.name], layout)
            elif broadcasts and (value := small_constant(ref, self.nodes)) is not None and not value.ndim:
                self._parts[key] = (ref,) * len(layout.homes)
            else:
                self._parts[key] = self._narrow(user, shard_ops.ROWS_OF, ref, layout, broadcasts)
        return self._parts[key]

    def route(self, node: Node, layout: ShardLayout) -> dict[int, tuple[Ref, ...]]:
        """Returns each shard's own indices of an update and its own values, by their positions among the
        inputs.
        """
        names = [arg.name for arg in signatures.signature(node.op).input_arg]
        at_indices, at_values = (
            next(position for position, name in enumerate(names) if name in wanted)
            for wanted in (("indices", "segment_ids"), ("updates", "grad", "data"))
        )
        given = node.inputs[at_indices], node.inputs[at_values]
        if any(ref in self.splits for ref in given):
            raise assembled(node.op)
        types = [self.dtypes[ref] for ref in given]
        attrs: Mapping[str, Any] = {
            "Tindices": types[0],
            "T": types[1],
            "nd": "ScatterNd" in node.op or node.op.startswith("TensorScatter"),
            "sums_to_rank": len(layout.shape) if node.op == "UnsortedSegmentSum" else 0,
        }
        routes = [
            self.add_beside(node, shard_ops.OWN_ROWS, given, types, **attrs, **span).outputs
            for span in layout.spans()
        ]
        return dict(zip((at_indices, at_values), zip(*routes)))

    def _is_made(self, ref: Ref, layout: ShardLayout, depth: int) -> bool:
        """Returns whether a value with all the variable's rows comes, row by row, from one of `_MAKERS`."""
        node, rank, rows = self.nodes.get(ref.name), len(layout.shape), layout.shape[0]
        if node is None or not depth or node.attrs.get("bad_indices_policy") == "IGNORE":
            return False
        if node.op in _MAKERS:
            size = small_constant(node.inputs[_MAKERS[node.op]], self.nodes)
            if size is None:
                return node.op != "Tile"  # whose multiples are a size only if they repeat a single row
            return size.shape in ((), (rank,)) and size.flat[0] == rows
        if (ref, rank, rows) not in self._made:
            keeps_rows = node.op == "MatMul" and rank == 2 and not node.attrs["transpose_a"]
            sources = node.inputs if node.op in ops.ELEMENTWISE else node.inputs[:keeps_rows]
            self._made[ref, rank, rows] = any(self._is_made(own, layout, depth - 1) for own in sources)
        return self._made[ref, rank, rows]

    def _make_parts(self, node: Node, layout: ShardLayout) -> tuple[Ref, ...]:
        if node.op in _FRESH_RANDOM and node.name in self.optional:
            raise assembled("using these random numbers with variables that are sharded differently")
        self.optional.add(node.name)
        columns: dict[int, Sequence[Ref]] = {}
        if node.op in ops.ELEMENTWISE:
            columns.update((i, self.parts(node, ref, layout)) for i, ref in enumerate(node.inputs))
        elif node.op in _MAKERS and node.op not in _KEYED_RANDOM:
            at, is_even = _MAKERS[node.op], node.op in ("Fill", "BroadcastTo", "Tile")
            columns[at] = self._narrow(node, shard_ops.SHAPE_OF_ROWS, node.inputs[at], layout, is_even)
        if node.op in ("BroadcastTo", "Tile", "MatMul"):
            columns[0] = self.parts(node, node.inputs[0], layout)
        elif node.op in _SCATTERS:
            columns.update(self.route(node, layout))
        inputs = [columns.get(i, [ref] * len(layout.homes)) for i, ref in enumerate(node.inputs)]
        return tuple(Ref(copy.name) for copy in self.on_shards(node, layout, inputs))

    def _narrow(
        self, user: Node, op: str, ref: Ref, layout: ShardLayout, broadcasts: bool
    ) -> tuple[Ref, ...]:
        dtype = self.dtypes[ref]
        attrs: Mapping[str, Any] = {"T": dtype, "rank": len(layout.shape), "broadcasts": broadcasts}
        return tuple(
            Ref(self.add_beside(user, op, [ref], [dtype], **attrs, **span).name) for span in layout.spans()
        )
