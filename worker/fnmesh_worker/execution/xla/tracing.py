"""Turns a graph into a function that JAX can trace. What decides a shape is folded in NumPy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node
from fnmesh_protos import dtypes
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.routine import Routine, Step
from fnmesh_worker.execution.xla import rewrites
from fnmesh_worker.execution.xla.counted_loops import CountedLoop
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.checks import UntraceableError
from fnmesh_worker.kernels.registry import Backend, BoundKernel
from fnmesh_worker.values.tensor_lists import TracedList

# Known values of at most this size are folded even where nothing requires it.
_SMALL = 64
# The ops that TensorFlow gives to cuBLAS and cuDNN, and so the only ones for which it uses TF32.
_TF32_PREFIXES = (
    "MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv", "CudnnRNN", "BlockLSTM",
    "LSTMBlock", "GRUBlock",
)  # fmt: skip


def traceable(graph: Graph) -> Routine:
    needed = analysis.needed_in_advance(graph)

    def bind(node: Node) -> Step:
        if node.op == ops.WHILE:
            return CountedLoop(node, traceable)
        step = _branch(node) if node.op == ops.CASE else _kernel(node, node.name in needed)
        return _with_tf32(step) if DEVICE.get().uses_tf32 and node.op.startswith(_TF32_PREFIXES) else step

    return Routine(graph, bind)


def _with_tf32(step: Step) -> Step:
    def rounding(inputs: list[Any]) -> Sequence[Any]:
        with jax.default_matmul_precision("tensorfloat32"):
            return step(inputs)

    return rounding


def _is_known(value: Any) -> bool:
    return not checks.is_traced(value) and not isinstance(value, TracedList)


def _kernel(node: Node, is_needed: bool) -> Step:
    kernel = BoundKernel(node.op, node.attrs)
    can_fold = analysis.is_pure(node) and kernel.backend is not Backend.XLA
    must_fold = is_needed or not all(map(dtypes.is_numeric, node.dtypes))
    fixed = [slot for slot in kernel.static if slot not in kernel.static_unless_looping]

    def step(inputs: list[Any]) -> list[Any]:
        if can_fold and all(map(_is_known, inputs)):
            cheap = not kernel.static and all(np.size(value) <= _SMALL for value in inputs)
            if must_fold or cheap or (kernel.static and all(dtype.kind in "ib" for dtype in node.dtypes)):
                return kernel(np, inputs)
        if kernel.backend is Backend.HOST or any(checks.is_traced(inputs[slot]) for slot in fixed):
            raise UntraceableError(
                f"{node.op} {node.origin.node!r} needs a value that is not known in advance"
            )
        outputs = rewrites.guard_outputs(node.op, kernel(jnp, rewrites.guard_inputs(node.op, inputs, fixed)))
        if node.op == "Pack" and outputs[0].ndim == 1 and node.dtypes[0].kind == "i":
            checks.note_elements(outputs[0], [None if checks.is_traced(x) else int(x) for x in inputs])
        return outputs

    return step


def _branch(node: Node) -> Step:
    routines = [traceable(body) for body in node.bodies]

    def step(inputs: list[Any]) -> list[Any]:
        index, *operands = inputs
        if not checks.is_traced(index):
            return routines[select_branch(index, len(routines))](operands)
        entropy = checks.next_entropy() * checks.ENTROPY_SPREAD

        def run(routine: Routine) -> tuple[list[Any], Any]:
            with checks.tracing(entropy) as trace:
                return routine(operands), trace.passed()

        index = jnp.where(index < 0, len(routines) - 1, index).astype(np.int32)
        outputs, passed = jax.lax.switch(
            index, [lambda routine=routine: run(routine) for routine in routines]
        )
        checks.require(passed, "a check in a branch failed")
        return list(outputs)

    return step


def select_branch(index: Any, count: int) -> int:
    checks.require(index.ndim == 0, "the index of a branch must be a scalar")
    return int(index) if 0 <= int(index) < count else count - 1
