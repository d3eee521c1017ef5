"""A Python subscript as the inputs and masks of a StridedSlice."""

import numbers
from collections.abc import Callable
from typing import Any

from fnmesh_protos.errors import invalid


def strided_slice(subscript: Any, as_index: Callable[[Any], Any]) -> tuple[list[list[Any]], dict[str, int]]:
    """Returns the `begin`, `end` and `strides`, and the masks.

    `as_index` converts a bound that is not a number.
    """
    masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    bounds: list[list[Any]] = [[], [], []]

    def bound(value: Any, default: int) -> Any:
        if value is None:
            return default
        is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        return int(value) if is_integer else as_index(value)

    for axis, part in enumerate(subscript if isinstance(subscript, tuple) else (subscript,)):
        row: list[Any] = [0, 0, 1]
        if part is None:
            masks["new_axis_mask"] |= 1 << axis
        elif part is Ellipsis:
            if masks["ellipsis_mask"]:
                raise invalid("a subscript has two ellipses; keep one")
            masks["ellipsis_mask"] |= 1 << axis
        elif isinstance(part, slice):
            row = [bound(part.start, 0), bound(part.stop, 0), bound(part.step, 1)]
            masks["begin_mask"] |= (part.start is None) << axis
            masks["end_mask"] |= (part.stop is None) << axis
        else:
            start = bound(part, 0)
            row = [start, start + 1, 1]
            masks["shrink_axis_mask"] |= 1 << axis
        for column, value in zip(bounds, row):
            column.append(value)
    return bounds, masks
