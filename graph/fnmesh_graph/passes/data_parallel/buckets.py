"""Groups the sums over the replicas into buckets, and orders the program so that they overlap its work.

A node's *round* is the greatest number of exchanges on a path to it. The sums of one round do not depend on
each other. They fill buckets in the order in which their terms are computed, and a full bucket is sent while
the next is being computed.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.data_parallel.builder import FROM_ALL, INT32, Builder
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import is_open

BUCKET_BYTES = 8 << 20
# Up to this size, each replica sends a bucket whole to every other, which takes one hop in place of two.
_DIRECT_BYTES = 1 << 10


def schedule(graph: Graph, count: int) -> Graph:
    """Replaces each ALL_REDUCE by the nodes of its bucket."""
    rounds: dict[str, int] = {}
    work: dict[int, list[Node]] = defaultdict(list)
    sums: dict[str, list[Node]] = defaultdict(list)  # by the node or the argument that gives the term
    for node in graph.nodes:
        earlier = max((rounds.get(name, 0) for name in node.sources), default=0)
        rounds[node.name] = earlier + (node.op == ops.ALL_REDUCE or FROM_ALL in node.attrs)
        if node.op == ops.ALL_REDUCE:
            sums[node.inputs[0].name].append(node)
        else:
            bodies = tuple(schedule(body, count) for body in node.bodies)
            work[rounds[node.name]].append(replace(node, bodies=bodies) if bodies else node)
    builder = Builder(count, splits_lists=False)
    builder.dtypes.update(graph.dtypes())
    for number in range(max(rounds.values(), default=0) + 1):
        exchange = _Round(builder)
        for arg in () if number else graph.args:
            exchange.add(sums[arg.name])
        for node in work[number]:
            builder.append(node)
            exchange.add(sums[node.name])
        exchange.finish()
    return replace(graph, nodes=tuple(builder.nodes))


def _known_bytes(node: Node) -> int:
    shape = node.attrs["shape"]
    return _DIRECT_BYTES + 1 if is_open(shape) else math.prod(shape) * node.dtypes[0].itemsize


class _Round:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._filling: dict[DType, list[Node]] = defaultdict(list)
        self._bytes = 0
        self._buckets: list[_Bucket] = []
        self._summed = 0  # how many of them
        self._has_barriers = False

    def add(self, sums: Sequence[Node]) -> None:
        for node in sums:
            self._filling[node.dtypes[0]].append(node)
            self._bytes += _known_bytes(node)
        if self._bytes >= BUCKET_BYTES:
            self._send()
            self._has_barriers = True

    def finish(self) -> None:
        self._send(is_last=True)
        for bucket in self._buckets[self._summed :]:
            bucket.sum()
        for bucket in self._buckets:
            bucket.unpack()

    def _send(self, is_last: bool = False) -> None:
        """Ends a stage with the buckets that are filling. Those before them have had a stage to arrive."""
        arrived = len(self._buckets)
        self._buckets += [_Bucket(self._builder, members) for members in self._filling.values()]
        self._filling, self._bytes = defaultdict(list), 0
        if self._has_barriers or not is_last:
            self._builder.add(ops.BARRIER, [], [])
        for bucket in self._buckets[self._summed : arrived]:
            bucket.sum()
        self._summed = arrived


class _Bucket:
    """Each replica sums one chunk of all the terms, and sends it to the others.

    So it sends less than twice the bucket's size, in two hops, however many replicas there are. Two replicas
    just swap their terms. All add in one order, and so get the same bits.
    """

    def __init__(self, builder: Builder, members: Sequence[Node]) -> None:
        self._builder, self._members = builder, members
        builder.node = members[0]
        flat = [
            builder.apply("Reshape", node.inputs[0], builder.constant([-1]), Tshape=INT32) for node in members
        ]
        self._value = (
            builder.apply("ConcatV2", *flat, builder.constant(0), N=len(flat), Tidx=INT32)
            if flat[1:]
            else flat[0]
        )
        self._is_direct = builder.count == 2 or sum(map(_known_bytes, members)) <= _DIRECT_BYTES
        if not self._is_direct:
            dtype = members[0].dtypes[0]
            chunks = builder.add(ops.CHUNKS, [self._value], [dtype] * builder.count, T=dtype, N=builder.count)
            self._value = chunks.outputs[0]

    def sum(self) -> None:
        builder = self._builder
        builder.node = self._members[0]
        attrs = {FROM_ALL: not self._is_direct, "label": "all_reduce"}
        self._value = builder.apply("AddN", self._value, N=builder.count, **attrs)

    def unpack(self) -> None:
        """Adds a node for each sum, under the name that it had."""
        builder, members, total = self._builder, self._members, self._value
        builder.node, dtype = members[0], members[0].dtypes[0]
        if not self._is_direct:
            total = builder.apply(
                "ConcatV2", total, builder.constant(0), N=builder.count, Tidx=INT32, **{FROM_ALL: False}
            )
        shapes = [self._shape(node) for node in members]
        parts: Sequence[Ref] = [total]
        if len(members) > 1:
            counts = [
                builder.apply("Prod", shape, builder.constant(0), Tidx=INT32, keep_dims=False)
                for shape in shapes
            ]
            inputs = total, builder.apply("Pack", *counts, N=len(counts), axis=0), builder.constant(0)
            parts = builder.add(
                "SplitV", inputs, [dtype] * len(members), T=dtype, Tlen=INT32, num_split=len(members)
            ).outputs
        for node, part, shape in zip(members, parts, shapes):
            attrs = {"T": dtype, "Tshape": INT32}
            builder.append(
                replace(node, op="Reshape", inputs=(part, shape), attrs=attrs, shapes=(node.attrs["shape"],))
            )

    def _shape(self, node: Node) -> Ref:
        shape = node.attrs["shape"]
        return self._builder.shape_of(node.inputs[0]) if is_open(shape) else self._builder.constant(shape)
