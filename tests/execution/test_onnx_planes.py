"""The layers between a network's convolutions, which must not make ONNX Runtime leave its own layout."""

import numpy as np
import pytest
import tensorflow as tf

from tests.execution.direct import Direct
from tests.execution.test_engines import noise

IMAGES = tf.TensorSpec([None, None, None, 16])
SPECIALS = np.float32([np.nan, np.inf, -np.inf])


def conv(x, channels=16, size=3):
    return tf.nn.conv2d(x, noise(size, size, x.shape[-1], channels) / (4 * size), 1, "SAME")


def with_one(special, *shape):
    x = noise(*shape)
    x.flat[x.size // 3] = special
    return x


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("channels", [16, 5])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 3, 1)], ids=str)
def test_a_mean_over_planes_is_a_pooling(engines, order, channels, keepdims):
    def pooled(x):
        y = tf.transpose(tf.nn.silu(conv(x, channels)), order)
        return tf.reduce_mean(y, [order.index(2), order.index(1)], keepdims)

    direct = Direct(pooled, IMAGES)
    for shape in ((1, 1, 1), (2, 8, 16), (3, 7, 9), (1, 17, 3), (0, 4, 4)):
        direct.check(noise(*shape, 16))
    for special in SPECIALS:
        direct.check(with_one(special, 2, 9, 9, 16))
    engines.assert_one_session()
    assert engines.onnx_ops["AveragePool"] == (channels == 16) == (not engines.onnx_ops["If"])
    direct.check(noise(1, 0, 4, 16))


@pytest.mark.parametrize("size", [(7, 7), (500, 700), (None, None)], ids=str)
def test_a_mean_over_planes_does_not_drift(engines, size):
    def pooled(x):
        return tf.reduce_mean(tf.nn.max_pool2d(x, 1, 1, "SAME"), (1, 2))

    x = noise(1, size[0] or 500, size[1] or 1000, 16) + 100
    (got,) = Direct(pooled, tf.TensorSpec([None, *size, 16]))(x)
    np.testing.assert_allclose(got, x.mean((1, 2), np.float64), rtol=1e-6)
    assert engines.onnx_ops["AveragePool"] == (size != (7, 7))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axes", [[1], [2], [0, 1]], ids=str)
def test_a_mean_over_the_steps_of_a_1d_convolution_is_a_pooling(engines, axes, keepdims):
    def pooled(x):
        return tf.reduce_mean(tf.nn.relu(tf.nn.conv1d(x, noise(3, 16, 16), 1, "SAME")), axes, keepdims)

    direct = Direct(pooled, tf.TensorSpec([None, None, 16]))
    for shape in ((1, 1), (3, 21)):
        direct.check(noise(*shape, 16))
    engines.assert_one_session()
    assert engines.onnx_ops["AveragePool"] == (axes == [1])


BEFORE_NORMALIZATION = {
    "joined": (lambda x: tf.concat([x, conv(x)], -1), 1),
    "joined side by side": (lambda x: tf.concat([x, conv(x)], 2), 0),
    "added": (lambda x: conv(x) + conv(x * x), 1),
    "rectified": (lambda x: tf.nn.relu(conv(x, 5)), 1),
    "pooled": (lambda x: tf.nn.avg_pool2d(x, 2, 2, "SAME"), 1),
    "convolved": (conv, 0),
    "given": (tf.sin, 0),
}


@pytest.mark.parametrize("layer", BEFORE_NORMALIZATION)
def test_a_normalization_that_no_convolution_takes_is_one_op(engines, layer):
    before, count = BEFORE_NORMALIZATION[layer]

    def block(x):
        y = before(x)
        return conv(tf.nn.relu(y * noise(y.shape[-1]) + noise(1, 1, 1, y.shape[-1])))

    direct = Direct(block, IMAGES)
    for shape in ((1, 1, 1), (2, 5, 6), (0, 3, 3)):
        direct.check(noise(*shape, 16))
    engines.assert_one_session()
    assert engines.onnx_ops["BatchNormalization"] == count
    for shape in ((1, 0, 3), (0, 3, 0)):
        direct.check(noise(*shape, 16))


