"""What the lowering spares a session: changes of layout, work on constants, and a session for its sizes."""

import operator

import keras
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos import machine
from fnmesh_worker.execution.lowering.size_arithmetic import SizeArithmetic
from fnmesh_worker.onnx import arrays, model, runtime, values
from fnmesh_worker.onnx.builder import building
from tests.execution.direct import Direct
from tests.execution.test_engines import noise

IMAGES = tf.TensorSpec([None, None, None, 8])


def test_a_chain_of_1d_convolutions_changes_its_layout_only_at_its_ends(engines):
    def chain(x):
        for width in (1, 3, 2):
            y = tf.nn.bias_add(tf.nn.conv1d(x, noise(width, 8, 8) / 4, 1, "SAME"), noise(8))
            x = tf.nn.relu(y * noise(1, 1, 8) + noise(8))
        return x

    Direct(chain, tf.TensorSpec([None, None, 8])).check(noise(3, 5, 8))
    engines.assert_one_session()
    assert [engines.onnx_ops[op] for op in ("Transpose", "Unsqueeze", "Squeeze")] == [2, 1, 1]


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize(("rank", "axes", "pools"), [(1, [1], 1), (2, [1, -2], 1), (2, [1], 0)])
def test_a_maximum_over_a_convolution_keeps_its_layout(engines, rank, axes, pools, keepdims):
    def pooled(x):
        y = tf.nn.convolution(x, abs(noise(*[2] * rank, 8, 16))) + noise(16)
        return [tf.reduce_max(own, axes, keepdims) for own in (y, tf.nn.relu(y) * noise(16))]

    direct = Direct(pooled, tf.TensorSpec([None, *[None] * rank, 8]))
    for rows, size in ((3, 5), (1, 2), (0, 4)):
        direct.check(noise(rows, *[size] * rank, 8))
    engines.assert_one_session()
    assert engines.onnx_ops["GlobalMaxPool"] == 2 * pools
    for special in (np.nan, np.inf, -np.inf):
        direct.check(np.full((1, *[3] * rank, 8), special, np.float32))
        direct.check(np.where(noise(2, *[9] * rank, 8) > 2, np.float32(special), 1))
    direct.check(noise(2, *[1] * rank, 8))


@pytest.mark.parametrize(("strides", "convolutions"), [(1, 0), (2, 1)])
def test_a_pointwise_convolution_of_gathered_pixels_is_a_product(engines, strides, convolutions):
    direct = Direct(
        lambda x: tf.nn.conv2d(tf.gather(x, [1, 0, 1], axis=2), noise(1, 1, 8, 3), strides, "SAME"), IMAGES
    )
    direct.check(noise(2, 5, 2, 8))
    engines.assert_one_session()
    assert engines.onnx_ops["Conv"] == convolutions


@pytest.mark.parametrize(("order", "convolutions"), [((1, 0, 2), 0), ((0, 2, 1), 1)])
def test_a_pointwise_convolution_is_a_product_unless_its_channels_came_first(engines, order, convolutions):
    direct = Direct(
        lambda x: tf.nn.conv1d(tf.transpose(x, order), noise(1, 8, 3), 1, "VALID"),
        tf.TensorSpec([None, 8, 8]),
    )
    direct.check(noise(5, 8, 8))
    engines.assert_one_session()
    assert engines.onnx_ops["Conv"] == convolutions


@pytest.mark.parametrize("variance", [2, 0, -1, np.inf])
def test_a_fused_batch_normalization_by_constants_is_worked_out_once(engines, variance):
    def block(x):
        y = tf.nn.conv2d(x, noise(3, 3, 8, 4), 1, "SAME")
        scale, offset, mean = noise(3, 4)
        variances = np.float32([1, 0.1, 3, variance])
        y, *_ = tf.compat.v1.nn.fused_batch_norm(y, scale, offset, mean, variances, is_training=False)
        return y

    Direct(block, IMAGES).check(noise(2, 5, 4, 8))
    assert engines.onnx_ops == {"Transpose": 2, "Conv": 1, "Mul": 1, "Add": 1}


