"""Pads a batch to one of a few sizes, so that XLA does not compile for every number of rows."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_graph.graph import Graph
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_worker import inline_budget
from fnmesh_worker.devices import Device
from fnmesh_worker.execution.lowering.batch_axes import batched_results
from fnmesh_worker.execution.lowering.boundary import TensorOutline
from fnmesh_worker.execution.routine import Step, prepare
from fnmesh_worker.values.opaque import Opaque

_KEPT_PROOFS = 64


def padded_size(size: int) -> int:
    """Returns the least of 1, 2, 3, 4, 6, 8, 12, 16, ... that holds a size.

    At most a third is then padding.
    """
    step = 1 << max(0, size.bit_length() - 2)
    return -(-size // step) * step


def with_padding(graph: Graph, device: Device, program: Step) -> Step:
    """Wraps a program so that it runs on a padded batch, if XLA would compile for each number of rows."""
    batched = [
        position
        for position, arg in enumerate(graph.args)
        if arg.dtype != dtypes.RESOURCE and arg.shape and arg.shape[0] < 0
    ]
    compiles = any(node.varying and (device.is_gpu or node.must_compile) for node in graph.walk())
    return _Padded(graph, batched, program) if batched and compiles else program


class _Padded:
    """Adds copies of the last row, which pass every check that the real rows pass."""

    def __init__(self, graph: Graph, batched: list[int], program: Step) -> None:
        self._batched = batched
        self._program = program

        @functools.lru_cache(_KEPT_PROOFS)
        def prove(outlines: tuple[TensorOutline, ...]) -> list[bool] | None:
            inline_budget.require()
            return batched_results(graph, outlines, batched, only_copies=True)

        self._prove = prove

    def prepare(self, inputs: Sequence[Any]) -> None:
        prepare(self._program, inputs)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        rows = self._rows(inputs)
        if padded_size(rows) == rows or (has_rows := self._prove(self._outlines(inputs))) is None:
            return self._program(inputs)
        taken = np.minimum(np.arange(padded_size(rows)), rows - 1)
        try:
            results = self._program([x[taken] if i in self._batched else x for i, x in enumerate(inputs)])
        except Error as error:
            if error.code is StatusCode.CANCELLED:
                raise
            return self._program(inputs)  # so that the error speaks of the caller's shapes
        return [np.asarray(x)[:rows] if is_batched else x for x, is_batched in zip(results, has_rows)]

    def _rows(self, inputs: list[Any]) -> int:
        """Returns the number of rows that the batched inputs share, or 0 if they cannot be padded."""
        if any(isinstance(x, Opaque) for x in inputs):
            return 0
        batch = [inputs[i] for i in self._batched]
        counts = {len(x) if isinstance(x, np.ndarray) and x.ndim else 0 for x in batch}
        return counts.pop() if len(counts) == 1 else 0

    def _outlines(self, inputs: list[Any]) -> tuple[TensorOutline, ...]:
        return tuple(
            TensorOutline(x.dtype, (-1, *x.shape[1:]) if i in self._batched else x.shape)
            for i, x in enumerate(inputs)
        )
