"""Runs the ops that work within each row, such as a softmax or a gather of columns, on the shards."""

from collections.abc import Sequence
from typing import NamedTuple

from fnmesh_graph.graph import Node, Ref
from fnmesh_graph.passes.shards.splits import CONSTANT_AXES, Split, assembled
from fnmesh_graph.passes.shards.splitter import Splitter

# Each op, with the position of the input that names its axes. The others have an attribute, or use the last.
_AXIS_INPUTS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Cumprod", "Cumsum", "ExpandDims", "ReverseV2"), 1),
    "ConcatV2": -1,
    "GatherV2": 2,
    "Split": 0,
    "SplitV": 2,
}
WITHIN_ROWS = frozenset({*_AXIS_INPUTS, "BiasAdd", "LogSoftmax", "Softmax", "Squeeze", "TopKV2", "Unpack"})
# Their results have only some of each row, as a slice does.
_SELECTIONS = frozenset({"ArgMax", "ArgMin", "GatherV2", "Split", "SplitV", "TopKV2", "Unpack"})


class _Use(NamedTuple):
    operands: Sequence[int]  # the positions of the inputs that have the rows
    rank: int | None  # of the results, if it is known


def within_rows(splitter: Splitter, node: Node) -> None:
    """Adds the nodes that stand for one of `WITHIN_ROWS`."""
    given = {at: splitter.splits[ref] for at, ref in enumerate(node.inputs) if ref in splitter.splits}
    lead = next(iter(given.values()))
    use, layout = _use(splitter, node, lead.rank), lead.layout
    if axes_of(splitter, node) is None:
        raise assembled(f"{node.op} along an axis that is not constant", CONSTANT_AXES)
    if use is None or not given.keys() <= set(use.operands):
        raise assembled(f"{node.op}, which does not treat each row by itself here,")
    columns = [
        splitter.parts(node, ref, layout, broadcasts=False) if at in use.operands else [ref] * len(lead.refs)
        for at, ref in enumerate(node.inputs)
    ]
    copies = splitter.on_shards(node, layout, columns)
    if use.rank is None:
        splitter.add(splitter.joined(node, [Ref(copy.name) for copy in copies], 0))
        return
    may_join = node.op in _SELECTIONS or all(split.may_join for split in given.values())
    like = Split(layout.with_rank(use.rank), (), is_computed=True, may_join=may_join)
    results = [like._replace(refs=refs) for refs in zip(*(copy.outputs for copy in copies))]
    if len(results) == 1:
        splitter.keep(node, results[0])
    else:
        splitter.splits.update(zip(node.outputs, results))


def axes_of(splitter: Splitter, node: Node) -> list[int] | None:
    """Returns the axes along which one of `WITHIN_ROWS` works, if they are constant."""
    if node.op in _AXIS_INPUTS:
        return splitter.known_integers(node.inputs[_AXIS_INPUTS[node.op]])
    return list(node.attrs.get("squeeze_dims", [node.attrs.get("axis", -1)]))


def _use(splitter: Splitter, node: Node, rank: int) -> _Use | None:
    """Returns None unless the node is known to treat each row by itself."""
    axes, count = axes_of(splitter, node), rank + (node.op == "ExpandDims")
    if not axes or not all(0 < abs(axis) < count for axis in axes):
        return None
    match node.op:
        case "ArgMax" | "ArgMin" | "Squeeze" | "Unpack":
            return _Use([0], rank - len({axis % rank for axis in axes}))
        case "ConcatV2":
            return _Use(range(len(node.inputs) - 1), rank)
        case "GatherV2":
            indices = splitter.declared_shape(node.inputs[1])
            use = _Use([0], None if indices is None else rank - 1 + len(indices))
            return None if node.attrs["batch_dims"] else use
        case _:
            return _Use([1 if node.op == "Split" else 0], count)
