"""Divides the index of a strided slice into the rows that it names and what it takes from each row."""

from collections.abc import Sequence
from typing import NamedTuple

from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_graph.graph import Node
from fnmesh_graph.passes.shards.writer import Integer, Steps

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class _Entry(NamedTuple):
    """What stands between two commas of the index."""

    begin: Integer
    end: Integer
    step: Integer
    masks: frozenset[str]  # those that have its bit set

    @property
    def is_ellipsis(self) -> bool:
        return "ellipsis_mask" in self.masks

    @property
    def is_new_axis(self) -> bool:
        return "new_axis_mask" in self.masks and not self.is_ellipsis

    @property
    def is_position(self) -> bool:
        return "shrink_axis_mask" in self.masks and not (self.is_ellipsis or self.is_new_axis)


_EVERYTHING = _Entry(0, 0, 1, frozenset({"begin_mask", "end_mask"}))


class Subscript(NamedTuple):
    new_axes: int  # how many it inserts before the rows
    rows: _Entry
    columns: Sequence[_Entry]
    rank: int  # of the slice as a block, which has the rows as its first axis

    @property
    def keeps_rows(self) -> bool:
        """Whether the slice is known to have all the rows, in their order, as its first axis."""
        return not self.new_axes and self.rows.masks == _EVERYTHING.masks and self.rows.step == 1

    def row_ids(self, steps: Steps, count: int) -> Value:
        """Returns a vector of the rows that it names among `count`. A position may be out of range."""
        begin, end, step, masks = self.rows
        if self.rows.is_position:
            at = steps.scalar(begin)
            wraps = at.apply("Less", 0).apply("LogicalAnd", at.apply("GreaterEqual", -count))
            return steps.vector([at + wraps.apply("SelectV2", steps.scalar(count), 0)])
        first, last = None if "begin_mask" in masks else begin, None if "end_mask" in masks else end
        if isinstance(first, Value) or isinstance(last, Value) or isinstance(step, Value) or not step:
            return _clamped_range(steps, first, last, step, count)
        ids = range(count)[first:last:step]
        return steps.range(ids.start, ids.stop, ids.step) if ids else steps.vector([])

    def for_block(self, steps: Steps) -> tuple[list[Value], dict[str, int]]:
        """Returns the operands and the masks of the slice that takes its columns from a block of rows."""
        entries = [_EVERYTHING, *self.columns]
        masks = {name: sum((name in own.masks) << at for at, own in enumerate(entries)) for name in _MASKS}
        return [steps.vector(column) for column in zip(*(entry[:3] for entry in entries))], masks

    def from_block(self, block: Value) -> Value:
        """Gives a block the leading axes of the slice."""
        if self.rows.is_position:
            block = block.apply("Squeeze", squeeze_dims=(0,))
        for _ in range(self.new_axes):
            block = block.apply("ExpandDims", 0)
        return block

    def to_block(self, sliced: Value) -> Value:
        """Reverses `from_block`."""
        if self.new_axes:
            sliced = sliced.apply("Squeeze", squeeze_dims=tuple(range(self.new_axes)))
        return sliced.apply("ExpandDims", 0) if self.rows.is_position else sliced


def subscript_of(steps: Steps, node: Node, rank: int) -> Subscript | None:
    """Reads the index of a strided slice, its gradient or an assignment to it, for a tensor of some rank.

    Returns None if the index is malformed, or the graph does not tell how many entries it has.
    """
    operands = node.inputs[1:4]
    length = next((len(own) for own in map(steps.elements, operands) if own is not None), None)
    begin, end, strides = (steps.elements(ref, length) for ref in operands)
    if begin is None or end is None or strides is None or not len(begin) == len(end) == len(strides):
        return None
    entries = [
        _Entry(*own, frozenset(name for name in _MASKS if node.attrs[name] >> at & 1))
        for at, own in enumerate(zip(begin, end, strides))
    ]
    indexed = sum(not (entry.is_ellipsis or entry.is_new_axis) for entry in entries)
    if indexed > rank or sum(entry.is_ellipsis for entry in entries) > 1:
        return None
    entries = [entry for entry in entries if indexed < rank or not entry.is_ellipsis]
    new_axes = next((at for at, entry in enumerate(entries) if not entry.is_new_axis), len(entries))
    columns = entries[new_axes:]
    rows = columns.pop(0) if columns and not columns[0].is_ellipsis else _EVERYTHING
    return Subscript(
        new_axes, rows, columns, rank + sum(own.is_new_axis - own.is_position for own in columns)
    )


def _clamped_range(
    steps: Steps, first: Integer | None, last: Integer | None, step: Integer, count: int
) -> Value:
    """Computes `range(count)[first:last:step]` in the graph."""
    is_forward = steps.scalar(step).apply("Greater", 0)
    low = is_forward.cast(INT64) - 1
    high = low + count

    def clamped(bound: Integer | None, forward: Value, backward: Value) -> Value:
        if bound is None:
            return is_forward.apply("SelectV2", forward, backward)
        given = steps.scalar(bound)
        return (
            (given + given.apply("Less", 0).cast(INT64) * count).apply("Maximum", low).apply("Minimum", high)
        )

    start, stop = clamped(first, low, high), clamped(last, high, low)
    # Range refuses a limit that lies behind its start, where a slice is empty.
    limit = is_forward.apply("SelectV2", stop.apply("Maximum", start), stop.apply("Minimum", start))
    return steps.range(start, limit, step)
