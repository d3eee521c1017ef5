"""Candidate samplers, which pick the negative classes for sampled softmax and NCE losses.

Each turns random bits into classes as TensorFlow does, so that the same seeds give the same candidates.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.random.philox import Stream, to_uniform
from fnmesh_worker.kernels.random.sequences import SEEDS, SeededSequence, next_stream
from fnmesh_worker.kernels.registry import host_kernel

Sampled = tuple[Tensor, Tensor, Tensor]

# Bounds the search for distinct candidates when some have next to no chance.
_MOST_TRIES = 1 << 24
# A sequence moves on by this many blocks for each candidate.
_BLOCKS_PER_CANDIDATE = 512


@dataclass(frozen=True)
class _Distribution:
    classes: int  # how many can be drawn
    # Makes a class of each pair of uint32 words, but for the few that it rejects.
    pick: Callable[[Tensor], Tensor]
    probability: Callable[[Tensor], Tensor]


def _check_true_classes(true_classes: Tensor, num_true: int) -> None:
    if true_classes.shape[1:] != (num_true,):
        raise invalid(f"true_classes must have shape [batch, {num_true}], not {list(true_classes.shape)}")


def _draw(distribution: _Distribution, stream: Stream, count: int) -> Tensor:
    """Returns the first classes of a stream."""
    blocks = count // 2 + 1
    while len(drawn := distribution.pick(stream.blocks(np.arange(blocks, dtype=np.uint64)).ravel())) < count:
        blocks *= 2
    return drawn[:count].astype(np.int64)


def _draw_distinct(distribution: _Distribution, stream: Stream, count: int) -> tuple[Tensor, int]:
    """Returns the first distinct candidates, and the number of tries that it took to find them."""
    tries = count
    while count <= distribution.classes and tries < max(_MOST_TRIES, 64 * count):
        drawn = _draw(distribution, stream, tries := 2 * tries)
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
    stream = next_stream(np, sequence, _BLOCKS_PER_CANDIDATE * num_sampled)
    if unique:
        candidates, tries = _draw_distinct(distribution, stream, num_sampled)
    else:
        candidates, tries = _draw(distribution, stream, num_sampled), num_sampled

    def expected_count(classes: Tensor) -> Tensor:
        p = distribution.probability(classes)
        return p * tries if tries == num_sampled else -np.expm1(tries * np.log1p(-p))

    return candidates, expected_count(true_classes), expected_count(candidates)


def _is_fair(bits: Tensor, count: int) -> Tensor:
    """Returns which numbers to keep, so that each remainder of a division by `count` is equally likely."""
    return np.asarray(bits >= 2 ** (8 * bits.itemsize) % count)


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
    def pick(words: Tensor) -> Tensor:
        bits = words.view(np.uint64)
        return bits[_is_fair(bits, range_max)] % np.uint64(range_max)

    distribution = _Distribution(range_max, pick, lambda c: np.full(c.shape, 1 / range_max))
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

    def pick(words: Tensor) -> Tensor:
        fractions = to_uniform(words.reshape(-1, 4), np.dtype(np.float64)).ravel()
        return np.asarray((np.exp(fractions * span).astype(np.int64) - 1) % range_max)

    distribution = _Distribution(range_max, pick, lambda c: np.log1p(1 / (c + 1)) / span)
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
    weights = np.concatenate([reserved, ours**distortion]).astype(np.float32)
    if len(weights) != range_max:
        raise invalid(f"range_max is {range_max}, but the unigrams and reserved ids number {len(weights)}")
    total = weights.sum(dtype=np.float64)
    is_bounded = total > 0 and float(weights.max()) * range_max < float(np.finfo(np.float32).max)
    require((weights >= 0) & is_bounded, "unigrams must be finite, not negative and not all 0")
    distribution = _Distribution(
        int(np.count_nonzero(weights)),
        functools.partial(_pick_weighted, *_alias_table(weights.tobytes())),
        lambda c: np.where((c >= 0) & (c < range_max), weights.take(c, mode="clip") / total, 0),
    )
    return _sample(distribution, true_classes, num_true, num_sampled, unique, sequence)


@functools.lru_cache(maxsize=8)
def _alias_table(weight_bytes: bytes) -> tuple[Tensor, Tensor]:
    """Returns, for Walker's alias method, each class's chance to be kept and its substitute."""
    weights = np.frombuffer(weight_bytes, np.float32)
    scaled = (weights * len(weights)).astype(np.float64) / weights.sum(dtype=np.float64)
    chances, aliases = scaled.tolist(), np.arange(len(weights))
    low, high = np.flatnonzero(scaled < 1).tolist(), np.flatnonzero(scaled >= 1).tolist()
    while low and high:
        rare, common = low.pop(), high.pop()
        aliases[rare] = common
        chances[common] -= 1 - chances[rare]
        (low if chances[common] < 1 else high).append(common)
    return np.array(chances, np.float32), aliases


def _pick_weighted(chances: Tensor, aliases: Tensor, words: Tensor) -> Tensor:
    """The second word of a pair picks a class, and the first whether to take its alias."""
    while len(unfair := np.flatnonzero(~_is_fair(words[1::2], len(chances)))):
        words = np.delete(words, 2 * unfair[0] + 1)  # the next word takes its place
    blocks = words[: len(words) // 4 * 4].reshape(-1, 4)
    classes = blocks.ravel()[1::2] % len(chances)
    is_kept = to_uniform(blocks, np.dtype(np.float32)).ravel()[::2] < chances[classes]
    return np.where(is_kept, classes, aliases[classes])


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
