"""Runs the ops that go down the rows, such as a search for the largest or a running sum, on the shards."""

import itertools
from collections.abc import Callable, Mapping

from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.shards.columns import axes_of
from fnmesh_graph.passes.shards.gathers import take_rows
from fnmesh_graph.passes.shards.reductions import wide_dtype
from fnmesh_graph.passes.shards.splits import ShardLayout, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter
from fnmesh_graph.passes.shards.writer import Steps
from fnmesh_protos.errors import invalid

_SEARCHES = ("ArgMax", "ArgMin", "TopKV2")


def source_of(splitter: Splitter, node: Node) -> Split | None:
    """Returns the sharded operand of a node that `down_rows` takes, or None for any other node."""
    if node.op not in _RULES:
        return None
    at = int(node.op == "Split")
    source = splitter.splits.get(node.inputs[at])
    if source is None or any(ref in splitter.splits for ref in node.inputs[:at] + node.inputs[at + 1 :]):
        return None
    if node.op not in _SEARCHES and (source.order or source.may_join):
        return None
    axis = source.axes.index(0)
    return source if axes_of(splitter, node) in ([axis], [axis - source.rank]) else None


def down_rows(splitter: Splitter, node: Node, source: Split) -> None:
    _RULES[node.op](splitter, node, source)


def _search(splitter: Splitter, node: Node, source: Split) -> None:
    """Searches each shard, and then their finds. Those are in the order of the rows, which settles ties."""
    steps, last = Steps(splitter, node), source.rank - 1
    rows_last, values, ids = [*filter(None, source.axes), 0], [], []

    def best(own: Steps, x: Value, limit: int | None = None) -> tuple[Value, Value]:
        """Returns the values that the node looks for along the last axis, and their positions."""
        if node.op != "TopKV2":
            found = x.apply(node.op, last).apply("ExpandDims", last)
            return x.apply("GatherV2", found, last, batch_dims=last), found
        count = own.value(node.inputs[1])
        count = count if limit is None else count.cast(INT64).apply("Minimum", limit).cast(count.dtype)
        largest, found = own.emit_all("TopKV2", x, count)
        return largest, found.cast(INT64)

    for home, ref, span in zip(source.layout.homes, source.refs, source.layout.spans()):
        own = Steps(splitter, node, home)
        found, places = best(own, own.value(ref).apply("Transpose", rows_last), span["stop"] - span["start"])
        values.append(found)
        ids.append(places + span["start"])
    found, places = best(steps, steps.emit("ConcatV2", values, last))
    rows = steps.emit("ConcatV2", ids, last).apply("GatherV2", places, last, batch_dims=last)
    results = [found, rows] if node.op == "TopKV2" else [rows.apply("Squeeze", squeeze_dims=(last,))]
    for output, dtype, result in zip(node.outputs, node.dtypes, results):
        splitter.moved[output] = result.cast(dtype).ref


def _accumulate(splitter: Splitter, node: Node, source: Split) -> None:
    """Starts each shard from the last one's total, so that the numbers are rounded as without shards."""
    step = -1 if node.attrs["reverse"] else 1
    parts: list[Ref] = []
    total = None
    for home, ref in [*zip(source.layout.homes, source.refs)][::step]:
        own = Steps(splitter, node, home)
        rows = own.value(ref).cast(wide_dtype(node.dtypes[0]))
        if total is None:
            total = _rows(rows, 0, 1).apply("ZerosLike" if node.op == "Cumsum" else "OnesLike")
        totals = own.emit("ConcatV2", [total, rows][::step], 0).apply(node.op, 0, reverse=step < 0)
        drops_last = node.attrs["exclusive"] != node.attrs["reverse"]
        parts.append((_rows(totals, 0, -1) if drops_last else _rows(totals, 1)).cast(node.dtypes[0]).ref)
        total = _rows(totals, 0, 1) if step < 0 else _rows(totals, -1)
    splitter.splits[Ref(node.name)] = source._replace(refs=tuple(parts[::step]))


def _divide(splitter: Splitter, node: Node, source: Split) -> None:
    """Leaves each piece of a Split or a SplitV on the shards that hold its rows."""
    layout, steps = source.layout, Steps(splitter, node)
    borders = itertools.accumulate(_piece_sizes(splitter, node, layout.shape[0]), initial=0)
    for output, (start, stop) in zip(node.outputs, itertools.pairwise(borders)):
        if stop - start < 2 or source.rank == 1:  # such a piece may be broadcast, so it comes together
            splitter.moved[output] = take_rows(splitter, node, source, steps.range(start, stop, 1)).ref
            continue
        bounds, homes, parts = [0], [], []
        for home, ref, (first, end) in zip(layout.homes, source.refs, itertools.pairwise(layout.bounds)):
            if (low := max(start, first)) < (high := min(stop, end)):
                parts.append(_rows(Steps(splitter, node, home).value(ref), low - first, high - first).ref)
                bounds.append(high - start)
                homes.append(home)
        piece = ShardLayout((stop - start, *layout.shape[1:]), tuple(bounds), tuple(homes))
        splitter.splits[output] = Split(piece, tuple(parts), source.is_computed, may_join=True)


def _piece_sizes(splitter: Splitter, node: Node, rows: int) -> list[int]:
    count = len(node.dtypes)
    sizes = [rows // count] * count if node.op == "Split" else splitter.known_integers(node.inputs[1])
    if sizes is None:
        raise assembled("SplitV into sizes that are not constant", "give the sizes as Python numbers")
    if sizes.count(-1) == 1:
        sizes = [rows - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if len(sizes) != count or sum(sizes) != rows or min(sizes) < 0:
        raise invalid(f"{node.op} cannot divide {rows} rows into {sizes}; give sizes that add up to {rows}")
    return sizes


def _rows(value: Value, start: int, stop: int | None = None) -> Value:
    return value.apply("StridedSlice", [start], [stop or 0], [1], end_mask=int(stop is None))


_RULES: Mapping[str, Callable[[Splitter, Node, Split], None]] = {
    **dict.fromkeys(_SEARCHES, _search),
    **dict.fromkeys(("Cumprod", "Cumsum"), _accumulate),
    **dict.fromkeys(("Split", "SplitV"), _divide),
}
