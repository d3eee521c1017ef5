"""The geometry of a window that slides over the middle axes of a [batch, ..., channels] array.

A tap is one position in the window. What a tap sees from all the window's stops is a strided slice of the
padded input, and XLA's CPU backend runs arithmetic on such slices far faster than its own windowed ops.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_worker.kernels.registry import Array, Xp

Shape: TypeAlias = tuple[int, ...]
Tap: TypeAlias = tuple[Any, ...]  # an index for each axis of the window, traced inside a loop
Carry = TypeVar("Carry")

# Beyond this many taps, unrolled code takes longer to compile than it is likely to save.
_MOST_UNROLLED_TAPS = 49


@dataclass(frozen=True)
class DataFormat:
    """Converts between an op's `data_format` and the channels-last order in which kernels work."""

    spatial_rank: int
    channels_first: bool = False

    @classmethod
    def of(cls, data_format: str) -> "DataFormat":
        return cls(len(data_format) - 2, data_format.startswith("NC"))

    def ordered(self, values: Sequence[Any], name: str) -> tuple[Any, ...]:
        if len(values) != self.spatial_rank + 2:
            raise invalid(f"{name} must have {self.spatial_rank + 2} dimensions, not {len(values)}")
        return (values[0], *values[2:], values[1]) if self.channels_first else tuple(values)

    def spatial(self, values: Sequence[Any], name: str, neutral: Any = 1) -> tuple[Any, ...]:
        batch, *spatial, channels = self.ordered(values, name)
        if batch != neutral or channels != neutral:
            raise unimplemented(f"{name} must be {neutral} in the batch and channel dimensions: {values}")
        return tuple(spatial)

    def pads(self, padding: str, explicit: Sequence[int]) -> str | tuple[tuple[int, int], ...]:
        if padding != "EXPLICIT":
            if explicit:
                raise invalid(f"explicit_paddings must be empty when padding is {padding}")
            return padding
        pairs = list(zip(explicit[::2], explicit[1::2], strict=True))
        batch, *spatial, channels = self.ordered(pairs, "explicit_paddings")
        if min(explicit) < 0 or any(batch + channels):
            raise invalid(f"explicit_paddings must not be negative, or pad batch or channels: {explicit}")
        return tuple(spatial)

    def inward(self, x: Array, name: str = "the input") -> Array:
        self.ordered(x.shape, name)
        return x.transpose(0, *range(2, x.ndim), 1) if self.channels_first else x

    def outward(self, y: Array) -> Array:
        return y.transpose(0, y.ndim - 1, *range(1, y.ndim - 1)) if self.channels_first else y


@dataclass(frozen=True)
class Window:
    inputs: Shape
    sizes: Shape
    strides: Shape
    dilations: Shape
    pads: tuple[tuple[int, int], ...]
    outputs: Shape

    @classmethod
    def over(
        cls,
        inputs: Shape,
        sizes: Shape,
        strides: Shape,
        padding: str | tuple[tuple[int, int], ...],
        dilations: Shape | None = None,
    ) -> "Window":
        dilations = dilations or (1,) * len(sizes)
        if min(*sizes, *strides, *dilations) < 1:
            raise invalid(
                f"window sizes {sizes}, strides {strides} and dilations {dilations} must be positive"
            )
        pads, outputs = [], []
        for axis, (length, size, stride, dilation) in enumerate(zip(inputs, sizes, strides, dilations)):
            reach = (size - 1) * dilation + 1
            if padding == "SAME":
                missing = max((-(-length // stride) - 1) * stride + reach - length, 0)
                pads.append((missing // 2, missing - missing // 2))
            else:
                pads.append((0, 0) if isinstance(padding, str) else padding[axis])
            # TensorFlow rounds towards zero, so a window that is only a little too large gives no output.
            outputs.append(int((length + sum(pads[-1]) - reach + stride) / stride))
        if min(outputs) < 0:
            raise invalid(f"a window of {sizes} does not fit an input of {inputs}; pad or enlarge the input")
        return cls(inputs, sizes, strides, dilations, tuple(pads), tuple(outputs))

    @property
    def tap_count(self) -> int:
        return math.prod(self.sizes)

    @property
    def reaches(self) -> Shape:
        """How many places lie from the first tap to the last, along each axis."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations))

    @property
    def spans(self) -> Shape:
        """How many places lie from the first stop to the last, along each axis."""
        return tuple((count - 1) * stride + 1 for count, stride in zip(self.outputs, self.strides))

    def along(self, axes: slice) -> "Window":
        return Window(*(values[axes] for values in astuple(self)))

    def output_shape(self, batch: int, channels: int) -> Shape:
        return (batch, *self.outputs, channels)

    def coordinates(self, axis: int) -> Array:
        """Returns the index that each stop and tap along an axis reads. It is out of range in the padding."""
        stops = np.arange(self.outputs[axis]) * self.strides[axis] - self.pads[axis][0]
        return stops[:, None] + np.arange(self.sizes[axis]) * self.dilations[axis]

    def padded(self, x: Array, fill: Any = 0, xp: Xp = jnp) -> Array:
        if not any(map(any, self.pads)):
            return x
        return xp.pad(x, [(0, 0), *self.pads, (0, 0)], constant_values=fill)

    def seen(self, padded: Array, tap: Tap) -> Array:
        """Returns what one tap sees at every stop."""
        starts = [0, *(index * dilation for index, dilation in zip(tap, self.dilations)), 0]
        shape, strides = [padded.shape[0], *self.spans, padded.shape[-1]], [1, *self.strides, 1]
        if not isinstance(tap[0], int):
            padded, starts = lax.dynamic_slice(padded, starts, shape), [0] * len(shape)
        return lax.slice(padded, starts, [start + span for start, span in zip(starts, shape)], strides)

    def placed(self, values: Array, tap: Tap, lengths: Shape) -> Array:
        """Returns zeros of a spatial size, with each stop's value at the place that its `tap` reads."""
        edges = []
        for axis, length in enumerate(lengths):
            first = tap[axis] * self.dilations[axis] - self.pads[axis][0]
            edges.append((first, length - first - self.spans[axis], self.strides[axis] - 1))
        return lax.pad(values, values.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])

    def fold(self, step: Callable[[Carry, Tap], Carry], carry: Carry) -> Carry:
        """Visits the taps in row-major order."""
        if 0 in self.outputs:
            return carry
        if self.tap_count > _MOST_UNROLLED_TAPS:
            return lax.scan(lambda carry, tap: (step(carry, tap), None), carry, self.taps())[0]
        for tap in itertools.product(*map(range, self.sizes)):
            carry = step(carry, tap)
        return carry

    def taps(self) -> Tap:
        """Returns all the taps, as an array of indices for each axis."""
        return np.unravel_index(np.arange(self.tap_count), self.sizes)


def require_shape(x: Array, shape: Shape, name: str) -> None:
    if x.shape != shape:
        raise invalid(f"{name} has shape {x.shape}, but the other inputs imply {shape}")


def as_shape(sizes: Array, name: str) -> Shape:
    if sizes.ndim != 1 or (sizes < 0).any():
        raise invalid(f"{name} must be a vector of sizes, none negative, not {sizes.tolist()}")
    return tuple(sizes.tolist())