def test_weights_that_follow_from_constants_are_worked_out_once(engines):
    def normalized(x):
        weights = tf.constant(noise(300, 100))
        return x @ (weights * tf.math.rsqrt(tf.reduce_sum(weights * weights, 0)))

    Direct(normalized, tf.TensorSpec([None, 300])).check(noise(3, 300))
    assert engines.onnx_ops == {"MatMul": 1}


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.parametrize("scale", [(2, 4), (3, 1), (1, 1)], ids=str)
def test_a_resize_takes_every_size_in_one_session(engines, method, scale):
    direct = Direct(
        lambda x: tf.image.resize(tf.tanh(x) * x + x, tf.shape(x)[1:3] * scale, method) + 1, IMAGES
    )
    for shape in ((1, 1, 1, 8), (2, 7, 4, 8)):
        direct.check(noise(*shape))
    engines.assert_one_session()
    direct.check(np.where(noise(1, 3, 3, 8) > 1, np.inf, 1).astype(np.float32))


@pytest.mark.parametrize("seed", range(20))
def test_sizes_worked_out_in_python_are_those_of_a_session(seed):
    rng = np.random.default_rng(seed)
    combining = [operator.add, operator.sub, operator.mul, arrays.minimum, arrays.maximum]
    with building() as builder:
        x = values.placeholder(values.FLOAT32, [None, None])
        sizes = list(x.shape)
        while len(sizes) < 20:
            a, b, number = rng.choice(sizes), rng.choice(sizes), int(rng.integers(1, 9))
            operation = rng.choice([*combining, operator.floordiv, operator.mod])
            size = operation(a, rng.choice([b, -number, 1 << 40]) if operation in combining else number)
            sizes += [size] * isinstance(size, values.Size)
        wanted = [size.value for size in sizes] + [(sizes[-1] - 99).value / values.as_vector(7)]
        session = runtime.Session(model.write(builder.root, [x], wanted), threads=1)
        arithmetic = SizeArithmetic()
        assert all(map(arithmetic.add, wanted)) and not arithmetic.add(wanted[0] / wanted[1])
    given = {x.name: np.zeros(rng.integers(0, 50, 2), np.float32)}
    found = arithmetic(given)
    np.testing.assert_array_equal(
        [found[size.name] for size in wanted], session.run(given, runtime.RunOptions())
    )


@pytest.mark.parametrize("other_use", [None, "result", "term", "branch"])
def test_a_normalization_joins_the_weights_unless_its_input_has_another_use(engines, other_use):
    def layer(x):
        y = tf.nn.bias_add(tf.nn.conv2d(x, noise(3, 3, 8, 256) / 8, 1, "SAME"), noise(256))
        z = tf.nn.relu(y * (noise(256) + 2) + noise(1, 256))
        if other_use == "branch":
            return tf.cond(tf.shape(x)[0] > 1, lambda: y, lambda: z)
        return {None: z, "result": (y, z), "term": y + z}[other_use]

    direct = Direct(layer, IMAGES)
    for rows in (1, 2):
        direct.check(noise(rows, 4, 5, 8))
    assert engines.onnx_ops["Conv"] == 1
    assert (engines.onnx_ops["Mul"] == 0) == (other_use is None)


@pytest.mark.parametrize(
    "case", ["plain", "returned", "product returned", "broadcast", "far", "infinite", "tiny"]
)
def test_a_normalization_joins_the_dense_layer_after_it_where_that_changes_nothing(engines, case):
    weights = noise(128, 160) / 11
    weights[3, 5] = np.inf if case == "infinite" else 1

    factor = noise(128) * (1e-36 if case == "tiny" else 1)
    offset = noise(128) * (99 if case == "far" else 1)

    def layers(x):
        y = (x[:, :1] if case == "broadcast" else x) * factor + offset
        product = y @ weights
        return tf.nn.relu(product + noise(160)), {"returned": y, "product returned": product}.get(case, x)

    direct = Direct(layers, tf.TensorSpec([None, 128]))
    for rows in (0, 3):
        direct.check(noise(rows, 128))
    engines.assert_one_session()
    assert (engines.onnx_ops["Mul"] == 0) == (case == "plain")


