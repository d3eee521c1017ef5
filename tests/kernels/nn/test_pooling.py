import jax
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.dtypes import BFLOAT16
from fnmesh_worker.kernels.nn import pooling
from tests.execution.direct import Direct
from tests.kernels.oracle import against_tensorflow, assert_same, case, integers, normal

ALSO_TESTED = {"MaxPoolGradGradWithArgmax"}

# Few distinct values, so that most windows have a tie.
IMAGE = integers(3, 2, 5, 6, 2, low=-3, dtype=np.float32)
EMPTY_REFUSED = {"empty": "TensorFlow refuses an empty batch in some pooling ops and not in others"}
VOLUME = normal(2, 3, 4, 5, 2)


def window(ksize, strides, padding="SAME"):
    return {"ksize": [1, *ksize, 1], "strides": [1, *strides, 1], "padding": padding}


def max_pools(x, attrs, op="MaxPool"):
    y = getattr(tf.raw_ops, op)(input=tf.constant(x), **attrs).numpy()
    return [
        case(op, x, **attrs),
        case(f"{op}Grad", x, y, normal(*y.shape, dtype=x.dtype), **attrs),
        case(f"{op}GradGrad", x, y, normal(*x.shape, dtype=x.dtype), **attrs, skip=EMPTY_REFUSED),
    ]


def avg_pools(x, attrs, op="AvgPool"):
    shape = getattr(tf.raw_ops, op)(**{"value" if op == "AvgPool" else "input": x}, **attrs).shape
    return [case(op, x, **attrs), case(f"{op}Grad", x.shape, normal(*shape, dtype=x.dtype), **attrs)]


def with_argmax(**attrs):
    y, argmax = tf.raw_ops.MaxPoolWithArgmax(input=IMAGE, **attrs)
    return [
        case("MaxPoolWithArgmax", IMAGE, **attrs, skip=EMPTY_REFUSED),
        case("MaxPoolGradWithArgmax", IMAGE, normal(*y.shape), argmax.numpy(), **attrs),
    ]


def dilations(x, filters, **attrs):
    grad = normal(*tf.raw_ops.Dilation2D(input=x, filter=filters, **attrs).shape)
    return [
        case("Dilation2D", x, filters, **attrs),
        *(case(f"Dilation2DBackprop{part}", x, filters, grad, **attrs) for part in ("Input", "Filter")),
    ]


OVERLAPPING, TILED, LARGE = window((3, 2), (2, 1)), window((2, 2), (2, 2), "VALID"), window((9, 7), (2, 3))
UNEVEN = window((3, 3), (2, 2), "EXPLICIT") | {"explicit_paddings": [0, 0, 2, 0, 1, 1, 0, 0]}
SIZES = ([1, 2, 2, 1], [1, 2, 2, 1])
POOLED = normal(2, 3, 3, 2)
ONES = [1, 1, 1, 1]

