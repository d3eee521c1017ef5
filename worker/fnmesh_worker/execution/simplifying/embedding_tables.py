"""Finds the table behind the nodes of `tf.nn.embedding_lookup`, with its shards and its largest norm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fnmesh_graph.graph import Ref
from fnmesh_worker.execution.simplifying.patterns import ANY, Matcher, MaybeCast, Op, Pattern

GATHER = Op("GatherV2", {"batch_dims": 0})

# `tf.clip_by_norm` on each row of a matrix.
_SQUARES = (Op("Sum", {"keep_dims": True}), ("Mul", "vectors", "vectors"), [1])
_IS_POSITIVE = ("Greater", _SQUARES, 0)
_NORMS = (
    "Select",
    _IS_POSITIVE,
    ("Sqrt", ("Select", _IS_POSITIVE, _SQUARES, ("Fill", ("Shape", _SQUARES), 1))),
    _SQUARES,
)
_CLIPPED = ("RealDiv", ("Mul", "vectors", "factor"), ("Maximum", _NORMS, "max_norm"))


class Table(NamedTuple):
    shards: Sequence[Ref]
    rows: int = 0  # of all the shards together, if there are several
    max_norm: float = math.inf


def table_of(vectors: Ref, ids: Pattern, matcher: Matcher) -> Table | None:
    """Returns the table of which `vectors` are the rows at a vector of ids."""
    max_norm = math.inf
    if (clipped := matcher.match(_CLIPPED, vectors)) is not None:
        vectors, max_norm = clipped["vectors"], matcher.constant(clipped["max_norm"])
        is_number = isinstance(max_norm, float) and math.isfinite(max_norm)
        if not is_number or max_norm != matcher.constant(clipped["factor"]):
            return None
    if (whole := _gathered_from(vectors, ids, matcher)) is not None:
        return Table([whole], max_norm=max_norm)
    table = _partitioned_table(vectors, ids, matcher)
    return table and table._replace(max_norm=max_norm)


def _gathered_from(vectors: Ref, ids: Pattern, matcher: Matcher) -> Ref | None:
    for pattern in ((Op("ResourceGather", {"batch_dims": 0}), "table", ids), (GATHER, "table", ids, 0)):
        if found := matcher.match(pattern, vectors):
            return found["table"]
    return None


def _partitioned_table(vectors: Ref, ids: Pattern, matcher: Matcher) -> Table | None:
    """Each shard has a range of the rows, and the first shards have one more row than the others."""
    found = matcher.match(("Reshape", "stitched", ("ConcatV2", ("Shape", ids), "width", 0)), vectors)
    if found is None or (stitch := matcher.node(found["stitched"])) is None:
        return None
    count, width = len(stitch.inputs) // 2, matcher.constant(found["width"])
    if stitch.op != "ParallelDynamicStitch" or not isinstance(width, list) or len(width) != 1:
        return None
    flat = ("Reshape", ids, [-1])
    partitions = [Op("DynamicPartition", {"num_partitions": count}, number) for number in range(count)]
    shard, _ = _shard_and_row(flat, "rows", count)
    positions = [(partition, ("Range", 0, ("Size", flat), 1), shard) for partition in partitions]
    if (found := matcher.match((stitch.op, *positions, *[ANY] * count), found["stitched"])) is None:
        return None
    if not isinstance(rows := matcher.constant(found["rows"]), int) or rows < count:
        return None
    shard, row = _shard_and_row(flat, rows, count)
    shards = [
        table
        for partition, part in zip(partitions, stitch.inputs[count:])
        if (table := _gathered_from(part, (partition, row, shard), matcher)) is not None
    ]
    return Table(shards, rows) if len(shards) == count and len({*map(matcher.dtype, shards)}) == 1 else None


def _shard_and_row(ids: Pattern, rows: Pattern, shards: int) -> tuple[Pattern, Pattern]:
    """Returns the patterns of each id's shard, and of its row in that shard."""
    size, extras = ("FloorDiv", rows, shards), ("FloorMod", rows, shards)
    larger, shifted = ("AddV2", size, 1), ("Sub", ids, extras)
    shard = ("Maximum", ("FloorDiv", ids, larger), ("FloorDiv", shifted, size))
    row = ("Select", ("Less", shard, extras), ("FloorMod", ids, larger), ("FloorMod", shifted, size))
    return MaybeCast(shard), row
