"""What becomes of each node that uses a sharded value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fnmesh_graph import ops, shard_ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.constants import is_row_gather, small_constant
from fnmesh_graph.passes.grouping import rewire
from fnmesh_graph.passes.shards.products import PRODUCTS, multiply
from fnmesh_graph.passes.shards.reductions import REDUCTIONS, reduce
from fnmesh_graph.passes.shards.splitter import ShardLayout, Split, Splitter, assembled
from fnmesh_protos import tensors
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.errors import Error

_ASSIGNMENTS = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})
_DENSE_UPDATES = ("ResourceApply", "DestroyResourceOp")
_ROW_UPDATES = ("ResourceScatter", "ResourceSparseApply", "TensorScatter")
_SHAPE_READERS = frozenset({"Shape", "VariableShape", "Size", "Rank"})
# All shards would give the same answer.
_QUESTIONS = frozenset({"VarIsInitializedOp", "DisableCopyOnRead"})


def shard(graph: Graph, layouts: Mapping[int, ShardLayout]) -> Graph:
    """Splits what a graph does to sharded variables.

    The state at each position in `layouts` becomes an argument for each shard, and so do its results.
    """
    body = _Body(graph, {position: Split(layout, ()) for position, layout in layouts.items()})
    types, makers = graph.dtypes(), {node.name: node for node in graph.nodes}
    for ref in (graph.results[position] for position in body.results):
        if types[ref] != RESOURCE:
            raise makers[ref.name].origin.blame(assembled("returning this value"))
    return body.graph


class _Body:
    def __init__(self, graph: Graph, given: Mapping[int, Split]) -> None:
        self._splitter = splitter = Splitter(graph)
        self._splits = splitter.splits
        self._moved: dict[Ref, Ref] = {}
        self._renamed: dict[str, tuple[str, ...]] = {}  # what a node that waited for one must now wait for
        args = []
        for position, arg in enumerate(graph.args):
            if position in given:
                names = [f"{arg.name}/shard:{index}" for index in range(len(given[position].layout.homes))]
                self._splits[Ref(arg.name)] = given[position]._replace(refs=tuple(map(Ref, names)))
                splitter.dtypes.update((Ref(name), arg.dtype) for name in names)
            args += [replace(arg, name=ref.name) for ref in self._flat([Ref(arg.name)])]
        for node in graph.nodes:
            after = tuple(name for source in node.after for name in self._renamed.get(source, (source,)))
            node = rewire(node if after == node.after else replace(node, after=after), self._moved)
            try:
                self._visit(node) if any(ref in self._splits for ref in node.inputs) else splitter.add(node)
            except Error as error:
                raise node.origin.blame(error) from None
        # Which of the results are sharded, and how.
        self.results = self._among(graph.results)
        results = self._flat([self._moved.get(ref, ref) for ref in graph.results])
        self.graph = Graph(tuple(args), splitter.finish(results), results)

    def _flat(self, refs: Sequence[Ref]) -> tuple[Ref, ...]:
        return tuple(
            part for ref in refs for part in (self._splits[ref].refs if ref in self._splits else [ref])
        )

    def _among(self, refs: Sequence[Ref]) -> dict[int, Split]:
        return {i: self._splits[ref]._replace(refs=()) for i, ref in enumerate(refs) if ref in self._splits}

    def _visit(self, node: Node) -> None:
        first, *others = (self._splits.get(ref) for ref in node.inputs)
        is_alone = first is not None and not any(others)
        if node.bodies:
            self._control_flow(node)
        elif node.op in PRODUCTS:
            multiply(self._splitter, node)
        elif first is not None and is_alone and self._transposes(node):
            self._splits[Ref(node.name)] = first._replace(is_transposed=not first.is_transposed)
        elif node.op != "Identity" and any(own and own.is_transposed for own in (first, *others)):
            raise assembled(f"{node.op} after a Transpose")
        elif node.op in ops.ELEMENTWISE or node.op in ("ReadVariableOp", *_ASSIGNMENTS):
            self._update(node, by_rows=False)
        elif node.op.startswith(_DENSE_UPDATES + _ROW_UPDATES):
            self._update(node, by_rows=node.op.startswith(_ROW_UPDATES))
        elif first is None or not is_alone or node.attrs.get("bad_indices_policy") == "IGNORE":
            raise assembled(node.op)
        elif node.op in ("GatherNd", "ResourceGatherNd") or is_row_gather(node, self._splitter.nodes):
            self._gather(node, first)
        elif node.op in REDUCTIONS:
            reduce(self._splitter, node, first)
        elif node.op in _SHAPE_READERS and not first.is_computed:
            self._shape(node, first.layout.shape)
        elif node.op in _QUESTIONS:
            self._splitter.add(replace(node, inputs=first.refs[:1]))
        else:
            raise assembled(node.op)
        if node.name not in self._renamed and (split := self._splits.get(Ref(node.name))) is not None:
            self._renamed[node.name] = tuple(ref.name for ref in split.refs)

    def _transposes(self, node: Node) -> bool:
        order = small_constant(node.inputs[1], self._splitter.nodes) if node.op == "Transpose" else None
        return order is not None and order.tolist() == [1, 0]

    def _update(self, node: Node, by_rows: bool) -> None:
        """Runs a node on every shard, with that shard's part of its operands."""
        splitter = self._splitter
        states = [ref for ref in node.inputs if splitter.dtypes[ref] == RESOURCE]
        if any(ref not in self._splits for ref in states or node.inputs[:by_rows]):
            raise assembled(f"{node.op} on a variable that is not sharded")
        lead = next(self._splits[ref] for ref in (*states, *node.inputs) if ref in self._splits)
        routed = splitter.route(node, lead.layout) if by_rows else {}
        columns = [
            routed.get(i) or splitter.parts(node, ref, lead.layout, broadcasts=node.op not in _ASSIGNMENTS)
            for i, ref in enumerate(node.inputs)
        ]
        if node.op == "AssignVariableOp":
            node = replace(node, attrs={**node.attrs, "validate_shape": True})
        copies = splitter.on_shards(node, lead.layout, columns)
        self._renamed[node.name] = tuple(copy.name for copy in copies)
        if node.op in ("ReadVariableOp", "Identity"):
            splitter.optional.update(self._renamed[node.name])
        is_computed = not states and (lead.is_computed or len(node.inputs) > 1)
        layouts = [self._splits[ref].layout for ref in states] or [lead.layout]
        for ref, layout in zip(node.outputs, layouts):
            self._splits[ref] = Split(
                layout, tuple(Ref(copy.name, ref.output) for copy in copies), is_computed, lead.is_transposed
            )

    def _gather(self, node: Node, source: Split) -> None:
        splitter, layout, indices = self._splitter, source.layout, node.inputs[1]
        index_type, nd = splitter.dtypes[indices], node.op.endswith("Nd")
        own = [
            splitter.add_beside(
                node, shard_ops.OWN_IDS, [indices], [index_type], Tindices=index_type, nd=nd, **span
            )
            for span in layout.spans()
        ]
        rest = [[ref] * len(own) for ref in node.inputs[2:]]
        found = splitter.on_shards(node, layout, [source.refs, [Ref(ids.name) for ids in own], *rest])
        attrs = {
            "N": len(own),
            "bounds": layout.bounds,
            "T": node.dtypes[0],
            "Tindices": index_type,
            "nd": nd,
        }
        inputs = (indices, *(Ref(part.name) for part in found))
        splitter.add(
            replace(node, op=shard_ops.STITCH, inputs=inputs, attrs=attrs, beside=(), must_compile=False)
        )

    def _shape(self, node: Node, shape: tuple[int, ...]) -> None:
        value = {"Size": math.prod(shape), "Rank": len(shape)}.get(node.op, shape)
        attrs = {"dtype": node.dtypes[0], "value": tensors.to_proto(np.array(value).astype(node.dtypes[0]))}
        self._splitter.add(replace(node, op="Const", inputs=(), attrs=attrs))

    def _control_flow(self, node: Node) -> None:
        given = self._among(node.inputs[1:] if node.op == ops.CASE else node.inputs)
        bodies = [_Body(body, given) for body in node.bodies]
        returned = given if node.op == ops.WHILE else bodies[0].results
        if any(body.results != returned for body in bodies):
            raise assembled("a value that is sharded in only some steps or branches")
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
