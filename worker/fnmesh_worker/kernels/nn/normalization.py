"""Batch normalization and local response normalization."""

import math
from typing import Any

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.nn.windows import require_shape
from fnmesh_worker.kernels.numerics import sum_over, widened
from fnmesh_worker.kernels.registry import Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Value, elementwise


class _Channels:
    """Moves between an array and vectors that have an entry for each of its channels."""

    def __init__(self, x: Array, data_format: str) -> None:
        if x.ndim not in (4, 5):
            raise invalid(f"batch normalization needs 4 or 5 dimensions, not shape {x.shape}")
        axis = 1 if data_format.startswith("NC") else x.ndim - 1
        self._others = tuple(other for other in range(x.ndim) if other != axis)
        self._shape = (x.shape[axis],) + (1,) * (x.ndim - 1 - axis)
        self.samples = math.prod(x.shape[other] for other in self._others)

    def check(self, **vectors: Array) -> None:
        for name, vector in vectors.items():
            require_shape(vector, self._shape[:1], name)

    def spread(self, vector: Array) -> Array:
        return vector.reshape(self._shape)

    def sum(self, x: Array) -> Array:
        return sum_over(x, self._others)


@kernel("FusedBatchNorm", "FusedBatchNormV2")
def batch_norm(
    xp: Xp,
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> tuple[Array, ...]:
    channels = _Channels(x, data_format)
    channels.check(scale=scale, offset=offset)
    if not is_training or exponential_avg_factor != 1:
        channels.check(mean=mean, variance=variance)
    elif mean.ndim != 1 or variance.ndim != 1:
        raise invalid(f"mean and variance must be vectors, not of shapes {mean.shape} and {variance.shape}")
    x = widened(x)
    used_mean = channels.sum(x) / channels.samples if is_training else mean
    centred = x - channels.spread(used_mean)
    used_variance = channels.sum(centred * centred) / channels.samples if is_training else variance
    y = centred * channels.spread(scale / xp.sqrt(used_variance + epsilon)) + channels.spread(offset)
    if is_training:
        unbiased = used_variance * (channels.samples / max(channels.samples - 1, 1))
        mean = _moving_average(mean, used_mean, exponential_avg_factor)
        variance = _moving_average(variance, unbiased, exponential_avg_factor)
    return y, mean, variance, used_mean, used_variance


def _moving_average(old: Array, new: Array, factor: float) -> Array:
    # With a factor of 1 the old value may be empty.
    return new if factor == 1 else (1 - factor) * old + factor * new


@kernel("FusedBatchNormV3")
def batch_norm_v3(
    xp: Xp,
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> tuple[Array, ...]:
    results = batch_norm(
        xp,
        x,
        scale,
        offset,
        mean,
        variance,
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    # The last output is scratch space for cuDNN.
    return *results, np.float32(0)


@kernel("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_grad(
    xp: Xp,
    grad: Array,
    x: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    scratch: Array = None,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> tuple[Array, ...]:
    channels = _Channels(x, data_format)
    channels.check(scale=scale, reserve_space_1=mean, reserve_space_2=variance)
    require_shape(grad, x.shape, "y_backprop")
    grad = widened(grad)
    inverse_deviation = 1 / xp.sqrt(variance + epsilon)
    standardized = (widened(x) - channels.spread(mean)) * channels.spread(inverse_deviation)
    scale_grad, offset_grad = channels.sum(grad * standardized), channels.sum(grad)
    if is_training:
        grad = (
            grad
            - (channels.spread(offset_grad) + standardized * channels.spread(scale_grad)) / channels.samples
        )
    unused = np.zeros(0, np.float32)
    return grad * channels.spread(scale * inverse_deviation), scale_grad, offset_grad, unused, unused


class _SymbolicChannels(_Channels):
    """The same for an ONNX form."""

    def check(self, **vectors: Array) -> None:
        for vector in vectors.values():
            values.require_equal(vector.shape, self._shape[:1])

    def spread(self, vector: Array) -> Array:
        return ox.reshape(vector, [vector.shape[0], *self._shape[1:]])

    def sum(self, x: Array) -> Array:
        return ox.total(x, self._others)

    def count(self, dtype: DType) -> Value:
        return ox.cast(ox.from_elements(self.samples), dtype)


@np.errstate(all="ignore")
def _factor_and_shift(
    scale: Value, offset: Value, mean: Value, variance: Value, epsilon: float
) -> tuple[Value, Value]:
    """Returns a normalization as a product and a sum. As constants, they merge into a convolution."""
    vectors = scale, offset, mean, variance
    if any(vector.known is None for vector in vectors):
        factor = scale / elementwise("Sqrt", variance + epsilon)
        return factor, offset - mean * factor
    scales, offsets, means, variances = map(ox.known, vectors)
    factors = scales / np.sqrt(variances + epsilon)
    return values.constant(factors, scale.dtype), values.constant(offsets - means * factors, scale.dtype)


def _batch_norm_form(op: str, scratch: tuple[float, ...]) -> None:
    @onnx_form(op)
    def form(
        x: Value,
        scale: Value,
        offset: Value,
        mean: Value,
        variance: Value,
        *,
        epsilon: float,
        exponential_avg_factor: float,
        data_format: str,
        is_training: bool,
    ) -> tuple[Any, ...]:
        channels = _SymbolicChannels(x, data_format)
        channels.check(scale=scale, offset=offset)
        if not is_training or exponential_avg_factor != 1:
            channels.check(mean=mean, variance=variance)
        values.require(mean.ndim == variance.ndim == 1)
        if not is_training:
            factor, shift = _factor_and_shift(scale, offset, mean, variance, epsilon)
            y = x * channels.spread(factor) + channels.spread(shift)
            return y, mean, variance, mean, variance, *scratch
        count = channels.count(x.dtype)
        used_mean = channels.sum(x) / count
        centred = x - channels.spread(used_mean)
        used_variance = channels.sum(centred * centred) / count
        y = centred * channels.spread(scale / elementwise("Sqrt", used_variance + epsilon)) + channels.spread(
            offset
        )
        unbiased = used_variance * (count / elementwise("Max", count - 1, 1))
        mean = _moving_average(mean, used_mean, exponential_avg_factor)
        variance = _moving_average(variance, unbiased, exponential_avg_factor)
        return y, mean, variance, used_mean, used_variance, *scratch


_batch_norm_form("FusedBatchNorm", ())
_batch_norm_form("FusedBatchNormV2", ())
_batch_norm_form("FusedBatchNormV3", (0,))


def _neighbourhood_sum(xp: Xp, x: Array, radius: int) -> Array:
    if x.ndim != 4 or radius < 0:
        raise invalid(f"LRN needs 4 dimensions and a radius of 0 or more, not shape {x.shape} and {radius}")
    depth = x.shape[-1]
    radius = min(radius, depth)
    padded = xp.pad(x, [(0, 0)] * 3 + [(radius, radius)])
    return sum(padded[..., start : start + depth] for start in range(2 * radius + 1))


@kernel("LRN")
def lrn(xp: Xp, x: Array, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Array:
    x = widened(x)
    return x * (bias + alpha * _neighbourhood_sum(xp, x * x, depth_radius)) ** -beta


@kernel("LRNGrad")
def lrn_grad(
    xp: Xp, grad: Array, x: Array, y: Array, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Array:
    require_shape(grad, x.shape, "input_grads")
    require_shape(y, x.shape, "output_image")
    grad, x = widened(grad), widened(x)
    norm = bias + alpha * _neighbourhood_sum(xp, x * x, depth_radius)
    return grad * norm**-beta - 2 * alpha * beta * x * _neighbourhood_sum(xp, grad * y / norm, depth_radius)
