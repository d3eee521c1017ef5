import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.random import distributions
from fnmesh_worker.kernels.random.philox import Stream
from fnmesh_worker.kernels.random.sequences import next_stream
from fnmesh_worker.kernels.registry import KERNELS
from tests.kernels.oracle import Var, against_tensorflow, case, normal, uniform

SEED = [7, -3]
# The counter is about to carry into its high half.
KEY = (np.uint64([0xFEDCBA9876543210]), np.uint64([2**64 - 2, 5]), 1)
STATE = Var(np.int64([-2, 5, -77]))
FLOATS = [tf.float16, tf.bfloat16, tf.float64]
RATES = np.float32([0, 0.3, 1, 4, 9.9, 10, 55, 1e4])
COUNTS = np.float32([[0], [7], [30], [1000]])
PROBS = np.float32([0, 0.1, 0.5, 0.8, 1, np.nan])
# Normal, uniform and exponential proposals, each also mirrored.
LOWS = np.float32([-3, -np.inf, 0.2, -0.7, 3, -np.inf])
HIGHS = np.float32([3, 1, 0.7, -0.2, np.inf, -2])


def shapes(outputs):
    return [np.zeros_like(output) for output in outputs]


CASES = [
    case("StatelessRandomGetAlg"),
    case("StatelessRandomGetKeyCounter", SEED),
    case("StatelessRandomGetKeyCounter", np.int64([2**40, -(2**50)])),
    case("StatelessRandomGetKeyCounterAlg", SEED),
    case("StatelessRandomUniform", [3, 3], SEED, tolerance=0),
    case("StatelessRandomUniformV2", [3, 3], *KEY, tolerance=0),
    case("StatelessRandomUniformV2", [40_000], *KEY[:2], 3, tolerance=0),
    # These two are drawn in blocks.
    case("StatelessRandomUniformV2", [4201, 1001], *KEY, tolerance=0),
    case("StatelessRandomNormalV2", [301, 1001], *KEY),
    *(case("StatelessRandomUniformV2", [7], *KEY, dtype=dtype, tolerance=0) for dtype in FLOATS),
    case("StatelessRandomUniformV2", [2], *KEY[:2], 9),
    case("StatelessRandomUniformV2", [0, 2], *KEY),
    case("StatelessRandomUniformV2", [-1], *KEY),
    case("StatelessRandomNormal", [3, 3], SEED),
    case("StatelessRandomNormalV2", [999], *KEY),
    *(case("StatelessRandomNormalV2", [7], *KEY, dtype=dtype) for dtype in FLOATS),
    case("StatelessTruncatedNormal", [3, 3], SEED),
    case("StatelessTruncatedNormalV2", [99_999], *KEY),
    case("StatelessTruncatedNormalV2", [0], *KEY),
    *(case("StatelessTruncatedNormalV2", [301], *KEY, dtype=dtype) for dtype in (tf.float16, tf.float64)),
    case("StatelessRandomUniformFullInt", [3, 3], SEED, dtype=tf.int32),
    case("StatelessRandomUniformFullIntV2", [7], *KEY),
    case("StatelessRandomUniformInt", [3, 3], SEED, -5, 90),
    case("StatelessRandomUniformInt", [3], SEED, 4, 4),
    case("StatelessRandomUniformInt", [0], SEED, 4, 4),
    case("StatelessRandomUniformIntV2", [9], *KEY, -(2**31), 2**31 - 1),
    case("StatelessRandomUniformIntV2", [9], *KEY, np.int64(-(2**62)), np.int64(2**62 + 5)),
    case("StatelessMultinomial", normal(3, 11), 5, SEED),
    case("StatelessMultinomial", [[0, -np.inf, np.nan, 1], [-np.inf] * 4], 9, SEED, output_dtype=tf.int32),
    case("StatelessRandomGammaV2", [40, 8], SEED, RATES),
    case("StatelessRandomGammaV3", [300, 8], *KEY, RATES.astype(np.float64)),
    case("StatelessRandomPoisson", [300, 8], SEED, RATES, dtype=tf.int32),
    case("StatelessRandomBinomial", [60, 4, 6], SEED, COUNTS, PROBS, dtype=tf.float32),
    case("StatelessParameterizedTruncatedNormal", [9, 6], SEED, 0.1, 1.1, LOWS, HIGHS),
    case("StatelessParameterizedTruncatedNormal", [9, 6], SEED, *map(np.float64, (0, 1, LOWS, HIGHS))),
    case("StatelessParameterizedTruncatedNormal", [2], SEED, 0.0, 1.0, 2.0, 1.0),
    case("RandomGammaGrad", uniform(3, 4, low=0.1, high=9), uniform(4, high=9), tolerance=1e-4),
    case("RandomGammaGrad", [1.0, 0, -1, 1, 1], [0.0, 1, 1, -1, np.nan]),
    case("RngReadAndSkip", STATE, 1, np.uint64(9)),
    case("RngSkip", STATE, 1, 9),
    case("StatefulUniform", STATE, 1, [2, 3], tolerance=0),
    case("StatefulStandardNormalV2", STATE, 1, [2, 3]),
    case("StatefulTruncatedNormal", STATE, 1, [2, 3]),
    case("StatefulUniformFullInt", STATE, 1, [2, 3]),
    case("StatefulUniformInt", STATE, 1, [2, 3], 3, 50),
    case("StatefulRandomBinomial", STATE, 1, [5, 4, 5], COUNTS, PROBS[:5]),
    case("RandomUniform", [2, 3], dtype=tf.float16, seed=1, view=shapes),
    case("RandomStandardNormal", [2, 3], dtype=tf.float32, view=shapes),
    case("TruncatedNormal", [2, 3], dtype=tf.float64, view=shapes),
    case("NonDeterministicInts", [2, 3], view=shapes),
    case("RandomUniformInt", [2, 3], 4, 5),
    case("Multinomial", [[0, -np.inf], [-np.inf, 3]], 4),
    case("RandomGamma", [2, 3], RATES, view=shapes),
    case("RandomPoissonV2", [2, 3], RATES, view=shapes),
    case("ParameterizedTruncatedNormal", [3, 2, 4], [10.0, 20, 30], 0.01, 0.0, 99.0, view=np.round),
]
test_matches_tensorflow = against_tensorflow(CASES)

