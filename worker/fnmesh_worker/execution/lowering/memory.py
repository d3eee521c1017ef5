"""Has a session reserve its memory before it runs, as far as that follows from its inputs."""

import functools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from fnmesh_protos.tensors import Tensor
from fnmesh_worker.execution.compiled import too_large
from fnmesh_worker.execution.routine import CONTROL
from fnmesh_worker.memory import budget
from fnmesh_worker.onnx import model
from fnmesh_worker.onnx.builder import BUILDER
from fnmesh_worker.onnx.host_calls import HostCall, is_known_early
from fnmesh_worker.onnx.values import Size, Value, factors_of

# A product of sizes, by their positions among those that are known before the run.
_Term: TypeAlias = tuple[int, ...]

_NEGLIGIBLE_BYTES = 1 << 20
# Their results share the memory of their first inputs.
_VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Identity", "Flatten"})


def guard(outputs: Sequence[Value]) -> bool:
    """Adds the reservation to the graph being built, and returns whether it covers every tensor.

    A size that only the run itself reveals counts as 1, and a tensor in a loop or a branch as nothing.
    """
    sizes: dict[Size, int] = {}
    is_early = functools.cache(lambda size: is_known_early(size.value))
    made: dict[Value, tuple[_Term, int]] = {}  # each tensor's term, and its bytes for each unit of that
    is_complete = True
    live = list(model.needed_for(outputs))
    for value in live:
        if value.node is None or value.node.op in _VIEWS:
            continue
        is_complete &= value.scope.parent is None and value.dims is not None
        if value.scope.parent is None:
            unit, positions = value.dtype.itemsize, []
            for dim in value.dims or ():
                coefficient, factors = factors_of(dim)
                early = list(filter(is_early, map(_simplest, factors)))
                unit *= abs(coefficient)
                positions += [sizes.setdefault(size, len(sizes)) for size in early]
                is_complete &= len(early) == len(factors)
            if positions or unit > _NEGLIGIBLE_BYTES:
                made[value] = tuple(sorted(positions)), unit
    if made:
        check = _reservation(made, _lifetimes(live, outputs))
        BUILDER.get().host_calls.insert(0, HostCall(check, [size.value for size in sizes], []))
    return is_complete


def _simplest(size: Size) -> Size:
    """Returns a size that is cheaper to know in advance, and as a rule equal."""
    return (
        min(size.broadcasts, key=lambda member: member.value.name) if size.broadcasts else size.stated or size
    )


def _lifetimes(live: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, list[int]]:
    """Returns the first and the last step at which each tensor is held, if the nodes run in their order."""
    needed = {value.node for value in live if value.node is not None and value.scope.parent is None}
    nodes = sorted(needed, key=lambda node: node.serial)
    spans: dict[Value, list[int]] = {}
    for step, node in enumerate(nodes):
        for value in filter(spans.__contains__, node.inputs):
            spans[value][1] = step
        shared = spans.get(node.inputs[0]) if node.op in _VIEWS else None
        spans.update((value, shared or [step, step]) for value in node.outputs)
    for value in filter(spans.__contains__, outputs):
        spans[value][1] = len(nodes)
    return spans


def _reservation(
    made: dict[Value, tuple[_Term, int]], spans: dict[Value, list[int]]
) -> Callable[..., Sequence[Tensor]]:
    largest: Counter[_Term] = Counter()
    changes: dict[int, Counter[_Term]] = defaultdict(Counter)
    for value, (term, unit) in made.items():
        largest[term] = max(unit, largest[term])
        changes[spans[value][0]][term] += unit
        changes[spans[value][1] + 1][term] -= unit
    terms, units = list(largest), list(largest.values())
    # For each distinct moment of a run, the bytes that it holds for each unit of each term.
    steps = np.array([[changes[step][term] for term in terms] for step in sorted(changes)], float)
    held = np.unique(steps.cumsum(0), axis=0)

    def reserve(*sizes: Tensor) -> Sequence[Tensor]:
        counts = [max(0, size.item()) for size in sizes]
        products = [math.prod(map(counts.__getitem__, term)) for term in terms]
        needed = max(map(operator.mul, units, products))
        if 0 < (limit := CONTROL.get().memory_limit) < needed:
            raise too_large(needed, limit)
        budget.reserve(held.dot(np.array(products, float)).max() if needed > _NEGLIGIBLE_BYTES else needed)
        return ()

    return reserve
