"""TensorFlow has these ops only on a GPU, so the judge is the same network made of Keras's plain layers."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import rnn

from fnmesh_protos.errors import Error
from tests.kernels import oracle
from tests.kernels.oracle import assert_same, case, normal

ALSO_TESTED = [
    f"CudnnRNN{kind}{version}"
    for kind, versions in {
        "": ["", "V2", "V3"],
        "Backprop": ["", "V2", "V3"],
        "CanonicalToParams": ["", "V2"],
        "ParamsToCanonical": ["", "V2"],
        "ParamsSize": [""],
    }.items()
    for version in versions
]
STEPS, BATCH, FEATURES, UNITS = 5, 3, 2, 4
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def plain_layer(mode, x, states, matrices, biases, mask, backwards):
    """One direction of one layer, from Keras's cells."""
    if mode == "gru":
        cell = keras.layers.GRUCell(UNITS)
        r_z_h = [tf.split(part, 3) for part in (*matrices, *biases)]
        *matrices, input_bias, hidden_bias = (tf.concat([z, r, h], 0) for r, z, h in r_z_h)
        bias = tf.stack([input_bias, hidden_bias])
    else:
        cell = keras.layers.LSTMCell(UNITS) if mode == "lstm" else keras.layers.SimpleRNNCell(UNITS, mode[4:])
        bias = biases[0] + biases[1]
    cell.build(x.shape[1:])
    weights, outputs = [*map(tf.transpose, matrices), bias], [None] * STEPS
    for step in range(STEPS)[:: -1 if backwards else 1]:
        (y, new), _ = cell.stateless_call(weights, cell.non_trainable_variables, x[step], states)
        states = [tf.where(mask[step], ours, old) for ours, old in zip(new, states)]
        outputs[step] = tf.where(mask[step], y, 0)
    return tf.stack(outputs), states


def plain_stack(mode, directions, x, hidden, cell, params, lengths):
    count, rows = hidden.shape[0], GATES[mode] * UNITS
    parts = tf.split(params, [rows * width for width in widths(directions, count)])
    mask, finals = np.arange(STEPS)[:, None, None] < lengths[:, None], []
    for first in range(0, count, directions):
        outputs = []
        for at in range(first, first + directions):
            matrices = [tf.reshape(part, [rows, -1]) for part in parts[2 * at : 2 * at + 2]]
            biases = parts[2 * (count + at) : 2 * (count + at) + 2]
            states = [hidden[at], cell[at]] if mode == "lstm" else [hidden[at]]
            y, states = plain_layer(mode, x, states, matrices, biases, mask, at > first)
            outputs.append(y)
            finals.append(states)
        x = tf.concat(outputs, 2)
    return [x, *map(tf.stack, zip(*finals)), tf.constant(0.0)][:3]


def widths(directions, count):
    inputs = [FEATURES if at < directions else directions * UNITS for at in range(count)]
    return [width for own in inputs for width in (own, UNITS)] + [1] * 2 * count


def inputs_of(mode, directions, depth):
    count = directions * depth
    hidden, cell = (normal(count, BATCH, UNITS, seed=seed) for seed in range(2))
    params = normal(GATES[mode] * UNITS * sum(widths(directions, count))) / 2
    return [normal(STEPS, BATCH, FEATURES), hidden, cell if mode == "lstm" else np.float32(0), params]


def answers(given):
    """What each engine that takes the case gives."""
    runs = [*oracle._backends(given), *oracle._forms(given)]
    return [found for run in runs if (found := oracle._run_kernel(given, run)) is not None]


