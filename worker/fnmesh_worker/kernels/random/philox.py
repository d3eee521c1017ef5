"""TensorFlow's Philox4x32-10 generator, and the way its CPU kernels turn the bits into numbers.

Philox enciphers a 128-bit counter into a block of four 32-bit words, so any block of a stream can be
had without the ones before it.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from fnmesh_protos.dtypes import BFLOAT16, DType
from fnmesh_protos.errors import invalid
from fnmesh_worker import inline_budget
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.kernels.checks import is_traced, require
from fnmesh_worker.kernels.registry import Array, Xp

Dims: TypeAlias = tuple[int, ...]

FLOAT64: DType = np.dtype(np.float64)

_WORD = 0xFFFFFFFF
_SEED_KEY = 0x02461E29_3EC8F720
# NumPy makes a hundred passes over the blocks, so it takes as many at a time as stay in the cache.
_HOST_CHUNK = 8192
# NumPy enciphers about this many in the time that compiling takes. Both give the same bits.
_UNCOMPILED_CHUNKS = 256
_chunks = itertools.count()
_MAX_AT_ONCE = 1 << 18
# Drawing in blocks takes three times as long. Dropout draws at every step, and needs little scratch memory.
_MAX_UNIFORM_AT_ONCE = 1 << 22
_MANTISSA_BITS: dict[DType, int] = {
    np.dtype(np.float16): 10,
    BFLOAT16: 7,
    np.dtype(np.float32): 23,
    FLOAT64: 52,
}


def _encipher(key: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Enciphers the halves of a counter, and returns the halves of its block.

    All are uint64 arrays or Python ints.
    """
    a, b, c, d = low & _WORD, low >> 32, high & _WORD, high >> 32
    key0, key1 = key & _WORD, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ key0, second & _WORD, (first >> 32) ^ d ^ key1, first & _WORD
        key0, key1 = (key0 + 0x9E3779B9) & _WORD, (key1 + 0xBB67AE85) & _WORD
    return a | (b << 32), c | (d << 32)


@functools.cache
def _compiled_chunk() -> Callable[..., Array]:
    """Compiles the cipher for a chunk.

    XLA enciphers a chunk in one pass. Every full chunk has the same shape, so this is compiled once.
    """
    inline_budget.require()
    return jax.jit(lambda key, low, high: jax.numpy.stack(_encipher(key, low, high), -1))


