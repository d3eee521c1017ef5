"""Tells the operator, in the log and the metrics, when XLA keeps compiling one piece for new shapes."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnmesh_graph.graph import Graph
from fnmesh_worker.counters import TOTALS

log = logging.getLogger(__name__)

# A full batch, the last batch and those of a validation set are no cause for concern.
_ORDINARY_COMPILES = 4


class Recompiles:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._count = 0
        self._shapes: Mapping[int, tuple[int, ...]] = {}
        self._values: Mapping[int, Any] = {}

    def note(self, shapes: Mapping[int, tuple[int, ...]], values: Mapping[int, Any]) -> None:
        """Records a compilation, given the inputs' shapes and the values of those that decide shapes."""
        change = self._change(shapes, values)
        self._shapes, self._values = shapes, {i: np.asarray(x).tobytes() for i, x in values.items()}
        self._count += 1
        if self._count <= _ORDINARY_COMPILES or change is None:
            return
        position, dimension, what = change
        TOTALS.count_recompile(dimension)
        # At the first, and then ever more rarely.
        if (self._count - _ORDINARY_COMPILES).bit_count() == 1:
            name = self._graph.args[position].name
            users = (node for node in self._graph.nodes if any(ref.name == name for ref in node.inputs))
            function, node = next(users, self._graph.nodes[0]).origin
            log.warning(
                "the function %r keeps compiling (%d times so far), because an input of its node %r varies "
                "in %s; pad it to a few sizes, or see in `explain` why XLA runs that node",
                *(function, self._count, node, what),
            )

    def _change(
        self, shapes: Mapping[int, tuple[int, ...]], values: Mapping[int, Any]
    ) -> tuple[int, str, str] | None:
        """Returns an input that differs from the last compilation's, the label of how it does, and that in
        words.
        """
        for position, new in shapes.items():
            if (old := self._shapes.get(position, new)) != new:
                if len(old) != len(new):
                    return position, "rank", f"its rank (from {len(old)} to {len(new)})"
                # The last, since the number of rows may have been padded already.
                axis = max(axis for axis in range(len(new)) if old[axis] != new[axis])
                return position, str(axis), f"dimension {axis} (from {old[axis]} to {new[axis]})"
        for position, value in values.items():
            if self._values.get(position) != np.asarray(value).tobytes():
                return position, "value", "its value, which decides a shape"
        return None
