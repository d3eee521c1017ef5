"""Finds the sizes of a graph's tensors by tracing its kernels, without computing anything large."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnmesh_graph import ops, portable, shard_ops
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.link_pb2 import Measure, Measurement
from fnmesh_protos.v1.mesh_pb2 import Value
from fnmesh_worker.devices import DEVICE, Device
from fnmesh_worker.execution import analysis, explaining
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.registry import Backend, BoundKernel, host_kernel

# Host ops whose result has the shape of one of their inputs, and the position of that input.
_SHAPED_LIKE = {"LookupTableFindV2": 1} | dict.fromkeys(
    ("Identity", "AsString", "StringToNumber", "StringToHashBucket", "StringToHashBucketFast"), 0
)


class _Strings(NamedTuple):
    """A stand-in for a string tensor. JAX cannot trace strings, and their bytes depend on their values."""

    shape: tuple[int, ...]


@host_kernel(ops.MEASURE)
def measure(request: Tensor) -> Tensor:
    parsed = Measure.FromString(request.tobytes())
    seen: list[tuple[Node, list[Any]]] = []

    def trace() -> None:
        with checks.tracing(jnp.zeros(3, np.uint64)):
            _follow(portable.decode(parsed.graphs), [_argument(value) for value in parsed.args], seen)

    jax.eval_shape(trace)
    answer = Measurement(input_bytes=[-1 if x is None else x.nbytes for _, inputs in seen for x in inputs])
    examples, own = {node.name: inputs for node, inputs in seen}, DEVICE.get()
    try:
        for component in parsed.components:
            DEVICE.set(Device(component.device, is_gpu="/device:GPU:" in component.device))
            answer.pieces.extend(explaining.pieces(portable.decode(component.graphs), examples))
    finally:
        DEVICE.set(own)
    return np.frombuffer(answer.SerializeToString(), np.uint8)


def _example(value: Any) -> Tensor | None:
    """Returns an array like a traced value, which takes no memory."""
    if isinstance(value, jax.Array):
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)
    return value if isinstance(value, np.ndarray) else None


def _argument(value: Value) -> Any:
    if value.HasField("outline"):
        return _any_tensor(value.outline.shape, dtypes.from_enum(value.outline.dtype))
    return tensors.from_proto(value.tensor) if value.HasField("tensor") else None


def _any_tensor(shape: Sequence[int], dtype: DType) -> Any:
    if dtypes.is_numeric(dtype):
        return jnp.zeros(tuple(shape), dtype)
    return _Strings(tuple(shape)) if dtype == dtypes.STRING else None


def _follow(graph: Graph, args: Sequence[Any], seen: list[tuple[Node, list[Any]]]) -> list[Any]:
    """Notes each node's inputs, in the order of `Graph.walk`. None stands for a value that is not known."""
    values = {Ref(arg.name): value for arg, value in zip(graph.args, args)}
    computing = tuple(node for node in graph.nodes if node.op != ops.BARRIER)
    deciders = analysis.shape_deciders(replace(graph, nodes=computing))
    for node in graph.nodes:
        inputs = [values.get(ref) for ref in node.inputs]
        seen.append((node, [*map(_example, inputs)]))
        if node.bodies:
            # A loop is measured at its first step, and a branch gives what its first body does.
            outputs, *_ = [_follow(body, inputs[node.op == ops.CASE :], seen) for body in node.bodies]
        else:
            try:
                outputs = _outputs(node, inputs, node.name in deciders)
            except Exception:  # whatever a kernel makes of a value that is not known
                outputs = []
        values.update(zip(node.outputs, outputs))
    return [values.get(ref) for ref in graph.results]


def _outputs(node: Node, inputs: list[Any], decides_shape: bool) -> list[Any]:
    """Returns stand-ins for a node's outputs.

    Where indices decide a size, they are taken to be distinct and evenly spread.
    """
    if node.op in (shard_ops.OWN_IDS, shard_ops.OWN_ROWS):
        outer = inputs[0].shape[: inputs[0].ndim - node.attrs["nd"]]
        bounds = node.attrs.get("bounds") or (node.attrs["start"], node.attrs["stop"])
        counts = (math.prod(outer) * np.diff(bounds) // node.attrs.get("rows", bounds[-1])).tolist()
        return [
            _any_tensor((count, *x.shape[len(outer) :]), x.dtype) if x.ndim else x
            for x in inputs
            for count in counts
        ]
    if node.op == shard_ops.STITCH:
        outer = inputs[0].shape[: inputs[0].ndim - node.attrs["nd"]]
        return [_any_tensor(outer + inputs[1].shape[1:], node.dtypes[0])]
    if node.op == "Unique":
        return [_any_tensor(inputs[0].shape, dtype) for dtype in node.dtypes]
    kernel = BoundKernel(node.op, node.attrs)
    is_known = all(isinstance(value, np.ndarray) for value in inputs)
    if node.op == "Const" or (decides_shape and is_known and kernel.backend is not Backend.XLA):
        return kernel(np, inputs) if analysis.is_pure(node) else []
    if node.op in _SHAPED_LIKE and (node.op != "Identity" or node.dtypes[0] == dtypes.STRING):
        return [_any_tensor(inputs[_SHAPED_LIKE[node.op]].shape, node.dtypes[0])]
    if kernel.backend is Backend.HOST or any(value is None for value in inputs):
        return []
    return kernel(jnp, inputs)
