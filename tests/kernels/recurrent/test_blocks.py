import numpy as np
import pytest
import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, assert_same, case, normal, uniform
from tests.traced import library_of

STEPS, BATCH, FEATURES, UNITS = 5, 2, 3, 4
OPTIONS = [{"use_peephole": False}, {"use_peephole": True, "cell_clip": 0.5}]
CRASHES = dict.fromkeys(["scalar", "invalid"], "TensorFlow does not check every rank, and can abort")


def lstm_inputs(*steps, batch=BATCH, dtype=np.float32):
    states = [normal(batch, UNITS, seed=seed, dtype=dtype) for seed in range(2)]
    peepholes = [normal(UNITS, seed=seed, dtype=dtype) for seed in range(3)]
    weights, bias = normal(FEATURES + UNITS, 4 * UNITS, dtype=dtype), normal(4 * UNITS, dtype=dtype)
    return [normal(*steps, batch, FEATURES, dtype=dtype), *states, weights, *peepholes, bias]


def activations(count, *steps, batch=BATCH):
    return [uniform(*steps, batch, UNITS, seed=seed) for seed in range(count)]


def gru_inputs(batch=BATCH):
    weights = [normal(FEATURES + UNITS, gates * UNITS) for gates in (2, 1)]
    return [normal(batch, FEATURES), normal(batch, UNITS), *weights, normal(2 * UNITS), normal(UNITS)]


def states_only(outputs):
    """Past `seq_len_max`, TensorFlow leaves the other outputs uninitialized."""
    return [outputs[1], outputs[6]]


CASES = [
    *(case("LSTMBlockCell", *lstm_inputs(), skip=CRASHES, **options) for options in OPTIONS),
    case("LSTMBlockCell", *lstm_inputs(dtype=np.float16), forget_bias=0.25, cell_clip=-1.0),
    *(
        case("LSTMBlockCellGrad", *lstm_inputs(), *activations(8), use_peephole=peephole, skip=CRASHES)
        for peephole in (True, False)
    ),
    *(
        case(op, np.int64(length), *lstm_inputs(steps), view=view, skip=CRASHES, **options)
        for op in ("BlockLSTM", "BlockLSTMV2")
        for steps, length, view, options in (
            (STEPS, STEPS, None, OPTIONS[1]),
            (STEPS, 3, states_only, OPTIONS[0]),
            (0, 0, None, {}),
        )
    ),
    *(
        case(
            op,
            np.int64(length),
            *lstm_inputs(STEPS),
            *activations(9, STEPS),
            use_peephole=peephole,
            skip=CRASHES,
        )
        for op in ("BlockLSTMGrad", "BlockLSTMGradV2")
        for length, peephole in ((STEPS, True), (3, False))
    ),
    case("GRUBlockCell", *gru_inputs(), skip=CRASHES),
    case("GRUBlockCellGrad", *gru_inputs(), *activations(4), skip=CRASHES),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.long
@pytest.mark.parametrize(("op", "output"), [("BlockLSTM", 6), ("BlockLSTMV2", 1), ("BlockLSTMV2", 3)])
def test_the_gradient_of_a_sequence_is_the_slope_of_tensorflows_result(mesh, op, output):
    def forward(*inputs):
        names = ["x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"]
        options = {"seq_len_max": STEPS, "use_peephole": True, "cell_clip": 0.0}
        return getattr(tf.raw_ops, op)(**options, **dict(zip(names, inputs)))[output]

    inputs, seed = lstm_inputs(STEPS), normal(STEPS, BATCH, UNITS)
    function = mesh.register(
        library_of(tf.function(forward).get_concrete_function(*map(tf.constant, inputs)))
    )
    for position, found in enumerate(function.vjp()(*inputs, seed)):
        nudge = normal(*found.shape, seed=9) * np.float32(1e-3)
        ahead, behind = (
            forward(*inputs[:position], inputs[position] + sign * nudge, *inputs[position + 1 :])
            for sign in (1, -1)
        )
        assert_same(np.vdot(found, nudge) * 1000, np.vdot(seed, ahead - behind) * 500, 1e-2)
