"""A piece as an ONNX graph, and as the session that runs it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_worker import inline_budget
from fnmesh_worker.execution.lowering import boundary, memory
from fnmesh_worker.execution.lowering.division import Division
from fnmesh_worker.execution.lowering.graphs import lower
from fnmesh_worker.execution.lowering.halves import HalvedSession
from fnmesh_worker.execution.lowering.size_arithmetic import SizeArithmetic
from fnmesh_worker.execution.routine import CONTROL
from fnmesh_worker.memory import budget
from fnmesh_worker.onnx import arrays, model, runtime
from fnmesh_worker.onnx.builder import building
from fnmesh_worker.onnx.masking import mask_by_minimum
from fnmesh_worker.onnx.unpadding import Dataflow, skip_unneeded_tokens
from fnmesh_worker.onnx.values import Value, constant


class Lowered:
    """A piece as an ONNX graph, for inputs of given outlines. Nodes that ONNX refused leave it incomplete."""

    def __init__(
        self, graph: Graph, outlines: Sequence[boundary.Outline], built_in: Mapping[int, Any]
    ) -> None:
        """`built_in` has the values of the inputs that become constants, by position."""
        self.refusals: dict[str, str] = {}
        self.fed: dict[int, list[Value]] = {}  # the graph's inputs that carry each of the piece's
        self.outputs: list[Value] = []
        self.readers: list[int | boundary.Reader] = []  # a position stands for an input that passes through
        self.reserves_all = True  # whether it knows before a run how much memory that takes
        self.trains = any(
            ops.is_backward(node.name) or node.op.startswith(("Assign", "ResourceApply"))
            for node in graph.nodes
        )
        with building() as self.builder:
            args: list[Any] = []
            for position, outline in enumerate(outlines):
                value: Any = object()  # which can only pass through
                if position in built_in:
                    value = constant(built_in[position])
                elif outline is not None:
                    value, self.fed[position] = boundary.enter(outline)
                args.append(value)
            results = lower(graph, args, self.refusals)
            if not self.refusals:
                self._leave(args, results)

    def _leave(self, args: list[Any], results: list[Any]) -> None:
        positions = {id(value): position for position, value in enumerate(args)}
        for value in results:
            passes_through = id(value) in positions
            self.readers.append(
                positions[id(value)] if passes_through else boundary.leave(value, self.outputs)
            )
        needed = [*self.outputs, *self.builder.root.conditions]
        flow = Dataflow([*needed, *(value for call in self.builder.host_calls for value in call.inputs)])
        # Memory is reserved for every token, since only the run shows how many are needed.
        self.reserves_all = memory.guard(needed)
        skip_unneeded_tokens(flow)
        mask_by_minimum(flow.nodes)
        if (passed := arrays.all_passed()).known is None:
            self.outputs.append(passed)


class _Computation:
    """Computes some of a lowered piece's values, from those of its inputs that they need."""

    def __init__(
        self, lowered: Lowered, outputs: Sequence[Value], threads: int, division: Division | None = None
    ) -> None:
        inputs = [value for fed in lowered.fed.values() for value in fed]
        inputs += [value for call in lowered.builder.host_calls for value in call.outputs]
        written = model.write(lowered.builder.root, inputs, outputs, threads - 1 if division else threads)
        self.names = [value.name for value in written.message.graph.input]
        self._has_loop = written.has_loop
        shared = budget.current()
        arena = shared.limit if shared and shared.is_bounded and not lowered.reserves_all else 0
        self._session = (
            runtime.Session(written, threads, arena, trains=lowered.trains)
            if division is None
            else HalvedSession(written, division)
        )

    def __call__(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        if self._has_loop:
            inline_budget.require()
        control, options = CONTROL.get(), runtime.RunOptions()
        interrupt = functools.partial(setattr, options, "terminate", True)
        control.on_stop.append(interrupt)
        try:
            control.check()
            return self._session.run({name: tensors[name] for name in self.names}, options)
        finally:
            control.on_stop.remove(interrupt)


class BoundSession:
    """Runs a lowered piece, or raises `RunError`. Its constant inputs are bound once."""

    def __init__(
        self, lowered: Lowered, constants: Mapping[int, Any], threads: int, division: Division | None = None
    ) -> None:
        """With a `division`, the threads share the batch, and otherwise each op."""
        self._readers = lowered.readers
        self._constants = constants  # kept, since their ids are part of the piece's key
        calls = lowered.builder.host_calls
        self._calls = [(call.function, _names(call.inputs), _names(call.outputs)) for call in calls]
        given = list(dict.fromkeys(value for call in calls for value in call.inputs))
        from_host = {value for call in calls for value in call.outputs}
        early = [value for value in given if value.known is None and value not in from_host]
        self._sizes = SizeArithmetic()
        early = [value for value in early if not self._sizes.add(value)]
        self._early_names = _names(early)
        self._early = _Computation(lowered, early, threads=1) if early else None
        self._main = _Computation(lowered, lowered.outputs, threads, division) if lowered.outputs else None
        taken = self._sizes.inputs.union(*(part.names for part in (self._early, self._main) if part))
        needed = [(i, _names(fed)) for i, fed in lowered.fed.items() if not taken.isdisjoint(_names(fed))]
        self._bound = {value.name: value.known for value in given if value.known is not None}
        self._bound |= _feeds([(i, names) for i, names in needed if i in constants], constants)
        self._varying = [(i, names) for i, names in needed if i not in constants]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        tensors = self._bound | _feeds(self._varying, inputs)
        tensors.update(self._sizes(tensors))
        if self._early:
            tensors.update(zip(self._early_names, self._early(tensors)))
        for function, takes, gives in self._calls:
            try:
                tensors.update(zip(gives, map(np.asarray, function(*[tensors[name] for name in takes]))))
            except Error as error:
                if error.code is StatusCode.RESOURCE_EXHAUSTED:
                    raise
                raise runtime.RunError(error.message) from None
        outputs = iter(self._main(tensors) if self._main else ())
        return [inputs[read] if isinstance(read, int) else read(outputs) for read in self._readers]


def _names(values: Sequence[Value]) -> list[str]:
    return [value.name for value in values]


def _feeds(names: Sequence[tuple[int, list[str]]], inputs: Any) -> dict[str, Tensor]:
    return {name: array for i, own in names for name, array in zip(own, boundary.to_feeds(inputs[i]))}