@dataclass(frozen=True)
class Stream:
    """A key and the halves of the first counter, each a uint64 scalar."""

    xp: Xp
    key: Array
    low: Array
    high: Array

    @classmethod
    def from_seed(cls, xp: Xp, seed: Array) -> "Stream":
        if seed.shape != (2,):
            raise invalid(f"seed must have shape [2], not {list(seed.shape)}")
        halves = seed.astype(np.uint64)
        key, high = _encipher(_SEED_KEY, *(halves.tolist() if xp is np else halves))
        return cls(xp, xp.uint64(key), xp.uint64(0), xp.uint64(high))

    def counter_after(self, blocks: Array) -> tuple[Array, Array]:
        low = self.low + blocks
        return low, self.high + (low < blocks).astype(np.uint64)

    def blocks(self, offsets: Array) -> Array:
        """Returns the uint32[n, 4] blocks at a uint64 vector of offsets."""
        if self.xp is not np:
            # Stacking four words instead of two halves makes XLA's code ten times slower.
            halves = self.xp.stack(_encipher(self.key, *self.counter_after(offsets)), -1)
            return jax.lax.bitcast_convert_type(halves, np.uint32).reshape(-1, 4)
        halves = np.empty((len(offsets), 2), np.uint64)
        for start in range(0, len(offsets), _HOST_CHUNK):
            part = slice(start, start + _HOST_CHUNK)
            low, high = self.counter_after(offsets[part])
            if len(low) == _HOST_CHUNK and not DEVICE.get().is_gpu and next(_chunks) >= _UNCOMPILED_CHUNKS:
                halves[part] = _compiled_chunk()(np.uint64(self.key), low, high)
            else:
                halves[part, 0], halves[part, 1] = _encipher(int(self.key), low, high)
        return halves.view(np.uint32)

    def uniform(self, shape: Dims, dtype: DType, first: int = 0) -> Array:
        """Draws uniform numbers. `first` is how many of the stream's numbers to pass over."""
        return self._numbers(
            lambda groups: to_uniform(self.blocks(groups), dtype), shape, dtype, first, _MAX_UNIFORM_AT_ONCE
        )

    def normal(self, shape: Dims, dtype: DType, first: int = 0) -> Array:
        return self._numbers(lambda at: to_normal(self.xp, self.blocks(at), dtype), shape, dtype, first)

    def truncated_normal(self, shape: Dims, dtype: DType, first: int = 0) -> Array:
        return self._numbers(lambda groups: self._truncated(groups, dtype), shape, dtype, first)

    def _numbers(
        self,
        draw: Callable[[Array], Array],
        shape: Dims,
        dtype: DType,
        first: int,
        at_once: int = _MAX_AT_ONCE,
    ) -> Array:
        """Draws numbers in chunks.

        `draw` gives a few numbers for each group, and takes several times their memory to do it.
        """
        xp, size, width = self.xp, per_block(dtype), math.prod(shape[1:])

        def run(start: Array, dims: Dims) -> Array:
            count = math.prod(dims)
            groups = xp.arange(-(-count // size) + 1, dtype=np.uint64) + xp.uint64(start // size)
            drawn = draw(groups).ravel().astype(dtype)
            if is_traced(start):
                return jax.lax.dynamic_slice(drawn, [start % size], [count]).reshape(dims)
            return drawn[start % size :][:count].reshape(dims)

        if xp is np or math.prod(shape) <= at_once:
            return run(first, shape)
        rows = max(1, _MAX_AT_ONCE // width)

        def fill(step: Array, numbers: Array) -> Array:
            row = xp.minimum(step * rows, shape[0] - rows)
            block = run(first + row * width, (rows, *shape[1:]))
            return jax.lax.dynamic_update_slice_in_dim(numbers, block, row, 0)

        return jax.lax.fori_loop(0, -(-shape[0] // rows), fill, xp.zeros(shape, dtype))

    def _truncated(self, groups: Array, dtype: DType) -> Array:
        """Draws truncated normals.

        Each group of outputs is the first normals within two deviations in its own part of the stream.
        """
        xp, size = self.xp, per_block(dtype)
        slots = np.arange(size, dtype=np.int8)

        def draw(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            offsets, kept, filled = state
            for candidate in to_normal(xp, self.blocks(offsets), dtype).T:
                accepted = (abs(candidate) < 2) & (filled < size)
                kept = xp.where(xp.where(accepted, filled, -1)[:, None] == slots, candidate[:, None], kept)
                filled = filled + accepted
            return offsets + 1, kept, filled

        offsets = groups * (64 * size)
        kept, filled = xp.zeros((len(groups), size), _normal_dtype(dtype)), xp.zeros(len(groups), np.int8)
        if xp is np:
            while len(short := np.flatnonzero(filled < size)):
                offsets[short], kept[short], filled[short] = draw(
                    (offsets[short], kept[short], filled[short])
                )
        else:
            _, kept, _ = jax.lax.while_loop(lambda s: (s[2] < size).any(), draw, (offsets, kept, filled))
        return kept

    def bits(self, shape: Dims, dtype: DType) -> Array:
        """Integers over the whole range of the dtype."""
        if dtype.kind not in "iu" or dtype.itemsize < 4:
            raise invalid(f"cannot draw random integers of dtype {dtype}; use one of 32 or 64 bits")
        count = math.prod(shape)
        blocks = self.blocks(self.xp.arange(-(-count // per_block(dtype)), dtype=np.uint64))
        return blocks.ravel().view(dtype)[:count].reshape(shape)

    def integers(self, shape: Dims, minval: Array, maxval: Array) -> Array:
        return in_range(self.bits(shape, np.dtype(f"u{minval.dtype.itemsize}")), minval, maxval)


def in_range(bits: Array, minval: Array, maxval: Array) -> Array:
    """Turns unsigned random bits into integers from `minval` up to `maxval`."""
    if minval.ndim or maxval.ndim:
        raise invalid(f"minval and maxval must be scalars, not of shapes {minval.shape}, {maxval.shape}")
    if bits.size:
        require(minval < maxval, lambda: f"need minval < maxval, got {minval} >= {maxval}")
    low, high = minval.astype(bits.dtype), maxval.astype(bits.dtype)
    return (low + bits % (high - low)).astype(minval.dtype)


def per_block(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 4


def to_uniform(blocks: Array, dtype: DType) -> Array:
    """Floats in [0, 1), a row for each block: the low bits are the mantissa of a number in [1, 2)."""
    if dtype not in _MANTISSA_BITS:
        raise invalid(f"cannot draw random floats of dtype {dtype}; use a float dtype")
    unsigned = np.dtype(f"u{dtype.itemsize}")
    bits = blocks.astype(unsigned, copy=False)
    if dtype == FLOAT64:
        bits = (bits[:, 0::2] << 32) | bits[:, 1::2]
    one = np.ones((), dtype)
    return ((bits & ((1 << _MANTISSA_BITS[dtype]) - 1)) | one.view(unsigned)).view(dtype) - one


def to_normal(xp: Xp, blocks: Array, dtype: DType) -> Array:
    """Returns standard normals by the Box-Muller transform, a row for each block, in at least 32 bits."""
    first, second = to_uniform(blocks, _normal_dtype(dtype)).reshape(-1, 2).T
    radius = xp.sqrt(-2 * xp.log(xp.maximum(first, 1e-7)))
    angle = 2 * np.pi * second
    return xp.stack([radius * xp.sin(angle), radius * xp.cos(angle)], -1).reshape(-1, per_block(dtype))


def _normal_dtype(dtype: DType) -> DType:
    return np.dtype(np.float32) if dtype in _MANTISSA_BITS and dtype != FLOAT64 else dtype
