"""Moves the needed tokens of a batch of sequences into the rows of a matrix, and back."""

import functools
import math
import operator
from collections.abc import Collection, Sequence

import numpy as np

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.unpadding.demand import Keyless, Selector
from fnmesh_worker.onnx.values import INT64, Dim, Value, as_vector, constant, emit, require_equal


class Packing:
    """Packs the tokens that some selector chooses. Unpacking fills any other with the last chosen before it.

    The first of each sequence is always chosen, so that no sequence gets another's values.
    """

    def __init__(self, sizes: Sequence[Dim], selectors: Collection[Selector]) -> None:
        self.sizes = sizes
        self.tokens: Dim = math.prod(sizes)
        needed = arrays.broadcast_to(self._at(0), sizes)
        masks = [
            own if isinstance(own, Value) else self._at(own)
            for own in selectors
            if not isinstance(own, Keyless) and own != 0
        ]
        # Sorting keeps the graph the same from one run to the next, which the order of a set does not.
        needed = functools.reduce(operator.or_, sorted(masks, key=_name), needed)
        for queries in sorted((own.queries for own in selectors if isinstance(own, Keyless)), key=_name):
            needed |= arrays.any_along(needed & queries, [1], keep_dims=True)
        require_equal(needed.shape, sizes)
        needed = arrays.reshape(needed, [self.tokens])
        # These give the token for each row of a packed matrix, and the row for each token.
        self._kept = arrays.take(emit("NonZero", [needed], [1, None], INT64), constant(0, INT64))
        self._rows = emit("CumSum", [arrays.cast(needed, INT64), constant(0, INT64)], needed.shape) - 1

    def _at(self, position: int) -> Value:
        """Returns the mask for one position, which counts from the end if it is negative."""
        length = self.sizes[1]
        return arrays.equal(
            arrays.arange(length), as_vector(position if position >= 0 else length + position)
        )

    def pack(self, x: Value, width: Dim) -> Value:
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


def _name(x: Value) -> str:
    return x.name
