"""Finds the tensors that lie on a differentiated path. Only their ops need a gradient.

A *link* is a bit mask of the inputs on which one output depends differentiably.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

from fnmesh_graph import ops
from fnmesh_graph.attrs import Callee
from fnmesh_graph.gradients import registry
from fnmesh_graph.gradients.body import Body
from fnmesh_graph.gradients.functions import BRANCHES, Functions, branches
from fnmesh_graph.graph import Node, Ref
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import RESOURCE, VARIANT, DType


def is_continuous(dtype: DType) -> bool:
    return dtypes.is_float(dtype) or dtype.kind == "c"


def _carries_gradient(dtype: DType) -> bool:
    return is_continuous(dtype) or dtype in (RESOURCE, VARIANT)


def mask(positions: Iterable[int]) -> int:
    return _union(1 << position for position in positions)


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _through(link: int, inputs: Sequence[int]) -> int:
    return _union(value for i, value in enumerate(inputs) if link >> i & 1)


def links(functions: Functions, node: Node) -> list[int]:
    rule = registry.rule_name(node)
    if rule in registry.CONSTANT:
        found = [0] * len(node.dtypes)
    elif rule in ops.WHILES:
        found = _loop_links(result_links(functions, node.attrs["body"]))
    elif rule in BRANCHES:
        each = [result_links(functions, branch) for branch in branches(node)]
        found = [_union(column) << 1 for column in zip(*each)]
    elif rule == "IdentityN":
        found = [1 << i for i in range(len(node.dtypes))]
    else:
        found = [(1 << len(node.inputs)) - 1] * len(node.dtypes)
    return [link if _carries_gradient(dtype) else 0 for link, dtype in zip(found, node.dtypes)]


def _loop_links(step: Sequence[int]) -> list[int]:
    """Returns which of a loop's values depend on which, over any number of steps, none included."""
    reached = [1 << i for i in range(len(step))]
    while (further := [own | _through(link, reached) for own, link in zip(reached, step)]) != reached:
        reached = further
    return reached


def result_links(functions: Functions, callee: Callee) -> list[int]:
    if callee.key not in functions.links:
        body, args, results = functions.open(callee)
        reached = {arg.ref: 1 << i for i, arg in enumerate(args) if _carries_gradient(arg.dtype)}
        for node in body.nodes:
            if any(inputs := [reached.get(ref, 0) for ref in node.inputs]):
                reached.update(zip(node.outputs, (_through(link, inputs) for link in links(functions, node))))
        functions.links[callee.key] = [reached.get(result.ref, 0) for result in results]
    return functions.links[callee.key]


def live(
    functions: Functions, body: Body, nodes: Sequence[Node], sources: Iterable[Ref], sinks: Iterable[Ref]
) -> set[Ref]:
    """Returns the tensors that depend on a source and on which a sink depends."""
    active = {ref for ref in sources if _carries_gradient(body.dtypes[ref])}
    visited = []
    for node in nodes:
        if inputs := mask(i for i, ref in enumerate(node.inputs) if ref in active):
            own = [link & inputs for link in links(functions, node)]
            active.update(ref for ref, link in zip(node.outputs, own) if link)
            visited.append((node, own))
    found = active.intersection(sinks)
    for node, own in reversed(visited):
        inputs = _union(link for ref, link in zip(node.outputs, own) if ref in found)
        found.update(ref for i, ref in enumerate(node.inputs) if inputs >> i & 1)
    return found
