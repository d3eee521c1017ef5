"""The forms of sliding windows and of resizing answer by themselves, with no help from the kernels."""

import keras
import pytest
import tensorflow as tf

from tests.execution.direct import Direct
from tests.kernels.oracle import assert_same, normal

IMAGES = tf.TensorSpec([None, None, None, 2])


@pytest.mark.parametrize(
    ("filter_shape", "data_format", "dilation"),
    [((3, 2, 64, 4), "NCHW", 1), ((3, 2, 16, 8), "NHWC", 1), ((3, 2, 64, 4), "NHWC", 2)],
)
def test_forms_of_gradients_take_channels_first_groups_and_dilations(
    engines, filter_shape, data_format, dilation
):
    order = [0, 3, 1, 2] if data_format == "NCHW" else [0, 1, 2, 3]
    x, grad = (
        normal(2, 7, 6, 64).transpose(order),
        normal(2, 7 - 2 * dilation, 5, filter_shape[-1]).transpose(order),
    )
    filters, attrs = (
        normal(*filter_shape),
        {
            "strides": [1] * 4,
            "padding": "VALID",
            "data_format": data_format,
            "dilations": [1, dilation, 1, 1],
        },
    )

    def gradients(x, given, grad):
        by_input = [
            tf.raw_ops.Conv2DBackpropInput(input_sizes=tf.shape(x), filter=own, out_backprop=grad, **attrs)
            for own in (given, filters)
        ]
        return *by_input, tf.raw_ops.Conv2DBackpropFilter(
            input=x, filter_sizes=filter_shape, out_backprop=grad, **attrs
        )

    x_spec, grad_spec = (tf.TensorSpec([None, *own.shape[1:]]) for own in (x, grad))
    direct = Direct(gradients, x_spec, tf.TensorSpec(filter_shape), grad_spec)
    wanted = tf.function(gradients, jit_compile=True, autograph=False)(x, filters, grad)
    for got, want in zip(direct(x, filters, grad), wanted, strict=True):
        assert_same(got, want, 1e-4)
    engines.assert_one_session()


@pytest.mark.parametrize(
    ("filter_shape", "convolutions"),
    [((3, 2, 64, 5), 1), ((1, 1, 64, 5), 1), ((2, 3, 16, 8), 1), ((2, 3, 2, 64, 3), 1), ((4, 64, 5), 0)],
    ids=str,
)
@pytest.mark.parametrize(("stride", "padding"), [(1, "VALID"), (2, "SAME")])
def test_a_convolution_takes_filters_that_change(engines, filter_shape, convolutions, stride, padding):
    rank = len(filter_shape) - 2
    specs = tf.TensorSpec([None, *[None] * rank, 64]), tf.TensorSpec(filter_shape)
    direct = Direct(lambda x, filters: tf.nn.convolution(x, filters / 9, stride, padding), *specs)
    for rows, size in ((2, 7), (1, 4), (0, 6)):
        direct.check(normal(rows, *[size] * rank, 64), normal(*filter_shape))
    engines.assert_one_session()
    assert engines.onnx_ops["Conv"] == convolutions
    direct.check(normal(1, *[1] * rank, 64), normal(*filter_shape))


@pytest.mark.parametrize("stride", [1, 2])
def test_the_input_gradient_of_a_depthwise_convolution_needs_no_transposed_one(engines, stride):
    def gradient(x):
        filters, strides = normal(3, 5, 32, 1), [1, stride, stride, 1]
        y = tf.nn.depthwise_conv2d(x, filters, strides, "SAME")
        return tf.nn.depthwise_conv2d_backprop_input(tf.shape(x), filters, y / 10, strides, "SAME")

    direct = Direct(gradient, tf.TensorSpec([None, None, None, 32]))
    for shape in ((1, 1, 1, 32), (2, 7, 4, 32), (1, 6, 9, 32)):
        direct.check(normal(*shape))
    engines.assert_one_session()
    assert not engines.onnx_ops["ConvTranspose"]


@pytest.mark.parametrize(("size", "padding"), [(2, "VALID"), (2, "SAME"), (3, "SAME")])
def test_the_gradient_of_maxima_over_tiles_takes_every_size(engines, size, padding):
    def gradient(x):
        y = tf.nn.max_pool(tf.round(x), size, size, padding)
        attrs = {"ksize": [1, size, size, 1], "strides": [1, size, size, 1], "padding": padding}
        return tf.raw_ops.MaxPoolGrad(orig_input=tf.round(x), orig_output=y, grad=y - 0.5, **attrs)

    direct = Direct(gradient, IMAGES)
    for shape in ((1, 2, 2, 2), (2, 7, 4, 2), (3, 6, 5, 2)):
        direct.check(normal(*shape))
    engines.assert_one_session()
    assert not engines.onnx_ops["ScatterElements"]


@pytest.mark.parametrize("align_corners", [False, True])
def test_a_bilinear_resize_chooses_its_method_for_each_size(engines, align_corners):
    def resized(x):
        attrs = {"align_corners": align_corners, "half_pixel_centers": not align_corners}
        return tf.raw_ops.ResizeBilinear(images=x, size=[9, 17] if align_corners else [8, 16], **attrs)

    direct = Direct(lambda x: resized(tf.tanh(x) * x + x), IMAGES)
    for shape in ((2, 4, 4, 2), (2, 3, 5, 2), (1, 1, 1, 2), (1, 8, 2, 2), (1, 20, 3, 2), (0, 1, 1, 2)):
        direct.check(normal(*shape))
    engines.assert_one_session()


@pytest.mark.parametrize(
    ("layer", "rank"),
    [
        (lambda: keras.layers.SeparableConv1D(3, 5, strides=2, padding="same"), 1),
        (lambda: keras.layers.Conv2D(3, 2, strides=3, padding="same"), 2),
        (lambda: keras.layers.Conv2D(3, 16, strides=16), 2),
        (lambda: keras.layers.DepthwiseConv1D(131, padding="same"), 1),
        (lambda: keras.layers.Conv3D(3, (3, 7, 7), strides=(1, 2, 2), padding="same"), 3),
    ],
    ids=["strided separable", "gaps", "patches", "wide depthwise", "video"],
)
def test_windows_with_gaps_or_many_taps_are_trained_in_one_session(engines, layer, rank):
    layer, spec = layer(), tf.TensorSpec([None, *[None] * rank, 2])
    layer.build(tuple(spec.shape))

    def gradients(x):
        y = layer(x) / 9
        return y, *tf.gradients(y**2 / 9, [x, *(weight.value for weight in layer.weights)])

    direct = Direct(gradients, spec)
    for size in (16, 17, 18):
        x = normal(2, *[size] * rank, 2)
        for got, want in zip(direct(x), direct.concrete(x), strict=True):
            assert_same(got, want, 1e-4)
    engines.assert_one_session()


def test_the_sizes_of_a_filters_gradient_may_come_from_an_earlier_stage(engines):
    def gradient(x, sizes, grad):
        return tf.compat.v1.nn.conv2d_backprop_filter(x, sizes, grad, [1] * 4, "SAME")

    direct = Direct(gradient, IMAGES, tf.TensorSpec([4], tf.int32), IMAGES)
    for side in (4, 5, 9):
        direct.check(normal(2, side, 6, 2), [3, 2, 2, 2], normal(2, side, 6, 2))
    engines.assert_one_session()
    direct.check(normal(2, 4, 6, 2), [2, 3, 2, 2], normal(2, 4, 6, 2))
    assert (engines.sessions, engines.failed_runs, engines.compiles) == (2, 0, 0)
