"""Runs the two halves of a small model's batch at once, on two threads that share a session.

A session's own threads would share each op. When the ops are small, its serial steps and the traffic between
the cores' caches then leave two cores only 1.3 times as fast as one.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from fnmesh_protos import machine
from fnmesh_protos.tensors import Tensor
from fnmesh_worker import inline_budget
from fnmesh_worker.execution.lowering.division import Division
from fnmesh_worker.onnx import runtime

_second_thread = ThreadPoolExecutor(1, "second_half")


class HalvedSession:
    """Stands for one session. The sizes alone decide the runs, so equal calls give equal bits."""

    def __init__(self, model: runtime.Model, division: Division) -> None:
        self._model = model
        self._division = division
        # The second half brings a thread of its own.
        self._session = runtime.Session(model, machine.cores() - 1, keeps_memory=True)
        self._running: list[object] = []

    def run(self, inputs: Mapping[str, Tensor], options: Any) -> list[Tensor]:
        rows, *others = {len(inputs[name]) for name in self._division.batched}
        if others:
            return self._whole.run(inputs, options)
        if self._running:  # calls at once would leave the memory of them all
            runtime.free_memory_after(options)
        self._running.append(options)
        try:
            if rows < 2 * self._division.least_rows:
                return self._session.run(inputs, options)
            return self._run_halves(inputs, rows, options)
        finally:
            self._running.remove(options)

    @functools.cached_property
    def _whole(self) -> runtime.Session:
        """The session for inputs that differ in their rows, as when one is broadcast."""
        inline_budget.require()
        return runtime.Session(self._model, machine.cores())

    def _run_halves(self, inputs: Mapping[str, Tensor], rows: int, options: Any) -> list[Tensor]:
        # The other thread starts later, and should end first, so that this one need not be woken.
        middle = rows // 2 + self._division.least_rows // 4
        later = inputs, range(middle, rows), options
        second = _second_thread.submit(self._run_rows, *later)
        try:
            runs = self._run_rows(inputs, range(middle), options)
        except BaseException:
            if not second.cancel():
                wait([second])
            raise
        # The thread may be busy with another call, and then this one does not wait for it.
        runs += self._run_rows(*later) if second.cancel() else second.result()
        # The only output without rows is the one that says that the checks have passed.
        return [np.concatenate(parts) if parts[0].ndim else parts[0] for parts in zip(*runs)]

    def _run_rows(self, inputs: Mapping[str, Tensor], rows: range, options: Any) -> list[list[Tensor]]:
        batched, count = self._division.batched, math.ceil(len(rows) / self._division.most_rows)
        bounds = [rows.start + len(rows) * run // count for run in range(count + 1)]
        return [
            self._session.run({**inputs, **{x: inputs[x][start:stop] for x in batched}}, options)
            for start, stop in itertools.pairwise(bounds)
        ]