@pytest.mark.parametrize(
    ("bounds", "pads"),
    [([(4, 6), (0, 1), (1, 4)], 0), ([(0, 3), (2, 6), (0, 1)], 3), ([(0, 2), (3, 5), (5, 6)], 3)],
)
def test_the_gradients_of_slices_are_joined_if_they_divide_their_tensor(engines, bounds, pads):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            terms = [tf.sin(x[:, start:stop] * stop) for start, stop in bounds]
        return tape.gradient(terms, x)

    Direct(gradient, tf.TensorSpec([None, 6])).check(noise(3, 6))
    assert engines.onnx_ops["Pad"] == pads


@pytest.mark.parametrize(
    ("combine", "expansions"),
    [
        (lambda wide, x: wide / 3 * x, 0),
        (lambda wide, x: x / (2 / wide), 0),
        (lambda wide, x: wide * wide / 3, 1),
        (lambda wide, x: wide * x[:1], 1),
    ],
)
def test_a_broadcast_is_made_only_where_a_product_needs_it(engines, combine, expansions):
    def function(x):
        return combine(tf.broadcast_to(tf.reduce_sum(x, 1, keepdims=True), tf.shape(x)), x)

    direct = Direct(function, tf.TensorSpec([None, 5]))
    for rows in (3, 1, 0):
        direct.check(noise(rows, 5))
    engines.assert_one_session()
    assert engines.onnx_ops["Expand"] == expansions


@pytest.mark.parametrize("keep_dims", [False, True])
@pytest.mark.parametrize("axes", [[1, 2], [2, 0, 1], [3, 1], [0, 1, 2, 3]], ids=str)
def test_a_sum_over_images_is_accurate_at_any_size(engines, axes, keep_dims):
    direct = Direct(lambda x: tf.reduce_mean(tf.abs(x * 2 - x), axes, keep_dims), IMAGES)
    for shape in ((2, 3, 5), (1, 300, 300), (1, 1, 20_000), (1, 20_000, 2)):
        x = noise(*shape, 8) + 100
        wanted = x.mean(tuple(axes), np.float64, keepdims=keep_dims)
        np.testing.assert_allclose(direct(x)[0], wanted, rtol=1e-5)
    direct.check(noise(2, 0, 3, 8))
    engines.assert_one_session()


def conv(x, size=1, strides=1, padding="SAME", **options):
    y = tf.nn.conv2d(x, noise(size, size, 8, 8) / (3 * size), strides, padding, **options)
    return tf.nn.bias_add(y, noise(8))


def strides_of(engines):
    """The strides of each convolution and pooling, in order."""
    nodes = (
        node for node in engines.models[-1].message.graph.node if node.op_type in ("Conv", "AveragePool")
    )
    return [max(next(a.ints for a in node.attribute if a.name == "strides")) for node in nodes]


@pytest.mark.parametrize(
    ("other_use", "strides"),
    [(lambda y: conv(y * y, 1, 2), [1, 2, 1, 2, 1, 1]), (lambda y: y, [1, 1, 1, 2]), (conv, [1, 1, 1, 2, 1])],
    ids=["alike", "returned", "every pixel"],
)
def test_a_block_computes_only_the_pixels_that_are_read(engines, other_use, strides):
    def stage(x):
        shortcut = tf.nn.relu(conv(x))
        y = tf.nn.relu(shortcut + conv(tf.nn.relu(conv(shortcut, 3))))
        return conv(y, 1, 2), other_use(y)

    direct = Direct(stage, IMAGES)
    for shape in ((1, 1, 1), (2, 6, 7), (0, 3, 3)):
        direct.check(noise(*shape, 8))
    engines.assert_one_session()
    assert strides_of(engines) == strides
    direct.check(np.where(noise(1, 9, 9, 8) > 2.5, np.inf, 1).astype(np.float32))
    direct.check(noise(1, 0, 3, 8))


