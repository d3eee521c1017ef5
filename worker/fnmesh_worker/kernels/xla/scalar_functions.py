"""Traces the function of scalars that an Xla op holds, such as the reducer of a reduction."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnmesh_graph.attrs import Callee
from fnmesh_graph.graph import Graph, Ref
from fnmesh_graph.xla import computations
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.registry import KERNELS, Array, Backend, BoundKernel


def traceable(callee: Callee, takes: Sequence[DType], gives: Sequence[DType]) -> Callable[..., list[Array]]:
    graph = computations.graph_of(callee)
    if [arg.dtype for arg in graph.args] != list(takes) or graph.result_dtypes() != tuple(gives):
        ours, theirs = (", ".join(map(dtypes.name, types)) for types in (takes, gives))
        raise invalid(f"{callee.name!r} must take the scalars ({ours}) and give ({theirs})")

    def function(*args: Array) -> list[Array]:
        # As in XLA, such a function cannot fail, so the checks of its kernels are dropped.
        with checks.tracing(None):
            results = _evaluate(graph, args)
        if any(result.ndim for result in results):
            raise invalid(f"{callee.name!r} must give scalars, and gives shapes {[x.shape for x in results]}")
        return results

    return function


def binary(callee: Callee, takes: DType, gives: DType) -> Any:
    """Returns a function of two scalars in the form that JAX's primitives take."""
    function = traceable(callee, [takes, takes], [gives])
    return jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), takes)] * 2)


def only_op(callee: Callee) -> str:
    """Returns the op that a function applies to its two arguments, or "" if it does anything else."""
    graph = computations.graph_of(callee)
    if len(graph.nodes) != 1 or len(graph.args) != 2 or graph.results != graph.nodes[0].outputs:
        return ""
    return graph.nodes[0].op if {*graph.nodes[0].inputs} == {Ref(arg.name) for arg in graph.args} else ""


def _evaluate(graph: Graph, args: Sequence[Array]) -> list[Array]:
    values = {Ref(arg.name): value for arg, value in zip(graph.args, args)}
    for node in graph.nodes:
        inputs = [values[ref] for ref in node.inputs]
        if node.op not in KERNELS or KERNELS[node.op].backend is Backend.HOST:
            raise unimplemented(f"XLA cannot run {node.op} as part of another op; compute that beforehand")
        is_known = not any(map(checks.is_traced, inputs))
        outputs = BoundKernel(node.op, node.attrs)(np if is_known else jnp, inputs)
        values.update(zip(node.outputs, outputs))
    return [jnp.asarray(values[ref]) for ref in graph.results]
