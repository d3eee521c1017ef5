"""Random chains of ops give TensorFlow's results on every engine, also for NaN, infinities and signed zeros.

The oracle runs each op eagerly, so nothing rewrites the chain. It runs several times, and nudges the
result of each op that may round differently elsewhere. Only the elements on which those runs agree are
compared. FNMESH_CHAINS sets the number of chains.
"""

import os
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.execution.direct import Direct

PER_FUNCTION = 25
FUNCTIONS = int(os.environ.get("FNMESH_CHAINS", "200")) // PER_FUNCTION
DTYPES = [np.float32, np.float16, np.float32, ml_dtypes.bfloat16, np.float64]
SHAPE = (16, 8)
NUDGED_RUNS = 20
raw = tf.raw_ops


def rows(reduce):
    return lambda x: tf.broadcast_to(reduce(x, -1, keepdims=True), tf.shape(x))


def as_float(indices, like):
    return tf.cast(tf.broadcast_to(indices, tf.shape(like)), like.dtype)


def through(dtype):
    return lambda x: tf.cast(tf.cast(x, dtype), x.dtype)


# IEEE 754 fixes their results to the bit.
EXACT = {
    "neg": tf.negative, "abs": tf.abs, "square": tf.square, "floor": tf.floor, "ceil": tf.math.ceil,
    "round": tf.round, "relu6": tf.nn.relu6, "relu": tf.nn.relu, "sign": tf.sign,
    "half": through(tf.float16), "bfloat": through(tf.bfloat16), "single": through(tf.float32),
    "is_nan": lambda x: tf.cast(tf.math.is_nan(x), x.dtype),
    "is_finite": lambda x: tf.cast(tf.math.is_finite(x), x.dtype),
    "max": rows(tf.reduce_max), "min": rows(tf.reduce_min),
    "argmax": lambda x: as_float(tf.argmax(x, -1)[:, None], x),
    "add": lambda x, y: x + y, "sub": lambda x, y: x - y, "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "maximum": lambda x, y: tf.maximum(x, y), "minimum": lambda x, y: tf.minimum(x, y),
    "div_no_nan": lambda x, y: raw.DivNoNan(x=x, y=y), "mul_no_nan": lambda x, y: raw.MulNoNan(x=x, y=y),
    "greater": lambda x, y: tf.where(x > y, x, y), "equal": lambda x, y: tf.cast(x == y, x.dtype),
    "mask": lambda x, y: tf.where(x > y, tf.ones_like(x), 0),
    "not_less": lambda x, y: tf.cast(~(x < y), x.dtype),
}  # fmt: skip
ROUNDING = {
    "exp": tf.exp, "log": tf.math.log, "log1p": tf.math.log1p, "expm1": tf.math.expm1, "sqrt": tf.sqrt,
    "rsqrt": tf.math.rsqrt, "reciprocal": tf.math.reciprocal, "tanh": tf.tanh, "sigmoid": tf.sigmoid,
    "softplus": tf.nn.softplus, "softsign": tf.nn.softsign, "elu": tf.nn.elu, "erf": tf.math.erf,
    "leaky_relu": tf.nn.leaky_relu, "atan": tf.atan, "softmax": tf.nn.softmax,
    "sum": rows(tf.reduce_sum), "mean": rows(tf.reduce_mean),
    "pow": lambda x, y: tf.pow(x, y), "squared_difference": lambda x, y: tf.math.squared_difference(x, y),
    "xlogy": lambda x, y: tf.math.xlogy(x, y),
}  # fmt: skip
OPS = EXACT | ROUNDING
# Any other op may give a zero of either sign.
KEEP_SIGNED_ZEROS = {
    "neg", "abs", "square", "floor", "ceil", "half", "bfloat", "single", "add", "sub", "mul", "div",
    "reciprocal", "sqrt", "rsqrt", "exp", "is_nan", "is_finite", "equal", "not_less",
}  # fmt: skip
BINARY = {name for name, op in OPS.items() if op.__name__ == "<lambda>" and op.__code__.co_argcount == 2}
# The ops that algebra has most rules for are drawn more often.
POOL = [*OPS, *["add", "sub", "mul", "div", "exp", "log", "sqrt", "square", "pow", "reciprocal"] * 3]
CONSTANTS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -0.5, 3.0, 10.0, 1e4, 1e-4, 1e30, np.inf, np.nan]


class Step(NamedTuple):
    op: str
    other: int | float | None  # an earlier value by its position, or a constant
    is_swapped: bool


def random_chain(rng):
    chain = []
    for position in range(rng.randint(2, 5)):
        op = rng.choice(POOL)
        other = rng.randrange(position + 2) if rng.random() < 0.6 else rng.choice(CONSTANTS)
        chain.append(Step(op, other if op in BINARY else None, op in BINARY and rng.random() < 0.5))
    return chain


@np.errstate(all="ignore")
def constant(number, dtype):
    """From a Python number, TensorFlow would take -0.0 for the 0.0 that it has cached."""
    return tf.constant(np.array(number).astype(dtype.as_numpy_dtype))


