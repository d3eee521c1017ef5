import re

import jax
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.xla import xla_data_pb2

from fnmesh_protos.dtypes import BFLOAT16
from fnmesh_worker.kernels.nn import convolution_lowerings, convolutions
from fnmesh_worker.kernels.nn.windows import Window
from fnmesh_worker.kernels.xla import products
from tests.kernels.oracle import against_tensorflow, assert_same, case, integers, normal

CONV_2D = ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
CONV_3D = ("Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2")
DEPTHWISE = tuple(f"DepthwiseConv2dNative{part}" for part in ("", "BackpropInput", "BackpropFilter"))
UNWRITTEN = {"empty": "TensorFlow leaves the result uninitialized"}
# TensorFlow has these only for GPUs.
ALSO_TESTED = {"Conv2DBackpropInputV2", "Conv2DBackpropFilterV2"}


def with_gradients(ops, input_shape, filter_shape, strides, padding="SAME", dtype=np.float32, **attrs):
    x, filters = normal(*input_shape, dtype=dtype), normal(*filter_shape, dtype=dtype)
    attrs |= {"strides": [1, *strides, 1], "padding": padding}
    grad = normal(*getattr(tf.raw_ops, ops[0])(input=x, filter=filters, **attrs).shape, dtype=dtype)
    attrs["tolerance"] = {np.float32: 1e-4, np.float64: None}.get(dtype, 0.1)
    return [
        case(ops[0], x, filters, **attrs),
        case(ops[1], input_shape, filters, grad, **attrs),
        case(ops[2], x, filter_shape, grad, **attrs, skip=UNWRITTEN if ops is DEPTHWISE else None),
    ]


UNEVEN = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 3, 0, 1, 2, 0, 0]}
PLAIN = {"strides": [1, 1, 1, 1], "padding": "VALID"}

