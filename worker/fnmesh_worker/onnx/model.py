"""Writes out the part of a graph that some outputs need, as an ONNX model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fnmesh_protos import machine
from fnmesh_protos.dtypes import BFLOAT16
from fnmesh_protos.onnx import model_pb2 as pb
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx import runtime
from fnmesh_worker.onnx.builder import OnnxNode, OnnxScope, Subgraph
from fnmesh_worker.onnx.editing.merging import merge_into_convolutions, merge_into_dense_layers
from fnmesh_worker.onnx.editing.normalizing import join_normalizations
from fnmesh_worker.onnx.editing.strides import hoist_strides
from fnmesh_worker.onnx.editing.transposes import split_small_transposes
from fnmesh_worker.onnx.values import Value

# A constant of this size goes beside the model, which saves copies and keeps clear of the 2 GiB of a message.
_LARGE_BYTES = 1 << 16
_SLAB = 32
# ONNX Runtime may not infer the rank of their results, and could then rearrange nothing that follows.
_HIDING_RANKS = frozenset({"Loop", "If", "Expand", "Reshape"})


def write(
    root: OnnxScope, inputs: Sequence[Value], outputs: Sequence[Value], threads: int = 1
) -> runtime.Model:
    """Writes the graph as an ONNX model, for a session with so many threads.

    The model takes only those of the inputs that it needs. Its outputs are in the order given.
    """
    writer = _Writer(outputs)
    model = pb.Model(ir_version=runtime.IR_VERSION)
    for domain, version in runtime.OPERATOR_SETS.items():
        model.opset_import.add(domain=domain, version=version)
    writer.fill(model.graph, root, [value for value in inputs if value in writer.live], outputs)
    weights = {}
    for value in writer.live:
        if (array := value.known) is not None:
            tensor = model.graph.initializer.add(
                name=value.name, dims=array.shape, data_type=runtime.type_number(value.dtype)
            )
            if array.nbytes < _LARGE_BYTES or array.dtype == BFLOAT16:
                tensor.raw_data = array.tobytes()
            else:
                tensor.data_location = pb.Tensor.EXTERNAL
                tensor.external_data.add(key="location", value=value.name)
                weights[value.name] = array
    values = {value.name: value for value in writer.live}
    factors = merge_into_convolutions(model.graph, weights)
    factors |= merge_into_dense_layers(model.graph, weights, values)
    hoist_strides(model.graph, values)
    join_normalizations(model.graph, values)
    if threads > 1:
        split_small_transposes(model.graph, values)
    return runtime.Model(model, _laid_out(weights, factors), writer.has_loop)


def needed_for(outputs: Sequence[Value]) -> Iterable[Value]:
    """Returns the outputs and all that they follow from."""
    return _Writer(outputs).live


def _laid_out(weights: Mapping[str, Tensor], factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weights as a session reads them: contiguous, and multiplied by their factors."""
    copied = [name for name, array in weights.items() if name in factors or not array.flags.c_contiguous]
    with ThreadPoolExecutor(machine.cores()) as threads:
        copies = threads.map(_contiguous, map(weights.__getitem__, copied), map(factors.get, copied))
        return {**weights, **dict(zip(copied, copies))}


@np.errstate(all="ignore")
def _contiguous(array: Tensor, factor: Tensor | None) -> Tensor:
    """Copies a transposed array in slabs that fit the processor's cache, which takes half the time."""
    if factor is None and array.ndim < 2:
        return np.ascontiguousarray(array)
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _SLAB):
        copy[:, start : start + _SLAB] = array[:, start : start + _SLAB]
    return copy if factor is None else np.multiply(copy, factor, out=copy)