@pytest.mark.parametrize(
    ("mode", "version", "directions", "depth", "lengths"),
    [
        pytest.param("lstm", "V3", 2, 2, [5, 2, 0], marks=pytest.mark.long),
        ("gru", "V3", 2, 1, [1, 0, 4]),
        pytest.param("lstm", "", 1, 1, None, marks=pytest.mark.long),
        pytest.param("gru", "V2", 1, 2, None, marks=pytest.mark.long),
        pytest.param("rnn_tanh", "V2", 1, 1, None, marks=pytest.mark.long),
        pytest.param("rnn_relu", "V3", 1, 1, [3, 5, 1], marks=pytest.mark.long),
    ],
)
def test_results_and_gradients_are_those_of_plain_layers(mode, version, directions, depth, lengths):
    inputs, extra = inputs_of(mode, directions, depth), [] if lengths is None else [np.int32(lengths)]
    sources = [*map(tf.constant, inputs)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        wanted = plain_stack(mode, directions, *sources, np.int32(lengths or [STEPS] * BATCH))
    seeds = [normal(*y.shape, seed=7) for y in wanted]
    gradients = tape.gradient(wanted, sources, [*map(tf.constant, seeds)], unconnected_gradients="zero")

    attrs = {"rnn_mode": mode, "direction": ["unidirectional", "bidirectional"][directions - 1]}
    forward = answers(case(f"CudnnRNN{version}", *inputs, *extra, **attrs))
    assert (len(forward) > 2) == (mode in ("lstm", "gru")), "ONNX Runtime has these two"
    results, reserves = forward[0][:3], forward[0][3:]
    backward = answers(
        case(f"CudnnRNNBackprop{version}", *inputs, *extra, *results, *seeds, *reserves, **attrs)
    )
    for found, want in [*((own, wanted) for own in forward), *((own, gradients) for own in backward)]:
        for ours, theirs in zip(found, want):
            assert_same(ours, theirs, 1e-4)


@pytest.mark.long
def test_the_layout_of_the_weights_is_the_one_that_jax_hands_to_cudnn():
    (x, hidden, cell, params), lengths = inputs_of("lstm", 2, 2), np.int32([5, 2, 3])
    weights = rnn.unpack_lstm_weights(params, FEATURES, UNITS, 2, True)
    y, *states = rnn.lstm_ref(x.swapaxes(0, 1), hidden, cell, *weights, lengths, FEATURES, UNITS, 2, 0, True)
    given = case("CudnnRNNV3", x, hidden, cell, params, lengths, direction="bidirectional")
    for ours, theirs in zip(oracle._run_kernel(given, oracle._run_on_host), [y.swapaxes(0, 1), *states]):
        assert_same(ours, theirs)


def test_nan_reaches_only_the_later_steps_of_its_sequence_and_padding_reaches_nothing():
    x, *others = inputs_of("lstm", 1, 1)
    x[3, :2, 0] = np.nan
    found = answers(case("CudnnRNNV3", x, *others, np.int32([5, 3, 5])))
    assert len(found) == 2, "ONNX Runtime would hide the NaN"
    for y, *_ in found:
        assert np.argwhere(np.isnan(y).any(2)).tolist() == [[3, 0], [4, 0]]


def test_a_sequence_with_no_steps_keeps_its_state():
    x, hidden, *others = inputs_of("gru", 1, 1)
    for y, final, *_ in answers(case("CudnnRNN", x[:0], hidden, *others, rnn_mode="gru")):
        assert y.shape == (0, BATCH, UNITS)
        assert_same(final, hidden)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (1, lambda hidden: hidden[:, :1], "input_h must have shape"),
        (3, lambda params: params[1:], "params has"),
        (4, lambda lengths: lengths + 1, "sequence_lengths"),
        (4, lambda lengths: -lengths, "sequence_lengths"),
    ],
)
def test_bad_inputs_are_refused_by_every_engine(position, change, message):
    inputs = [*inputs_of("lstm", 1, 1), np.int32([5, 2, 1])]
    inputs[position] = change(inputs[position])
    found = answers(case("CudnnRNNV3", *inputs))
    assert len(found) == 2
    assert all(isinstance(error, Error) and message in error.message for error in found)


@pytest.mark.parametrize("attrs", [{"dropout": 0.5}, {"num_proj": 2}, {"input_mode": "skip_input"}])
def test_attributes_that_are_not_honoured_are_refused(attrs):
    given = case("CudnnRNNV3", *inputs_of("lstm", 1, 1), np.int32([5, 2, 1]), **attrs)
    assert oracle._run_kernel(given, oracle._run_on_host).code.name == "UNIMPLEMENTED"


@pytest.mark.long
@pytest.mark.parametrize("counts", [{"num_params": 24}, {"num_params_weights": 24, "num_params_biases": 24}])
def test_weights_go_to_their_canonical_form_and_back(counts):
    params, version = inputs_of("gru", 2, 2)[3], "V2" * (len(counts) - 1)
    make = functools.partial(case, rnn_mode="gru", direction="bidirectional")
    for (size,) in answers(make("CudnnRNNParamsSize", 2, UNITS, FEATURES, T=tf.float32, S=tf.int32)):
        assert size.tolist() == [params.size]
    for parts in answers(make(f"CudnnRNNParamsToCanonical{version}", 2, UNITS, FEATURES, params, **counts)):
        assert [part.size // UNITS for part in parts] == np.repeat(widths(2, 4), 3).tolist()
        assert (parts[0].shape, parts[-1].shape) == ((UNITS, FEATURES), (UNITS,))
        given = make(f"CudnnRNNCanonicalToParams{version}", 2, UNITS, FEATURES, parts[:24], parts[24:])
        for (joined,) in answers(given):
            assert_same(joined, params)