CASES = [
    *max_pools(IMAGE, OVERLAPPING),
    *max_pools(IMAGE.astype(np.float16), TILED),
    *max_pools(IMAGE, LARGE),
    *max_pools(IMAGE, window((2, 3), (2, 3))),
    *(max_pools(IMAGE, tiles)[1] for tiles in (TILED, window((3, 3), (3, 3)), window((1, 1), (1, 1)))),
    max_pools(IMAGE[:, :4, :4], window((3, 3), (3, 3)))[1],  # padded on both sides
    max_pools(np.where(IMAGE < -1, -np.inf, IMAGE), TILED)[1],
    case("MaxPoolGrad", IMAGE, POOLED, np.where(POOLED > 0, np.inf, POOLED), **window((2, 2), (2, 2))),
    *max_pools(normal(1, 17, 16, 2), window((8, 8), (8, 8), "VALID")),
    *max_pools(VOLUME, window((2, 2, 2), (2, 2, 2), "VALID"), "MaxPool3D"),
    *max_pools(VOLUME, window((2, 3, 2), (1, 2, 2)), "MaxPool3D"),
    case("MaxPool", IMAGE, **UNEVEN),
    case("MaxPoolGrad", IMAGE, POOLED, POOLED, **UNEVEN),
    case("MaxPool", IMAGE.astype(np.int8), **OVERLAPPING),
    case("MaxPool", normal(1, 2, 2, 6), ksize=[1, 1, 1, 3], strides=[1, 1, 1, 3], padding="VALID"),
    case("MaxPool", np.float32([1, np.nan, 3, 2] + [-np.inf] * 4).reshape(2, 2, 2, 1), **TILED),
    case("MaxPoolV2", IMAGE, *SIZES, padding="SAME"),
    case("MaxPoolGradV2", IMAGE, POOLED, POOLED, *SIZES, padding="SAME"),
    case(
        "MaxPoolGradGradV2",
        IMAGE,
        tf.nn.max_pool(IMAGE, *SIZES, "SAME").numpy(),
        normal(*IMAGE.shape),
        *SIZES,
        skip={"empty": "TensorFlow's result takes the shape of the input"},
        padding="SAME",
    ),
    *with_argmax(**OVERLAPPING),
    *with_argmax(**TILED, include_batch_in_index=True),
    *avg_pools(IMAGE, OVERLAPPING),
    *avg_pools(IMAGE.astype(BFLOAT16), TILED),
    *avg_pools(normal(1, 10, 8, 2, dtype=np.float64), LARGE),
    *avg_pools(VOLUME, window((2, 3, 2), (1, 2, 3)), "AvgPool3D"),
    *dilations(normal(2, 5, 6, 2), normal(3, 2, 2), strides=[1, 2, 1, 1], rates=[1, 1, 2, 1], padding="SAME"),
    *dilations(IMAGE, np.zeros((2, 2, 2), np.float32), strides=ONES, rates=ONES, padding="VALID"),
    case(
        "Dilation2D",
        IMAGE.astype(np.int32),
        integers(0, 2, 2, 2, low=-4),
        strides=ONES,
        rates=ONES,
        padding="SAME",
    ),
    *(
        case(
            "ExtractImagePatches",
            IMAGE,
            ksizes=[1, 3, 2, 1],
            strides=[1, 2, 1, 1],
            rates=[1, 1, 2, 1],
            padding=padding,
        )
        for padding in ("SAME", "VALID")
    ),
    case("ExtractVolumePatches", VOLUME, ksizes=[1, 2, 3, 2, 1], strides=[1, 1, 2, 2, 1], padding="SAME"),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_channels_first_and_derivatives_match_tensorflow(name):
    x, grad = tf.constant(IMAGE), normal(2, 3, 6, 2)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = getattr(tf.nn, name)(x, **OVERLAPPING)
    attrs = {"ksize": (1, 1, 3, 2), "strides": (1, 1, 2, 1), "padding": "SAME", "data_format": "NCHW"}

    @jax.jit
    def ours(x, grad):
        y, pull_back = jax.vjp(lambda x: getattr(pooling, name)(x, **attrs), x)
        inputs = (x, y) if name == "max_pool" else (np.array(x.shape),)
        return y, *pull_back(grad), getattr(pooling, f"{name}_grad")(*inputs, grad, **attrs)

    x_grad = tape.gradient(y, x, tf.constant(grad))
    for got, want in zip(ours(np.moveaxis(IMAGE, 3, 1), np.moveaxis(grad, 3, 1)), [y, x_grad, x_grad]):
        assert_same(np.moveaxis(got, 1, 3), want)


def test_second_gradient_from_argmax_matches_the_one_from_values():
    """TensorFlow has the former only for GPUs."""
    y, argmax = tf.raw_ops.MaxPoolWithArgmax(input=IMAGE, **TILED)
    grad = normal(*IMAGE.shape)
    got = pooling.max_pool_grad_grad_with_argmax(
        IMAGE, grad, argmax.numpy(), include_batch_in_index=False, **TILED
    )
    assert_same(got, tf.raw_ops.MaxPoolGradGrad(orig_input=IMAGE, orig_output=y, grad=grad, **TILED))


@pytest.mark.parametrize("engine", ["xla", "onnx"])
@pytest.mark.parametrize("size", [2, 3])
def test_a_tie_in_a_volume_goes_to_its_first_element(engine, size):
    def gradient(x):
        return tf.gradients(tf.nn.max_pool3d(x, size, 2, "SAME"), x)[0]

    x = integers(2, 1, 4, 5, 4, 2, dtype=np.float32)
    untied = x - np.arange(x.size, dtype=np.float32).reshape(x.shape) / 1000
    direct = Direct(gradient, tf.TensorSpec(x.shape), engine=engine)
    assert_same(direct(x)[0], direct.concrete(untied))
