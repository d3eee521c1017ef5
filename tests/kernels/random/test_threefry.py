"""TensorFlow has ThreeFry only in XLA, which compiles each case."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.kernels import oracle
from tests.kernels.oracle import Var

case = functools.partial(oracle.case, compiled=True)

# The counter is about to carry into its high word.
KEY = (np.uint64([0xFEDCBA9876543210]), np.uint64([2**32 - 2, 5]), 2)
STATE = Var(np.int64([-2, -77]))
BITS = np.uint64([0xFEDCBA9876543210, 2**64 - 2, 5])
FLOATS = [tf.float16, tf.bfloat16, tf.float64]

USUAL = [
    case("StatelessRandomUniformV2", [3, 5, 3], *KEY, tolerance=0),
    case("RngReadAndSkip", STATE, 2, np.uint64(9)),
]
OTHERS = [
    case("StatefulStandardNormalV2", STATE, 2, [3, 4]),
    *(
        case("StatelessRandomUniformV2", np.int32(shape), *KEY, tolerance=0)
        for shape in ([], [3, 2, 4], [3, 0])
    ),
    *(case("StatelessRandomUniformV2", [7], *KEY, dtype=dtype, tolerance=0) for dtype in FLOATS),
    *(case("StatelessRandomNormalV2", np.int32(shape), *KEY) for shape in ([], [3, 5], [3, 4, 5], [6, 2])),
    *(case("StatelessRandomNormalV2", [7], *KEY, dtype=dtype) for dtype in FLOATS),
    *(case("StatelessTruncatedNormalV2", [33, 3], *KEY, dtype=dtype) for dtype in [tf.float32, *FLOATS]),
    *(case("StatelessRandomUniformFullIntV2", [3, 3], *KEY, dtype=dtype) for dtype in (tf.int32, tf.uint64)),
    case("StatelessRandomUniformIntV2", [9], *KEY, -(2**31), 2**31 - 1),
    case("StatelessRandomUniformIntV2", [3, 3], *KEY, np.int64(-5), np.int64(2**62 + 5)),
    case("StatelessRandomUniformV2", [3], KEY[0], KEY[1][:1], 2),
    case("StatefulUniform", STATE, 2, [3, 3], tolerance=0),
    case("StatefulTruncatedNormal", STATE, 2, [2, 3]),
    case("StatefulUniformFullInt", STATE, 2, [2, 3]),
    case("StatefulUniformInt", STATE, 2, [2, 3], 3, 50),
    case("RngSkip", STATE, 2, 9),
    *(
        case("XlaRngBitGenerator", alg, BITS[:words], [3, 3], dtype=dtype)
        for alg, words in ((1, 2), (1, 3), (2, 2), (3, 3))
        for dtype in (tf.uint8, tf.uint32, tf.uint64)
    ),
]
CASES = [
    oracle.case("XlaRngBitGenerator", 2, BITS[:2], shape, dtype=tf.uint32) for shape in ([3, 2], np.int32([]))
]
test_matches_tensorflow = oracle.against_tensorflow(CASES)


@pytest.mark.parametrize(
    "example", [*USUAL, *(pytest.param(example, marks=pytest.mark.long, id=example.op) for example in OTHERS)]
)
def test_every_engine_draws_the_numbers_of_xla(example):
    assert oracle.check(example)[0]
