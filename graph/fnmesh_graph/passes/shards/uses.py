"""What becomes of each node that uses a sharded value."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.grouping import rewire
from fnmesh_graph.passes.shards import gathers, rows, shapes, slices
from fnmesh_graph.passes.shards.columns import WITHIN_ROWS, within_rows
from fnmesh_graph.passes.shards.einsums import contract
from fnmesh_graph.passes.shards.products import PRODUCTS, multiply
from fnmesh_graph.passes.shards.ranks import estimate_ranks
from fnmesh_graph.passes.shards.reductions import REDUCTIONS, reduce
from fnmesh_graph.passes.shards.splits import SHARD_ALIKE, AssemblyError, ShardLayout, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter
from fnmesh_graph.passes.shards.writer import Steps
from fnmesh_graph.rewrites import fused_ops
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.errors import Error

_DENSE_UPDATES = ("ResourceApply", "DestroyResourceOp")
_ROW_UPDATES = ("ResourceScatter", "ResourceSparseApply", "TensorScatter", *fused_ops.ROW_UPDATES)
# The rules for ops of which only the first input may be sharded.
_OF_FIRST_INPUT: Mapping[str, Callable[[Splitter, Node, Split], None]] = {
    **dict.fromkeys(("GatherNd", "ResourceGatherNd"), gathers.gather),
    **dict.fromkeys(gathers.SEGMENT_REDUCTIONS, gathers.reduce_segments),
    **dict.fromkeys(REDUCTIONS, reduce),
    **dict.fromkeys(shapes.SHAPE_READERS, shapes.read_shape),
    **dict.fromkeys(("Pad", "PadV2"), shapes.pad),
    "ExpandDims": shapes.expand,
    "Reshape": shapes.reshape,
    "Slice": slices.plain_slice,
    "StridedSlice": slices.strided_slice,
    "Transpose": shapes.transpose,
}
_OF_ANY_INPUT: Mapping[str, Callable[[Splitter, Node], None]] = {
    **dict.fromkeys(PRODUCTS, multiply),
    **dict.fromkeys(WITHIN_ROWS, within_rows),
    "ConcatV2": shapes.concatenate,
    "Einsum": contract,
    "ResourceStridedSliceAssign": slices.assign_slice,
    "SparseTensorDenseMatMul": gathers.multiply_sparse,
    "StridedSliceGrad": slices.spread_gradient,
}
_TAKE_TRANSPOSES = frozenset(
    {*PRODUCTS, *REDUCTIONS, *shapes.SHAPE_READERS, "Einsum", "Reshape", "Transpose"}
)
# All shards would give the same answer.
_QUESTIONS = frozenset({"VarIsInitializedOp", "DisableCopyOnRead"})


def shard(graph: Graph, layouts: Mapping[int, ShardLayout]) -> Graph:
    """Splits what a graph does to sharded variables.

    The state at each position in `layouts` becomes an argument for each shard, and so do its results.
    """
    given = {position: Split(layout, ()) for position, layout in layouts.items()}
    sent = {arg.name for arg in graph.args if arg.dtype != RESOURCE}
    body = _Body(graph, given, joins_results=True, sent=sent)
    types, makers = graph.dtypes(), {node.name: node for node in graph.nodes}
    for ref in (graph.results[position] for position in body.results):
        if types[ref] != RESOURCE:
            maker = makers[ref.name]
            raise maker.origin.blame(assembled(f"returning the result of {maker.op}"))
    return body.graph


class _Body:
    def __init__(
        self, graph: Graph, given: Mapping[int, Split], joins_results: bool, sent: Collection[str] = ()
    ) -> None:
        self._splitter = splitter = Splitter(graph, sent)
        self._splits = splitter.splits
        self._moved = splitter.moved
        self._renamed: dict[str, tuple[str, ...]] = {}  # what a node that waited for one must now wait for
        self._most_rows = max((split.layout.shape[0] for split in given.values()), default=0)
        args = []
        for position, arg in enumerate(graph.args):
            if position in given:
                names = [f"{arg.name}/shard:{index}" for index in range(len(given[position].layout.homes))]
                self._splits[Ref(arg.name)] = given[position]._replace(refs=tuple(map(Ref, names)))
                splitter.dtypes.update((Ref(name), arg.dtype) for name in names)
            args += [replace(arg, name=ref.name) for ref in self._flat([Ref(arg.name)])]
        self._ranks = estimate_ranks(graph, {ref: split.rank for ref, split in self._splits.items()})
        for node in graph.nodes:
            after = tuple(name for source in node.after for name in self._renamed.get(source, (source,)))
            node = rewire(node if after == node.after else replace(node, after=after), self._moved)
            try:
                self._add(node)
            except Error as error:
                raise node.origin.blame(error) from None
        returned = [self._moved.get(ref, ref) for ref in graph.results]
        if joins_results:
            makers = {node.name: node for node in graph.nodes}
            returned = [
                splitter.whole(makers.get(ref.name, Node(ref.name, "Identity")), ref)
                if self._may_join(ref)
                else ref
                for ref in returned
            ]
        # Which of the results are sharded, and how.
        self.results = self._among(returned)
        results = self._flat(returned)
        self.graph = Graph(tuple(args), splitter.finish(results), results)

    def _flat(self, refs: Sequence[Ref]) -> tuple[Ref, ...]:
        return tuple(
            part for ref in refs for part in (self._splits[ref].refs if ref in self._splits else [ref])
        )

    def _among(self, refs: Sequence[Ref]) -> dict[int, Split]:
        return {i: self._splits[ref]._replace(refs=()) for i, ref in enumerate(refs) if ref in self._splits}

    def _may_join(self, ref: Ref) -> bool:
        if (split := self._splits.get(ref)) is None or self._splitter.dtypes[ref] == RESOURCE:
            return False
        # One number for each row may come together, but not a flattened table.
        count, *others = split.layout.shape
        is_narrow = not others or (not split.is_computed and set(others) == {1})
        return split.may_join or (is_narrow and count <= self._most_rows)

    def _add(self, node: Node) -> None:
        """Adds what stands for a node. If it cannot run on the shards, it gets whole what may be joined."""
        splitter = self._splitter
        if not any(ref in self._splits for ref in node.inputs):
            splitter.add(node)
            return
        if not (joined := self._needed_whole(node)):
            count = len(splitter.nodes)
            try:
                self._visit(node)
            except AssemblyError:
                if not (joined := [*filter(self._may_join, node.inputs)]):
                    raise
                splitter.optional.update(list(splitter.nodes)[count:])
        if joined:
            self._add(rewire(node, {ref: splitter.whole(node, ref) for ref in joined}))
        elif node.name not in self._renamed and (split := self._splits.get(Ref(node.name))) is not None:
            self._renamed[node.name] = tuple(ref.name for ref in split.refs if ref.name in splitter.nodes)

    def _needed_whole(self, node: Node) -> list[Ref]:
        """Returns the operands that do not have the first axis of the node's result, and may be joined.

        A vector may be, such as the bias of an output layer, since the result is at least as large.
        """
        if node.op == "BiasAdd":
            return [ref for ref in node.inputs[1:] if ref in self._splits]
        if node.op not in ops.ELEMENTWISE:
            return []
        splits = {ref: self._splits[ref] for ref in node.inputs if ref in self._splits}
        rank = max(self._ranks[Ref(node.name)], *(split.rank for split in splits.values()))
        return [ref for ref, own in splits.items() if own.rank < rank and (own.may_join or own.rank == 1)]

    def _visit(self, node: Node) -> None:
        splitter, splits = self._splitter, [self._splits.get(ref) for ref in node.inputs]
        alone = None if any(splits[1:]) or node.attrs.get("bad_indices_policy") == "IGNORE" else splits[0]
        is_transposed = any(split and split.order for split in splits)
        if node.bodies:
            self._control_flow(node)
        elif source := rows.source_of(splitter, node):
            rows.down_rows(splitter, node, source)
        elif node.op in ops.ELEMENTWISE and any(own and own.rank < self._rank_of(node) for own in splits):
            self._broadcast(node)
        elif is_transposed and node.op in ops.ELEMENTWISE and node.op != "EnsureShape":
            self._elementwise_transposed(node)
        elif is_transposed and node.op not in _TAKE_TRANSPOSES:
            raise assembled(
                f"{node.op} after a transpose or a broadcast that moves the rows off the first axis",
                "apply it while the rows come first",
            )
        elif node.op in ops.ELEMENTWISE or node.op in ("ReadVariableOp", *ops.ASSIGNMENTS):
            self._update(node, by_rows=False)
        elif node.op.startswith(_DENSE_UPDATES + _ROW_UPDATES):
            self._update(node, by_rows=node.op.startswith(_ROW_UPDATES))
        elif alone and gathers.takes_rows(splitter, node, alone):
            gathers.gather(splitter, node, alone)
        elif alone and node.op in _OF_FIRST_INPUT:
            _OF_FIRST_INPUT[node.op](splitter, node, alone)
        elif node.op in _OF_ANY_INPUT:
            _OF_ANY_INPUT[node.op](splitter, node)
        elif alone and node.op in _QUESTIONS:
            splitter.add(replace(node, inputs=alone.refs[:1]))
        else:
            raise assembled(f"{node.op}, which cannot run shard by shard,")

    def _rank_of(self, node: Node) -> int:
        """Estimates the rank of an elementwise node. Only a whole operand can add to that of the others."""
        ranks = [
            self._splits[ref].rank if ref in self._splits else self._ranks[Ref(node.name)]
            for ref in node.inputs
        ]
        return max(ranks)

    def _broadcast(self, node: Node) -> None:
        """Runs an elementwise node whose result has more axes than a sharded operand."""
        splitter, rank, inputs = self._splitter, self._rank_of(node), list(node.inputs)
        if all(self._splits[ref].rank < rank for ref in inputs if ref in self._splits):
            steps = Steps(splitter, node)
            ranks = [steps.value(ref).apply("Rank") for ref in inputs if ref not in self._splits]
            steps.require(
                steps.emit("Pack", ranks).apply("Max", 0).apply("Equal", rank),
                f"{node.op} cannot tell how many axes meet a sharded variable; use tf.ensure_shape",
            )
            node = replace(node, after=steps.after)
        for at, ref in enumerate(node.inputs):
            if (split := self._splits.get(ref)) is not None:
                while split.rank < rank:
                    split = shapes.with_new_axis(splitter, node, split)
                inputs[at] = Ref(splitter.name_beside(node, f"broadcast:{at}"))
                self._splits[inputs[at]], splitter.dtypes[inputs[at]] = split, splitter.dtypes[ref]
        self._elementwise_transposed(replace(node, inputs=tuple(inputs)))

    def _elementwise_transposed(self, node: Node) -> None:
        """Gives the operands that are whole the order of axes in which the shards hold the others."""
        splits = [self._splits[ref] for ref in node.inputs if ref in self._splits]
        others = [
            ref for ref in node.inputs if ref not in self._splits and self._splitter.declared_shape(ref) != ()
        ]
        if len({split.order for split in splits}) > 1 or (others and all(split.may_join for split in splits)):
            raise assembled(f"{node.op} of values that have their sharded rows on different axes")
        steps, order = Steps(self._splitter, node), splits[0].order
        moved = {}
        for value in map(steps.value, others):
            full = value.apply("BroadcastTo", value.shape().apply("BroadcastArgs", [1] * len(order)))
            moved[value.ref] = full.apply("Transpose", [*map(order.index, range(len(order)))]).ref
        self._update(rewire(node, moved), by_rows=False)

    def _update(self, node: Node, by_rows: bool) -> None:
        """Runs a node on every shard, with that shard's part of its operands."""
        splitter = self._splitter
        states = [ref for ref in node.inputs if splitter.dtypes[ref] == RESOURCE]
        if any(ref not in self._splits for ref in states or node.inputs[:by_rows]):
            raise assembled(f"{node.op} on a variable that is not sharded", SHARD_ALIKE)
        lead = next(self._splits[ref] for ref in (*states, *node.inputs) if ref in self._splits)
        routed = splitter.route(node, lead.layout) if by_rows else {}
        if by_rows:
            # The other operands are an optimizer's settings, and each shard checks that they are scalars.
            whole = [(i, ref) for i, ref in enumerate(node.inputs) if i and ref not in self._splits]
            routed = {i: (ref,) * len(lead.layout.homes) for i, ref in whole} | routed
        columns = [
            routed.get(i) or splitter.parts(node, ref, lead.layout, broadcasts=node.op not in ops.ASSIGNMENTS)
            for i, ref in enumerate(node.inputs)
        ]
        if node.op == "AssignVariableOp":
            node = replace(node, attrs={**node.attrs, "validate_shape": True})
        copies = splitter.on_shards(node, lead.layout, columns)
        self._renamed[node.name] = tuple(copy.name for copy in copies)
        if node.op in ("ReadVariableOp", "Identity"):
            splitter.optional.update(self._renamed[node.name])
        # Broadcasting can only widen an axis of size 1.
        may_widen = len(node.inputs) > 1 and 1 in lead.layout.shape
        is_computed = not states and (lead.is_computed or may_widen)
        may_join = all(self._splits[ref].may_join for ref in node.inputs if ref in self._splits)
        layouts = [self._splits[ref].layout for ref in states] or [lead.layout]
        for ref, layout in zip(node.outputs, layouts):
            refs = tuple(Ref(copy.name, ref.output) for copy in copies)
            self._splits[ref] = Split(layout, refs, is_computed, lead.order, may_join)

    def _control_flow(self, node: Node) -> None:
        given = self._among(node.inputs[1:] if node.op == ops.CASE else node.inputs)
        bodies, returned = _bodies(node, given)
        dtypes: list[DType] = []
        for position, (ref, dtype) in enumerate(zip(node.outputs, node.dtypes)):
            count = len(returned[position].layout.homes) if position in returned else 1
            refs = tuple(Ref(f"{node.name}/sharded", len(dtypes) + index) for index in range(count))
            if position in returned:
                self._splits[ref] = returned[position]._replace(refs=refs)
            else:
                self._moved[ref] = refs[0]
            dtypes += [dtype] * count
        self._renamed[node.name] = (f"{node.name}/sharded",)
        self._splitter.add(
            replace(
                node,
                name=f"{node.name}/sharded",
                inputs=self._flat(node.inputs),
                dtypes=tuple(dtypes),
                bodies=tuple(body.graph for body in bodies),
            )
        )


def _bodies(node: Node, given: Mapping[int, Split]) -> tuple[list[_Body], dict[int, Split]]:
    """Returns the bodies of a loop or a branch, and how its outputs are sharded, on which they must agree."""
    for joins_results in (False, True):
        bodies = [_Body(body, given, joins_results) for body in node.bodies]
        outputs = [body.results for body in bodies] + ([dict(given)] if node.op == ops.WHILE else [])
        first, *others = ({i: split.in_outline() for i, split in own.items()} for own in outputs)
        if any(own != first for own in others):
            continue
        merged = {i: _common([own[i] for own in outputs]) for i in first}
        # A loop's body must also hold for what its later steps are given.
        return _bodies(node, merged) if node.op == ops.WHILE and merged != given else (bodies, merged)
    raise assembled("a loop or a branch whose value is sharded in only some steps or branches")


def _common(splits: Sequence[Split]) -> Split:
    """Returns what is true of each of some values that have the same outline."""
    first, *others = (split._replace(may_join=False) for split in splits)
    common = first if all(split == first for split in others) else first.in_outline()
    return common._replace(may_join=all(split.may_join for split in splits))