@pytest.mark.parametrize("seed", range(24))
def test_strides_move_through_any_network_without_changing_it(seed):
    steps = [
        lambda x, y: conv(x),
        lambda x, y: conv(x, 3),
        lambda x, y: conv(x, 2, padding=[[0, 0], [1, 0], [0, 1], [0, 0]]),
        lambda x, y: conv(x, 3, dilations=2),
        lambda x, y: tf.nn.conv2d_transpose(x, noise(1, 1, 8, 8) / 3, tf.shape(x), 1),
        lambda x, y: tf.nn.conv2d_transpose(x, noise(3, 3, 8, 8) / 9, tf.shape(x), 1),
        lambda x, y: x + y,
        lambda x, y: x * x,
        lambda x, y: x * tf.reduce_mean(y, [1, 2], keepdims=True),
        lambda x, y: x + tf.reduce_mean(y, 1, keepdims=True),
        lambda x, y: tf.nn.relu6(x * noise(8)),
        lambda x, y: tf.transpose(conv(tf.transpose(x, [0, 2, 1, 3])), [0, 2, 1, 3]),
        lambda x, y: tf.transpose(conv(tf.transpose(x, [1, 0, 2, 3])), [1, 0, 2, 3]),
    ]

    def network(x):
        rng, made = np.random.default_rng(seed), [conv(x)]
        for step in rng.choice(steps, 5):
            made.append(step(made[-1], made[rng.integers(len(made))]))
        return conv(conv(made[-1], 1, rng.integers(1, 4, 2).tolist()), 1, rng.integers(1, 3, 2).tolist())

    direct = Direct(network, IMAGES if seed % 2 else tf.TensorSpec([None, 7, 6, 8]))
    direct.check(noise(3, 7, 6, 8))
    if seed % 2:
        direct.check(noise(1, 2, 5, 8))


def blocked_conv(x, padding="SAME"):
    """ONNX Runtime has kernels of its own for so many channels."""
    return tf.nn.conv2d(x, noise(2, 2, 16, 16) / 8, 1, padding)


WINDOWED = {
    "mean": lambda x: tf.nn.avg_pool2d(x, 3, 2, "VALID"),
    "maximum": lambda x: tf.nn.max_pool2d(blocked_conv(x), 3, 2, "VALID"),
    "convolutions": lambda x: blocked_conv(tf.nn.avg_pool2d(blocked_conv(x), 2, 1, "VALID"), "VALID"),
    "padded": lambda x: blocked_conv(tf.nn.silu(blocked_conv(x[:, 1:])) + x[:, 1:]),
    "broadcast to nothing": lambda x: blocked_conv(blocked_conv(x[:, :1]) * x[:, 1:]),
}
SETTINGS = {
    "plain": lambda layer, x, n: layer(x),
    "cropped by a value": lambda layer, x, n: layer(
        x[:, : tf.reduce_sum(tf.cast(x[..., 0] < 99, tf.int32)) % 5]
    ),
    "in a branch": lambda layer, x, n: tf.cond(n > 0, lambda: tf.reduce_sum(layer(x)), lambda: 0.0),
    "in a loop": lambda layer, x, n: tf.map_fn(lambda i: tf.reduce_sum(layer(x + i)), tf.range(float(n))),
    "shrinking": lambda layer, x, n: tf.map_fn(
        lambda i: tf.reduce_sum(layer(x[:, i:])), tf.range(n), fn_output_signature=tf.float32
    ),
}


