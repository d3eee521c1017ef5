"""A plan as tables: a row for each node of a small one, and for each group of nodes of a large one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Group
from rich.table import Table

from fnmesh.reports.tables import table
from fnmesh_graph.pictures.labels import short_device, total_size
from fnmesh_graph.pictures.overview import Overview
from fnmesh_protos.v1 import mesh_pb2

_MAX_NODES = 80
_MAX_GROUPS = 100
_MAX_TRANSFERS = 20
_MAX_PIECES = 30
_NAMED_OPS = 3
_CALL_SCOPES = re.compile(r"(?:(?:Stateful)?PartitionedCall(?:_\d+)?/)+")


def tables(plan: mesh_pb2.Plan) -> Group:
    # A constant is copied to each device that uses it.
    nodes = [node for node in plan.nodes if node.op != "Const"]
    if len(nodes) <= _MAX_NODES:
        scope = _wrapping_calls(nodes)
        return Group(_nodes(plan.function, nodes, scope), *_transfers(plan.transfers, scope), *_pieces(plan))
    overview = Overview(plan)
    return Group(_groups(overview), *_transfers(plan.transfers, overview.scope), *_pieces(plan))


def _wrapping_calls(nodes: Sequence[mesh_pb2.Plan.Node]) -> str:
    """Returns the scope of the calls in which TensorFlow wraps a whole model.

    It would fill a terminal's row.
    """
    scopes = {found[0] for node in nodes if (found := _CALL_SCOPES.match(node.name))}
    return scopes.pop() if len(scopes) == 1 else ""


def _nodes(function: str, nodes: Sequence[mesh_pb2.Plan.Node], scope: str) -> Table:
    rows = [
        (
            node.name.removeprefix(scope),
            node.op,
            short_device(node.device),
            node.reason,
            _each_size(node.input_bytes),
        )
        for node in nodes
    ]
    return _table(f"Plan of {function}", ["node", "op", "device", "why there", "bytes in"], rows)


def _groups(overview: Overview) -> Table:
    arriving: dict[object, list[int]] = defaultdict(list)
    for edge in overview.edges:
        arriving[edge.target] += edge.sizes
    rows = [
        (
            group.name,
            f"{len(group.nodes):5}",
            ", ".join(f"{count} {op}" for op, count in group.main_ops()[:2]),
            short_device(group.device),
            group.main_reason(),
            total_size(arriving[group]),
        )
        for group in overview.groups[:_MAX_GROUPS]
    ]
    if rest := overview.groups[_MAX_GROUPS:]:
        rows.append((f"{len(rest):,} more", f"{sum(len(group.nodes) for group in rest):5}", "", "", "", ""))
    within = overview.scope and f" within {overview.scope}"
    title = f"Plan of {overview.function}: {len(overview.nodes):,} nodes, by name scope{within}"
    return _table(title, ["scope", "nodes", "main ops", "device", "why there", "bytes in"], rows)


def _transfers(transfers: Sequence[mesh_pb2.Plan.Transfer], scope: str) -> Iterator[Table]:
    title = "Transfers"
    if len(transfers) > _MAX_TRANSFERS:
        between = defaultdict(list)
        for item in transfers:
            between[short_device(item.source), short_device(item.destination)].append(item.bytes)
        totals = [(*ends, str(len(sizes)), total_size(sizes)) for ends, sizes in sorted(between.items())]
        yield _table(title, ["from", "to", "tensors", "bytes"], totals)
        is_sized = any(item.bytes >= 0 for item in transfers)
        title = f"The {'largest' if is_sized else 'first'} {_MAX_TRANSFERS} of {len(transfers):,} transfers"
        transfers = sorted(transfers, key=lambda item: -item.bytes)[:_MAX_TRANSFERS]
    if transfers:
        rows = [
            (
                item.tensor.removeprefix(scope),
                short_device(item.source),
                short_device(item.destination),
                total_size([item.bytes]),
            )
            for item in transfers
        ]
        yield _table(title, ["tensor", "from", "to", "bytes"], rows)


def _pieces(plan: mesh_pb2.Plan) -> Iterator[Table]:
    """Yields a row for each piece, or if there are many, for all those of a device that share a reason."""
    ops = {node.name: node.op.lstrip("_") for node in plan.nodes}
    groups: dict[tuple[str, str, str, int], Counter[str]] = defaultdict(Counter)
    for position, piece in enumerate(plan.pieces):
        key = piece.device, piece.engine, piece.reason, position if len(plan.pieces) <= _MAX_PIECES else 0
        groups[key].update(ops.get(name, name) for name in piece.nodes)
    rows = [
        (
            short_device(device),
            engine,
            reason,
            ", ".join(f"{count} {op}" for op, count in counts.most_common(_NAMED_OPS))
            + ", ..." * (len(counts) > _NAMED_OPS),
        )
        for (device, engine, reason, _), counts in groups.items()
    ]
    if rows:
        title = "Pieces" if len(plan.pieces) <= _MAX_PIECES else f"{len(plan.pieces):,} pieces, by reason"
        yield table(title, ["device", "engine", "why that engine", "ops"], rows)


def _table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Builds a table. The last column holds bytes, and is left out if none are known."""
    count = len(columns) - (not any(row[-1] for row in rows))
    return table(title, columns[:count], [row[:count] for row in rows])


def _each_size(sizes: Sequence[int]) -> str:
    if len(sizes) > 4 or not total_size(sizes):
        return total_size(sizes)
    return ", ".join(total_size([size]) or "?" for size in sizes)