@pytest.mark.parametrize("case", ["plain", "product returned", "infinite", "by column", "by pixel"])
def test_a_normalization_stays_apart_where_one_op_would_differ(engines, case):
    factor = noise(16, 1) if case == "by column" else noise(16, 16) if case == "by pixel" else noise(16)
    factor[0], factor[1] = np.inf if case == "infinite" else 0, 1e30

    def block(x):
        product = tf.nn.avg_pool2d(x, 1, 1, "SAME") * factor
        return product + noise(16), product if case == "product returned" else x

    direct = Direct(block, tf.TensorSpec([None, None, 16, 16]))
    for special in (1, 1e20, *SPECIALS):
        direct.check(with_one(special, 2, 3, 16, 16))
    engines.assert_one_session()
    assert engines.onnx_ops["BatchNormalization"] == (case == "plain")


HARD_SWISHES = [
    lambda x: x * (tf.nn.relu6(x + 3) / 6),
    lambda x: tf.nn.relu6(3 + x) * (1 / 6) * x,
    lambda x: x * tf.nn.relu6(x + 3) / 6,
    lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
]


@pytest.mark.parametrize("before", [conv, tf.identity], ids=["convolved", "given"])
@pytest.mark.parametrize("spelling", range(len(HARD_SWISHES)))
def test_a_hard_swish_is_fused(engines, spelling, before):
    direct = Direct(lambda x: HARD_SWISHES[spelling](before(x)), IMAGES)
    direct.check(4 * noise(2, 5, 6, 16))
    for special in (-3, 3, -1e30, 1e30, *SPECIALS):
        direct.check(with_one(special, 1, 4, 4, 16))
    engines.assert_one_session()
    assert (engines.onnx_ops["HardSigmoid"], engines.onnx_ops["Clip"]) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "spread"), [((3,), 1), ((1, 1, 1, 3), 1), ((2, 1, 1, 3), 1), ((20, 3), 0), ((1,), 0), ((), 0)]
)
def test_a_number_for_each_colour_is_repeated_for_a_row(engines, shape, spread):
    def normalized(x, y):
        return (x - y) / y, y * x + y

    direct = Direct(normalized, tf.TensorSpec([None, None, None, 3]), tf.TensorSpec(shape))
    for size in ((2, 5, 20), (1, 1, 1), (2, 0, 20)):
        direct.check(noise(*size, 3), noise(*shape))
    engines.assert_one_session()
    assert bool(engines.onnx_ops["Expand"]) == spread
    direct.check(noise(2, 3, 0, 3), noise(*shape))


@pytest.mark.parametrize("rows", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
@pytest.mark.parametrize("after", ["convolution", "normalization", "pooling", "mean"])
def test_parts_that_do_not_fit_together_crash_no_window(engines, after, rows):
    layer = {
        "convolution": conv,
        "normalization": normalize,
        "pooling": lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME"),
        "mean": lambda x: tf.reduce_mean(x, (1, 2)),
    }[after]
    direct = Direct(lambda x, y: layer(tf.concat([y[:, 1:], conv(x)], -1)), IMAGES, IMAGES)
    direct.check(noise(1, 3, 4, 16), noise(1, 4, 4, 16))
    engines.assert_one_session()
    assert not engines.onnx_ops["Where"]
    for first, second in (((3, 4), (1, 4)), ((3, 4), (4, 0)), ((3, 4), (2, 2)), ((0, 4), (1, 4))):
        direct.check(noise(rows[0], *first, 16), noise(rows[1], *second, 16))


@pytest.mark.parametrize("length", [None, 9])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    ("sizes", "rates", "is_depthwise"),
    [((3,), (4,), False), ((3, 2), (2, 3), False), ((3, 3), (2, 2), True), ((2, 1, 3), (3, 2, 1), False)],
    ids=str,
)
def test_a_dilated_convolution_shuffles_no_pixels(engines, sizes, rates, is_depthwise, padding, length):
    def dilated(x):
        if is_depthwise:
            return tf.nn.depthwise_conv2d(x, noise(*sizes, 8, 2), [1] * 4, padding, dilations=rates)
        return tf.nn.convolution(x, noise(*sizes, 8, 16), padding=padding, dilations=rates)

    direct = Direct(dilated, tf.TensorSpec([None, *[length] * len(sizes), 8]))
    for rows, first in ((1, 9), (2, 10), (3, 12)):
        direct.check(noise(rows, *[length or first + axis for axis in range(len(sizes))], 8))
    direct.check(with_one(np.nan, 2, *[9] * len(sizes), 8))
    engines.assert_one_session()
    assert [engines.onnx_ops[op] for op in ("Conv", "Transpose", "Pad")] == [1, 2, 0]
    for rows, size in ((1, 1), (1, 4), (0, 9)):
        direct.check(noise(rows, *[length or size] * len(sizes), 8))