def evaluate(chain, x, y, nudge=lambda op, operands, result: result):
    values = [y, x]
    for op, other, is_swapped in chain:
        operands = [values[-1]]
        if other is not None:
            operands.append(values[other] if isinstance(other, int) else constant(other, x.dtype))
        operands = operands[::-1] if is_swapped else operands
        values.append(nudge(op, operands, OPS[op](*operands)))
    return values[-1]


@np.errstate(all="ignore")
def special_values(rng, dtype):
    """The first rows are finite, so that not every reduction gives NaN."""
    largest = float(ml_dtypes.finfo(dtype).max)
    finite = [0.0, -0.0, 1, -1, 2, 0.5, 2.5, 95, -95, 12, -30, 750, -750, largest**0.6, largest**-0.6]
    values = np.where(rng.random(SHAPE) < 0.7, rng.choice(finite, SHAPE), rng.standard_normal(SHAPE))
    extreme = rng.choice([np.nan, np.inf, -np.inf, largest, -largest], SHAPE)
    return np.where(rng.random(SHAPE) < np.linspace(-0.2, 0.4, len(values))[:, None], extreme, values).astype(
        dtype
    )


@np.errstate(all="ignore")
def nudger(rng):
    """Returns a function that changes a result within what TensorFlow itself leaves open."""

    def nudge(op, operands, result):
        value, x = result.numpy().astype(np.float64), operands[0].numpy().astype(np.float64)
        limits = ml_dtypes.finfo(result.dtype.as_numpy_dtype)
        error = rng.choice([-4, 0, 4], value.shape) * float(limits.eps)
        if op in ("sum", "mean"):  # the order of the terms is open
            value = value + error[:, :1] * np.abs(x).sum(-1, keepdims=True)
            may_overflow = np.where(np.isfinite(x), np.abs(x), 0).sum(-1, keepdims=True) >= float(limits.max)
            value = np.where(
                may_overflow, rng.choice([np.nan, np.inf, -np.inf, 1], may_overflow.shape), value
            )
        elif op in ROUNDING:
            # TensorFlow's 1 / -1 is not quite -1, its erf of a huge number is NaN, and its elu is exp(x) - 1.
            wide = OPS[op](*(tf.cast(operand, tf.float64) for operand in operands)).numpy()
            exact = {"erf": scipy.special.erf(x), "elu": np.where(x > 0, x, np.expm1(x))}
            value = exact.get(op, wide) * (1 + error)
            may_underflow = np.abs(value) < min(1000 * float(limits.smallest_normal), 1e-34)
            value = np.where(may_underflow & (error == 0), 0, value)
        if op not in KEEP_SIGNED_ZEROS:
            value = np.where(value == 0, rng.choice([0.0, -0.0], rng.choice([None, len(value.T)])), value)
        return tf.constant(value.astype(result.dtype.as_numpy_dtype))

    return nudge


@np.errstate(all="ignore")
def agree(a, b, steps):
    limits = ml_dtypes.finfo(a.dtype)
    tolerance = min(steps * max(float(limits.eps), 1e-14), steps / 200)
    return np.isclose(a.astype(np.float64), b.astype(np.float64), tolerance, tolerance / 8, equal_nan=True)


@pytest.mark.parametrize("seed", range(FUNCTIONS))
@np.errstate(all="ignore")
def test_chains_of_ops_give_tensorflows_results_on_every_engine(seed):
    dtype, rng = DTYPES[seed % len(DTYPES)], np.random.default_rng(seed)
    chains = [random_chain(random.Random(seed * PER_FUNCTION + i)) for i in range(PER_FUNCTION)]
    x, y = (tf.constant(special_values(rng, dtype)) for _ in range(2))
    wanted = [evaluate(chain, x, y).numpy() for chain in chains]
    settled = [
        np.all([agree(evaluate(chain, x, y, nudger(rng)).numpy(), want, 24) for _ in range(NUDGED_RUNS)], 0)
        for chain, want in zip(chains, wanted)
    ]
    assert np.mean(settled) > 0.7
    faults, spec = [], tf.TensorSpec(SHAPE, x.dtype)
    function = tf.autograph.experimental.do_not_convert(lambda x, y: [evaluate(c, x, y) for c in chains])
    for engine in ("numpy", "xla", "onnx"):
        results = Direct(function, spec, spec, engine=engine)(x, y)
        for chain, got, want, is_settled in zip(chains, results, wanted, settled):
            for at in map(tuple, np.argwhere(is_settled & ~agree(got, want, 64))[:1]):
                steps = " ".join(f"{op}({other}{'~' * swapped})" for op, other, swapped in chain)
                given = f"{x.dtype.name} x={x.numpy()[at]} y={y.numpy()[at]}"
                faults.append(
                    f"{engine}: {steps.replace('(None)', '')} of {given}: {got[at]}, not {want[at]}"
                )
    assert not faults, "\n".join(faults)