class _Writer:
    def __init__(self, outputs: Sequence[Value]) -> None:
        self.live: dict[Value, None] = {}
        self._nodes: dict[OnnxScope, set[OnnxNode]] = defaultdict(set)
        self.has_loop = False
        pending = list(outputs)
        while pending:
            if (value := pending.pop()) not in self.live:
                self.live[value] = None
                if value.node is not None:
                    pending += self._needs(value.node, value)

    def _needs(self, node: OnnxNode, output: Value) -> list[Value]:
        needs = []
        subgraphs = [attr for attr in node.attrs.values() if isinstance(attr, Subgraph)]
        if node not in self._nodes[node.scope]:
            self._nodes[node.scope].add(node)
            self.has_loop |= node.op == "Loop"
            needs += [value for value in node.inputs if value is not None]
            needs += [value for graph in subgraphs for value in graph.outputs[: -graph.optional or None]]
        # A subgraph's last outputs match the node's.
        return needs + [graph.outputs[node.outputs.index(output) - len(node.outputs)] for graph in subgraphs]

    def fill(
        self, graph: pb.Graph, scope: OnnxScope, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        graph.name = "graph"
        for value in inputs:
            _declare(graph.input.add(), value.name, value, names_sizes=scope.parent is None)
        for node in sorted(self._nodes[scope], key=lambda node: node.serial):
            self._write_node(graph.node.add(), node)
            if node.op in _HIDING_RANKS:
                for value in filter(self.live.__contains__, node.outputs):
                    _declare_rank(graph, value)
        returned = set()
        for position, value in enumerate(outputs):
            name = value.name
            # Each output must be a tensor of its own, which a node of this very graph makes.
            if value.node is None or value.scope is not scope or value in returned:
                name = f"output{id(scope)}_{position}"
                graph.node.add(op_type="Identity", input=[value.name], output=[name])
            returned.add(value)
            _declare(graph.output.add(), name, value)

    def _write_node(self, message: pb.Node, node: OnnxNode) -> None:
        message.domain, _, message.op_type = node.op.rpartition(".")
        message.input.extend(["" if value is None else value.name for value in node.inputs])
        unused: set[int] = set()  # positions from the end
        for name, value in node.attrs.items():
            attribute = message.attribute.add(name=name)
            if isinstance(value, Subgraph):
                unused = {at for at in range(-value.optional, 0) if node.outputs[at] not in self.live}
                attribute.type = pb.Attribute.GRAPH
                self.fill(attribute.g, value.scope, value.inputs, _without(value.outputs, unused))
            else:
                _set_attribute(attribute, value)
        message.output.extend([value.name for value in _without(node.outputs, unused)])


def _without(values: Sequence[Value], positions: set[int]) -> list[Value]:
    return [value for at, value in enumerate(values, -len(values)) if at not in positions]


def _set_attribute(attribute: pb.Attribute, value: Any) -> None:
    if isinstance(value, tuple):
        attribute.type = pb.Attribute.INTS
        attribute.ints.extend(value)
    elif isinstance(value, str):
        attribute.type, attribute.s = pb.Attribute.STRING, value.encode()
    elif isinstance(value, float):
        attribute.type, attribute.f = pb.Attribute.FLOAT, value
    else:
        attribute.type, attribute.i = pb.Attribute.INT, value


def _declare_rank(graph: pb.Graph, value: Value) -> None:
    """Unlike its sizes, a value's rank holds even if a check fails."""
    if value.dims is not None:
        tensor = graph.value_info.add(name=value.name).type.tensor_type
        tensor.elem_type = runtime.type_number(value.dtype)
        tensor.shape.dim.extend([pb.ValueInfo.Dimension()] * value.ndim)
        tensor.shape.SetInParent()


def _declare(info: pb.ValueInfo, name: str, value: Value, names_sizes: bool = False) -> None:
    """Declares a value's type and shape.

    A size with a name lets ONNX Runtime see that two tensors have one shape, and so merge their ops.
    """
    info.name = name
    info.type.tensor_type.elem_type = runtime.type_number(value.dtype)
    if value.dims is not None:
        info.type.tensor_type.shape.SetInParent()
        for dim in value.dims:
            if isinstance(dim, int):
                info.type.tensor_type.shape.dim.add(dim_value=dim)
            else:
                info.type.tensor_type.shape.dim.add(dim_param=dim.value.name if names_sizes else None)
