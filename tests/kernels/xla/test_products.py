import numpy as np
import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, case, integers, normal
from tests.kernels.xla.xla_inputs import CRASHES, long, numbers


def dot(op, a, b, contracted, batch=([], []), **attrs):
    axes = numbers(
        "Dot",
        lhs_contracting_dimensions=contracted[0],
        rhs_contracting_dimensions=contracted[1],
        lhs_batch_dimensions=batch[0],
        rhs_batch_dimensions=batch[1],
    )
    return case(op, a, b, skip=CRASHES, dimension_numbers=axes, precision_config="", **attrs)


def conv(op, x, weights, strides, padding, spread, dilations, groups=1, **attrs):
    spatial = list(range(1, x.ndim - 1))
    axes = numbers(
        "Convolution",
        input_feature_dimension=x.ndim - 1,
        input_spatial_dimensions=spatial,
        kernel_spatial_dimensions=range(x.ndim - 2),
        kernel_input_feature_dimension=x.ndim - 2,
        kernel_output_feature_dimension=x.ndim - 1,
        output_batch_dimension=x.ndim - 1,
        output_spatial_dimensions=spatial,
    )
    geometry = strides, padding, spread, dilations, groups
    return case(op, x, weights, *geometry, skip=CRASHES, dimension_numbers=axes, precision_config="", **attrs)


FLOAT = {"preferred_element_type": tf.float32}
BYTES = integers(127, 3, 40, low=-127, dtype=np.int8)
CASES = [
    dot("XlaDot", normal(3, 4), normal(4, 5), ([1], [0])),
    dot("XlaDotV2", normal(3, 2, 4), normal(4, 5, 2), ([2], [0]), ([1], [2]), **FLOAT),
    dot("XlaDotV2", BYTES, BYTES, ([1], [1]), preferred_element_type=tf.int32),
    case("XlaEinsum", normal(3, 4), normal(4, 5), equation="ab,bc->ca", skip=CRASHES),
    conv("XlaConv", normal(2, 7, 3), normal(3, 3, 4), [2], [[1, 2]], [1], [1]),
    conv(
        "XlaConvV2",
        normal(3, 7, 6, 4),
        normal(4, 2, 2, 6),
        [2, 1],
        [[1, 0], [2, 2]],
        [1, 1],
        [1, 2],
        2,
        **FLOAT,
    ),
    *long(
        dot("XlaDot", normal(3, 4), normal(5), ([], [])),
        dot("XlaDot", normal(3, 4), normal(1, 5), ([1], [0])),
        dot("XlaDotV2", *[normal(3, 400, dtype=np.float16)] * 2, ([1], [1]), tolerance=1e-4, **FLOAT),
        conv("XlaConvV2", normal(2, 5, 3), normal(3, 3, 4), [1], [[2, -1]], [2], [1], **FLOAT),
        conv(
            "XlaConvV2",
            normal(4, 5, 3),
            normal(3, 3, 4),
            [1],
            [[0, 0]],
            [1],
            [1],
            batch_group_count=2,
            **FLOAT,
        ),
    ),
]
test_matches_tensorflow = against_tensorflow(CASES)
