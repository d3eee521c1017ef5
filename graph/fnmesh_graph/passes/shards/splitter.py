"""Writes the nodes that give each shard its part of a value."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fnmesh_graph import ops, shard_ops, signatures
from fnmesh_graph.gradients.body import INT64
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.constants import small_constant, without_unused
from fnmesh_graph.passes.shards.splits import SHARD_ALIKE, ShardLayout, Split, assembled
from fnmesh_graph.passes.shards.subscripts import subscript_of
from fnmesh_graph.passes.shards.writer import INDEX, NodeWriter, Steps
from fnmesh_graph.rewrites import fused_ops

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
# Each shard repeats up to this many steps to find its indices, which costs less than a message to it.
_MOST_REPEATED = 6
_REPEATABLE = ops.BASIC_ELEMENTWISE | {"ExpandDims", "FloorMod", "Reshape", "Squeeze"}
_DRAW_AGAIN = "draw them once for each use, or with a stateless op"


class Splitter(NodeWriter):
    def __init__(self, graph: Graph, sent: Collection[str] = ()) -> None:
        """`sent` names the arguments that the coordinator sends to whichever workers use them."""
        super().__init__(graph)
        self._sent = sent
        self.splits: dict[Ref, Split] = {}
        self.moved: dict[Ref, Ref] = {}  # the whole values that stand for outputs of the original graph
        self._parts: dict[tuple[Ref, tuple[int, ...], int, bool], tuple[Ref, ...]] = {}
        self._made: dict[tuple[Ref, int, int], bool] = {}
        self._wholes: dict[Ref, Ref] = {}

    def keep(self, node: Node, result: Split) -> None:
        """Notes a node's result. One number for each row comes together, since it may be broadcast."""
        if result.may_join and result.rank == 1:
            self.add(self.joined(node, result.refs, 0))
        else:
            self.splits[Ref(node.name)] = result

    def whole(self, user: Node, ref: Ref) -> Ref:
        """Puts a sharded value together."""
        if ref not in self._wholes:
            steps, split = Steps(self, replace(user, after=())), self.splits[ref]
            value = steps.emit("ConcatV2", [*map(steps.value, split.refs)], 0)
            self._wholes[ref] = (value.apply("Transpose", split.order) if split.order else value).ref
        return self._wholes[ref]

    def finish(self, results: Sequence[Ref]) -> tuple[Node, ...]:
        kept = without_unused(list(self.nodes.values()), results, self.optional)
        for node in kept:
            if node.op in _FRESH_RANDOM and node.name in self.optional:
                raise node.origin.blame(
                    assembled(f"using the numbers of {node.op} both whole and by shard", _DRAW_AGAIN)
                )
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
            if split.layout.bounds != layout.bounds or split.rank != len(layout.shape):
                raise assembled(f"{user.op} on variables that are sharded differently", SHARD_ALIKE)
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

    def divide(self, user: Node, ref: Ref, layout: ShardLayout, axis: int) -> tuple[Ref, ...]:
        """Returns each shard's part of a whole value that has a position for each row along an axis."""
        sizes, dtype = np.diff(layout.bounds).astype(np.int64), self.dtypes[ref]
        inputs = [ref, self.constant(user, sizes), self.constant(user, np.array(axis, INDEX))]
        attrs = {"num_split": len(sizes), "T": dtype, "Tlen": sizes.dtype}
        return self.add_beside(user, "SplitV", inputs, [dtype] * len(sizes), **attrs).outputs

    def recomputed(self, indices: Ref, home: str) -> Ref:
        """Returns the indices as a shard works them out from the call's arguments, if that is quick.

        The shards would otherwise wait for the worker that, say, casts them.
        """
        steps: dict[str, Node] = {}
        pending, work = [indices], 0
        while pending:
            node = self.nodes.get((ref := pending.pop()).name)
            if ref.name in self._sent or ref.name in steps:
                continue
            if node is None or node.after:
                return indices
            if node.op != "Const":
                is_constant = self.folded(ref) is not None
                work += not is_constant
                is_plain = (is_constant or node.op in _REPEATABLE) and not (node.device or node.must_compile)
                if not is_plain or work > _MOST_REPEATED:
                    return indices
                steps[node.name] = node
                pending += node.inputs

        @functools.cache
        def copy(name: str) -> str:
            if (node := steps.get(name)) is None:
                return name
            inputs = tuple(Ref(copy(ref.name), ref.output) for ref in node.inputs)
            name = self.name_beside(node, "repeated")
            return self.add(replace(node, name=name, inputs=inputs, device=home, beside=())).name

        return Ref(copy(indices.name), indices.output)

    def route(self, node: Node, layout: ShardLayout) -> dict[int, tuple[Ref, ...]]:
        """Returns each shard's own indices of an update and its own values, by their positions among the
        inputs.
        """
        names = [arg.name for arg in signatures.signature(node.op).input_arg]
        at_indices, at_values = (
            next(position for position, name in enumerate(names) if name in wanted)
            for wanted in (("indices", "segment_ids"), ("updates", "grad", "data"))
        )
        routes = self.own_rows(node, layout, node.inputs[at_indices], node.inputs[at_values])
        return dict(zip((at_indices, at_values), routes))

    def own_rows(self, node: Node, layout: ShardLayout, indices: Ref, values: Ref) -> list[tuple[Ref, ...]]:
        """Returns each shard's own indices, and then each shard's own values."""
        if indices in self.splits or values in self.splits:
            raise assembled(f"{node.op} whose indices or updates are sharded")
        types, count = [self.dtypes[indices], self.dtypes[values]], len(layout.homes)
        attrs: Mapping[str, Any] = {
            "Tindices": types[0],
            "T": types[1],
            "nd": "ScatterNd" in node.op or node.op.startswith("TensorScatter"),
            "sums_to_rank": len(layout.shape) if node.op == "UnsortedSegmentSum" else 0,
            "sums_repeats": node.op in fused_ops.ROW_UPDATES,
            "N": count,
            "bounds": layout.bounds,
        }
        each = [dtype for dtype in types for _ in range(count)]
        routes = self.add_beside(node, shard_ops.OWN_ROWS, [indices, values], each, **attrs).outputs
        return [routes[:count], routes[count:]]

    def slice_gradient(self, node: Node, layout: ShardLayout) -> tuple[Ref, ...]:
        """Returns each shard's rows of a StridedSliceGrad whose shape is constant."""
        steps, shape = Steps(self, node), self.known_integers(node.inputs[0])
        index = subscript_of(steps, node, len(layout.shape))
        if shape is None or index is None or (node.inputs[4] in self.splits and not index.keeps_rows):
            raise assembled(f"{node.op}, the gradient of a slice whose rows cannot be matched to shards,")
        if index.keeps_rows:
            own_ids, blocks = None, self.parts(node, node.inputs[4], layout.with_rank(index.rank), False)
        else:
            ids, block = index.row_ids(steps, shape[0]), index.to_block(steps.value(node.inputs[4]))
            own_ids, blocks = self.own_rows(node, layout, ids.ref, block.ref)
        (operands, masks), parts = index.for_block(steps), []
        for at, (home, count) in enumerate(zip(layout.homes, np.diff(layout.bounds).tolist())):
            own = Steps(self, node, home)
            local = None if own_ids is None else own.value(own_ids[at])
            sizes = own.vector([count if local is None else local.length().cast(INT64), *shape[1:]])
            part = own.emit("StridedSliceGrad", sizes, *operands, own.value(blocks[at]), **masks)
            if local is not None:
                part = local.apply("ExpandDims", 1).apply("ScatterNd", part, own.vector([count, *shape[1:]]))
            parts.append(part.ref)
        return tuple(parts)

    def _is_made(self, ref: Ref, layout: ShardLayout, depth: int) -> bool:
        """Returns whether a value with all the variable's rows can be made shard by shard."""
        node, rank, rows = self.nodes.get(ref.name), len(layout.shape), layout.shape[0]
        if node is None or not depth or node.attrs.get("bad_indices_policy") == "IGNORE":
            return False
        if node.op == "StridedSliceGrad":
            shape = self.known_integers(node.inputs[0]) or []
            is_table = len(shape) == rank and shape[0] == rows
            return is_table and subscript_of(Steps(self, node), node, rank) is not None
        if node.op in _MAKERS:
            size = self.folded(node.inputs[_MAKERS[node.op]])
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
            raise assembled(f"{node.op} for variables that are sharded differently", _DRAW_AGAIN)
        self.optional.add(node.name)
        if node.op == "StridedSliceGrad":
            return self.slice_gradient(node, layout)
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
