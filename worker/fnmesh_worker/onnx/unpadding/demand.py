"""Finds the tensors of which only some tokens can reach a result, going backwards from the results.

Tokens are dropped by a slice that takes one of them, by a product with a mask, and by the mask of an
attention layer. Whatever is not known to keep the tokens apart needs all of them.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.axes import PRODUCTS, destination
from fnmesh_worker.onnx.builder import OnnxNode
from fnmesh_worker.onnx.unpadding.attention import MaskedAttention, masked_attention
from fnmesh_worker.onnx.unpadding.dataflow import PER_TOKEN, Dataflow, sources_of, with_rank
from fnmesh_worker.onnx.unpadding.equal_sizes import EqualSizes
from fnmesh_worker.onnx.values import FLOAT32, Dim, Size, Value, is_natural

# Past this, all tokens count as needed, so that the search takes linear time.
_MOST_SELECTORS = 6


class Keyless(NamedTuple):
    """Chooses all tokens of a sequence in which one of these queries is needed."""

    queries: Value


# Chooses tokens. It may also be booleans that broadcast to [sequence, token], or a position in each sequence.
Selector: TypeAlias = Value | int | Keyless


class Demand(NamedTuple):
    """Says that a tensor is needed only at the tokens that some selector chooses."""

    axes: tuple[int, ...]  # those of the sequences and of their tokens, or the one that merges both
    sizes: tuple[Dim, ...]  # the number of sequences, and their length
    selectors: frozenset[Selector]

    @classmethod
    def on(cls, x: Value, axes: tuple[int, ...], *selectors: Selector) -> "Demand":
        return cls(axes, tuple(x.shape[axis] for axis in axes), frozenset(selectors))

    def token_shape(self, x: Value) -> tuple[int, ...] | None:
        """Returns the shape of one token, if it is fixed and its elements lie together."""
        rest = x.shape[len(self.axes) :]
        is_fixed = self.axes in ((0,), (0, 1)) and rest and all(isinstance(dim, int) for dim in rest)
        return tuple(map(arrays.fixed, rest)) if is_fixed else None


class Demands:
    """The demand on each tensor of a graph. None stands for all of its tokens."""

    def __init__(self, flow: Dataflow) -> None:
        self.equal_sizes = EqualSizes()  # the demands hold only if these are
        self._flow = flow
        self._found: dict[Value, Demand | None] = dict.fromkeys(flow.outputs)
        self._attention: dict[OnnxNode, MaskedAttention] = {}  # by the product that gives its scores
        for node in reversed(flow.nodes):
            sources = sources_of(node) if node.op != "Shape" else []
            is_plain = node.scope.parent is None and all(
                x.dims is not None for x in (*sources, *node.outputs)
            )
            for position, x in enumerate(sources):
                self._add(x, self._on_input(node, position) if is_plain and x in flow.batches else None)

    def of(self, x: Value) -> Demand | None:
        return self._found.get(x)

    def _add(self, x: Value, new: Demand | None) -> None:
        """Adds what one more use needs of a tensor."""
        old = self._found.setdefault(x, new)
        if old is None or new is None or old.axes != new.axes or not _are_alike(old.sizes[0], new.sizes[0]):
            self._found[x] = None
            return
        self.equal_sizes.join(old.sizes, new.sizes)
        selectors = old.selectors | new.selectors
        self._found[x] = old._replace(selectors=selectors) if len(selectors) <= _MOST_SELECTORS else None

    def _on_input(self, node: OnnxNode, position: int) -> Demand | None:
        """Returns what a node needs of one of its inputs."""
        y, batches = node.outputs[0], self._flow.batches
        if None in node.inputs:
            return None
        if node.op not in PER_TOKEN:
            return _on_sliced(node) if node.op in ("Slice", "Gather") and not position else None
        if batches[node.inputs[position]] is not batches[y]:
            return None
        if node.op in PRODUCTS and position == 1:
            return self._on_attended(node)
        if (wanted := self.of(y)) is None:
            return self._on_masked(node, position)
        demand = (self._before_reshape if node.op == "Reshape" else _before_op)(node, position, wanted)
        if demand is not None:
            self.equal_sizes.join(demand.sizes, wanted.sizes)
        return demand

    def _before_reshape(self, node: OnnxNode, position: int, wanted: Demand) -> Demand | None:
        """Passes a demand through a reshape that keeps the tokens whole.

        Such a reshape may never run. So its target must follow from shapes, which `equal_sizes` can check.
        """
        x, target = node.inputs[0], arrays.integers(node.inputs[1])
        if position or x.ndim < 2 or not all(dim == -1 or is_natural(dim) for dim in target):
            return None
        demand = wanted._replace(axes=(0,)) if x.ndim == 2 else Demand.on(x, (0, 1), *wanted.selectors)
        before, after = demand.token_shape(x), wanted.token_shape(node.outputs[0])
        if not (before and after) or math.prod(before) != math.prod(after):
            return None
        if not _are_alike(demand.sizes[0], wanted.sizes[0]):
            return None
        if wanted.axes == (0,) and target[0] != -1:
            self.equal_sizes.join(target[:1], [math.prod(wanted.sizes)])
        return demand

    def _on_attended(self, node: OnnxNode) -> Demand | None:
        """Returns the demand on the keys or the values of an attention layer, given their product."""
        if (attention := self._attention.get(node)) is not None:
            token_axis = attention.key_axis
        elif node.op == "MatMul" and (attention := masked_attention(node.inputs[0], self._flow)) is not None:
            self._attention[attention.scores], token_axis = attention, 2
        x, queries = node.inputs[1], self.of(node.outputs[0])
        if attention is None or x.ndim != 4 or _is_spread(x, attention.weights, {0: 0, 3: token_axis}):
            return None
        axes = 0, token_axis
        if queries is None or queries.axes != (0, 2) or not _are_alike(queries.sizes[1], x.shape[token_axis]):
            # Any query may be needed, so a single keyless one needs all the keys of its sequence.
            has_keyless = arrays.any_along(attention.keyless, [1], keep_dims=True)
            return Demand.on(x, axes, attention.visible | has_keyless)
        # `Keyless` tells the needed queries by the other selectors, so those of the queries come along.
        demand = Demand.on(x, axes, attention.visible, Keyless(attention.keyless), *queries.selectors)
        self.equal_sizes.join(demand.sizes, queries.sizes)
        return demand

    def _on_masked(self, node: OnnxNode, position: int) -> Demand | None:
        """Returns the demand on a tensor that a node multiplies by a mask, or selects from by one."""
        x, y = node.inputs[position], node.outputs[0]
        takes_mask = (node.op, position) in (("Mul", 0), ("Mul", 1), ("Where", 1))
        if not takes_mask or x.dtype != FLOAT32 or not 3 <= x.ndim == y.ndim:
            return None
        if (mask := self._flow.as_mask(node.inputs[1 - position])) is None or _is_spread(x, y, {0: 0, 1: 1}):
            return None
        mask = with_rank(mask, x.ndim)
        if set(mask.shape[2:]) != {1} or mask.shape[1] == 1:
            return None
        mask = arrays.reshape(mask, mask.shape[:2])
        return Demand.on(x, (0, 1), mask if node.op == "Where" else ~arrays.equal(mask, 0))


def _on_sliced(node: OnnxNode) -> Demand | None:
    """Returns the demand on a tensor from whose sequences a slice or a gather takes one token each."""
    x, start = node.inputs[:2]
    if node.op == "Gather":
        takes_one = node.attrs["axis"] == 1 and start.size == 1
    else:
        axis, step = (bound.known for bound in node.inputs[3:])
        takes_one = axis == 1 and step == 1 and node.outputs[0].shape[1] == 1
    if x.ndim < 3 or not takes_one:
        return None
    if start.known is not None:
        return Demand.on(x, (0, 1), start.known.item())
    length, offset = (start.as_size and start.as_size.shifted) or (None, 0)
    return Demand.on(x, (0, 1), offset) if length is x.shape[1] and offset < 0 else None


def _before_op(node: OnnxNode, position: int, wanted: Demand) -> Demand | None:
    """Passes a demand from a node's result to one of its inputs, if the op keeps the tokens apart."""
    if not _stays_finite(node):
        return None
    x = node.inputs[position]
    sources = {destination(node, position, axis): axis for axis in range(x.ndim)}
    axes = {axis: sources[axis] for axis in wanted.axes if axis in sources}
    if len(axes) < len(wanted.axes) or _is_spread(x, node.outputs[0], axes):
        return None
    own = tuple(axes.values())
    return Demand.on(x, own, *wanted.selectors) if len(own) == 2 else wanted._replace(axes=own)


def _stays_finite(node: OnnxNode) -> bool:
    """Returns whether an op gives finite results for all numbers of an ordinary size.

    Any other must see every token, since a product with a mask makes a NaN of what is not finite.
    """
    operand = node.inputs[-1].known
    match node.op:
        case "Exp" | "Log" | "Reciprocal" | "Sqrt":
            return False
        case "Div" | "Mod":
            return operand is not None
        case "Pow":
            return operand is not None and bool(((operand >= 0) & (operand % 1 == 0)).all())
        case "LayerNormalization":
            return bool(node.attrs["epsilon"] > 0)
    return bool(node.outputs[0].dtype != np.float16)


def _are_alike(a: Dim, b: Dim) -> bool:
    """Returns whether two sizes are equal, unless one of them was broadcast from 1."""
    return not _members(a).isdisjoint(_members(b))


def _members(dim: Dim) -> set[Dim]:
    return {*((isinstance(dim, Size) and dim.broadcasts) or [dim])}


def _is_spread(x: Value, result: Value, axes: dict[int, int]) -> bool:
    """Returns whether an input is broadcast along one of the result's axes, which map to its own."""
    return any(x.shape[own] == 1 != result.shape[axis] for axis, own in axes.items())
