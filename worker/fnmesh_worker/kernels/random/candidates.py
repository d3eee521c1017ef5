"""Candidate samplers, which pick the negative classes for sampled softmax and NCE losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.random.sequences import SEEDS, SeededSequence, next_stream
from fnmesh_worker.kernels.registry import host_kernel

Sampled = tuple[Tensor, Tensor, Tensor]

# Bounds the search for distinct candidates when some have next to no chance.
_MOST_TRIES = 1 << 24


@dataclass(frozen=True)
class _Distribution:
    classes: int  # how many can be drawn
    quantile: Callable[[Tensor], Tensor]
    probability: Callable[[Tensor], Tensor]


def _check_true_classes(true_classes: Tensor, num_true: int) -> None:
    if true_classes.shape[1:] != (num_true,):
        raise invalid(f"true_classes must have shape [batch, {num_true}], not {list(true_classes.shape)}")


def _draw_distinct(distribution: _Distribution, rng: np.random.Generator, count: int) -> tuple[Tensor, int]:
    """Returns the first distinct candidates, and the number of tries that it took to find them."""
    drawn = np.empty(0, np.int64)
    while count <= distribution.classes and len(drawn) < max(_MOST_TRIES, 64 * count):
        drawn = np.append(drawn, distribution.quantile(rng.random(len(drawn) + count)).astype(np.int64))
        firsts = np.sort(np.unique(drawn, return_index=True)[1])[:count]
        if len(firsts) == count:
            return drawn[firsts], int(firsts[-1]) + 1
    raise invalid(f"too few classes are likely to give {count} unique candidates; lower num_sampled")


def _sample(
    distribution: _Distribution,
    true_classes: Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    sequence: SeededSequence | None,
) -> Sampled:
    _check_true_classes(true_classes, num_true)
    rng = np.random.default_rng(next_stream(np, sequence, 1).bits((4,), np.dtype(np.uint32)))
    if unique:
        candidates, tries = _draw_distinct(distribution, rng, num_sampled)
    else:
        candidates, tries = distribution.quantile(rng.random(num_sampled)).astype(np.int64), num_sampled

    def expected_count(classes: Tensor) -> Tensor:
        p = distribution.probability(classes)
        return p * tries if tries == num_sampled else -np.expm1(tries * np.log1p(-p))

    return candidates, expected_count(true_classes), expected_count(candidates)


# The learned samplers start out uniform, and stay so here: a kernel remembers nothing between calls.
@host_kernel(
    "UniformCandidateSampler",
    "LearnedUnigramCandidateSampler",
    "ThreadUnsafeUnigramCandidateSampler",
    ignores=SEEDS,
)
def uniform(
    true_classes: Tensor,
    *,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    sequence: SeededSequence | None = None,
) -> Sampled:
    distribution = _Distribution(
        range_max, lambda u: u * range_max, lambda c: np.full(c.shape, 1 / range_max)
    )
    return _sample(distribution, true_classes, num_true, num_sampled, unique, sequence)


@host_kernel("LogUniformCandidateSampler", ignores=SEEDS)
def log_uniform(
    true_classes: Tensor,
    *,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    sequence: SeededSequence | None = None,
) -> Sampled:
    span = np.log1p(range_max)
    distribution = _Distribution(
        range_max, lambda u: np.expm1(u * span) % range_max, lambda c: np.log1p(1 / (c + 1)) / span
    )
    return _sample(distribution, true_classes, num_true, num_sampled, unique, sequence)


@host_kernel("FixedUnigramCandidateSampler", ignores=SEEDS)
def fixed_unigram(
    true_classes: Tensor,
    *,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    distortion: float,
    num_reserved_ids: int,
    num_shards: int,
    shard: int,
    unigrams: Sequence[float],
    sequence: SeededSequence | None = None,
) -> Sampled:
    reserved = np.zeros(len(range(shard, num_reserved_ids, num_shards)))
    ours = np.array(unigrams)[(shard - len(reserved)) % num_shards :: num_shards]
    weights = np.concatenate([reserved, ours**distortion])
    if len(weights) != range_max:
        raise invalid(f"range_max is {range_max}, but the unigrams and reserved ids number {len(weights)}")
    totals = weights.cumsum()
    require((weights >= 0) & (0 < totals[-1] < np.inf), "unigrams must be finite, not negative and not all 0")
    distribution = _Distribution(
        int(np.count_nonzero(weights)),
        lambda u: np.searchsorted(totals, u * totals[-1], side="right"),
        lambda c: np.where((c >= 0) & (c < range_max), weights.take(c, mode="clip") / totals[-1], 0),
    )
    return _sample(distribution, true_classes, num_true, num_sampled, unique, sequence)


@host_kernel("AllCandidateSampler", ignores=(*SEEDS, "unique"))
def all_candidates(true_classes: Tensor, *, num_true: int, num_sampled: int) -> Sampled:
    _check_true_classes(true_classes, num_true)
    return np.arange(num_sampled), np.ones(true_classes.shape), np.ones(num_sampled)


@host_kernel("ComputeAccidentalHits", ignores=SEEDS)
def accidental_hits(true_classes: Tensor, candidates: Tensor, *, num_true: int) -> Sampled:
    _check_true_classes(true_classes, num_true)
    if candidates.ndim != 1:
        raise invalid(f"sampled_candidates must be a vector, not of shape {list(candidates.shape)}")
    rows, columns = np.nonzero(np.isin(true_classes, candidates))
    order = np.argsort(candidates, kind="stable")
    last_positions = order[np.searchsorted(candidates[order], true_classes[rows, columns], side="right") - 1]
    return rows, last_positions, np.full(len(rows), np.finfo(np.float32).min)
