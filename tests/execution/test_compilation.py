"""What the executor compiles, and what it keeps."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_graph import ops
from fnmesh_protos.errors import Error
from fnmesh_worker.execution import compiled
from fnmesh_worker.execution.compiled import CompileCache
from tests.execution.direct import Direct, checked
from tests.kernels.oracle import integers, normal, uniform
from tests.traced import assert_matches_tensorflow

VECTOR, MATRIX = tf.TensorSpec([None]), tf.TensorSpec([None, None])


def long_chain(x):
    """Too many nodes to be left to NumPy."""
    for _ in range(15):
        x = tf.sin(x) + 1
    return x


@pytest.mark.parametrize(
    ("layer", "masked", "batch"),
    [(keras.layers.LSTM, False, 4), (keras.layers.GRU, False, None), (keras.layers.LSTM, True, None)],
)
def test_both_loops_of_a_recurrent_training_step_compile_whole(layer, masked, batch):
    embedding = keras.layers.Embedding(9, 3, mask_zero=masked)
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), embedding, layer(5, return_sequences=masked)]
    )

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(ids, training=True) ** 2)
        return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_variables)]

    direct = Direct(step, tf.TensorSpec([batch, 7 if batch else None], tf.int32), engine="xla")
    direct.check(integers(9, 4, 7))
    assert direct.loops == [True, True]


@pytest.mark.parametrize("spec", [tf.TensorSpec([6, 3]), MATRIX])
def test_a_loop_that_indexes_by_its_counter_compiles_whole_with_its_gradient(spec):
    def total(x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.zeros_like(x[0])
            for t in tf.range(n):
                y = tf.tanh(y + x[t]) * tf.reduce_sum(x[t, 1:])
        return y, tape.gradient(y, x)

    direct = Direct(total, spec, tf.TensorSpec([], tf.int32), engine="xla")
    direct.check(normal(6, 3), 6)
    assert direct.loops == [True, True]
    direct.check(normal(6, 3), 7)


def test_a_loop_whose_shapes_grow_is_not_compiled(engines):
    def grow(x):
        shapes = [tf.TensorShape([None])]
        return tf.while_loop(
            lambda x: tf.size(x) < 50, lambda x: [tf.concat([x, x[-1:] * 2], 0)], [x], shapes
        )

    checked(grow, normal(1))
    engines.assert_one_session()


def test_the_gradient_of_a_mean_over_unknown_shapes_is_one_piece():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_mean(long_chain(x), 1)
        return long_chain(tape.gradient(y, x))

    direct = Direct(slope, MATRIX, engine="xla")
    direct.check(normal(3, 4))
    assert "DynamicStitch" in {node.op for node in direct.inlined.nodes}
    assert len(direct.pieces) == 1


def test_a_stitch_at_known_indices_stays_in_its_piece():
    def interleave(x):
        return long_chain(tf.dynamic_stitch([[0, 2], [1, 3]], [long_chain(x), x]))

    assert len(checked(interleave, normal(2)).pieces) == 1


def test_the_choice_of_a_random_algorithm_is_folded():
    def noise(seed):
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        alg = tf.raw_ops.StatelessRandomGetAlg()
        size = tf.fill([alg], 3)
        return long_chain(tf.raw_ops.StatelessRandomNormalV2(shape=size, key=key, counter=counter, alg=alg))

    direct = checked(noise, [1, 2])
    assert [piece.static for piece in direct.pieces] == [[]]


def test_a_host_op_on_known_floats_is_folded_into_compiled_code():
    def pick(x):
        return long_chain(tf.gather(x, tf.where(tf.sin(tf.linspace(0.0, 9.0, len(x))) > 0)))

    def scale(x):
        return long_chain(x) * tf.reduce_sum(tf.unique(tf.floor(tf.range(200.0) / 50)).y)

    for function in (pick, scale):
        assert [len(piece._compiled_for) for piece in checked(function, normal(100)).pieces] == [1]


def test_a_random_op_without_seed_attributes_draws_anew_in_compiled_code():
    def draw(x):
        return long_chain(x), tf.raw_ops.NonDeterministicInts(shape=[2])

    direct = Direct(draw, VECTOR, engine="xla")
    assert not np.array_equal(direct(normal(2))[1], direct(normal(2))[1])
    assert [len(piece._compiled_for) for piece in direct.pieces] == [1]


@pytest.mark.parametrize("op", [lambda x: tf.image.resize(x, [9, 9]), lambda x: tf.image.adjust_hue(x, 0.1)])
def test_only_large_images_go_to_xla(op):
    direct = Direct(op, tf.TensorSpec([1, None, None, 3]), engine="xla")
    for side, count in [(8, 0), (200, 1)]:
        direct.check(uniform(1, side, side, 3))
        assert sum(len(piece._compiled_for) for piece in direct.pieces) == count


def test_small_work_on_shapes_that_follow_the_data_is_not_compiled():
    direct = Direct(lambda x: long_chain(tf.boolean_mask(x, x > 0)), VECTOR)
    for length in range(5):
        direct.check(normal(length))
    assert sum(len(piece._compiled_for) for piece in direct.pieces) == 0


def test_the_variants_of_a_piece_are_bounded_and_the_least_recent_goes(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_VARIANTS", 3)
    direct = Direct(long_chain, VECTOR, engine="xla")
    for length in [1, 2, 3, 1, 4, 5]:
        direct.check(normal(length))
    (piece,) = direct.pieces
    assert list(piece._compiled_for._entries) == [((1,),), ((4,),), ((5,),)]


def test_the_variants_of_a_worker_are_bounded_and_go_with_their_owner(monkeypatch):
    gc.collect()
    monkeypatch.setattr(CompileCache, "_uses", type(CompileCache._uses)())
    monkeypatch.setattr(compiled, "MAX_COMPILED", 3)
    first, second = CompileCache(), CompileCache()
    for variants, key in [(first, "a"), (first, "b"), (second, "a"), (second, "b")]:
        assert variants.get(key, key.upper) == key.upper()
    assert (list(first._entries), len(second)) == (["b"], 2)
    del variants, second
    assert len(CompileCache._uses) == 1


def test_a_function_that_must_compile_runs_with_its_loops_branches_and_gradients():
    @tf.function(jit_compile=True)
    def slope(x):
        tf.debugging.assert_all_finite(x, "not finite")
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(x[0] > 0, lambda: tf.exp(x * x), lambda: tf.sin(x * 3))
            y = tf.while_loop(lambda y: True, lambda y: [tf.tanh(y)], [y], maximum_iterations=3)
        return tape.gradient(y, x)

    direct = Direct(lambda x: slope(x) + 1, tf.TensorSpec([2]))
    direct.check([0.5, 1.0])
    direct.check([-0.5, 1.0])


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("AsString", lambda x: tf.strings.length(tf.as_string(x))),
        ("AsString", lambda x: tf.cond(x[0] > 0, lambda: tf.strings.length(tf.as_string(x)), lambda: x)),
        ("UniqueWithCounts", lambda x: tf.unique_with_counts(x).count),
    ],
)
def test_a_callee_that_must_compile_names_the_op_in_the_way(op, function):
    callee = tf.function(function, jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError):
        callee(tf.constant([1, 2]))
    with pytest.raises(Error, match=f"XLA cannot run {op}") as raised:
        Direct(lambda x: callee(x) + 1, tf.TensorSpec([2], tf.int32))
    assert raised.value.code.name == "INVALID_ARGUMENT"


def test_a_function_that_must_compile_is_compiled_however_small(engines):
    for must_compile in (False, True):
        callee = tf.function(lambda x: x * 2, jit_compile=must_compile)
        direct = Direct(lambda x, callee=callee: callee(x), VECTOR)
        direct.check([1.0])
        assert engines.compiles == must_compile


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.Conv2D(12, 3, padding="same", groups=4),
        lambda: keras.layers.Conv2D(8, 2, groups=8, dilation_rate=2),
        lambda: keras.layers.Conv2D(4, 3, strides=2, data_format="channels_first"),
    ],
    ids=["grouped", "dilated", "channels first"],
)
def test_a_convolution_that_keras_gives_to_xla_takes_any_shape_in_one_session(engines, make):
    layer = make()
    layer.build((None, 8, None, 8))

    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(layer(x))
        return y, tape.gradient(y, [x, *layer.trainable_variables])

    direct = Direct(gradients, tf.TensorSpec([None, 8, None, 8]))
    for rows, width in ((1, 5), (3, 8), (0, 5)):
        direct.check(normal(rows, 8, width, 8))
    engines.assert_one_session()


def test_the_caller_of_a_function_that_must_compile_may_use_strings():
    callee = tf.function(lambda x: x * 2, jit_compile=True)
    checked(lambda x: tf.as_string(callee(x)), [1, 2])


def test_a_noinline_callee_stays_one_call():
    kept = tf.function(long_chain, experimental_attributes={"_noinline": True})
    plain = tf.function(lambda x: -x)
    direct = checked(lambda x: plain(kept(x)), normal(3))
    assert [node.op for node in direct.inlined.nodes if node.op != "Identity"] == [ops.CALL, "Neg"]


def test_compiled_code_rounds_bfloat16_after_each_op(mesh):
    def f(a, b):
        return tf.cast(a * a + b, tf.float32)

    a, b = (tf.fill([1 << 22], tf.constant(value, tf.bfloat16)) for value in (1.301, 300))
    assert_matches_tensorflow(mesh, f, (a, b), tolerance=0)