@pytest.mark.parametrize("seed", range(16))
def test_any_shuffles_around_a_convolution_keep_their_meaning(seed):
    rng = np.random.default_rng(seed)
    blocks, paddings, crops = rng.integers(1, 4, 2), rng.integers(0, 5, (2, 2)), rng.integers(0, 2, (2, 2))
    other_blocks, strides, padding = [
        (blocks, 1, "VALID"), (blocks, 1, "VALID"), (blocks[::-1], 1, "VALID"), (blocks, 2, "VALID"),
        (blocks, 1, "SAME"),
    ][seed % 5]  # fmt: skip

    def shuffled(x):
        y = tf.nn.conv2d(tf.space_to_batch(x, blocks, paddings), noise(2, 2, 16, 8), strides, padding)
        return tf.batch_to_space(y, other_blocks, crops)

    direct = Direct(shuffled, IMAGES)
    for extra in (0, 1):
        direct.check(noise(2, *(12 - paddings.sum(1) + extra), 16))


def test_onnx_runtime_is_told_the_ranks_that_it_cannot_infer(engines):
    def network(x):
        images = tf.map_fn(lambda image: tf.image.resize(image, [6, 6]), x)
        return conv(tf.nn.silu(conv(images)))

    Direct(network, IMAGES).check(noise(2, 3, 4, 16))
    engines.assert_one_session()
    (graph,) = [own.message.graph for own in engines.models if own.has_loop]
    ranks = {info.name: len(info.type.tensor_type.shape.dim) for info in graph.value_info}
    assert [ranks[node.output[-1]] for node in graph.node if node.op_type == "Loop"] == [4]


def normalize(x):
    return x * (noise(x.shape[-1]) / 4 + 1) + noise(1, x.shape[-1])


def squeeze_and_excite(x):
    return x * tf.sigmoid(conv(tf.reduce_mean(x, (1, 2), keepdims=True), x.shape[-1], 1))


LAYERS = [
    lambda x, y: conv(x),
    lambda x, y: conv(x, 3),
    lambda x, y: conv(x, 20, 1),
    lambda x, y: tf.nn.convolution(x, noise(3, 2, x.shape[-1], 16) / 9, padding="SAME", dilations=[2, 3]),
    lambda x, y: tf.concat([y, x], -1),
    lambda x, y: conv(x, y.shape[-1], 1) + y,
    lambda x, y: normalize(x),
    lambda x, y: tf.nn.relu(normalize(x)),
    lambda x, y: HARD_SWISHES[0](x),
    lambda x, y: squeeze_and_excite(x),
    lambda x, y: x - tf.reduce_max(y, (1, 2), keepdims=True)[..., :1],
    lambda x, y: tf.nn.avg_pool2d(x, 3, 1, "SAME"),
    lambda x, y: tf.transpose(normalize(conv(tf.transpose(x, [0, 2, 1, 3]))), [0, 2, 1, 3]),
]


@pytest.mark.parametrize("seed", range(16))
def test_any_network_of_these_layers_gives_tensorflows_results(seed):
    def network(x):
        rng, made = np.random.default_rng(seed), [normalize(x)]
        for layer in rng.choice(LAYERS, 8):
            made.append(layer(made[-1], made[rng.integers(len(made))]))
        strided = tf.nn.conv2d(made[-1], noise(1, 1, made[-1].shape[-1], 8) / 4, 2, "SAME")
        return strided, tf.reduce_mean(made[rng.integers(len(made))], (1, 2))

    direct = Direct(network, tf.TensorSpec([None, None, None, 3] if seed % 4 else [None, 9, 18, 3]))
    for shape in ((2, 9, 18), (1, 1, 1), (3, 10, 3)) if seed % 4 else ((2, 9, 18),):
        direct.check(noise(*shape, 3))
