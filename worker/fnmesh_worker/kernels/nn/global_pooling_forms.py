"""The ONNX forms of a mean and a maximum over the whole planes that a convolution gave.

Pooling keeps their layout, and takes a tenth of the time of a reduction. Each function returns None for any
other tensor or axes.
"""

from collections.abc import Sequence

import numpy as np

from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import runtime, values
from fnmesh_worker.onnx.planes import channel_axis
from fnmesh_worker.onnx.values import FLOAT32, Value, emit

_TILE = 8
_FLOAT64 = np.dtype(np.float64)


def max_of_planes(x: Value, axes: Sequence[int], keep_dims: bool) -> Value | None:
    if (planes := _planes_of(x, axes)) is None:
        return None
    # The pooling mishandles NaN and -inf.
    values.require(abs(_pooled("GlobalAveragePool", planes)) < np.inf)
    return _as_reduced(_pooled("GlobalMaxPool", planes), x, axes, keep_dims)


def mean_of_planes(x: Value, axes: Sequence[int], keep_dims: bool) -> Value | None:
    if (planes := _planes_of(x, axes)) is None:
        return None
    count = planes.shape[2] * planes.shape[3]
    if isinstance(count, int) and count <= ox.LONGEST_FLOAT32_SUM:
        return _as_reduced(_pooled("GlobalAveragePool", planes), x, axes, keep_dims)
    if (block := runtime.channel_block()) is None or planes.shape[1] % block != 0:
        return None  # a pooling of tiles is quick only for whole blocks of channels
    # One sum of that many terms might drift. So tiles are pooled first, and their means are added in float64.
    shape = [*planes.shape[:2], *((length + (_TILE - 1)) // _TILE for length in planes.shape[2:])]
    tile = _TILE, _TILE
    means = emit(
        "AveragePool",
        [planes],
        shape,
        kernel_shape=tile,
        strides=tile,
        auto_pad="SAME_UPPER",
        count_include_pad=1,
    )
    sums = ox.reduce("ReduceSum", ox.cast(means, _FLOAT64), [2, 3], keep_dims=True)
    share = _TILE**2 / ox.cast(ox.from_elements(count), _FLOAT64)
    return _as_reduced(ox.cast(sums * share, FLOAT32), x, axes, keep_dims)


def _planes_of(x: Value, axes: Sequence[int]) -> Value | None:
    """Returns a tensor as [batch, channels, height, width], if `axes` are those of its planes."""
    if (image := values.before_squeeze(x)) is not None:
        x, axes = image, [1, *(axis + bool(axis) for axis in axes)]
    if x.dtype != FLOAT32 or x.ndim != 4 or len(axes) != 2 or (channels := channel_axis(x)) is None:
        return None
    order = [0, channels, *sorted(axes)]
    return ox.transpose(x, order) if len(set(order)) == x.ndim else None


def _pooled(op: str, planes: Value) -> Value:
    return emit(op, [planes], [*planes.shape[:2], 1, 1])


def _as_reduced(pooled: Value, x: Value, axes: Sequence[int], keep_dims: bool) -> Value:
    """Returns pooled planes in the shape of the reduction of `x`."""
    if not keep_dims:
        return ox.reshape(pooled, pooled.shape[:2])
    if 1 in axes:  # ONNX Runtime cancels this transpose against that of a convolution after it
        pooled = ox.transpose(pooled, [0, 2, 3, 1])
    return ox.reshape(pooled, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
