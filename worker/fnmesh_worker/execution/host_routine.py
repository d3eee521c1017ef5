"""Runs a graph's kernels in NumPy, and works out only once what follows from its constants."""

from collections.abc import Callable, Sequence
from typing import Any

from fnmesh_graph.graph import Graph, Node
from fnmesh_protos import dtypes
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.routine import Routine, Step, on_host

# A larger result is computed at every run, so that a plan holds little memory.
_LARGEST_KEPT_BYTES = 1 << 14


def host_routine(graph: Graph, bind: Callable[[Node], Step] = on_host) -> Routine:
    constant: set[str] = set()
    for node in graph.nodes:
        is_plain = all(map(dtypes.is_numeric, node.dtypes)) and analysis.is_pure(node)
        if is_plain and constant.issuperset(ref.name for ref in node.inputs):
            constant.add(node.name)
    return Routine(graph, lambda node: _once(bind(node)) if node.name in constant else bind(node))


def _once(step: Step) -> Step:
    kept: Sequence[Any] | None = None

    def run(inputs: list[Any]) -> Sequence[Any]:
        nonlocal kept
        if kept is None:
            outputs = step(inputs)
            if any(x.nbytes > _LARGEST_KEPT_BYTES for x in outputs):
                return outputs
            kept = [x.copy() for x in outputs]  # a view would keep all of the array that it views
        return kept

    return run