CASES = [
    *with_gradients(CONV_2D, (2, 6, 7, 3), (3, 2, 3, 4), (1, 1)),
    *with_gradients(CONV_2D, (2, 8, 7, 3), (3, 2, 3, 4), (2, 3), "VALID", np.float64),
    *with_gradients(CONV_2D, (2, 6, 7, 3), (1, 1, 3, 4), (2, 2), dtype=np.float16),
    *with_gradients(CONV_2D, (1, 4, 5, 32), (3, 3, 32, 4), (2, 1), **UNEVEN),
    *with_gradients(CONV_2D, (1, 9, 9, 1), (7, 7, 1, 2), (2, 2)),
    *with_gradients(CONV_2D, (2, 6, 7, 4), (3, 3, 4, 20), (1, 2)),
    *with_gradients(CONV_2D, (2, 4, 5, 64), (3, 2, 64, 70), (1, 1)),  # the taps take several products
    *with_gradients(CONV_2D, (2, 3, 2, 64), (1, 1, 64, 3), (1, 1), "VALID"),
    case(
        "Conv2D", np.where(normal(1, 6, 6, 2) > 1.5, np.nan, normal(1, 6, 6, 2)), normal(3, 2, 2, 3), **PLAIN
    ),
    case("Conv2D", normal(2, 7, 8, 2), normal(2, 3, 2, 3), **PLAIN, dilations=[1, 3, 2, 1]),
    case("Conv2D", normal(2, 5, 5, 6), normal(2, 2, 2, 9), **PLAIN),
    case("Conv2D", normal(2, 5, 5, 3), normal(2, 2, 1, 6), **PLAIN, dilations=[1, 2, 3, 1]),
    case("Conv2D", integers(9, 1, 4, 4, 2), integers(9, 2, 2, 2, 3), **PLAIN),
    case("Conv2D", normal(1, 2, 2, 1), normal(3, 3, 1, 1), **PLAIN),
    case("Conv2D", normal(1, 2, 2, 1), normal(4, 4, 1, 1), **PLAIN),
    case("Conv2D", normal(1, 2, 2, 3), normal(1, 1, 2, 1), **PLAIN),
    case("Conv2D", normal(2, 2, 2, 1), normal(1, 1, 1, 1), strides=[2, 1, 1, 1], padding="SAME"),
    case("Conv2DBackpropInput", [4, 4], normal(2, 2, 3, 2), normal(1, 3, 3, 2), **PLAIN),
    case("Conv2DBackpropInput", [1, -1, 1, 2], normal(2, 3, 2, 2), normal(1, 1, 2, 2), **PLAIN | UNEVEN),
    *with_gradients(CONV_3D, (2, 4, 5, 4, 2), (2, 3, 2, 2, 3), (1, 2, 1)),
    *with_gradients(CONV_3D, (1, 3, 3, 3, 2), (2, 2, 2, 2, 1), (1, 1, 1), "VALID"),
    *with_gradients(DEPTHWISE, (2, 6, 7, 3), (3, 2, 3, 2), (2, 2)),
    *with_gradients(DEPTHWISE, (2, 6, 7, 3), (3, 2, 3, 2), (1, 1)),
    with_gradients(DEPTHWISE, (2, 7, 6, 32), (5, 3, 32, 1), (2, 2))[1],
    with_gradients(DEPTHWISE, (1, 8, 9, 32), (3, 4, 32, 1), (3, 3), "VALID")[1],
    with_gradients(DEPTHWISE, (1, 4, 5, 32), (3, 2, 32, 1), (2, 2), **UNEVEN)[1],
    *with_gradients(DEPTHWISE, (2, 6, 5, 4), (3, 3, 4, 1), (1, 1), dtype=BFLOAT16, **UNEVEN),
    *with_gradients(DEPTHWISE, (1, 11, 12, 2), (8, 8, 2, 1), (2, 2), "VALID"),
    case("Conv", normal(2, 5, 5, 2), normal(2, 2, 2, 3), **PLAIN),
    case("Conv", normal(2, 2, 5, 5, 2), normal(2, 2, 2, 3), **PLAIN, batch_dims=2),
    case("Conv", normal(1, 3, 4, 3, 2), normal(2, 2, 2, 2, 3), strides=[1, 1, 2, 1, 1], padding="SAME"),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize(
    ("filter_shape", "on_cpu"),
    [((3, 2, 32, 4), True), ((3, 2, 16, 4), True), ((3, 2, 1, 64), True), ((3, 2, 1, 64), False)],
)
def test_channels_first_groups_and_dilations_match_compiled_tensorflow(filter_shape, on_cpu, monkeypatch):
    """TensorFlow's plain CPU kernels refuse these."""
    monkeypatch.setattr(convolution_lowerings, "on_cpu", lambda: on_cpu)
    x, filters, grad = normal(2, 32, 7, 6), normal(*filter_shape), normal(2, filter_shape[-1], 7, 3)
    attrs = {"strides": (1, 1, 1, 2), "dilations": (1, 1, 2, 1), "padding": "SAME", "data_format": "NCHW"}

    @tf.function(jit_compile=True, autograph=False)
    def theirs(x, filters):
        y = tf.raw_ops.Conv2D(input=x, filter=filters, **attrs)
        return y, *tf.gradients(y, [x, filters], grad)

    @jax.jit
    def ours(x, filters, grad):
        y, pull_back = jax.vjp(lambda x, filters: convolutions.conv(x, filters, **attrs), x, filters)
        input_grad = convolutions.conv_backprop_input_like(x, filters, grad, **attrs)
        filter_grad = convolutions.conv_backprop_filter_like(x, filters, grad, **attrs)
        return y, input_grad, filter_grad, *pull_back(grad)

    y, *gradients = theirs(x, filters)
    for got, want in zip(ours(x, filters, grad), [y, *gradients, *gradients], strict=True):
        assert_same(got, want, 1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_the_forms_for_a_cpu_agree_with_the_plain_convolution_and_its_transposes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    rank, (groups, reads) = 1 + seed % 3, [(1, 1), (1, 3), (1, 33), (2, 2), (3, 1)][seed % 5]
    largest = {1: 40, 2: 7, 3: 4}[rank]
    sizes, strides, dilations, spare = (
        rng.integers(1, bound, rank) for bound in (largest, 4, rng.integers(2, 4), 2 * largest)
    )
    pads = tuple(map(tuple, rng.integers(0, 4, (rank, 2)).tolist()))
    inputs = (sizes - 1) * dilations + spare
    window = Window.over(
        *(tuple(x.tolist()) for x in (inputs, sizes, strides)), pads, tuple(dilations.tolist())
    )
    x, filters = normal(2, *inputs, groups * reads), normal(*sizes, reads, 2 * groups)
    grad = normal(*window.output_shape(2, 2 * groups))

    def results(on_cpu):
        monkeypatch.setattr(convolution_lowerings, "on_cpu", lambda: on_cpu)

        def compute(x, filters, grad):
            return (
                convolution_lowerings.convolve(x, filters, window),
                convolution_lowerings.input_gradient(x.shape, filters, grad, window),
                convolution_lowerings.filter_gradient(x, filters.shape, grad, window),
            )

        return jax.jit(compute)(x, filters, grad)

    for got, want in zip(results(on_cpu=True), results(on_cpu=False)):
        assert_same(got, want, 1e-3)


def test_convolutions_in_a_loop_have_the_layout_that_xla_gives_to_eigen():
    attrs = {"strides": (1, 1, 1, 1), "dilations": (1, 1, 1, 1), "padding": "SAME", "data_format": "NCHW"}
    numbers = xla_data_pb2.ConvolutionDimensionNumbers(
        input_feature_dimension=1,
        kernel_input_feature_dimension=2,
        kernel_output_feature_dimension=3,
        output_feature_dimension=1,
        input_spatial_dimensions=[2, 3],
        kernel_spatial_dimensions=[0, 1],
        output_spatial_dimensions=[2, 3],
    )
    layout, ones, pads = numbers.SerializeToString().decode(), np.ones(2, int), np.ones((2, 2), int)

    def step(_, values):
        x, filters = values
        y = products.conv(x, filters, ones, pads, ones, ones, np.array(1), dimension_numbers=layout)
        grad = convolutions.conv(y, filters, **attrs)
        return (
            convolutions.conv_backprop_input_like(x, filters, grad, **attrs),
            convolutions.conv_backprop_filter_like(x, filters, grad, **attrs),
        )

    loop = jax.jit(lambda steps, *values: jax.lax.fori_loop(0, steps, step, values))
    code = loop.lower(2, normal(8, 8, 12, 12), normal(3, 3, 8, 8)).compile().as_text()
    assert re.findall(r"dim_labels=([\w>-]+)", code) == ["b01f_01io->b01f"] * 4
