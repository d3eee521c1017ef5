"""Joins arrays into one buffer on a GPU, so that they reach the host in one transfer."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import Tensor

# A larger array takes long enough to be worth a transfer of its own, and its copy would take memory.
_LARGEST_BYTES = 16 << 20


class Bundle:
    """The layout of one such buffer. Each array has a number."""

    def __init__(self) -> None:
        self._layout: list[tuple[int, tuple[int, ...], DType]] = []

    def pack(self, arrays: Mapping[int, Any]) -> Any:
        """Returns the buffer for traced arrays, or None if it would save nothing."""
        fitting = [item for item in arrays.items() if 0 < item[1].nbytes <= _LARGEST_BYTES]
        if len(fitting) < 2:
            return None
        fitting.sort(key=lambda item: -item[1].dtype.itemsize)  # so that each is aligned
        self._layout = [(number, x.shape, x.dtype) for number, x in fitting]
        return jnp.concatenate([x.ravel().view(np.uint8) for _, x in fitting])

    def __contains__(self, number: int) -> bool:
        return any(number == own for own, _, _ in self._layout)

    def unpack(self, buffer: Any) -> dict[int, Tensor]:
        found, rest = {}, np.asarray(buffer)
        for number, shape, dtype in self._layout:
            own, rest = np.split(rest, [math.prod(shape) * dtype.itemsize])
            found[number] = own.view(dtype).reshape(shape)
        return found
