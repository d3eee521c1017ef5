"""Tensors nested in tuples, lists and dicts. None is a structure with no tensors."""

from collections.abc import Iterable
from typing import Any


class _Leaf:
    def __repr__(self) -> str:
        return "tensor"


_LEAF = _Leaf()


def leaves(structure: Any) -> list[Any]:
    if isinstance(structure, dict):
        return leaves([structure[key] for key in sorted(structure)])
    if isinstance(structure, list | tuple):
        return [leaf for item in structure for leaf in leaves(item)]
    return [] if structure is None else [structure]


def refill(structure: Any, values: Iterable[Any]) -> Any:
    """Returns the same structure around other leaves."""
    remaining = iter(values)

    def fill(part: Any) -> Any:
        if isinstance(part, dict):
            filled = {key: fill(part[key]) for key in sorted(part)}
            return {key: filled[key] for key in part}
        if isinstance(part, list | tuple):
            return getattr(part, "_make", type(part))([fill(item) for item in part])
        return None if part is None else next(remaining)

    return fill(structure)


def outline(structure: Any) -> Any:
    """Returns the structure alone, to compare, print or refill."""
    return refill(structure, (_LEAF for _ in leaves(structure)))
