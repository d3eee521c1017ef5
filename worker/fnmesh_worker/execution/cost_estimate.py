"""Foresees how long a step will take, from how long it took on inputs of about the same sizes."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fnmesh_graph import ops, shard_ops
from fnmesh_graph.graph import Graph, Node
from fnmesh_graph.passes.remote import KEEP_IF_LARGE
from fnmesh_graph.rewrites import fused_ops
from fnmesh_protos.dtypes import STRING
from fnmesh_protos.tensors import MAX_RANK, Shape
from fnmesh_worker import inline_budget
from fnmesh_worker.execution import analysis
from fnmesh_worker.execution.routine import Step, prepare
from fnmesh_worker.kernels.registry import Backend
from fnmesh_worker.values.opaque import MISSING

# Of the ops that only NumPy has, those that are pure and whose work follows the sizes of their inputs.
_STEADY_HOST_OPS = frozenset({
    "Where", "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", "ListDiff", "DynamicPartition",
    "ResourceCountUpTo", ops.MISSING, shard_ops.OWN_IDS, shard_ops.OWN_ROWS, KEEP_IF_LARGE,
    *fused_ops.ROW_UPDATES,
})  # fmt: skip
# Ops that take next to no time, whatever their inputs.
INSTANT_OPS = ops.SHAPE_READERS | {"HashTableV2", "LookupTableSizeV2"}
# Pure ops whose work follows the bytes of their strings, and not the size of their table or model.
_TEXT_OPS = frozenset({
    "LookupTableFindV2", "StringToHashBucket", "StringToHashBucketFast",
    "StringToHashBucketStrong", "AsString", "StringToNumber", "StringLength", "StringLower", "StringUpper",
    "StringStrip", "StringSplit", "StringSplitV2", "StaticRegexFullMatch", "StaticRegexReplace",
    "CaseFoldUTF8", "NormalizeUTF8", "RegexSplitWithOffsets", "WordpieceTokenizeWithOffsets",
    "FastBertNormalize", "FastWordpieceTokenizeWithOffsets", ops.SENTENCEPIECE_HANDLE,
    "SentencepieceTokenizeOp", "SimpleMLInferenceOpWithHandle",
})  # fmt: skip
# Some text takes many times as long as other text of its length, so only this much counts as foreseeable.
_MOST_TEXT_BYTES = 1 << 13
# With these, a shape can grow out of all proportion to the shape that it is computed from.
_POWERS = frozenset({"Pow", "Exp", "LeftShift"})
_MOST_GROWTH = 16


def is_foreseeable(graph: Graph) -> bool:
    """Returns whether every step's time follows from its inputs' sizes, or it is a loop whose every step's
    does.
    """
    folded, deciders = analysis.foldable(graph), analysis.shape_deciders(graph)

    def is_steady(node: Node) -> bool:
        if node.op == ops.WHILE:
            return not any(map(analysis.is_control_flow, node.bodies[0].walk()))
        if node.op in _POWERS and node.name in deciders:
            return False
        if node.op in INSTANT_OPS or node.op in _STEADY_HOST_OPS or node.op in _TEXT_OPS:
            return True
        return analysis.backend(node) is not Backend.HOST or node.name in folded

    return all(map(is_steady, graph.nodes))


class _Run(NamedTuple):
    shapes: list[Any]
    static: list[Any]
    seconds: float

    def growth_to(self, shapes: list[Any], static: list[Any]) -> float:
        return _growth(self.shapes, shapes) if static == self.static else math.inf


class TimedStep:
    """A step that asks for its time before it runs. `static` are the inputs whose values decide shapes."""

    def __init__(self, step: Step, static: Sequence[int], changing: Sequence[int], op: str = "") -> None:
        """`changing` are the inputs that can differ from one call to the next. A piece has no `op`."""
        self.step = step
        self._measure = _text_sizes if op in _TEXT_OPS else _shapes
        self._static = static
        self._changing = changing
        # The latest run bounds the time for smaller inputs closely, and a large one bounds it for others.
        self._latest = self._large = _Run([None], [None], math.inf)

    def prepare(self, inputs: Sequence[Any]) -> None:
        prepare(self.step, inputs)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        shapes = self._measure(inputs, self._changing)
        static = [_fingerprint(inputs[i]) for i in self._static] if self._static else []
        latest, large = self._latest, self._large
        growth = large.growth_to(shapes, static)
        if large.seconds * growth > inline_budget.seconds_left():
            inline_budget.require(latest.seconds * latest.growth_to(shapes, static))
        began = time.perf_counter()
        outputs = self.step(inputs)
        self._latest = latest = _Run(shapes, static, time.perf_counter() - began)
        if growth > 1 or shapes == large.shapes:
            self._large = latest
        return outputs


def _shapes(inputs: list[Any], positions: Sequence[int]) -> list[Shape]:
    return [() if inputs[i] is MISSING else getattr(inputs[i], "shape", None) for i in positions]


def _text_sizes(inputs: list[Any], positions: Sequence[int]) -> list[Shape]:
    return [_text_size(inputs[i]) for i in positions]


def _text_size(value: Any) -> Shape:
    """Returns a shape that grows with the bytes of a text op's input, or None if those are too many."""
    if not isinstance(value, np.ndarray) or value.dtype != STRING:
        return getattr(value, "shape", ())
    if value.size > _MOST_TEXT_BYTES:
        return None
    size = value.size + sum(map(len, value.flat))
    return (size,) if size <= _MOST_TEXT_BYTES else None


def _fingerprint(value: Any) -> object:
    return np.asarray(value).tobytes() if getattr(value, "size", math.inf) <= 2 * MAX_RANK else object()


def _growth(known: list[Any], shapes: list[Any]) -> float:
    """Returns an upper bound of how much more work the shapes make.

    None stands for a value that has no shape.
    """
    if None in shapes or None in known:
        return math.inf
    if shapes == known:
        return 1
    growth = 1.0
    for before, after in zip(known, shapes):
        if len(before) != len(after):
            return math.inf
        for old, new in zip(before, after):
            if new > old:
                growth *= new / old if old else math.inf
    return growth if growth <= _MOST_GROWTH else math.inf
