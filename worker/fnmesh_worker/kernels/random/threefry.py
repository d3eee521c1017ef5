"""The ThreeFry2x32 generator, and the way XLA turns its bits into numbers. TensorFlow has it only in XLA.

ThreeFry enciphers a 64-bit counter into two 32-bit words. Which elements get the two words of a block depends
on the shape that is asked for.
"""

import math
from dataclasses import dataclass

import jax.scipy.special
import numpy as np
import scipy.special

from fnmesh_protos.dtypes import BFLOAT16, DType
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.numerics import limits
from fnmesh_worker.kernels.random.philox import Dims, in_range
from fnmesh_worker.kernels.registry import Array, Xp

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_UINT32, _FLOAT32 = np.dtype(np.uint32), np.dtype(np.float32)
_TRUNCATED_MASS = math.erf(math.sqrt(2))  # of a normal distribution, within two deviations


def _halves(word: Array) -> list[Array]:
    return [word.astype(np.uint32), (word >> 32).astype(np.uint32)]


def _encipher(key: Array, counters: Array) -> tuple[Array, Array]:
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    a, b = (half + own for half, own in zip(_halves(counters), keys))
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << distance | b >> (32 - distance)) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def _paired(shape: Dims) -> tuple[Dims, int]:
    """Returns a shape in which pairs of elements have an axis of their own, and that axis.

    The pairs lie along the first axis of even size, or else along the longest.
    """
    if not shape:
        return (2,), 0
    axis = next((axis for axis, size in enumerate(shape) if size % 2 == 0), shape.index(max(shape)))
    return (*shape[:axis], -(-shape[axis] // 2), 2, *shape[axis + 1 :]), axis + 1


def _unpaired(xp: Xp, first: Array, second: Array, shape: Dims) -> Array:
    if not shape:
        return first.reshape(())
    paired, axis = _paired(shape)
    both = xp.stack([x.reshape(paired[:axis] + paired[axis + 1 :]) for x in (first, second)], axis)
    merged = both.reshape(*shape[: axis - 1], 2 * paired[axis - 1], *shape[axis:])
    return merged[tuple(map(slice, shape))]


def _drawn_as(dtype: DType) -> DType:
    if dtype != BFLOAT16 and dtype.kind != "f":
        raise invalid(f"cannot draw random floats of dtype {dtype}; use a float dtype")
    return _FLOAT32 if dtype == BFLOAT16 else dtype


@dataclass
class ThreeFry:
    """A key and a counter, each a uint64 scalar. Drawing moves the counter on."""

    xp: Xp
    key: Array
    counter: Array

    def _blocks(self, count: int) -> tuple[Array, Array]:
        first, self.counter = self.counter, self.counter + np.uint64(count)
        return _encipher(self.key, first + self.xp.arange(count, dtype=np.uint64))

    def bits(self, shape: Dims, dtype: DType) -> Array:
        if dtype.kind not in "iu":
            raise invalid(f"cannot draw random bits of dtype {dtype}; use an integer dtype")
        if dtype.itemsize == 8:
            low, high = (word.astype(np.uint64) for word in self._blocks(math.prod(shape)))
            return (low | high << 32).reshape(shape).astype(dtype)
        return _unpaired(self.xp, *self._blocks(math.prod(_paired(shape)[0]) // 2), shape).astype(dtype)

    def integers(self, shape: Dims, minval: Array, maxval: Array) -> Array:
        return in_range(self.bits(shape, np.dtype(f"u{minval.dtype.itemsize}")), minval, maxval)

    def _uniform(self, shape: Dims, dtype: DType) -> Array:
        """The mantissa is the high bits of a word, except that float16 takes the low ones."""
        digits, bits = limits(dtype).nmant, self.bits(shape, np.dtype(f"u{dtype.itemsize}"))
        mantissa = (
            bits & ((1 << digits) - 1) if dtype == np.float16 else bits >> (8 * dtype.itemsize - digits)
        )
        return mantissa.astype(dtype) * dtype.type(2.0**-digits)

    def uniform(self, shape: Dims, dtype: DType) -> Array:
        return _narrowed(self._uniform(shape, _drawn_as(dtype)), dtype)

    def normal(self, shape: Dims, dtype: DType) -> Array:
        """Draws standard normals by the Box-Muller transform."""
        xp, (paired, axis), real = self.xp, _paired(shape), _drawn_as(dtype)
        first, second = xp.moveaxis(self._uniform(paired, real), axis, 0)
        radius = xp.sqrt(-2 * xp.log(xp.maximum(first, real.type(np.float32(1e-7)))))
        angle = real.type(2 * np.pi) * second
        return _narrowed(_unpaired(xp, radius * xp.sin(angle), radius * xp.cos(angle), shape), dtype)

    def truncated_normal(self, shape: Dims, dtype: DType) -> Array:
        """Draws normals within two deviations, by inverting their distribution function."""
        erfinv = scipy.special.erfinv if self.xp is np else jax.scipy.special.erfinv
        real = _drawn_as(dtype)
        uniform = self._uniform(shape, real).astype(np.promote_types(real, _FLOAT32))
        drawn = self.xp.clip(math.sqrt(2) * erfinv(_TRUNCATED_MASS * (2 * uniform - 1)), -2, 2)
        return _narrowed(drawn.astype(real), dtype)


def _narrowed(x: Array, dtype: DType) -> Array:
    """Cuts float32 to bfloat16. Rounding could make 1 of a number below it."""
    return (x.view(_UINT32) >> 16).astype(np.uint16).view(BFLOAT16) if dtype == BFLOAT16 else x