def test_only_the_first_padded_window_copies_an_image_whose_size_follows_from_values(engines):
    def network(x, n):
        x = blocked_conv(SETTINGS["cropped by a value"](tf.identity, x, n))
        for _ in range(3):
            y = tf.nn.silu(blocked_conv(x))
            x += blocked_conv(y * tf.sigmoid(tf.reduce_mean(y, (1, 2), keepdims=True)))
        return x

    direct = Direct(network, tf.TensorSpec([None, None, None, 16]), tf.TensorSpec([], tf.int32))
    direct.check(noise(1, 4, 4, 16), 0)
    engines.assert_one_session()
    assert engines.onnx_ops["Where"] == 2  # the other one is part of the remainder that crops it


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("layer", WINDOWED)
def test_a_window_that_does_not_fit_never_reaches_its_op(layer, setting):
    specs = tf.TensorSpec([None, None, None, 16]), tf.TensorSpec([], tf.int32)
    direct = Direct(lambda x, n: SETTINGS[setting](WINDOWED[layer], x, n), *specs)
    for shape in ((1, 1, 6), (1, 4, 4), (0, 4, 4)):
        direct.check(noise(*shape, 16), 4)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("size", "step"), [(2, 2), (3, 1), ((5, 1), 2), (2, 3)], ids=str)
def test_the_gradient_of_a_mean_over_windows_takes_any_size(engines, size, step, padding):
    window = {"ksize": [1, *np.broadcast_to(size, 2), 1], "strides": [1, step, step, 1], "padding": padding}
    direct = Direct(
        lambda x, y: tf.raw_ops.AvgPoolGrad(orig_input_shape=tf.shape(x), grad=y, **window), IMAGES, IMAGES
    )
    for shape in ((1, 5, 6), (2, 9, 7), (0, 6, 6)):
        direct.check(x := noise(*shape, 8), tf.nn.avg_pool2d(x, **window))
    engines.assert_one_session()


def test_the_gradient_of_a_mean_over_no_windows_is_zero():
    def gradient(x):
        return tf.gradients(tf.nn.avg_pool2d(x, 3, 1, "VALID"), x)

    Direct(gradient, IMAGES).check(noise(1, 4, 2, 8))


def test_the_session_does_not_check_again_that_a_window_fits(engines):
    Direct(lambda x: conv(conv(x, 3, 2), 3, 2), IMAGES).check(noise(1, 9, 7, 8))
    assert not engines.onnx_ops["GreaterOrEqual"]


@pytest.mark.parametrize(("shift", "selects"), [(5, 0), (4, 1)])
def test_a_lookup_itself_counts_negative_ids_from_the_end(engines, shift, selects):
    direct = Direct(
        lambda ids: tf.tanh(tf.gather(noise(5, 3), tf.where(ids < 0, ids + shift, ids))),
        tf.TensorSpec([None], tf.int32),
    )
    direct.check([0, -1, 4, -4])
    engines.assert_one_session()
    assert engines.onnx_ops["Where"] == selects
    for ids in ([-5], [-6], [5], [-(2**31)]):
        direct.check(ids)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [1, 2], []], ids=str)
