"""Lowers a graph node by node."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.lowering import folding, fusions
from fnmesh_worker.execution.lowering.loops import lower_loop
from fnmesh_worker.kernels.numerics import HALVES
from fnmesh_worker.kernels.registry import FORMS, METADATA_ONLY_OPS, SEQUENCE, BoundKernel
from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import BUILDER, NoFormError
from fnmesh_worker.onnx.lists import SymbolicList
from fnmesh_worker.onnx.values import BOOL, FLOAT32, Value, constant, require

# These take 16-bit floats as they are. All other forms compute in float32, and round their results.
_KEEP_HALVES = (
    METADATA_ONLY_OPS | ops.FREE | {"Cast", "Gather", "GatherV2", "ResourceGather", "VariableShape"}
)


def lower(graph: Graph, args: Sequence[Any], refusals: dict[str, str] | None = None) -> list[Any]:
    """Gives the graph's results as symbolic values, or raises `NoFormError`.

    Given `refusals`, it instead notes there why each node was refused, and leaves out what depends on it.
    """
    values = {Ref(arg.name): value for arg, value in zip(graph.args, args)}
    for node in graph.nodes:
        inputs = [values.get(ref) for ref in node.inputs]
        if any(value is None for value in inputs):
            continue
        try:
            values.update(zip(node.outputs, lower_node(node, inputs)))
        except NoFormError as refusal:
            if refusals is None:
                raise NoFormError(f"it holds {node.op} {node.origin.node!r}, and {refusal}") from None
            refusals[node.name] = str(refusal)
    return [values.get(ref) for ref in graph.results]


def lower_node(node: Node, inputs: list[Any]) -> list[Any]:
    try:
        if node.op == ops.WHILE:
            if BUILDER.get().scope.parent is None and analysis.is_scalar_loop(node, inputs):
                raise NoFormError("the loop has only scalars, which XLA compiles once")
            return lower_loop(node.bodies[0], inputs, lower)
        if node.op == ops.CASE:
            return _lower_branches(node.bodies, inputs[0], inputs[1:])
        if node.op == ops.CALL:
            return lower(node.bodies[0], inputs)
        if node.op == ops.RECURSE:
            raise NoFormError("ONNX has no recursion")
        return _lower_op(node, inputs)
    except (Error, ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
        # The kernel will meet the same inputs, and give the error that the caller should see.
        raise NoFormError("its inputs do not suit its ONNX form") from error


def _lower_op(node: Node, inputs: list[Any]) -> list[Any]:
    if node.op in ("Identity", "IdentityN"):
        return inputs
    if not all(isinstance(value, Value | SymbolicList) for value in inputs):
        raise NoFormError("ONNX Runtime cannot take one of its inputs")
    kernel = BoundKernel(node.op, node.attrs)
    inputs = [x if not isinstance(x, Value) or x.substitute is None else x.substitute for x in inputs]
    if (folded := folding.fold_constants(node, kernel, inputs)) is not None:
        return folded
    if (folded := folding.fold_sizes(node, kernel, inputs)) is not None:
        return folded
    if node.op not in FORMS or SEQUENCE in node.attrs:
        raise NoFormError(f"{node.op} has no ONNX form{' with seeds' * (node.op in FORMS)}")
    widens = node.op not in _KEEP_HALVES and dtypes.VARIANT not in kernel.dtypes
    fused = fusions.fuse(node.op, inputs)
    outputs = [fused] if fused is not None else kernel.form([*map(_widened, inputs)] if widens else inputs)
    # The new state of a variable keeps the dtype of the old one, which is the op's first input.
    wanted = [inputs[0].dtype if dtype == dtypes.RESOURCE and widens else dtype for dtype in kernel.dtypes]
    results = [_typed(value, dtype) for value, dtype in zip(outputs, wanted, strict=True)]
    for value in results:
        if isinstance(value, Value) and not value.source[0] and value not in inputs:
            value.source = node.op, inputs
    return results


def _widened(value: Any) -> Any:
    return arrays.cast(value, FLOAT32) if isinstance(value, Value) and value.dtype in HALVES else value


def _typed(value: Any, dtype: dtypes.DType) -> Any:
    if dtype in (dtypes.RESOURCE, dtypes.VARIANT):
        return value
    return arrays.cast(value, dtype) if isinstance(value, Value) else constant(value, dtype)


def _lower_branches(bodies: Sequence[Graph], index: Value, operands: list[Any]) -> list[Any]:
    require(index.ndim == 0)
    if index.known is not None:
        chosen = int(index.known)
        return lower(bodies[chosen if 0 <= chosen < len(bodies) else -1], operands)

    def branch(position: int) -> list[Value]:
        results = lower(bodies[position], operands)
        if not all(isinstance(value, Value) for value in results):
            raise NoFormError("a branch gives something other than tensors")
        return results

    def from_position(position: int) -> list[Value]:
        if position == len(bodies) - 1:
            return branch(position)
        is_chosen = ~index if index.dtype == BOOL else arrays.equal(index, np.int32(position))
        return arrays.choose(
            is_chosen, functools.partial(branch, position), functools.partial(from_position, position + 1)
        )

    return from_position(0)
