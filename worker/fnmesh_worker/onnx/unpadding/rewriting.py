"""Has the dense layers of a graph, and the ops between them, work on matrices of the needed tokens alone."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import BUILDER, NoFormError, OnnxNode
from fnmesh_worker.onnx.unpadding.dataflow import ELEMENTWISE, Dataflow
from fnmesh_worker.onnx.unpadding.demand import Demand, Demands, Selector
from fnmesh_worker.onnx.unpadding.equal_sizes import known_after
from fnmesh_worker.onnx.unpadding.packing import Packing
from fnmesh_worker.onnx.values import FLOAT32, Dim, Value, as_vector, emit, require

# With fewer weights than this, packing takes about as long as it can save.
_LEAST_WEIGHTS = 1 << 18
_HEADS_FIRST = (0, 2, 1, 3)


def skip_unneeded_tokens(flow: Dataflow) -> None:
    """Rewrites the graph being built. It may add conditions, and nodes that come after their users."""
    if _count_weights(flow.nodes, flow) < _LEAST_WEIGHTS:
        return
    root = BUILDER.get().root
    conditions = dict(root.conditions)
    try:
        demands = Demands(flow)
        wanted = {node: demand for node in flow.nodes if (demand := demands.of(node.outputs[0])) is not None}
        if _count_weights([*wanted], flow) >= _LEAST_WEIGHTS:
            _Rewriter(flow, demands, wanted).rewrite()
    except NoFormError:  # such as for fixed sizes that were taken to be equal, and are not
        root.conditions = conditions


def _count_weights(nodes: Sequence[OnnxNode], flow: Dataflow) -> int:
    return sum(node.inputs[1].size for node in nodes if flow.is_dense(node))


class _Rewriter:
    def __init__(self, flow: Dataflow, demands: Demands, wanted: dict[OnnxNode, Demand]) -> None:
        self._flow = flow
        self._demands = demands
        self._wanted = wanted
        self._equal_sizes = demands.equal_sizes
        self._selectors: dict[Hashable, set[Selector]] = defaultdict(set)
        for node, demand in wanted.items():
            self._selectors[self._group(node, demand)] |= demand.selectors
        self._packings: dict[Hashable, Packing] = {}
        self._packed: dict[Value, tuple[Packing, Value]] = {}  # the matrix of each value's needed tokens
        self._new_nodes: dict[Value, OnnxNode] = {}  # those that unpack the matrices

    def _group(self, node: OnnxNode, demand: Demand) -> Hashable:
        """Nodes of one group share a packing. A batch's masks mostly say the same, so they form one."""
        has_mask = any(isinstance(selector, Value) for selector in demand.selectors)
        batch = self._flow.batches[node.outputs[0]]
        return batch, self._equal_sizes.earliest(demand.sizes), has_mask or demand.selectors

    def rewrite(self) -> None:
        """Changes the old values last, so that a failure leaves the graph as it was."""
        # A new node must not be taken for an equal old one, whose output may lose some of its tokens.
        BUILDER.get().forget({node for node in self._flow.nodes if node.outputs[0] in self._flow.batches})
        for node in self._flow.nodes:
            if node.op == "Transpose":
                self._unpack_heads(node)
            elif (demand := self._wanted.get(node)) is not None and self._can_pack(node, demand):
                self._pack(node, demand)
        self._equal_sizes.require()
        for x, node in self._new_nodes.items():
            x.node = node

    def _can_pack(self, node: OnnxNode, demand: Demand) -> bool:
        y = node.outputs[0]
        if (token := demand.token_shape(y)) is None or y.dtype != FLOAT32:
            return False
        if max(map(known_after, self._equal_sizes.earliest(demand.sizes))) > node.serial:
            return False  # the sizes may be read from this very node's result
        if self._flow.is_dense(node):
            return len(token) == 1
        if node.op == "Reshape":
            return node.inputs[0] in self._packed
        if node.op == "LayerNormalization":
            return node.inputs[0] in self._packed and len(token) == 1
        return (
            node.op in ELEMENTWISE
            and not self._packed.keys().isdisjoint(node.inputs)
            and all(
                x.dtype == FLOAT32 and (self._is_shared(x, token) or x.shape[len(demand.axes) :] == token)
                for x in node.inputs
            )
        )

    def _pack(self, node: OnnxNode, demand: Demand) -> None:
        """Repeats a node on the needed tokens, and has its old result unpacked from the new one."""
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
        self._redefine(y, "Reshape", [packing.unpack(packed), arrays.from_elements(shape)], allowzero=1)

    def _is_shared(self, x: Value, token: tuple[int, ...]) -> bool:
        """Returns whether a tensor gives every token the same number, or the same one for each element."""
        if x in self._packed:
            return False
        return x.size == 1 or (x.shape[-len(token) :] == token and math.prod(x.shape[: -len(token)]) == 1)

    def _operand(self, x: Value, shape: Sequence[Dim], token: tuple[int, ...], packing: Packing) -> Value:
        """Returns what stands for an input of an elementwise op, whose result has this shape."""
        if self._is_shared(x, token):
            return arrays.reshape(x, [x.size] if x.ndim else [])
        sizes = tuple(shape[: -len(token)])
        if x not in self._packed and self._equal_sizes.earliest(x.shape[: len(sizes)]) != sizes:
            for own, size in zip(x.shape, sizes):
                if own not in (1, size):
                    require(arrays.equal(as_vector(own), 1) | arrays.equal(as_vector(own), as_vector(size)))
            x = arrays.broadcast_to(x, shape)
        return self._rows_of(x, math.prod(token), packing)

    def _rows_of(self, x: Value, width: Dim, packing: Packing) -> Value:
        """Returns the matrix of a tensor's needed tokens."""
        if x in self._packed:
            own_packing, rows = self._packed[x]
            return rows if own_packing is packing else packing.pack(x, width)
        # A reshape that passes on a demand is known to keep the tokens, and so need not run.
        while x.node in self._wanted and x.node.op == "Reshape" and self._demands.of(x.node.inputs[0]):
            x = x.node.inputs[0]
        if x.node is not None and x.node.attrs.get("perm") == _HEADS_FIRST:
            sizes, token = self._equal_sizes.earliest(x.shape[:2]), x.shape[2:]
            if sizes == packing.sizes and isinstance(width, int) and math.prod(token) == width:
                return packing.pack_heads(_checked(x.node.inputs[0]), *map(arrays.fixed, token))
        return packing.pack(_checked(x), width)

    def _unpack_heads(self, node: OnnxNode) -> None:
        """Has a tensor that is split into heads unpacked straight into their order."""
        (x,), order = node.inputs, node.attrs["perm"]
        if x in self._packed and x.ndim == 4 and order[:2] == _HEADS_FIRST[:2]:
            packing, packed = self._packed[x]
            heads = packing.unpack_heads(packed, *x.shape[2:])
            if order == _HEADS_FIRST:
                self._redefine(node.outputs[0], "Identity", [heads])
            else:
                self._redefine(node.outputs[0], "Transpose", [heads], perm=(0, 1, 3, 2))

    def _redefine(self, x: Value, op: str, inputs: Sequence[Value], **attrs: object) -> None:
        self._new_nodes[x] = OnnxNode(op, inputs, attrs, x.scope, next(BUILDER.get().serials), [x])


def _checked(x: Value) -> Value:
    """Fails the run on a NaN or a huge number, which TensorFlow could spread from a token that is skipped."""
    arrays.require_norm_below(x, np.inf)
    return x