@pytest.mark.parametrize("batch", [None, 1])
def test_extremes_and_truths_along_any_axes_are_tensorflows(engines, batch, axes, keepdims):
    def reductions(x):
        extremes = [reduce(x, axes, keepdims) for reduce in (tf.reduce_max, tf.reduce_min)]
        return extremes, tf.reduce_any(x > 1, axes, keepdims), tf.reduce_all(x < 1, axes, keepdims)

    direct = Direct(lambda x: reductions(x[0][None] if batch else x), tf.TensorSpec([None, None, 5]))
    for shape in ((1, 40, 5), (3, 1, 5), (3, 4, 5)):
        direct.check(x := noise(*shape))
        direct.check(np.where(abs(x) > 1, x * np.float32(np.inf), x * np.float32(3e38)))
        direct.check(np.where(x > 1.5, np.float32(np.nan), x))
    engines.assert_one_session()
    for shape in ((0, 4, 5), (2, 0, 5)):
        direct.check(noise(*shape))


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(
    ("shape", "order", "is_split"),
    [
        ([None, 3, 4], [0, 2, 1], True),
        ([None, None, 2, 3, 4], [0, 1, 4, 2, 3], True),
        ([None, None, 2, 3, 4], [0, 1, 3, 4, 2], True),
        ([None, None, 2, 3, 4], [0, 1, 4, 3, 2], False),
        ([None, 2, 3, 4], [0, 3, 1, 2], False),
        ([None, None, 4], [0, 2, 1], False),
        ([None, 80, 4], [0, 2, 1], False),
    ],
)
def test_many_small_matrices_are_transposed_in_two_steps(
    engines, monkeypatch, shape, order, is_split, in_loop
):
    monkeypatch.setattr(machine, "cores", lambda: 3)

    def shuffled(x):
        return tf.sin(tf.transpose(x @ noise(4, 4), order))

    def total(x):
        y = 0.0
        for _ in tf.range(tf.shape(x)[0]):
            y += tf.reduce_mean(shuffled(x + y)[..., 0])
        return y

    direct = Direct(total if in_loop else shuffled, tf.TensorSpec(shape))
    for size in (5, 1):
        direct.check(noise(*[size if dim is None else dim for dim in shape]))
    direct.check(noise(0, *[dim or 2 for dim in shape[1:]]))
    engines.assert_one_session()
    assert engines.onnx_ops["Transpose"] == 1 + is_split


@pytest.mark.parametrize("shape", [(1, 3, 1), (2, 3, 1), (2, 3, 4)])
def test_indices_are_wrapped_before_they_are_broadcast(engines, shape):
    def reordered(x, indices):
        return keras.ops.take_along_axis(x, indices, axis=1)

    direct = Direct(reordered, tf.TensorSpec([2, None, 4]), tf.TensorSpec(shape, tf.int64))
    rng = np.random.default_rng(0)
    for length in (1, 5):
        direct.check(noise(2, length, 4), rng.integers(-length, length, shape))
    engines.assert_one_session()
    nodes = engines.models[-1].message.graph.node
    expanded = {node.output[0] for node in nodes if node.op_type == "Expand"}
    assert [expanded.isdisjoint(node.input) for node in nodes if node.op_type == "Where"] == [True]
    direct.check(noise(2, 5, 4), np.full(shape, -6))


HASHES = [
    lambda n: (7 - n) % 8 * 60_000 % 1009,
    lambda n: (7 - n) % 60_001 * 60_000 % 1009,
    lambda n: n * 60_000 % 1009,
    lambda n: n * 1000 * 1000 * 1000 // 7,
    lambda n: ((n * 1021 + 1) * 1021 + 1) * 1021 % 1009,
    lambda n: n * n * n % 1009,
    lambda n: tf.reduce_prod([n, n, n]) // 3,
    lambda n: tf.reduce_sum(tf.range(5)[: n * 60_000]),
    lambda n: tf.reduce_sum(tf.range(5)[: n * -60_000]),
    lambda n: tf.maximum(n * 30_000 + n * 30_001, 0),
    lambda n: tf.cast(n * 60_000, tf.int64),
]


@pytest.mark.parametrize("number", range(len(HASHES)))
def test_arithmetic_on_a_size_wraps_around_as_an_int32_does(engines, number):
    def hashed(x):
        return x[:, None] @ noise(1, 2) + tf.cast(HASHES[number](tf.shape(x)[0]), tf.float32)

    direct = Direct(hashed, tf.TensorSpec([None]))
    direct.check(noise(1))
    engines.assert_one_session()
    for length in (3, 9, 50_000):
        direct.check(noise(length))
