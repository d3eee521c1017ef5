"""The range of a quantized tensor, and TensorFlow's ways of converting numbers by it.

TensorFlow converts whole tensors in float32, and some single numbers in float64. A different rounding would
change an integer, so both are kept.
"""

from typing import Any, NamedTuple

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor

# The largest float32 that an int32 can hold.
_HIGHEST_FLOAT = 2147483520


def round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def level_count(dtype: DType) -> int:
    """Returns the number of steps from the lowest integer to the highest."""
    return (1 << 8 * dtype.itemsize) - 1


class Range(NamedTuple):
    """The floats that the lowest and the highest integer stand for, nudged so that zero is exact."""

    low: Any
    high: Any

    @classmethod
    def of(cls, low: Tensor, high: Tensor) -> "Range":
        if low.size != 1 or high.size != 1:
            raise invalid(
                f"min and max must be scalars, but have shapes {list(low.shape)} and {list(high.shape)}"
            )
        return cls(low.flat[0], high.flat[0])

    @classmethod
    def around_zero(cls, *bounds: Any, headroom: int = 1) -> "Range":
        high = np.float32(max(map(abs, bounds)) * headroom)
        return cls(-high, high)

    def step(self, dtype: DType) -> Any:
        return np.float32(np.float64(self.high - self.low) / level_count(dtype))

    def dequantize(self, x: Tensor) -> Any:
        step = self.step(x.dtype)
        low = self.low if self.low == self.high else round_half_away(self.low / step) * step
        return (low - np.float32(np.iinfo(x.dtype).min) * step) + x.astype(np.float32) * step

    def quantize(self, x: Tensor, dtype: DType) -> Tensor:
        limits = np.iinfo(dtype)
        scale = np.float32(
            0 if self.low == self.high else level_count(dtype) / np.float64(self.high - self.low)
        )
        levels = round_half_away(x * scale) - (round_half_away(self.low * scale) - np.float32(limits.min))
        return np.asarray(np.clip(levels, limits.min, min(limits.max, _HIGHEST_FLOAT))).astype(dtype)

    def value_of(self, level: int, dtype: DType) -> Any:
        """Dequantizes one number."""
        if self.low == self.high:
            return self.low
        step = np.float64(self.high - self.low) / level_count(dtype)
        low = round_half_away(self.low / np.float32(step)) * np.float32(step)
        return np.float32(np.float64(low) + (level - np.iinfo(dtype).min) * step)

    def level_of(self, value: float, dtype: DType) -> int:
        """Quantizes one number, which may lie outside the range."""
        if self.low == self.high:
            return int(np.iinfo(dtype).min)
        scale = level_count(dtype) / np.float64(self.high - self.low)
        level = round_half_away(np.float64(value) * scale) - round_half_away(np.float64(self.low) * scale)
        if not abs(level) < 2.0**62:
            raise invalid(f"the range from {self.low} to {self.high} cannot be quantized; give finite bounds")
        return int(level) + int(np.iinfo(dtype).min)

    def clamped_level_of(self, value: float, dtype: DType) -> int:
        limits = np.iinfo(dtype)
        return min(max(self.level_of(value, dtype), limits.min), limits.max)
