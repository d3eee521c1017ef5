"""Combines an image with a number for each of its few channels, as the normalization of a photograph does.

ONNX Runtime would take 10 ns for each pixel to broadcast so short a vector. A row of them is far faster.
"""

from collections.abc import Callable

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.planes import channel_axis
from fnmesh_worker.onnx.values import Value

_MOST_CHANNELS, _NARROWEST = 4, 16


def by_rows(combine: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    return combine(_as_row(x, y), _as_row(y, x))


def _as_row(vector: Value, images: Value) -> Value:
    """Returns a vector repeated for a row of pixels, or as it is if these are no such vector and images."""
    if vector.dims is None or images.dims is None or images.ndim < 3 or not 0 < vector.ndim <= images.ndim:
        return vector
    width, channels = images.shape[-2:]
    is_short = isinstance(channels, int) and 1 < channels <= _MOST_CHANNELS
    is_wide = not isinstance(width, int) or width >= _NARROWEST
    is_vector = vector.shape[-1] == channels and all(size == 1 for size in vector.shape[-3:-1])
    # The planes of a convolution are no trouble, and it may take the vector into its own weights.
    if is_short and is_wide and is_vector and channel_axis(images) is None:
        return arrays.broadcast_to(vector, [*vector.shape[:-2], width, channels])
    return vector
