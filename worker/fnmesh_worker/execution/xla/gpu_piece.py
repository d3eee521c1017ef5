"""A piece on a GPU. It also holds lookups, lists, loops and branches, and saves transfers where it can."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Ref
from fnmesh_protos.dtypes import VARIANT
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.compiled import compile_function, unless_untraceable
from fnmesh_worker.execution.routine import Routine, Step, on_host
from fnmesh_worker.execution.xla import gpu_nodes
from fnmesh_worker.execution.xla.downloads import Bundle
from fnmesh_worker.execution.xla.piece import NO_ENTROPY, Variant, XlaPiece
from fnmesh_worker.values.opaque import MISSING
from fnmesh_worker.values.rows import EditedRows

# It stands for code that could not be made, and fails as code whose check has failed does.
_UNTRACEABLE = Variant(lambda inputs, entropy: ([], np.False_), [], [], is_random=False)
_FLAG = -1  # the number in a bundle of the flag that says whether the checks passed


def foreseen_refusals(graph: Graph) -> dict[str, str]:
    """Returns the nodes that must run outside a piece because a list enters or leaves it, and why."""
    crossing = [*(arg.dtype for arg in graph.args), *graph.result_dtypes()]
    return _loop_refusals(graph) if VARIANT in crossing else {}


def _loop_refusals(graph: Graph) -> dict[str, str]:
    types, folded = graph.dtypes(), analysis.foldable(graph)
    return {
        node.name: "the host starts the loop, and holds its lists"
        for node in graph.nodes
        if node.name not in folded
        and (node.op == ops.WHILE or any(types[ref] == VARIANT for ref in (*node.inputs, *node.outputs)))
    }


class GpuPiece(XlaPiece):
    def __init__(
        self, graph: Graph, without: Callable[[Mapping[str, str]], Step], for_host: Collection[int] = ()
    ) -> None:
        """`without` makes a program with some nodes outside. Only the host uses the results `for_host`."""
        super().__init__(graph)
        self._without = without
        self._for_host = for_host
        branches = {node.name: "the host chooses the branch" for node in graph.nodes if node.op == ops.CASE}
        self._control_flow = _loop_refusals(graph) | branches
        self._lookups = {node.name: "it reads rows" for node in graph.nodes if gpu_nodes.is_lookup(node)}
        others = (node.inputs for node in graph.nodes if node.name not in self._lookups)
        used_whole = set(graph.results).union(*others)
        self._tables = [i for i in self._resources if Ref(graph.args[i].name) not in used_whole]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        for i in self._tables:
            if isinstance(inputs[i], EditedRows):
                if (table := inputs[i].for_lookups()) is None:
                    return self._without_lookups(inputs)
                inputs[i] = table
        return super().__call__(inputs)

    def suits_host(self, inputs: list[Any]) -> bool:
        return super().suits_host([MISSING if i in self._tables else x for i, x in enumerate(inputs)])

    @functools.cached_property
    def _host(self) -> Step:
        if self._control_flow:
            return self._without(self._control_flow)
        return self._without_lookups if self._lookups else Routine(self._graph, on_host)

    @functools.cached_property
    def _without_lookups(self) -> Step:
        return self._without(self._lookups)

    def _compile(self, inputs: list[Any], fixed: list[int], dynamic: list[Any]) -> Variant:
        compile_piece = functools.partial(super()._compile, inputs, fixed, dynamic)
        if not (self._control_flow or self._lookups):
            return compile_piece()
        return unless_untraceable(compile_piece) or _UNTRACEABLE

    def _compile_function(
        self, function: Callable[..., Any], dynamic: list[Any], numbers: Sequence[int | None]
    ) -> Callable[..., Any]:
        bundle = Bundle()

        def bundling(traced: list[Any], entropy: Any) -> tuple[dict[int, Any], Any]:
            computed, passed = function(traced, entropy)
            outputs = dict(enumerate(computed)) | ({} if passed is None else {_FLAG: passed})
            staying = {number for i, number in enumerate(numbers) if i not in self._for_host}
            buffer = bundle.pack({number: x for number, x in outputs.items() if number not in staying})
            return {number: x for number, x in outputs.items() if number not in bundle}, buffer

        # If the GPU refuses an op, the tables and loops must not follow it to the CPU.
        may_use_cpu = not (self._control_flow or self._lookups)
        compiled = compile_function(self._graph, bundling, dynamic, NO_ENTROPY, may_use_cpu=may_use_cpu)
        no_entropy = DEVICE.get().put(NO_ENTROPY)

        def run(inputs: list[Any], entropy: Any) -> tuple[list[Any], Any]:
            outputs, buffer = compiled(inputs, no_entropy if entropy is NO_ENTROPY else entropy)
            if buffer is not None:
                outputs |= bundle.unpack(buffer)
            passed = outputs.pop(_FLAG, None)
            return [outputs[number] for number in range(len(outputs))], passed

        return run
