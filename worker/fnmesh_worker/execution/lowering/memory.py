"""Has a session refuse, before it runs, a call in which one tensor would not fit the worker's memory."""

import functools
import math
from collections.abc import Mapping, Sequence

from fnmesh_protos.tensors import Tensor
from fnmesh_worker.execution.compiled import too_large
from fnmesh_worker.execution.routine import CONTROL
from fnmesh_worker.onnx import model
from fnmesh_worker.onnx.builder import BUILDER
from fnmesh_worker.onnx.host_calls import HostCall, is_known_early
from fnmesh_worker.onnx.values import Size, Value, factors_of

_NEGLIGIBLE_BYTES = 1 << 20


def guard(outputs: Sequence[Value]) -> None:
    """Adds the check to the graph being built. A size that only the run itself reveals counts as 1."""
    sizes: dict[Size, int] = {}
    is_early = functools.cache(lambda size: is_known_early(size.value))
    # For each product of sizes, given by their positions, the most bytes that a tensor has for each unit.
    terms: dict[tuple[int, ...], int] = {}
    for value in model.needed_for(outputs):
        if value.node is None or value.scope.parent is not None:  # it exists already, or may never
            continue
        unit, positions = value.dtype.itemsize, []
        for dim in value.dims or ():
            coefficient, factors = factors_of(dim)
            unit *= abs(coefficient)
            stated = map(_simplest, factors)
            positions += [sizes.setdefault(size, len(sizes)) for size in stated if is_early(size)]
        if positions or unit > _NEGLIGIBLE_BYTES:
            key = tuple(sorted(positions))
            terms[key] = max(unit, terms.get(key, 0))
    if terms:
        check = HostCall(functools.partial(_check, terms), [size.value for size in sizes], [])
        BUILDER.get().host_calls.insert(0, check)


def _simplest(size: Size) -> Size:
    """Returns a size that is cheaper to know in advance, and as a rule equal."""
    return (
        min(size.broadcasts, key=lambda member: member.value.name) if size.broadcasts else size.stated or size
    )


def _check(terms: Mapping[tuple[int, ...], int], *sizes: Tensor) -> Sequence[Tensor]:
    counts = [max(0, size.item()) for size in sizes]
    needed = max(unit * math.prod([counts[i] for i in positions]) for positions, unit in terms.items())
    if 0 < (limit := CONTROL.get().memory_limit) < needed:
        raise too_large(needed, limit)
    return ()
