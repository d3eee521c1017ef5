"""A run of nodes that XLA can compile, and the choice of whether it should."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Variation
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error
from fnmesh_worker import inline_budget
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.compiled import CompileCache, compile_function
from fnmesh_worker.execution.host_routine import host_routine
from fnmesh_worker.execution.routine import Routine, Step
from fnmesh_worker.execution.xla.recompiles import Recompiles
from fnmesh_worker.execution.xla.tracing import traceable
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.registry import METADATA_ONLY_OPS, Backend
from fnmesh_worker.values.opaque import MISSING, Opaque
from fnmesh_worker.values.rows import EditedRows

# A compilation takes tens of milliseconds for each new shape, so NumPy keeps the work that it would
# finish about as soon: few nodes on tensors of moderate size, and small work whose shapes keep changing.
_FEW_NODES = 24
_ELEMENT_STEPS = 1 << 22
_COSTLY_ELEMENTS = 1 << 15
_VARYING_ELEMENTS = 1 << 20
# An initializer runs once, and NumPy draws this many random numbers sooner than XLA compiles.
_INITIALIZED_ELEMENTS = 1 << 22
NO_ENTROPY = np.zeros(3, np.uint64)


def host_limit(graph: Graph) -> float:
    """Returns the size of tensor up to which NumPy runs a graph. Only the graph and the device decide."""
    folded = analysis.foldable(graph)
    deciders = analysis.shape_deciders(graph)
    is_gpu = DEVICE.get().is_gpu
    free = METADATA_ONLY_OPS if is_gpu else ops.FREE
    work = [
        node
        for node in graph.walk()
        if node.op not in free and not (node.name in folded and node.name in deciders)
    ]
    if is_gpu and _uses_variable(graph, work):
        return -1
    if not work:
        return math.inf
    if any(node.must_compile or analysis.backend(node) is Backend.XLA for node in work):
        return -1
    limit = -1
    if len(work) <= _FEW_NODES and not is_gpu:
        limit = _INITIALIZED_ELEMENTS if _only_initializes(graph) else _ELEMENT_STEPS // len(work)
        limit = _COSTLY_ELEMENTS if any(map(analysis.is_costly, work)) else limit
    return max(limit, _VARYING_ELEMENTS) if any(node.varying is Variation.DATA for node in work) else limit


def _only_initializes(graph: Graph) -> bool:
    """Returns whether a graph takes nothing but variables, and only assigns to them."""
    names = {arg.name for arg in graph.args}
    uses = {
        (node.op, slot) for node in graph.nodes for slot, ref in enumerate(node.inputs) if ref.name in names
    }
    return uses == {("AssignVariableOp", 0)}


def _uses_variable(graph: Graph, work: list[Node]) -> bool:
    """Returns whether NumPy would need a whole variable, which must not leave its GPU."""
    handles = {arg.name for arg in graph.args if arg.dtype == dtypes.RESOURCE}
    for node in graph.nodes:
        if node.op in ops.WHOLE_READS and node.inputs[0].name in handles:
            handles.add(node.name)
    return any(
        ref.name in handles
        for node in work
        if analysis.backend(node) is not Backend.HOST_OUTSIDE_LOOPS
        for ref in node.inputs
    )


@dataclass(frozen=True)
class Variant:
    function: Callable[..., Any]
    # For each result, its position among the inputs followed by the known values and the computed ones.
    sources: list[int]
    known: list[Any]
    is_random: bool


class XlaPiece:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._limit = host_limit(graph)
        self.static = analysis.static_args(graph)
        # A shape that is asked for says how large the piece's own tensors will be.
        asked = {ref.name for node in graph.nodes for ref in analysis.static_inputs(node)}
        shapes = [
            tensors.from_proto(node.attrs["value"])
            for node in graph.nodes
            if node.op == "Const" and node.name in asked
        ]
        self._least_size = max(map(analysis.volume, shapes), default=0)
        self._resources = [i for i, arg in enumerate(graph.args) if arg.dtype == dtypes.RESOURCE]
        self._compiled_for = CompileCache()
        self._recompiles = Recompiles(graph)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self.suits_host(inputs):
            return self._host(inputs)
        given = list(inputs)
        for i in self._resources:
            if isinstance(inputs[i], EditedRows):
                inputs[i] = inputs[i].whole()
        fixed = [*self.static, *(i for i in self._resources if inputs[i] is MISSING)]
        for i in self.static:
            inputs[i] = inputs[i] if inputs[i] is MISSING else np.asarray(inputs[i])
        key = (
            *[value if value is MISSING else value.shape for value in inputs],
            *[inputs[i].dtype for i in self._resources if inputs[i] is not MISSING],
            *[inputs[i].tobytes() for i in self.static if inputs[i] is not MISSING],
        )
        dynamic = [value for i, value in enumerate(inputs) if i not in fixed] if fixed else inputs
        try:
            variant = self._compiled_for.get(key, lambda: self._compile(inputs, fixed, dynamic))
        except Error as error:
            if error.code is StatusCode.INVALID_ARGUMENT and any(
                node.op == "Assert" or analysis.DYNAMIC_POSITION in node.attrs for node in self._graph.nodes
            ):
                # An assertion may have been meant to catch this first, and only the host can name a position.
                self._host(given)
            raise
        computed, passed = variant.function(
            dynamic, checks.new_entropy() if variant.is_random else NO_ENTROPY
        )
        if passed is not None and not np.asarray(passed):
            inline_budget.require()
            return self._host(given)
        values = [*inputs, *variant.known, *computed]
        return [values[source] for source in variant.sources]

    def suits_host(self, inputs: list[Any]) -> bool:
        for i in self._resources:
            state = inputs[i]
            if (
                state is not MISSING
                and not isinstance(state, EditedRows)
                and (isinstance(state, Opaque) or state.dtype == dtypes.STRING)
            ):
                return True
        if self._limit < self._least_size:
            return False
        for value in inputs:
            if value is not MISSING and math.prod(value.shape) > self._limit:
                return False
        return not self.static or all(analysis.volume(inputs[i]) <= self._limit for i in self.static)

    @functools.cached_property
    def _host(self) -> Step:
        inline_budget.require()
        return host_routine(self._graph)

    @functools.cached_property
    def _traceable(self) -> Routine:
        return traceable(self._graph)

    def _compile(self, inputs: list[Any], fixed: list[int], dynamic: list[Any]) -> Variant:
        known: list[Any] = []
        sources: list[int] = []
        numbers: list[int | None] = []
        is_random = False

        def function(traced: list[Any], entropy: Any) -> tuple[list[Any], Any]:
            nonlocal is_random
            remaining = iter(traced)
            args = [value if i in fixed else next(remaining) for i, value in enumerate(inputs)]
            with checks.tracing(entropy) as trace:
                results = self._traceable(args)
            is_random = trace.seeds_drawn > 0
            # XLA would copy a value that only passes through, such as a variable that is read and sent.
            positions = {id(value): i for i, value in enumerate(args)}
            new = {id(value): value for value in results if id(value) not in positions}
            known[:] = [value for value in new.values() if not checks.is_traced(value)]
            computed = [value for value in new.values() if checks.is_traced(value)]
            positions.update((id(value), i) for i, value in enumerate([*known, *computed], len(args)))
            sources[:] = [positions[id(value)] for value in results]
            own = {id(value): number for number, value in enumerate(computed)}
            numbers[:] = [own.get(id(value)) for value in results]
            return computed, trace.passed() if trace.conditions else None

        compiled = self._compile_function(function, dynamic, numbers)
        present = {i: value for i, value in enumerate(inputs) if value is not MISSING}
        self._recompiles.note(
            {i: value.shape for i, value in present.items()},
            {i: present[i] for i in self.static if i in present},
        )
        # JAX keeps the function, and must not keep this call's tensors with it.
        inputs = []
        return Variant(compiled, sources, known, is_random)

    def _compile_function(
        self, function: Callable[..., Any], dynamic: list[Any], numbers: Sequence[int | None]
    ) -> Callable[..., Any]:
        """Once `function` is traced, `numbers` says which of the values that it computes each result is."""
        return compile_function(self._graph, function, dynamic, NO_ENTROPY)
