"""Samplers that use a varying amount of a random stream, drawing the numbers that TensorFlow's do.

TensorFlow gives each output its own stretch of the stream, here called a lane. All the lanes advance
together in NumPy, and each drops out when it has its sample.
"""

import math
from collections.abc import Callable

import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.random.philox import FLOAT64, Stream, to_normal, to_uniform

_LANE_BLOCKS = 256
_BINOMIAL_INVERSION_BLOCKS = 42
# TensorFlow splits more outputs than about this among its threads, and the numbers depend on the split.
_MOST_UNSPLIT_OUTPUTS = 1024

Draw = Callable[[Tensor], Tensor]


class _Lanes:
    def __init__(self, stream: Stream, count: int, blocks_apart: Tensor | int = _LANE_BLOCKS) -> None:
        self._stream = stream
        self._offsets = (np.arange(count) * blocks_apart).astype(np.uint64)
        self.uniform = self._buffered(lambda blocks: to_uniform(blocks, FLOAT64))
        self.normal = self._buffered(lambda blocks: to_normal(np, blocks, FLOAT64))

    def _buffered(self, convert: Draw) -> Draw:
        """Returns a function that draws a number for each of some lanes.

        A block holds two, used last first.
        """
        spare = np.full(len(self._offsets), np.nan)

        def draw(lanes: Tensor) -> Tensor:
            values = spare[lanes]
            empty = np.isnan(values)
            refilled = lanes[empty]
            spare[lanes] = np.nan
            if len(refilled):
                spare[refilled], values[empty] = convert(self._stream.blocks(self._offsets[refilled])).T
                self._offsets[refilled] += 1
            return values

        return draw


def _by_lane(shape: tuple[int, ...], *parameters: Tensor) -> list[Tensor]:
    """Returns the parameters for each lane. The samples for one set of parameters have adjacent lanes."""
    batch = np.broadcast_shapes(*(parameter.shape for parameter in parameters))
    if len(batch) > len(shape) or shape[len(shape) - len(batch) :] != batch:
        raise invalid(f"shape {list(shape)} must end with the shape of the parameters, {list(batch)}")
    samples = math.prod(shape[: len(shape) - len(batch)])
    return [np.broadcast_to(parameter, batch).repeat(samples) for parameter in parameters]


def _from_lanes(values: Tensor, shape: tuple[int, ...], *parameters: Tensor) -> Tensor:
    sets = np.broadcast(*parameters).size
    return (values.reshape(sets, -1).T if sets else values).reshape(shape)


def gamma(stream: Stream, shape: tuple[int, ...], alphas: Tensor) -> Tensor:
    """Draws by Marsaglia and Tsang's method. Below 1, a sample for alpha + 1 is scaled down."""
    [alpha] = _by_lane(shape, alphas.astype(np.float64))
    lanes, samples = _Lanes(stream, len(alpha)), np.full(len(alpha), np.nan)
    exponential = np.flatnonzero(alpha == 1)
    samples[exponential] = -np.log1p(-lanes.uniform(exponential))
    d = alpha + np.where(alpha < 1, 2 / 3, -1 / 3)
    pending = (alpha != 1) & (d > 0)
    while len(at := np.flatnonzero(pending)):
        x = lanes.normal(at)
        v = (1 + x / (3 * np.sqrt(d[at]))) ** 3
        at, x, v = at[v > 0], x[v > 0], v[v > 0]
        u = lanes.uniform(at)
        samples[at] = d[at] * v
        pending[at] = ~((u < 1 - 0.0331 * x**4) | (np.log(u) < x * x / 2 + d[at] * (1 - v + np.log(v))))
    small = np.flatnonzero(alpha < 1)
    samples[small] *= lanes.uniform(small) ** (1 / alpha[small])
    return _from_lanes(samples, shape, alphas)


def poisson(stream: Stream, shape: tuple[int, ...], rates: Tensor) -> Tensor:
    """Draws by Knuth's product of uniforms for low rates, and by Hormann's transformed rejection for the
    rest.
    """
    from scipy.special import gammaln

    [rate] = _by_lane(shape, rates.astype(np.float64))
    lanes, samples = _Lanes(stream, len(rate)), np.where(rate < 10, 0, rate)
    at = np.flatnonzero(rate < 10)
    product = np.ones(len(at))
    while len(at):
        product *= lanes.uniform(at)
        more = product > np.exp(-rate[at])
        at, product = at[more], product[more]
        samples[at] += 1

    at = np.flatnonzero((rate >= 10) & np.isfinite(rate))
    while len(at):
        u, v, mean = lanes.uniform(at) - 0.5, lanes.uniform(at), rate[at]
        margin = 0.5 - abs(u)
        b = 0.931 + 2.53 * np.sqrt(mean)
        a = -0.059 + 0.02483 * b
        samples[at] = k = np.floor((2 * a / margin + b) * u + mean + 0.43)
        surely = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        possible = (k >= 0) & ((margin >= 0.013) | (v <= margin))
        height = np.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b))
        at = at[~(surely | possible & (height <= k * np.log(mean) - mean - gammaln(k + 1)))]
    return _from_lanes(samples, shape, rates)


