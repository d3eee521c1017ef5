import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.kernels.random import candidates
from tests.kernels.oracle import against_tensorflow, case

TRUE = np.int64([[0, 3], [2, 4], [4, 1]])
SIZES = {"num_true": 2, "num_sampled": 4, "range_max": 5}
UNIGRAMS = {"unigrams": [1.0, 9.0, 4.0, 2.0], "num_reserved_ids": 1, "distortion": 0.5}


def true_counts(outputs):
    return [np.zeros_like(outputs[0]), outputs[1], np.zeros_like(outputs[2])]


def sampler(name, **attrs):
    return case(f"{name}CandidateSampler", TRUE, **{"unique": False, "view": true_counts, **SIZES, **attrs})


CASES = [
    *map(sampler, ["Uniform", "LogUniform", "LearnedUnigram", "ThreadUnsafeUnigram"]),
    sampler("Uniform", unique=True, num_sampled=5, view=lambda outputs: [np.sort(outputs[0])]),
    sampler("Uniform", unique=True, num_sampled=6),
    sampler("FixedUnigram", **UNIGRAMS),
    sampler("FixedUnigram", unigrams=[float(n) for n in range(1, 11)], num_shards=2, shard=1),
    sampler("FixedUnigram", unigrams=[1.0, 2.0]),
    case("AllCandidateSampler", TRUE, num_true=2, num_sampled=5, unique=True),
    case("ComputeAccidentalHits", TRUE, [4, 7, 0, 4, 1], num_true=2),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize(
    ("sample", "attrs"),
    [
        (candidates.uniform, {}),
        (candidates.log_uniform, {}),
        (candidates.fixed_unigram, {**UNIGRAMS, "num_shards": 1, "shard": 0}),
    ],
)
def test_candidates_come_as_often_as_expected(sample, attrs):
    classes = np.arange(5)[None]
    drawn, expected, _ = sample(classes, num_true=5, num_sampled=20_000, unique=False, range_max=5, **attrs)
    assert (abs(np.bincount(drawn, minlength=5) - expected) <= 7 * np.sqrt(expected)).all()


def test_unique_candidates_have_expected_counts_for_a_whole_number_of_tries():
    drawn, _, expected = candidates.uniform(TRUE, num_true=2, num_sampled=90, unique=True, range_max=100)
    tries = np.log1p(-expected[0]) / np.log1p(-0.01)
    assert len(set(drawn)) == 90
    assert tries > 90
    assert tries == pytest.approx(round(tries))


@pytest.mark.parametrize("unique", [False, True])
def test_seeded_samplers_draw_the_candidates_that_tensorflow_does(mesh, unique):
    unigrams = np.random.default_rng(0).integers(0, 50, 99).astype(float).tolist()
    weights = {"unigrams": unigrams, "num_reserved_ids": 1, "distortion": 0.75}

    @tf.function
    def draw():
        common = np.array([[1], [5]]), 1, 25, unique
        return [
            tf.random.uniform_candidate_sampler(*common, 100, seed=1),
            tf.random.uniform_candidate_sampler(*common, 3 << 61, seed=2),  # which rejects many numbers
            tf.random.log_uniform_candidate_sampler(*common, 100, seed=3),
            tf.random.fixed_unigram_candidate_sampler(*common, 100, seed=4, **weights),
        ]

    ours = mesh.function(draw)
    for _ in range(3):
        for got, want in zip(tf.nest.flatten(ours()), tf.nest.flatten(draw()), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5 * want.dtype.is_floating)
