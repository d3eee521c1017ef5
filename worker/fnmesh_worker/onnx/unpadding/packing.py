"""Moves the needed tokens of a batch of sequences into the rows of a matrix, and back."""

import functools
import math
import operator
from collections.abc import Collection, Sequence

import numpy as np

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.unpadding.demand import Selector
from fnmesh_worker.onnx.values import INT64, Dim, Value, as_vector, constant, emit, require_equal


class Packing:
    """Unpacking fills an unneeded token with the last needed one before it.

    The first of each sequence always counts as needed, so that no sequence gets another's values.
    """

    def __init__(self, sizes: Sequence[Dim], selectors: Collection[Selector]) -> None:
        self.sizes = sizes
        self.tokens: Dim = math.prod(sizes)
        chosen = sorted(map(self._chosen, set(selectors) - {0}), key=lambda value: value.name)
        needed = functools.reduce(operator.or_, chosen, arrays.broadcast_to(self._chosen(0), sizes))
        require_equal(needed.shape, sizes)
        needed = arrays.reshape(needed, [self.tokens])
        self._kept = arrays.take(emit("NonZero", [needed], [1, None], INT64), constant(0, INT64))
        self._rows = emit("CumSum", [arrays.cast(needed, INT64), constant(0, INT64)], needed.shape) - 1

    def _chosen(self, selector: Selector) -> Value:
        if isinstance(selector, Value):
            return selector
        length = self.sizes[1]
        return arrays.equal(
            arrays.arange(length), as_vector(selector if selector >= 0 else length + selector)
        )

    def pack(self, x: Value, width: int) -> Value:
        return arrays.take(arrays.reshape(x, [self.tokens, width]), self._kept)

    def unpack(self, packed: Value) -> Value:
        """Returns a matrix with a row for every token."""
        return arrays.take(packed, self._rows)

    def pack_heads(self, x: Value, heads: int, width: int) -> Value:
        """Packs a tensor of shape [sequence, head, token, width], which saves transposing it first."""
        batch, length = self.sizes
        every = arrays.reshape(arrays.arange(self.tokens * heads), [batch, heads, length])
        places = self.pack(arrays.transpose(every, [0, 2, 1]), heads)
        taken = arrays.take(arrays.reshape(x, [self.tokens * heads, width]), places)
        return arrays.reshape(taken, [self._kept.shape[0], heads * width])

    def unpack_heads(self, packed: Value, heads: int, width: int) -> Value:
        """Undoes `pack_heads`."""
        rows = arrays.reshape(self._rows, [self.sizes[0], 1, self.sizes[1]])
        places = rows * heads + constant(np.arange(heads)[:, None], INT64)
        return arrays.take(arrays.reshape(packed, [packed.shape[0] * heads, width]), places)