def binomial(stream: Stream, shape: tuple[int, ...], counts: Tensor, probs: Tensor) -> Tensor:
    """Counts the rarer outcome: by geometric waits if few are expected, else by transformed rejection."""
    from scipy.special import betaln

    count, prob = _by_lane(shape, counts, probs)
    rarer = np.minimum(prob, 1 - prob)
    many = count * rarer >= 10
    count, rarer = count.astype(np.float64), rarer.astype(np.float64)
    lanes = _Lanes(stream, len(count), np.where(many, _LANE_BLOCKS, _BINOMIAL_INVERSION_BLOCKS))
    samples = np.where(np.isnan(count + rarer), np.nan, 0)
    uncertain = (count > 0) & (rarer > 0)

    at = np.flatnonzero(uncertain & ~many)
    trials = np.zeros(len(at))
    while len(at):
        trials += np.ceil(np.log(lanes.uniform(at)) / np.log1p(-rarer[at]))
        more = trials <= count[at]
        at, trials = at[more], trials[more]
        samples[at] += 1

    at = np.flatnonzero(uncertain & many)
    while len(at):
        u, v, n, p = lanes.uniform(at) - 0.5, lanes.uniform(at), count[at], rarer[at]
        margin, deviation, mode = 0.5 - abs(u), np.sqrt(n * p * (1 - p)), np.floor((n + 1) * p)
        b = 1.15 + 2.53 * deviation
        a = -0.0873 + 0.0248 * b + 0.01 * p
        samples[at] = k = np.floor((2 * a / margin + b) * u + n * p + 0.5)
        surely = (margin >= 0.07) & (v <= 0.92 - 4.2 / b)
        height = np.log(v * (2.83 + 5.1 / b) * deviation / (a / margin**2 + b))
        limit = betaln(mode + 1, n - mode + 1) - betaln(k + 1, n - k + 1) + (k - mode) * np.log(p / (1 - p))
        at = at[~(surely | (k >= 0) & (k <= n) & (height <= limit))]
    samples = np.where(count <= 0, 0, np.where(prob > 0.5, count - samples, samples))
    return _from_lanes(samples, shape, counts, probs)


def truncated_normal(stream: Stream, shape: tuple[int, ...], *parameters: Tensor) -> Tensor:
    """Samples for means, deviations, and lower and upper bounds."""
    mean, deviation, low, high = _by_lane(shape, *(parameter.astype(np.float64) for parameter in parameters))
    require(
        (deviation > 0) & (low < high) & (np.isfinite(low) | np.isfinite(high)),
        "a truncated normal needs stddev > 0, minval < maxval and at least one finite bound",
    )
    # Mirrored where need be, the lower bound is finite and the upper one is not below the mean.
    scale = np.where(np.isinf(low) | (high < mean), -deviation, deviation)
    bounds = np.sort([(low - mean) / scale, (high - mean) / scale], axis=0)
    require(
        np.isfinite(bounds[0]) & np.isfinite(deviation), "a truncated normal needs a finite mean and stddev"
    )
    if 0 < len(mean) <= _MOST_UNSPLIT_OUTPUTS:
        each = len(mean) // np.broadcast(*parameters).size
        standard = _truncated_in_turn(stream, bounds[:, ::each], each, parameters[0].dtype)
    else:
        standard = _truncated_by_inversion(stream, *bounds)
    return _from_lanes((standard * scale + mean).clip(low, high), shape, *parameters)


def _truncated_by_inversion(stream: Stream, low: Tensor, high: Tensor) -> Tensor:
    from scipy.special import log_ndtr, ndtri_exp

    u = stream.uniform((len(low),), FLOAT64)
    samples: Tensor = -ndtri_exp(np.logaddexp(log_ndtr(-low) + np.log1p(-u), log_ndtr(-high) + np.log(u)))
    return samples


def _truncated_in_turn(stream: Stream, bounds: Tensor, each: int, dtype: DType) -> Tensor:
    """Draws truncated normals for one pair of bounds after another.

    There are no lanes here: each pair of bounds takes up the stream where the last one left it.
    """
    samples, offset = [], 0
    for low, high in bounds.T:
        wanted = each
        while wanted:
            blocks = stream.blocks(np.arange(offset, offset + 2 * wanted + 8, dtype=np.uint64))
            proposals, accepted = _propose(blocks, low, high, dtype)
            steps, columns = (index[:wanted] for index in np.nonzero(accepted))
            samples.append(proposals[steps, columns])
            wanted -= len(steps)
            offset += len(blocks) if wanted else (int(steps[-1]) + 1) * len(blocks) // len(proposals)
    return np.concatenate(samples)


def _propose(blocks: Tensor, low: float, high: float, dtype: DType) -> tuple[Tensor, Tensor]:
    """Returns Robert's normal, uniform or exponential proposals and which are accepted, a row for
    each step.
    """
    if (low < -1.3 and high >= 0) or (high > 1.3 and low <= 0):
        z = to_normal(np, blocks, dtype).astype(dtype)
        return z, (z >= low) & (z <= high)
    u = to_uniform(blocks, dtype).astype(np.float64)
    rate = (low + np.hypot(low, 2)) / 2
    if high - low < np.exp(0.5 - low / (2 * rate)) / rate:
        z = u[0::2] * (high - low) + low
        return z, u[1::2] <= np.exp((max(low, 0) - z) * (max(low, 0) + z) / 2)
    excess = -np.log(u[:, 0::2]) / rate
    return low + excess, (u[:, 1::2] <= np.exp(-((1 / rate - excess) ** 2) / 2)) & (excess < high - low)
