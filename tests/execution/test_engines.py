"""Functions whose sizes are open, on ONNX Runtime: one session for all shapes, and TensorFlow's answers."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.errors import Error
from fnmesh_worker.execution.routine import Control
from tests.execution.direct import Direct
from tests.traced import assert_close, register

MATRIX = tf.TensorSpec([None, None])
ROWS = tf.TensorSpec([None, 8])
WEIGHTS = np.random.default_rng(0).standard_normal((8, 8), np.float32)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def dense(x):
    return tf.tanh(x @ WEIGHTS + 1)


def test_attention_takes_every_length_in_one_session(engines):
    attention, norm = keras.layers.MultiHeadAttention(2, 4), keras.layers.LayerNormalization()

    def block(x):
        return tf.nn.gelu(norm(x + attention(x, x, use_causal_mask=True)))

    block(noise(1, 2, 8))
    direct = Direct(block, tf.TensorSpec([None, None, 8]))
    for rows, length in ((1, 1), (3, 7), (2, 40), (1, 2)):
        direct.check(noise(rows, length, 8))
    engines.assert_one_session()
    assert engines.onnx_ops["LayerNormalization"] == 1


def test_filters_that_an_earlier_piece_computes_keep_a_convolution_in_its_session(engines):
    filters = tf.Variable(noise(3, 3, 2, 4))

    def convolve(x):
        return tf.nn.conv2d(x, tf.math.digamma(filters**2 + 1), 1, "SAME")

    direct = Direct(convolve, tf.TensorSpec([None, None, None, 2]))
    for side in (4, 7, 9):
        direct.check(noise(2, side, 5, 2))
    engines.assert_one_session()


@pytest.mark.parametrize(
    "gelu",
    [
        lambda x: tf.nn.gelu(x, approximate=True),
        lambda x: x * (0.5 * (1 + tf.tanh(tf.sqrt(2 / np.pi) * (x + 0.044715 * tf.pow(x, 3))))),
    ],
    ids=["tensorflow", "transformers"],
)
def test_the_approximate_gelu_is_one_op(engines, gelu):
    direct = Direct(gelu, tf.TensorSpec([None]))
    for x in (3 * noise(99), np.float32([np.inf, -np.inf, np.nan, 1e20, -1e20]), noise(0)):
        direct.check(x)
    engines.assert_one_session()
    assert engines.onnx_ops == {"FastGelu": 1}


@pytest.mark.parametrize("offset", [0, 100, 3000])
def test_fused_normalization_is_accurate_far_from_zero(engines, offset):
    norm = keras.layers.LayerNormalization(epsilon=1e-6)
    norm.build((None, 64))
    x = noise(5, 64) + np.float32(offset)
    (got,) = Direct(norm, tf.TensorSpec([None, 64]))(x)
    exact = x.astype(np.float64)
    exact = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-6)
    assert engines.onnx_ops["LayerNormalization"] == 1
    np.testing.assert_allclose(got, exact, atol=1e-5 + 1e-6 * offset)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_transposed_convolution_in_single_steps_is_a_convolution(engines, padding):
    def spread(x):
        rows, height, width, _ = tf.unstack(tf.shape(x))
        shape = [rows, height + 2 * (padding == "VALID"), width + (padding == "VALID"), 5]
        return tf.nn.conv2d_transpose(x, noise(3, 2, 5, 4), shape, 1, padding)

    direct = Direct(spread, tf.TensorSpec([None, None, None, 4]))
    for shape in ((1, 1, 1, 4), (2, 7, 6, 4)):
        direct.check(noise(*shape))
    assert (engines.onnx_ops["Conv"], engines.onnx_ops["ConvTranspose"]) == (1, 0)


@pytest.mark.parametrize("scale", [(4,), (1, 1, 4), (4, 1), (1,), (2, 1, 1, 4)], ids=str)
def test_what_follows_a_1d_convolution_keeps_its_axes(engines, scale):
    def layer(x):
        y = tf.nn.bias_add(tf.nn.conv1d(x, noise(3, 8, 4), 1, "SAME"), noise(4))
        return tf.nn.relu(noise(*scale) * y + noise(1, 4))

    Direct(layer, tf.TensorSpec([None, 4, 8])).check(noise(3, 4, 8))
    engines.assert_one_session()


@pytest.mark.parametrize(
    ("apply", "shape"),
    [
        (lambda x: tf.nn.conv3d(x, noise(3, 3, 3, 32, 32) / 30, [1] * 5, "VALID"), (1, 4, 4, 4, 32)),
        (lambda x: tf.nn.conv2d(x, noise(3, 3, 65, 67) / 30, 1, "VALID"), (1, 5, 5, 65)),
        (lambda x: x @ tf.transpose(noise(2, 200, 100) / 30, [0, 2, 1]), (2, 5, 100)),
    ],
    ids=["3-D", "odd channels", "batch of matrices"],
)
def test_rearranged_weights_that_no_kernel_packs_outlive_the_build(engines, apply, shape):
    direct = Direct(apply, tf.TensorSpec([None, *shape[1:]]))
    direct.check(noise(*shape))
    litter = [np.full(1 << 14, np.nan, np.float32) for _ in range(500)]  # over whatever the build freed
    direct.check(noise(*shape))
    del litter
    engines.assert_one_session()


def test_an_op_with_no_form_runs_between_sessions_and_nothing_compiles(engines):
    direct = Direct(lambda x: dense(tf.math.digamma(dense(x) + 2)), ROWS)
    for rows in range(1, 12):
        direct.check(noise(rows, 8))
    assert (engines.sessions, engines.compiles) == (2, 0)


def test_dropout_draws_anew_at_each_call_within_one_session(engines):
    tf.random.set_seed(None)  # a seeded sequence is drawn on the host
    direct = Direct(lambda x: tf.nn.dropout(dense(x), 0.5) @ np.eye(8, dtype=np.float32), ROWS)
    x = noise(500, 8)
    (first,), (second,) = direct(x), direct(x)
    assert 0.45 < (first == 0).mean() < 0.55 and 0.45 < ((first == 0) == (second == 0)).mean() < 0.55
    assert_close(first, np.where(first == 0, 0, 2 * dense(x)))
    engines.assert_one_session()


@pytest.mark.parametrize(
    ("bad", "words"), [(-1, "-1"), (8, "8")], ids=["negative, which ONNX would accept", "past the end"]
)
def test_an_error_has_tensorflows_code_and_names_the_node(bad, words):
    direct = Direct(lambda i: dense(tf.gather(WEIGHTS, i, name="lookup")), tf.TensorSpec([None], tf.int32))
    direct.check([1, bad])
    with pytest.raises(Error, match=words) as raised:
        direct([1, bad])
    assert raised.value.node == "lookup"
    direct.check([1, 2, 3])


def test_a_lookup_of_no_ids_stays_in_its_session(engines):
    direct = Direct(lambda i: tf.tanh(tf.gather(WEIGHTS, i)) * 2 + 1, tf.TensorSpec([None, None], tf.int32))
    for shape in ((0, 3), (3, 0), (2, 2)):
        direct.check(np.ones(shape, np.int32))
    engines.assert_one_session()


def test_an_endless_loop_can_be_stopped(engines):
    def endless(x):
        return tf.while_loop(lambda x: tf.reduce_max(x) < 2, lambda x: [dense(x)], [x])

    direct, control = Direct(endless, ROWS), Control()
    direct.check(np.full((2, 8), 3, np.float32))
    threading.Timer(0.1, control.stop).start()
    with pytest.raises(Error, match="stopped"):
        direct(np.zeros((3, 8), np.float32), control=control)
    assert engines.onnx_ops["Loop"] == 1


@pytest.mark.parametrize(
    ("function", "spec", "small", "large"),
    [
        (lambda x: tf.reduce_sum(dense(x) @ tf.transpose(x)), ROWS, noise(9, 8), noise(600, 8)),
        (
            lambda n: tf.reduce_sum(dense(tf.fill([n[0], 8], 1.0))),
            tf.TensorSpec([None], tf.int32),
            [9],
            [10**9],
        ),
    ],
)
def test_a_tensor_that_would_not_fit_is_refused_before_the_run(function, spec, small, large):
    direct, control = Direct(function, spec), Control(memory_limit=1 << 20)
    with pytest.raises(Error, match="raise --memory") as raised:
        direct(large, control=control)
    assert raised.value.code.name == "RESOURCE_EXHAUSTED"
    assert_close(direct(small, control=control)[0], function(tf.constant(small)))


STEPS = [
    tf.tanh,
    tf.transpose,
    tf.nn.softmax,
    lambda x: x[1:],
    lambda x: x[:, ::-2],
    lambda x: x[-2:, :3],
    lambda x: tf.concat([x, x * 2], 0),
    lambda x: tf.pad(x, [[0, 1], [2, 0]]),
    lambda x: tf.reshape(x, [-1, 2]),
    lambda x: tf.reshape(x, [tf.shape(x)[1], tf.shape(x)[0]]),
    lambda x: tf.tile(x, [1, 2]),
    lambda x: tf.cumsum(x, 0),
    lambda x: tf.tanh(tf.matmul(x, x, transpose_b=True)),
    lambda x: x + tf.reduce_sum(x, 0),
    lambda x: x + tf.transpose(x),
    lambda x: x * tf.cast(tf.range(tf.shape(x)[1]), tf.float32),
    lambda x: tf.boolean_mask(x, tf.range(tf.shape(x)[0]) % 3 > 0),
    lambda x: tf.gather(x, [0, 2], axis=1),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_give_tensorflows_values_and_errors(engines, seed):
    rng = np.random.default_rng(seed)
    steps = rng.choice(STEPS, 6)

    def chain(x):
        for step in steps:
            x = tf.ensure_shape(
                tf.raw_ops.PlaceholderWithDefault(input=step(x), shape=[None, None]), [None] * 2
            )
        return x

    direct = Direct(chain, MATRIX)
    for shape in [(1, 1), (4, 4), (0, 3), *rng.integers(1, 7, (5, 2)).tolist()]:
        direct.check(noise(*shape))
    assert engines.compiles == 0


def test_a_write_is_seen_by_the_next_call_and_equal_calls_give_equal_bits(mesh):
    weights = tf.Variable(WEIGHTS)
    function, captured, _ = register(mesh, lambda x: tf.tanh(x @ weights), ROWS)
    x = noise(3, 8)
    (first,) = function(x, *captured)
    for rows in range(1, 40):
        function(noise(rows, 8), *captured)
    assert function(x, *captured)[0].tobytes() == first.tobytes()
    captured[0].assign(-WEIGHTS)
    assert_close(function(x, *captured)[0], -first)


def engines_of(plan):
    ops = {node.name: node.op for node in plan.nodes}
    return [(piece.engine, piece.reason, {ops[name] for name in piece.nodes}) for piece in plan.pieces]


def test_explain_says_which_engine_runs_each_piece_and_why(mesh):
    def mixed(x):
        return dense(tf.math.digamma(dense(x)))

    layer = {"MatMul", "AddV2", "Tanh"}
    plan = register(mesh, mixed, ROWS)[0].explain(None)
    assert engines_of(plan) == [
        ("ONNX Runtime", "an argument's size is open", layer),
        ("NumPy", "Digamma has no ONNX form", {"Digamma"}),
        ("ONNX Runtime", "an argument's size is open", layer),
    ]
    assert "Digamma has no ONNX form" in repr(plan)
    for rows, engine, reason in ((2, "NumPy", "little work"), (50_000, "XLA", "its shapes are fixed")):
        plan = register(mesh, mixed, tf.TensorSpec([rows, 8]))[0].explain(None)
        assert [(piece.engine, reason in piece.reason) for piece in plan.pieces] == [(engine, True)]
    plan = register(mesh, mixed, tf.TensorSpec([50_000, 8]))[0].explain(None, attrs={"_open_sizes": True})
    assert [piece.engine for piece in plan.pieces] == ["ONNX Runtime", "NumPy", "ONNX Runtime"]


def test_explain_foresees_a_form_that_does_not_suit_its_inputs(mesh):
    def summed(x, axis):
        return dense(tf.cumsum(dense(x), axis))

    plan = register(mesh, summed, ROWS, tf.TensorSpec([], tf.int32))[0].explain(None, None)
    assert [piece.engine for piece in plan.pieces] == ["ONNX Runtime", "NumPy", "ONNX Runtime"]
    assert "not a constant" in plan.pieces[1].reason


def test_the_input_shapes_of_a_definition_choose_the_engine_too(mesh):
    definition = tf.function(dense).get_concrete_function(tf.TensorSpec([50_000, 8])).function_def
    definition.ClearField("arg_attr")
    definition.attr["_input_shapes"].list.shape.append(tf.TensorShape([50_000, 8]).as_proto())
    assert [piece.engine for piece in mesh.register(definition).explain(None).pieces] == ["XLA"]


def test_shapes_that_follow_data_leave_the_rest_to_xla(mesh):
    def distinct(ids, x):
        rows = tf.gather(WEIGHTS, tf.unique(ids).y)
        return tf.reduce_sum(dense(rows)), dense(x)

    specs = tf.TensorSpec([6], tf.int32), tf.TensorSpec([50_000, 8])
    plan = register(mesh, distinct, *specs)[0].explain(None, None)
    assert {(piece.engine, piece.reason) for piece in plan.pieces} == {
        ("NumPy", "Unique has no ONNX form"),
        ("ONNX Runtime", "its shapes depend on data"),
        ("XLA", "its shapes are fixed"),
    }


@pytest.mark.parametrize("engine", ["numpy", "xla", "onnx"])
def test_a_tanh_never_passes_one(engine):
    x = np.linspace(-10, 10, 100_001, dtype=np.float32)
    (y,) = Direct(lambda x: tf.tanh(tf.abs(x) * tf.sign(x) + x * 0), tf.TensorSpec(x.shape), engine=engine)(x)
    assert abs(y).max() == 1
