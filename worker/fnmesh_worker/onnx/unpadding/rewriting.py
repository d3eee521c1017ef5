"""Has the dense layers of a graph, and the ops between them, work on matrices of the needed tokens alone."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import BUILDER, OnnxNode
from fnmesh_worker.onnx.unpadding.dataflow import ELEMENTWISE, Dataflow, sources_of
from fnmesh_worker.onnx.unpadding.demand import Demand, Demands, Selector
from fnmesh_worker.onnx.unpadding.equal_sizes import known_after
from fnmesh_worker.onnx.unpadding.packing import Packing
from fnmesh_worker.onnx.values import FLOAT32, Dim, Value, emit, require

# With fewer weights than this, packing takes about as long as it can save.
_LEAST_WEIGHTS = 1 << 18
_HEADS_FIRST = (0, 2, 1, 3)


def skip_unneeded_tokens(outputs: Sequence[Value]) -> None:
    """Rewrites the graph being built. It may add conditions, and nodes that come after their users."""
    flow = Dataflow(outputs)
    if _count_weights(flow.nodes, flow) < _LEAST_WEIGHTS:
        return
    demands = Demands(flow)
    wanted = {node: demand for node in flow.nodes if (demand := demands.of(node.outputs[0])) is not None}
    if _count_weights([*wanted], flow) >= _LEAST_WEIGHTS:
        _Rewriter(flow, demands, wanted).rewrite()
        demands.equal_sizes.require()


def _count_weights(nodes: Sequence[OnnxNode], flow: Dataflow) -> int:
    return sum(node.inputs[1].size for node in nodes if flow.is_dense(node))


class _Rewriter:
    def __init__(self, flow: Dataflow, demands: Demands, wanted: dict[OnnxNode, Demand]) -> None:
        self._flow = flow
        self._wanted = wanted
        self._equal_sizes = demands.equal_sizes
        self._selectors: dict[Hashable, set[Selector]] = defaultdict(set)
        for node, demand in wanted.items():
            self._selectors[self._group(node, demand)] |= demand.selectors
        self._packings: dict[Hashable, Packing] = {}
        self._packed: dict[Value, tuple[Packing, Value]] = {}
        self._incomplete: set[Value] = set()  # the values that follow from packed ones

    def _group(self, node: OnnxNode, demand: Demand) -> Hashable:
        """Nodes of one group share a packing. A batch's masks mostly say the same, so they form one."""
        has_mask = any(isinstance(selector, Value) for selector in demand.selectors)
        batch = self._flow.batches[node.outputs[0]]
        return batch, self._equal_sizes.earliest(demand.sizes), has_mask or demand.selectors

    def rewrite(self) -> None:
        # A new node must not be taken for an equal old one, whose output may lose some of its tokens.
        BUILDER.get().forget({node for node in self._flow.nodes if node.outputs[0] in self._flow.batches})
        for node in self._flow.nodes:
            y = node.outputs[0]
            if node.op == "Transpose":
                self._unpack_heads(node)
            elif (demand := self._wanted.get(node)) is not None and self._can_pack(node, demand):
                self._pack(node, demand)
            if y in self._packed or not self._incomplete.isdisjoint(sources_of(node)):
                self._incomplete.update(node.outputs)

    def _can_pack(self, node: OnnxNode, demand: Demand) -> bool:
        y = node.outputs[0]
        if (token := demand.token_shape(y)) is None or y.dtype != FLOAT32:
            return False
        if max(map(known_after, self._equal_sizes.earliest(demand.sizes))) > node.serial:
            return False
        if self._flow.is_dense(node):
            return len(token) == 1
        if node.op == "Reshape":
            return node.inputs[0] in self._packed
        if node.op == "LayerNormalization":
            return node.inputs[0] in self._packed and len(token) == 1
        return (
            node.op in ELEMENTWISE
            and None not in node.inputs
            and not self._packed.keys().isdisjoint(node.inputs)
            and all(
                x.dtype == FLOAT32 and (_is_shared(x, token) or (x.dims or ())[len(demand.axes) :] == token)
                for x in node.inputs
            )
        )

    def _pack(self, node: OnnxNode, demand: Demand) -> None:
        y, (x, *others) = node.outputs[0], node.inputs
        if (group := self._group(node, demand)) not in self._packings:
            self._packings[group] = Packing(self._equal_sizes.earliest(demand.sizes), self._selectors[group])
        packing, token = self._packings[group], demand.token_shape(y) or ()
        shape, width = [*(packing.sizes if demand.axes[1:] else [packing.tokens]), *token], math.prod(token)
        if node.op in ELEMENTWISE:
            inputs = [self._operand(x, shape, token, packing) for x in node.inputs]
        else:
            inputs = [self._rows_of(x, width if node.op == "Reshape" else x.shape[-1], packing), *others]
        rows = next(x for x in inputs if x.ndim == 2)
        packed = rows if node.op == "Reshape" else emit(node.op, inputs, [rows.shape[0], width], **node.attrs)
        self._packed[y] = packing, packed
        _redefine(y, "Reshape", [packing.unpack(packed), arrays.from_elements(shape)], allowzero=1)

    def _operand(self, x: Value, shape: Sequence[Dim], token: tuple[int, ...], packing: Packing) -> Value:
        if x not in self._packed and _is_shared(x, token):
            return arrays.reshape(x, [x.size] if x.ndim else [])
        leading = len(shape) - len(token)
        if x not in self._packed and self._equal_sizes.earliest(x.shape[:leading]) != tuple(shape[:leading]):
            x = arrays.broadcast_to(x, shape)
        return self._rows_of(x, math.prod(token), packing)

    def _rows_of(self, x: Value, width: int, packing: Packing) -> Value:
        if x in self._packed and self._packed[x][0] is packing:
            return self._packed[x][1]
        source = x
        while source not in self._packed and source.node is not None and source.node.op == "Reshape":
            source = source.node.inputs[0]
        if x not in self._incomplete:
            # TensorFlow would spread a NaN or an overflow from the padding, so the kernels must run then.
            require(emit("ReduceSumSquare", [source], [], keepdims=0) < np.inf)
        elif source.node is not None and source.node.attrs.get("perm") == _HEADS_FIRST:
            heads = source.node.inputs[0]
            is_alike = self._equal_sizes.earliest(source.shape[:2]) == packing.sizes
            if is_alike and math.prod(source.shape[2:]) == width:
                return packing.pack_heads(heads, *map(arrays.fixed, source.shape[2:]))
        return packing.pack(x, width)

    def _unpack_heads(self, node: OnnxNode) -> None:
        """Has a tensor that is split into heads unpacked straight into their order."""
        (x,), order = node.inputs, node.attrs["perm"]
        if x in self._packed and x.ndim == 4 and order[:2] == _HEADS_FIRST[:2]:
            packing, packed = self._packed[x]
            heads = packing.unpack_heads(packed, *x.shape[2:])
            if order == _HEADS_FIRST:
                _redefine(node.outputs[0], "Identity", [heads])
            else:
                _redefine(node.outputs[0], "Transpose", [heads], perm=(0, 1, 3, 2))


def _redefine(x: Value, op: str, inputs: Sequence[Value], **attrs: object) -> None:
    x.node = OnnxNode(op, inputs, attrs, x.scope, next(BUILDER.get().serials), [x])


def _is_shared(x: Value, token: tuple[int, ...]) -> bool:
    """Returns whether a tensor gives every token the same number, or the same one for each element."""
    if x.dims is None:
        return False
    return x.size == 1 or (x.shape[-len(token) :] == token and math.prod(x.shape[: -len(token)]) == 1)