# Old graphs have this, but TensorFlow no longer runs it.
ALSO_TESTED = {"RandomPoisson"}

SHAPE = np.int32([5000])


def assert_distributed_as(samples, distribution):
    # These odds of a false alarm still catch an error of 0.05 in the distribution function.
    assert stats.kstest(np.asarray(samples), distribution.cdf).pvalue > 1e-9


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (Stream.uniform, stats.uniform()),
        (Stream.normal, stats.norm()),
        (Stream.truncated_normal, stats.truncnorm(-2, 2)),
    ],
)
def test_fresh_streams_differ_and_have_the_right_distribution(draw, distribution):
    def twice(xp):
        return [draw(next_stream(xp, None, 0), (5000,), np.dtype(np.float32)) for _ in range(2)]

    def traced(entropy):
        with checks.tracing(entropy):
            return twice(jnp)

    compiled = jax.jit(traced)
    draws = [*twice(np), *compiled(checks.new_entropy()), *compiled(checks.new_entropy())]
    for samples in draws:
        assert_distributed_as(samples, distribution)
    assert abs(np.corrcoef(draws) - np.eye(6)).max() < 0.1


@pytest.mark.parametrize("alpha", [0.2, 1.0, 7.0])
def test_gamma_distribution(alpha):
    assert_distributed_as(distributions.gamma_from_sequence(SHAPE, np.array(alpha)), stats.gamma(alpha))


def test_poisson_means():
    samples = KERNELS["RandomPoisson"].function(SHAPE, RATES)
    assert (abs(samples.mean(0) - RATES) <= 7 * np.sqrt(RATES / len(samples))).all()


def test_large_bounded_normals_have_the_right_distribution():
    shape = np.int32([len(LOWS), 5000])
    rows = distributions.bounded_normal_from_sequence(shape, np.float32(0), np.float32(1), LOWS, HIGHS)
    for row, low, high in zip(rows, LOWS, HIGHS):
        assert_distributed_as(row, stats.truncnorm(low, high))


def test_parameters_that_no_proposal_can_meet_give_nan():
    with np.errstate(all="ignore"):
        assert np.isnan(distributions.gamma_from_sequence(SHAPE, np.float32([-1, np.nan]))).all()
        assert np.isnan(distributions.poisson_from_sequence(SHAPE, np.float32([np.nan]))).all()
